"""Reading the frames and exceptions of this process's other threads.

Python 3.11 makes a frame's object when it is first asked for, and may collect garbage just then. If
a destructor drops the GIL, the other thread leaves that frame, and the process crashes. So the
collector is held off, and all callers' objects are made at once, for whoever walks them later.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames() -> dict[int, FrameType]:
    """The innermost of each thread. Of this one, the caller's."""
    with _no_collection():
        found = sys._current_frames() | {threading.get_ident(): sys._getframe(1)}
        for frame in found.values():
            _make_callers(frame)
        return found


def frame_of(thread: int) -> FrameType | None:
    with _no_collection():
        own = thread == threading.get_ident()
        frame = sys._getframe(1) if own else sys._current_frames().get(thread)
        _make_callers(frame)
        return frame


def exceptions() -> dict[int, Any]:
    with _no_collection():
        return dict(sys._current_exceptions())


def _make_callers(frame: FrameType | None) -> None:
    while frame is not None:
        frame = frame.f_back


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    holds = sys.version_info[:2] == (3, 11) and gc.isenabled()
    try:
        if holds:
            gc.disable()
        yield
    finally:
        if holds:
            gc.enable()
