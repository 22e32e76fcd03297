"""The settings that NCCL's groups are built with. torch reads them in each group's constructor."""

import contextlib
import os
from collections.abc import Iterator

import torch.distributed as dist

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# Where a teardown is followed by more work in the same process.
_IN_BLOCK = {
    # The watchdog sleeps four times this for each failed collective, and teardown joins it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    # After a dump the monitor sleeps for minutes, and later kills the process.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}
# Else a CUDA error that the watchdog meets ends the process before the script's is shown. It also
# keeps a timeout from ending the process, so it is only for where the probe sees to that.
_SUPERVISED = {"TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


@contextlib.contextmanager
def settings(supervised: bool, in_block: bool) -> Iterator[None]:
    """Set those that the user has not, while a group is built."""
    wanted = (_IN_BLOCK if in_block else {}) | (_SUPERVISED if supervised else {})
    changes = {key: value for key, value in wanted.items() if key not in os.environ}
    # A 1 is the launcher's default, and so need not be the user's choice. With it the watchdog
    # aborts a failed collective, and the script runs on for a moment with data that never came.
    # With 3 it only ends the process, and with 0 it only notes the error.
    if (supervised or in_block) and os.environ.get(_ERROR_HANDLING, "1") == "1":
        changes[_ERROR_HANDLING] = "0" if supervised else "3"
    if not dist.is_nccl_available():
        changes = {}
    before = {key: os.environ[key] for key in changes if key in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for key in changes:
            os.environ.pop(key, None)
        os.environ.update(before)
