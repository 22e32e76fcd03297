"""Looking from outside at a rank whose probe does not answer. It needs no ptrace."""

import contextlib
import os
import signal
import time

import psutil

from regroup.core.diagnosis import stacks
from regroup.core.diagnosis.wait_snapshot import Examined
from regroup.process import linux
from regroup.process.signals import DUMP_OWN_STACK, DUMP_STACKS


class Examination:
    """Has faulthandler write the stacks, which it does with no GIL. Read them a moment later."""

    def __init__(self, pid: int, thread: int, dumps: int, wake: bool) -> None:
        self._dumps = os.dup(dumps)
        self._start = os.fstat(dumps).st_size
        self._state, self._cpu_s, self._since = "gone", 0.0, time.monotonic()
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error, OSError):
            self._process = psutil.Process(pid)
            self._state, self._cpu_s = self._process.status(), self._used_s()
            stopped = self._state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            # A signal to the main thread could cut short a system call of the user's. But when a
            # stopped rank wakes, all its threads run, and each can safely read only its own stack.
            target, signum = (pid, DUMP_OWN_STACK) if stopped else (thread, DUMP_STACKS)
            if linux.catches(pid, signum) and (wake or not stopped):
                linux.signal_thread(pid, target, signum)
                if self._state == psutil.STATUS_STOPPED:
                    self._process.send_signal(signal.SIGCONT)

    def read(self) -> Examined:
        share = 0.0
        with contextlib.suppress(psutil.Error):
            share = (self._used_s() - self._cpu_s) / (time.monotonic() - self._since)
        dump = os.pread(self._dumps, 1 << 20, self._start).decode(errors="replace")
        os.close(self._dumps)
        return Examined(self._state, share, stacks.read_dump(dump, current=False))

    def _used_s(self) -> float:
        return sum(self._process.cpu_times()[:2]) if self._process else 0.0
