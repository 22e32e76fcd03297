"""Calls on a thread that can be left behind."""

import _thread
import atexit
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from regroup.comm import flag

_EXIT_WAIT_S = 1.0
_running: set["Call"] = set()


class Call:
    """Starts at once. Safe to make in a signal handler: it takes none of `threading`'s locks."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.abandoned = False
        self._thread: int | None = None
        self._guard = threading.Lock()
        self._settled = threading.Lock()  # Released when it has ended or was abandoned.
        self._settled.acquire()
        self._is_settled = False
        _running.add(self)
        _thread.start_new_thread(self._run, (function,))

    def wait(self, timeout_s: float = -1) -> bool:
        if not self._settled.acquire(timeout=timeout_s):
            return False
        self._settled.release()
        return True

    def abandon(self) -> None:
        """The thread stays in its C call, but runs no more of its Python once that returns."""
        with self._guard:
            if self._is_settled:
                return
            self.abandoned = self._is_settled = True
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread), ctypes.py_object(SystemExit)
                )
            self._settled.release()

    def _run(self, function: Callable[[], Any]) -> None:
        result = error = None
        try:
            try:
                with self._guard:
                    if self.abandoned:
                        return
                    self._thread = threading.get_ident()
                result = function()
            except BaseException as raised:
                error = raised
            with self._guard:
                if not self._is_settled:
                    self.result, self.error, self._is_settled = result, error, True
                    self._settled.release()
        finally:
            del function, result, error  # A destructor that blocks counts as still running.
            _running.discard(self)


def wait_all(calls: Iterable[Call], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    return all([call.wait(max(deadline - time.monotonic(), 0)) for call in calls])


@atexit.register
def _let_finish() -> None:
    """A thread that comes back from torch's C++ while Python shuts down ends the process."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    with contextlib.suppress(KeyboardInterrupt):
        while _running and time.monotonic() < deadline and not flag.attempt_ended():
            time.sleep(0.005)


os.register_at_fork(after_in_child=_running.clear)
