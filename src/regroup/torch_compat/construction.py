"""Building a group so that it can be given up.

Nothing frees torch's constructors from a peer that comes halfway or a store that is not there, so
they run on a thread of their own, which an abort leaves behind.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from regroup.core import config
from regroup.process import linux
from regroup.torch_compat import flag, gloo
from regroup.torch_compat.threads import Call

_building: set[Call] = set()
_left_in_nccl: list[Call] = []


def current_device() -> int | None:
    """Never the first CUDA call: that would make a context."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def on_device(device: int | None, function: Callable[[], Any]) -> Callable[[], Any]:
    """A new thread starts on GPU 0, and its first CUDA call would leave a context there."""

    def call() -> Any:
        if device is not None:
            torch.cuda.set_device(device)
        return function()

    return call


def build(function: Callable[[], Any], size: int = 0, backend: str = "") -> Any:
    """`function()`, or Aborted as soon as the attempt is. The rest is of a group it builds."""
    flag.check()
    before = gloo.threads()

    def named() -> Any:
        if size and backend != "nccl" and gloo.MAY_BE_UNNAMED:
            linux.set_name(gloo.BUILDER)
        return function()

    call = Call(on_device(current_device(), named))
    try:
        _building.add(call)
        flag.check()  # An abort may have come before it could see this call.
        call.wait()
        flag.check()
    except BaseException:
        call.abandon()
        if call.abandoned and size and backend != "gloo" and dist.is_nccl_available():
            _left_in_nccl.append(call)
        if call.abandoned and size:
            addresses = gloo.listeners(gloo.threads() - before)
            Call(lambda: gloo.stand_in_for_peers(addresses, size))
        raise
    finally:
        _building.discard(call)
    error, call.error = call.error, None
    if error is not None:
        raise error
    if size:
        gloo.note_epolls(gloo.threads() - before)
    return call.result


def outcome(call: Call) -> Any:
    """The same for a call that registers nothing, and so may go on after an abort."""
    while not call.wait(config.FLAG_POLL_S):
        flag.check()
    flag.check()
    if call.error is not None:
        raise call.error
    return call.result


def is_left_in_nccl() -> bool:
    """Whether a construction that was given up still runs, and may be setting up a communicator."""
    _left_in_nccl[:] = [call for call in _left_in_nccl if call.is_running]
    return bool(_left_in_nccl)


def abandon_all() -> None:
    for call in list(_building):
        call.abandon()
