"""Which job and attempt this is, and what only one rank should do."""

import functools
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from regroup.worker.monitor.interrupt import uninterrupted

T = TypeVar("T")

_made: dict[object, Any] = {}


def attempt() -> int:
    """0, 1, 2 ...: always TORCHELASTIC_RESTART_COUNT."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def run_id() -> str:
    """Unique to the job, and the same on every rank and attempt. `--rdzv-id` sets it.

    Under another launcher it is torchrun's id or Slurm's, and failing those this process's own.
    """
    for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"):
        if os.environ.get(name, "none") != "none":
            return os.environ[name]
    return _own_id()


def on_rank_zero(function: Callable[[], T]) -> T | None:
    """On global rank 0, the result of `function()`, which runs once a process. Elsewhere None."""
    if _rank() != 0:
        return None
    # Each attempt makes its lambdas and closures anew, so they are known by their code.
    key: object = getattr(function, "__code__", function)
    if isinstance(function, functools.partial):
        caller = sys._getframe(1)
        key = (caller.f_code, caller.f_lineno)
    if key not in _made:
        with uninterrupted():
            _made[key] = function()
    made: T = _made[key]
    return made


@functools.cache
def _own_id() -> str:
    return str(uuid.uuid4())


def _rank() -> int:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
