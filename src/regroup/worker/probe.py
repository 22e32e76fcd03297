"""The probe: one thread in each rank, which answers the agent."""

import _thread
import contextlib
import faulthandler
import os
import select
import signal
import sys
import threading
import time
from typing import Any, NamedTuple, NoReturn

from regroup.comm import aborting, flag
from regroup.comm.notes import notes
from regroup.core import messages as m
from regroup.core.errors import Aborted, InjectedFault
from regroup.core.evidence import Raised, Testimony
from regroup.process import linux
from regroup.process.channel import Channel, connect
from regroup.worker import errors, exits
from regroup.worker.interrupt import Interrupter

CONTACT = "REGROUP_CONTACT"
_KNOCK_S = 0.01
_SWALLOWED_S = 1.0


class Contact(NamedTuple):
    """How a Python of a rank finds its agent."""

    address: str
    worker: int
    pid: int  # The rank's own process.
    console: bool  # Whether its stderr is the launcher's.

    def encode(self) -> str:
        return f"{self.address} {self.worker} {self.pid} {int(self.console)}"

    @classmethod
    def decode(cls, text: str) -> "Contact":
        address, worker, pid, console = text.split()
        return cls(address, int(worker), int(pid), console == "1")


class Probe:
    def __init__(self, contact: Contact, warm: bool) -> None:
        self._pid = os.getpid()
        self._own = contact.pid == self._pid
        self._main = threading.get_ident()
        self._agent = Channel(connect(contact.address), m.ToProbe)
        self._sending = threading.RLock()
        self._interrupter = Interrupter()
        self._end = Testimony()
        self._aborted_at: float | None = None
        self._unwinding_told = False
        dumps = _catch_crashes()
        attached = m.Attached(contact.worker, self._pid, self._own, warm)
        self._agent.send(attached, [flag.page().fd, dumps])
        notes.on_joining = lambda: self.send(m.Joining())
        notes.on_joined = lambda: self.send(m.Joined())
        notes.on_abort = lambda: self.send(m.Testified(self._testify()))
        notes.supervised = True
        os.register_at_fork(after_in_child=lambda: setattr(notes, "supervised", False))
        exits.watch(self._script_ended, quiet=self._own and contact.console)
        # Not a `threading.Thread`: the script's `threading.enumerate()` should not change.
        _thread.start_new_thread(self._run, ())

    def send(self, message: m.FromProbe) -> None:
        if os.getpid() == self._pid:  # A fork of the script's inherits the hooks.
            with self._sending:
                self._agent.send(message)

    def await_abort(self) -> NoReturn:
        while True:
            time.sleep(_KNOCK_S)
            flag.check()

    def _script_ended(self, error: BaseException | None, status: int | None) -> None:
        self._interrupter.off = True
        now = time.monotonic()
        raised = None if error is None else errors.describe(error, now)
        self._end = Testimony(raised=raised, ended_at=now, status=status)
        self.send(m.Testified(self._testify()))

    def _testify(self) -> Testimony:
        end = self._end
        collectives, waiting = notes.collectives, False
        if notes.began_group:
            from regroup.comm import groups, recorder

            collectives += groups.count_collectives()
            waiting = end.ended_at is None and recorder.is_waiting()
        return Testimony(
            own=self._own,
            raised=end.raised if end.ended_at else self._in_flight(),
            ended_at=end.ended_at,
            status=end.status,
            left_at=notes.left_at,
            aborted=notes.aborted,
            collectives=collectives,
            waiting=waiting,
        )

    def _in_flight(self) -> Raised | None:
        found: Any = sys._current_exceptions().get(self._main)
        error = found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.
        return None if error is None else errors.describe(error, time.monotonic())

    def _run(self) -> None:
        linux.set_name("regroup-probe")
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        poll = select.poll()
        poll.register(self._agent, select.POLLIN)
        while True:
            busy = self._interrupter.pending is not None or self._aborted_at is not None
            if poll.poll(_KNOCK_S * 1000 if busy else None):
                taken = self._agent.take()
                if taken is None:
                    return
                self._obey(taken[0])
            elif busy:
                self._insist()

    def _obey(self, order: m.ToProbe) -> None:
        match order:
            case m.Ask():
                self.send(m.Testified(self._testify()))
            case m.Abort():
                self._abort(order.reason)
            case m.Raise():
                self._interrupter.request(InjectedFault("raised by --inject"))

    def _abort(self, reason: str) -> None:
        flag.raise_flag(reason, ends_attempt=True)
        if callable(signal.getsignal(signal.SIGTERM)):
            # The script has its own way to end. The signal is pending before it is freed.
            self._interrupter.send(signal.SIGTERM)
            self._tell_unwinding()
        else:
            self._aborted_at = time.monotonic()
            self._interrupter.request(Aborted(reason))
        aborting.free_waits()

    def _insist(self) -> None:
        interrupter = self._interrupter
        if interrupter.off:
            interrupter.pending = self._aborted_at = None
            return
        if self._aborted_at is not None and interrupter.answered:
            self._tell_unwinding()
            if not interrupter.unwinding and time.monotonic() > self._aborted_at + _SWALLOWED_S:
                self._aborted_at = None
                interrupter.send(signal.SIGTERM)
        interrupter.knock()

    def _tell_unwinding(self) -> None:
        if not self._unwinding_told:
            self._unwinding_told = True
            self.send(m.Unwinding())


_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def _catch_crashes() -> int:
    """Have a fatal signal write the Python stack to a file that the agent reads."""
    dumps = os.memfd_create("regroup-stacks")
    faulthandler.enable(dumps)
    enable = faulthandler.enable

    def keep_ours(file: Any = None, *args: Any, **kwargs: Any) -> None:
        """torch's @record asks for stderr; the verdict puts the stack there, and in the report."""
        enable(
            dumps if file in (None, sys.stderr) and os.getpid() == pid else file, *args, **kwargs
        )

    pid = os.getpid()
    faulthandler.enable = keep_ours
    os.register_at_fork(after_in_child=faulthandler.disable)
    return dumps


def attach_cold() -> None:
    """In a new interpreter, before its script."""
    with contextlib.suppress(OSError):  # The attempt may be over.
        Probe(Contact.decode(os.environ.pop(CONTACT)), warm=False)
