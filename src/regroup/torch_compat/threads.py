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

from regroup.core import config
from regroup.torch_compat import flag

_running: set["Call"] = set()


class Call:
    """Starts at once. Safe to make in a signal handler: it takes none of `threading`'s locks."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.abandoned = False
        self._thread: int | None = None
        # Whoever takes this first settles the call. No one waits for it: the thread can get its
        # exception between taking a lock and entering the `with` block that would release it.
        self._turn = threading.Lock()
        self._settled, self._struck = _held_lock(), _held_lock()
        self._is_settled = False
        _running.add(self)
        _thread.start_new_thread(self._run, (function,))

    @property
    def is_running(self) -> bool:
        return self in _running

    def wait(self, timeout_s: float = -1) -> bool:
        """Until it has ended or was abandoned."""
        if not self._is_settled and self._settled.acquire(timeout=timeout_s):
            self._settled.release()
        return self._is_settled

    def abandon(self) -> None:
        """The thread stays in its C call, but runs no more of its Python once that returns."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            self.abandoned = True
            if self._thread is not None:
                raise_in(self._thread, SystemExit)
        finally:
            self._struck.release()
            self._settle()

    def _settle(self) -> None:
        self._is_settled = True
        self._settled.release()

    def _run(self, function: Callable[[], Any]) -> None:
        result = error = None
        try:
            try:
                self._thread = threading.get_ident()
                result = None if self.abandoned else function()
            except BaseException as raised:
                error = raised
            if self._turn.acquire(blocking=False):
                self.result, self.error = result, error
                self._settle()
            else:
                self._struck.acquire()  # Or the exception could hit the next thread with our id.
        finally:
            del function, result, error  # A destructor that blocks counts as still running.
            _running.discard(self)


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


def raise_in(thread: int, kind: type[BaseException]) -> None:
    """That thread gets the exception when it next runs Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def wait_all(calls: Iterable[Call], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    return all([call.wait(max(deadline - time.monotonic(), 0)) for call in calls])


@atexit.register
def _let_finish() -> None:
    """A thread that comes back from torch's C++ while Python shuts down ends the process."""
    deadline = time.monotonic() + config.ABANDONED_CALLS_S
    with contextlib.suppress(KeyboardInterrupt):
        while _running and time.monotonic() < deadline and not flag.attempt_ended():
            time.sleep(config.POLL_S)


os.register_at_fork(after_in_child=_running.clear)
