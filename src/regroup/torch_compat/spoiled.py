"""Keeping a script from saving tensors that an abort may have spoiled.

An aborted NCCL collective ends as if all were well, on the aborting rank and maybe on its peers,
and the optimizer step that is queued behind it runs. `Aborted` stops the script's loop, but not a
`finally` or `except` block. So while the step is void, the ways from a GPU to a file raise it too.
"""

import contextlib
import functools
import linecache
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from regroup.core.errors import Aborted
from regroup.process import other_threads
from regroup.torch_compat import cuda, device_groups, flag, private
from regroup.torch_compat.threads import raise_in

_TO_HOST = ("cpu", "to")


@dataclass
class _State:
    aborts_follow: bool = False  # If the flag is set, some rank aborts its NCCL work.
    aborted: bool = False
    told: bool = False
    # By thread: how many NCCL calls had been made when its `vouched` block found all of them good.
    good_until: dict[int, int] = field(default_factory=dict)
    originals: dict[str, Any] = field(default_factory=dict)


_state = _State()


def expect_aborts(expected: bool) -> None:
    _state.aborts_follow = expected


def note_abort() -> None:
    """Before NCCL work is aborted, here or on a peer."""
    if _state.aborted:
        return
    _state.aborted = True
    for name in _TO_HOST:
        _state.originals[name] = vars(torch.Tensor).get(name)
        setattr(torch.Tensor, name, _guarding(getattr(torch.Tensor, name)))
    # Another thread may be inside such a call already, and the abort would let it finish.
    spared = {threading.main_thread().ident, threading.get_ident(), *_state.good_until}
    for thread, frame in other_threads.frames().items():
        # A thread may stand at a loop's jump back, which can have no line.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if thread not in spared and any(f".{name}(" in line for name in _TO_HOST):
            raise_in(thread, Aborted)


def has_aborted() -> bool:
    return _state.aborted


def clear() -> None:
    _state.aborted = _state.told = False
    while _state.originals:
        name, original = _state.originals.popitem()
        if original is None:
            delattr(torch.Tensor, name)
        else:
            setattr(torch.Tensor, name, original)


def reason() -> str:
    """Why what is on the devices cannot be trusted, if it cannot."""
    current = flag.abort_flag()
    if _state.aborted or (_state.aborts_follow and current.is_set() and device_groups.live()):
        return current.reason if current.is_set() else "NCCL work was aborted"
    error = device_groups.error()
    return error.words if error else ""


def check() -> None:
    if why := reason():
        raise Aborted(why)


@contextlib.contextmanager
def vouched() -> Iterator[None]:
    """For saving: the devices' work is done and good. An abort that comes later spoils nothing."""
    if device_groups.live():
        _refuse("uninterrupted()")
        cuda.drain()
    _refuse("uninterrupted()")
    _state.good_until[threading.get_ident()] = device_groups.count_calls()
    try:
        yield
    finally:
        del _state.good_until[threading.get_ident()]


@functools.cache
def guard_saving() -> None:
    """Ahead of time, since a peer's abort can reach the device before ours reaches this process."""
    if private.lacks("saving"):
        return
    original: Any = torch.serialization._check_save_filelike  # It runs before a file is opened.

    def check_save(file: Any) -> None:
        _refuse("torch.save")
        # Its own wait for the GPU would come with the old file cut to nothing, and the GIL held.
        if device_groups.live() and _may_be_on_gpu(sys._getframe(1).f_locals.get("obj", ...)):
            for device in cuda.devices():
                torch.cuda.current_stream(device).synchronize()
            _refuse("torch.save")
        original(file)

    torch.serialization._check_save_filelike = check_save


def _may_be_on_gpu(value: Any, depth: int = 8) -> bool:
    if isinstance(value, dict | list | tuple) and depth:
        items = value.values() if isinstance(value, dict) else value
        return any(_may_be_on_gpu(item, depth - 1) for item in items)
    if isinstance(value, torch.Tensor):
        return not value.is_cpu
    return not isinstance(value, int | float | str | bytes | None)


def _guarding(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(original)
    def move(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        moved = original(tensor, *args, **kwargs)
        if tensor.is_cuda and moved.is_cpu:
            _refuse("a copy from the GPU")
        return moved

    return move


def _refuse(what: str) -> None:
    why = reason()
    if not why or device_groups.count_calls() in list(_state.good_until.values()):
        return
    if not _state.told and sys.exc_info()[1] is not None:
        _state.told = True
        text = f"{what} was refused, as tensors on the GPU may be spoiled: {why}"
        print(f"regroup: {text}", file=sys.stderr)
    raise Aborted(why)
