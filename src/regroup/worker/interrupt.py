"""Raising an exception in the main thread, from the probe's.

A signal does it, because that also ends `time.sleep` and the wait for a lock or a loader.
"""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from regroup.comm import flag
from regroup.process.signals import INTERRUPT

_guards: list[int] = []  # The thread of each `uninterrupted` block that is open.


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold an abort's interruption back until the block is left, as for writing a checkpoint.

    The launcher's deadline still stands, and collectives inside still fail. A block is not begun
    once the step is void, unless it is part of a `finally` or `except`.
    """
    outermost = threading.get_ident() not in _guards and sys.exc_info()[1] is None
    if outermost:
        flag.check()
    _guards.append(threading.get_ident())
    try:
        yield
    finally:
        _guards.remove(threading.get_ident())
    if outermost:
        flag.check()


class Interrupter:
    def __init__(self) -> None:
        self.pending: BaseException | None = None
        self.answered = False  # The main thread has run the handler since the last request.
        self.unwinding = False  # It was handling an exception then, or was not to be disturbed.
        self.off = False
        self.hang = False  # For --inject: stay in the handler.
        # While a restartable function runs: its caller, and what that one is handling.
        self.base: FrameType | None = None
        self.outer_error: BaseException | None = None
        self._main = threading.get_ident()
        signal.signal(INTERRUPT, self._handle)

    def request(self, error: BaseException) -> None:
        self.pending, self.answered = error, False
        self.knock()

    def knock(self) -> None:
        """Have the main thread look again."""
        self.send(INTERRUPT)

    def send(self, signum: int) -> None:
        if not self.off:
            signal.pthread_kill(self._main, signum)

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        self.answered = True
        error = sys.exc_info()[1]
        # A `finally` or `except` block is left to finish.
        handling = error is not None and error is not self.outer_error
        self.unwinding = handling or bool(_guards) or self._is_fragile(frame)
        if self.pending is not None and not self.unwinding and not self.off:
            error, self.pending, self.unwinding = self.pending, None, True
            raise error
        hang, self.hang = self.hang, False
        while hang:
            time.sleep(3600)

    def _is_fragile(self, frame: FrameType | None) -> bool:
        """`__del__` would swallow the error; a torn import would spoil a process that lives on."""
        while frame is not None and frame is not self.base:
            code = frame.f_code
            if code.co_name == "__del__":
                return True
            if self.base is not None and code.co_filename == "<frozen importlib._bootstrap>":
                return True
            frame = frame.f_back
        return False
