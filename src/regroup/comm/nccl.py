"""The settings under which NCCL's groups can be aborted. torch reads them as each is built."""

import contextlib
import math
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_INIT_TIMEOUT = "TORCH_NCCL_NONBLOCKING_TIMEOUT"
_ours: set[str] = set()
_DEFAULT_TIMEOUT = timedelta(minutes=10)


def settings(timeout: timedelta | None) -> dict[str, str]:
    seconds = math.ceil((timeout or _DEFAULT_TIMEOUT).total_seconds())
    return {
        # A blocking init has no handle to abort until it returns.
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
        # It bounds healthy inits too, so it is no shorter than the wait that the user allows.
        _INIT_TIMEOUT: str(seconds),
        # The watchdog sleeps four times this for each failed collective, and teardown joins it.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
        # After a dump the monitor sleeps for minutes, and later kills the process.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        # Else a CUDA error that the watchdog meets ends the process before the script's is shown.
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    }


@contextlib.contextmanager
def abortable(backend: Any, timeout: timedelta | None, supervised: bool = False) -> Iterator[None]:
    """Set those that the user has not, for as long as the groups live."""
    changes = {key: value for key, value in settings(timeout).items() if key not in os.environ}
    # A process that is to restart in place must outlive a failed collective, and the agent ends
    # its hangs. A 1 is the launcher's default, and so need not be the user's choice.
    if supervised and os.environ.get(_ERROR_HANDLING, "1") == "1":
        changes[_ERROR_HANDLING] = "0"
    if "nccl" not in str(backend).lower() and not dist.is_nccl_available():
        changes = {}
    before = {key: os.environ[key] for key in changes if key in os.environ}
    os.environ.update(changes)
    _ours.update(changes)
    try:
        yield
    finally:
        for key in changes:
            os.environ.pop(key, None)
        os.environ.update(before)
        _ours.difference_update(changes)


def allow(timeout: timedelta | None) -> None:
    """A group is being built, whose timeout may be longer than any that was known before."""
    if _INIT_TIMEOUT in _ours and _INIT_TIMEOUT in os.environ:
        choices = os.environ[_INIT_TIMEOUT], settings(timeout)[_INIT_TIMEOUT]
        os.environ[_INIT_TIMEOUT] = max(choices, key=float)
