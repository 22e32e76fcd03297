"""Raising an exception in the main thread, from the probe's.

A signal does it, because that also ends `time.sleep` and the wait for a lock or a loader.
"""

import contextlib
import functools
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from regroup import torch_compat
from regroup.process import other_threads
from regroup.process.signals import INTERRUPT
from regroup.torch_compat import flag, private
from regroup.torch_compat.notes import notes

_guards: list[int] = []  # The thread of each `uninterrupted` block that is open.


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold an abort's interruption back until the block is left, as for writing a checkpoint.

    The launcher's deadline still stands, and collectives inside still fail. A block is not begun
    once the step is void, unless it is part of a `finally` or `except`. With NCCL it first waits
    for the GPU, and is never begun if an abort may have spoiled what is there.
    """
    nested = threading.get_ident() in _guards
    outermost = not nested and sys.exc_info()[1] is None
    with contextlib.ExitStack() as stack:
        if outermost:
            flag.check()
        if notes.hooked and not nested:
            stack.enter_context(torch_compat.spoiled.vouched())
        if outermost:
            flag.check()
        _guards.append(threading.get_ident())
        stack.callback(_guards.remove, threading.get_ident())
        yield
    if outermost:
        flag.check()


def handled_by(thread: int) -> BaseException | None:
    found: Any = other_threads.exceptions().get(thread)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # Before 3.12.
    return error


class Interrupter:
    def __init__(self) -> None:
        self.pending: BaseException | None = None
        self.answered = False  # The main thread has run the handler since the last request.
        self.answers = 0
        self.unwinding = False  # It was handling an exception then, or was not to be disturbed.
        self.off = False
        self.hang = False  # For --inject: stay in the handler.
        # While a restartable function runs: its caller, and what that one is handling.
        self.base: FrameType | None = None
        self.outer_error: BaseException | None = None
        self._main = threading.get_ident()
        self._raised: weakref.ref[BaseException] | None = None  # Its traceback holds the model.
        signal.signal(INTERRUPT, self._handle)

    def request(self, error: BaseException) -> None:
        # Only now, since the script may have set a hook of its own.
        if getattr(sys.unraisablehook, "func", None) != self._ignored:
            sys.unraisablehook = functools.partial(self._ignored, sys.unraisablehook)
        self.pending, self.answered = error, False
        self.knock()

    def knock(self) -> None:
        """Have the main thread look again."""
        self.send(INTERRUPT)

    def send(self, signum: int) -> None:
        if not self.off:
            signal.pthread_kill(self._main, signum)

    def would_raise(self, frame: FrameType | None) -> bool:
        """From another thread: whether the main one, standing here, will take the pending error."""
        return self.pending is not None and not self._holds_back(handled_by(self._main), frame)

    def _holds_back(self, error: BaseException | None, frame: FrameType | None) -> bool:
        # A `finally` or `except` block is left to finish.
        handling = error is not None and error is not self.outer_error
        return handling or bool(_guards) or self._is_fragile(frame)

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        self.answered = True
        self.answers += 1
        self.unwinding = self._holds_back(sys.exc_info()[1], frame)
        if self.pending is not None and not self.unwinding and not self.off:
            error, self.pending, self.unwinding = self.pending, None, True
            self._raised = weakref.ref(error)
            raise error
        hang, self.hang = self.hang, False
        while hang:
            time.sleep(3600)

    def _ignored(self, hook: Callable[[Any], object], ignored: Any) -> None:
        """Python drops what a weakref's or the collector's callback raises. Ours is due again."""
        error = self._raised() if self._raised else None
        if error is None or error is not ignored.exc_value:
            hook(ignored)
        elif self.pending is None:
            self.pending = error.with_traceback(None)

    def _is_fragile(self, frame: FrameType | None) -> bool:
        """`__del__` and `sys.unraisablehook` would swallow the error. A torn import, or a coalesced
        call that is left open, would spoil a process that lives on.
        """
        while frame is not None and frame is not self.base:
            code = frame.f_code
            if code.co_name == "__del__" or code is self._ignored.__code__:
                return True
            importing = code.co_filename == "<frozen importlib._bootstrap>"
            if self.base is not None and (importing or code.co_name in private.COALESCING):
                return True
            frame = frame.f_back
        return False
