"""Abort, diagnose and restart distributed PyTorch jobs.

Importing this does not import torch. Once the script does, regroup hooks the building and the
destruction of process groups, so that both can be aborted.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from regroup.torch_compat.after_import import after_import

if TYPE_CHECKING:
    from regroup.core.errors import Aborted, InjectedFault, StateError, WaitTimeout
    from regroup.state.data.batches import Batches
    from regroup.state.loop import State
    from regroup.torch_compat.aborting import abort
    from regroup.torch_compat.block import process_group
    from regroup.torch_compat.flag import AbortFlag, abort_flag
    from regroup.torch_compat.waiting import raise_for, wait
    from regroup.worker.identity import attempt, on_rank_zero, run_id
    from regroup.worker.monitor.interrupt import uninterrupted
    from regroup.worker.restart import restartable

__version__ = "0.1.0"
__all__ = [
    "AbortFlag",
    "Aborted",
    "Batches",
    "InjectedFault",
    "State",
    "StateError",
    "WaitTimeout",
    "abort",
    "abort_flag",
    "attempt",
    "get_include",
    "on_rank_zero",
    "process_group",
    "raise_for",
    "restartable",
    "run_id",
    "uninterrupted",
    "wait",
]

_HOMES = {
    "AbortFlag": "torch_compat.flag",
    "Aborted": "core.errors",
    "Batches": "state.data.batches",
    "InjectedFault": "core.errors",
    "State": "state.loop",
    "StateError": "core.errors",
    "WaitTimeout": "core.errors",
    "abort": "torch_compat.aborting",
    "abort_flag": "torch_compat.flag",
    "attempt": "worker.identity",
    "on_rank_zero": "worker.identity",
    "process_group": "torch_compat.block",
    "raise_for": "torch_compat.waiting",
    "restartable": "worker.restart",
    "run_id": "worker.identity",
    "uninterrupted": "worker.monitor.interrupt",
    "wait": "torch_compat.waiting",
}


def get_include() -> str:
    """The folder that holds regroup/abort.h."""
    return os.path.join(os.path.dirname(__file__), "include")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'regroup' has no attribute {name!r}")
    if name in ("process_group", "restartable", "State"):
        importlib.import_module("torch")  # In a warm worker, our own import of it is long done.
    value = globals()[name] = getattr(importlib.import_module(f"regroup.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _hook_torch() -> None:
    if sys.platform == "linux" and sys.modules["torch"].distributed.is_available():
        importlib.import_module("regroup.torch_compat.hooks")


after_import("torch", _hook_torch)
