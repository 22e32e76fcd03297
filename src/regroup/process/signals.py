"""Signals, as events for a loop, and held off from regroup's own processes."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable

from regroup.core.spec import WARNINGS

# Slurm sends these to every process of a job. The template, keepers, stores and standbys
# block them, which leaves their dispositions as a new interpreter would have them.
SHIELDED = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, *WARNINGS})
INTERRUPT = signal.SIGRTMAX - 4  # From a probe to its main thread.
# Reading the stack of another thread while it runs Python can crash the process.
DUMP_STACKS = signal.SIGRTMAX - 3
DUMP_OWN_STACK = signal.SIGRTMAX - 5  # Only that of the thread which gets it.


def take_pending(signum: int) -> bool:
    """Whether this blocked signal has come since the last call."""
    return signal.sigtimedwait([signum], 0) is not None


def survive_warnings() -> None:
    """A scheduler sends them to every process, and they end one that has no handler."""
    for signum in WARNINGS:
        if signal.getsignal(signum) is signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # This is not the main thread.
                signal.signal(signum, lambda *_: None)


def drop_shield() -> None:
    for signum in signal.sigpending() & SHIELDED:
        take_pending(signum)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SHIELDED)


def restore_defaults() -> None:
    """Before an exec, which would keep what is blocked or ignored."""
    for signum in signal.valid_signals():
        if signal.getsignal(signum) is signal.SIG_IGN or signum in SHIELDED:
            signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


class SignalPipe:
    """Readable once one of these signals has come. A stop or warning counts once in `same_s`."""

    def __init__(self, signums: Iterable[int], same_s: float = 0.0) -> None:
        self._same_s = same_s
        self._deaf_until: dict[int, float] = {}
        self._read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write, warn_on_full_buffer=False)
        signums = list(signums)
        for signum in signums:
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signums)

    def fileno(self) -> int:
        return self._read

    def take(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return bytes(signum for signum in os.read(self._read, 4096) if self._is_new(signum))
        return b""

    def _is_new(self, signum: int) -> bool:
        now = time.monotonic()
        if signum in SHIELDED and now < self._deaf_until.get(signum, 0.0):
            return False
        self._deaf_until[signum] = now + self._same_s
        return True
