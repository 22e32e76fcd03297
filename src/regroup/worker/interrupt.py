"""Raising an exception in the main thread, from the probe's.

A signal does it, because that also ends `time.sleep` and the wait for a lock or a loader.
"""

import signal
import sys
import threading
import time
from types import FrameType

from regroup.process.signals import INTERRUPT


class Interrupter:
    def __init__(self) -> None:
        self.pending: BaseException | None = None
        self.answered = False  # The main thread has run the handler since the last request.
        self.unwinding = False  # It was handling an exception then.
        self.off = False
        self.hang = False  # For --inject: stay in the handler.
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
        # A `finally` or `except` block is left to finish, and `__del__` would swallow the error.
        self.unwinding = sys.exc_info()[1] is not None or _in_finaliser(frame)
        if self.pending is not None and not self.unwinding and not self.off:
            error, self.pending, self.unwinding = self.pending, None, True
            raise error
        hang, self.hang = self.hang, False
        while hang:
            time.sleep(3600)


def _in_finaliser(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False
