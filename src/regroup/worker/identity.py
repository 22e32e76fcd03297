"""Which job and attempt this is, and what only one rank should do."""

import functools
import os
import sys
import uuid
from collections.abc import Callable
from typing import TypeVar

from regroup.core.spec import attempt_in
from regroup.worker import once

T = TypeVar("T")


def attempt() -> int:
    """0, 1, 2 ..., as in the report, and never the same twice.

    It is TORCHELASTIC_RESTART_COUNT, plus the starts that regroup has repeated by itself.
    """
    return attempt_in(os.environ)


def run_id() -> str:
    """Unique to the job, and the same on every rank and attempt. `--rdzv-id` sets it.

    Under another launcher it is torchrun's id or Slurm's, and failing those this process's own.
    """
    for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"):
        if os.environ.get(name, "none") != "none":
            return os.environ[name]
    return _own_id()


def on_rank_zero(function: Callable[[], T], *, name: str | None = None) -> T | None:
    """On global rank 0, the result of `function()`, which runs once a process. Elsewhere None.

    Calls with the same `name` share a result. With none, a function is known by its code and by
    what it works on; where that cannot tell after a restart, RuntimeError asks for a name.
    """
    if _rank() != 0:
        return None
    if not callable(function):
        raise TypeError("on_rank_zero takes a function, not its result; write `lambda: ...`")
    made: T = (
        once.by_function(function, attempt(), sys._getframe(1))
        if name is None
        else once.by_name(function, name, sys._getframe(1))
    )
    return made


@functools.cache
def _own_id() -> str:
    return str(uuid.uuid4())


def _rank() -> int:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
