"""Noting the sends and receives that the recorder leaves out: Gloo's, and NCCL's as it connects."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch.distributed import ProcessGroup, Work

from regroup.torch_compat import device_groups


class Transfer(NamedTuple):
    kind: Literal["send", "recv"]
    group: str
    peer: int | None  # Within the group. None: any source.
    tag: int


posted: "weakref.WeakKeyDictionary[Work, Transfer]" = weakref.WeakKeyDictionary()
waited_for: dict[int, Transfer] = {}  # By thread.
calling: dict[int, Transfer] = {}  # By the thread that is inside NCCL.
finished = 0


@functools.cache
def install() -> None:
    for name, kind in (("send", "send"), ("recv", "recv"), ("recv_anysource", "recv")):
        if original := getattr(ProcessGroup, name, None):
            setattr(ProcessGroup, name, _noting(original, kind, name != "recv_anysource"))


def _noting(original: Callable[..., Any], kind: Any, has_peer: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def post(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        on_device = device_groups.find(group)
        if on_device and has_peer and len(args) > 1 and args[0] and args[0][0].is_cuda:
            on_device.transfers += 1
            on_device.unmatched = on_device.collectives
            calling[threading.get_ident()] = Transfer(kind, on_device.note.name, args[1], 0)
            try:
                return original(group, *args, **kwargs)
            finally:
                del calling[threading.get_ident()]
        work = original(group, *args, **kwargs)
        with contextlib.suppress(TypeError, IndexError, RuntimeError):  # Another form of call.
            if args[0][0].is_cpu:
                _note_waits()
                peer = args[1] if has_peer else None
                posted[work] = Transfer(kind, group.group_name, peer, args[1 + has_peer])
        return work

    return post


@functools.cache
def _note_waits() -> None:
    """Only at the first transfer, so that a job with none pays nothing for a collective."""
    original: Any = Work.wait

    @functools.wraps(original)
    def wait(work: Work, *args: Any, **kwargs: Any) -> Any:
        global finished
        transfer = posted.get(work) if posted else None
        if transfer is None:
            return original(work, *args, **kwargs)
        waited_for[threading.get_ident()] = transfer
        try:
            return original(work, *args, **kwargs)
        finally:
            finished += 1
            waited_for.pop(threading.get_ident(), None)
            posted.pop(work, None)

    Work.wait = wait  # type: ignore[method-assign, assignment]
