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
from regroup.core.scene import Scene
from regroup.process import linux
from regroup.process.channel import Channel, connect
from regroup.process.signals import DUMP_STACKS
from regroup.worker import errors, exits
from regroup.worker.interrupt import Interrupter
from regroup.worker.lookout import Lookout

CONTACT = "REGROUP_CONTACT"
_KNOCK_S = 0.01
_SWALLOWED_S = 1.0
_ARRIVALS_S = 0.3  # For the other ranks to reach the collective that has broken this one.
_VERDICT_S = 10.0
_UNBLOCKED = {
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGABRT,
    DUMP_STACKS,
}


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
        self._lookout = Lookout(self._main, dumps)
        self._transport_broke = self._complained = False
        self._born = threading.Event()
        # Not a `threading.Thread`: the script's `threading.enumerate()` should not change.
        _thread.start_new_thread(self._run, ())
        self._born.wait()
        attached = m.Attached(contact.worker, self._pid, self._own, warm, self._thread)
        with self._sending:
            self._agent.send(attached, [flag.page().fd, dumps])
        notes.on_joining = self._joining
        notes.on_joined = lambda: self.send(m.Joined())
        notes.on_abort = lambda: self.send(m.Testified(self._testify()))
        notes.supervised = True
        os.register_at_fork(after_in_child=lambda: setattr(notes, "supervised", False))
        exits.watch(self._script_ended, quiet=self._own and contact.console)

    def send(self, message: m.FromProbe) -> None:
        if os.getpid() == self._pid:  # A fork of the script's inherits the hooks.
            with self._sending:
                self._agent.send(message)

    def await_abort(self) -> NoReturn:
        while True:
            time.sleep(_KNOCK_S)
            flag.check()

    def _joining(self) -> None:
        from regroup.comm import terminate, transfers

        transfers.install()
        terminate.before_gloo_terminates(self._last_words)
        self.send(m.Joining())

    def _last_words(self) -> None:
        """On the thread that is about to end the process. While it stays, the peers stay too."""
        time.sleep(_ARRIVALS_S)
        self._transport_broke = True
        self.send(m.Testified(self._testify(deep=True)))
        deadline = time.monotonic() + _VERDICT_S
        while not flag.attempt_ended() and time.monotonic() < deadline:
            time.sleep(_KNOCK_S)
        if flag.attempt_ended():
            os._exit(128 + signal.SIGABRT)

    def _script_ended(self, error: BaseException | None, status: int | None) -> None:
        self._interrupter.off = True
        now = time.monotonic()
        raised = None if error is None else errors.describe(error, now)
        self._end = Testimony(raised=raised, ended_at=now, status=status)
        # Peers may go on after a success, and need to know which collectives this rank was in.
        self.send(m.Testified(self._testify(deep=not status and notes.began_group)))

    def _testify(self, deep: bool = False) -> Testimony:
        end = self._end
        collectives = notes.collectives
        if notes.began_group:
            collectives += sys.modules["regroup.comm.groups"].count_collectives()
        return Testimony(
            own=self._own,
            raised=end.raised if end.ended_at else self._in_flight(),
            ended_at=end.ended_at,
            status=end.status,
            left_at=notes.left_at,
            aborted=notes.aborted,
            collectives=collectives,
            waiting=end.ended_at is None and self._lookout.is_waiting(),
            transport_broke=self._transport_broke,
            scene=self._scene() if deep else None,
        )

    def _scene(self) -> Scene | None:
        try:
            return self._lookout.scene()
        except Exception as error:
            self._complain(error)
            return None

    def _glance(self) -> None:
        try:
            for news in self._lookout.glance():
                self.send(news)
        except Exception as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        """A torch that we do not know may cost evidence, but never the probe or the rank."""
        if not self._complained:
            self._complained = True
            words = errors.summarise(error)
            print(f"regroup: cannot read what this rank waits in ({words})", file=sys.stderr)

    def _in_flight(self) -> Raised | None:
        found: Any = sys._current_exceptions().get(self._main)
        error = found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.
        return None if error is None else errors.describe(error, time.monotonic())

    def _run(self) -> None:
        linux.set_name("regroup-probe")
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _UNBLOCKED)
        self._thread = threading.get_native_id()
        self._born.set()
        poll = select.poll()
        poll.register(self._agent, select.POLLIN)
        while True:
            busy = self._interrupter.pending is not None or self._aborted_at is not None
            if poll.poll(
                1000 * (_KNOCK_S if busy else max(self._lookout.due - time.monotonic(), 0))
            ):
                taken = self._agent.take()
                if taken is None:
                    return
                self._obey(taken[0])
            elif busy:
                self._insist()
            else:
                self._glance()

    def _obey(self, order: m.ToProbe) -> None:
        match order:
            case m.Ask():
                if order.deep:
                    self.send(m.Answering())
                self.send(m.Testified(self._testify(order.deep)))
            case m.Abort():
                self._abort(order.reason)
            case m.Raise():
                self._interrupter.request(InjectedFault("raised by --inject"))
            case m.Hang():
                self._interrupter.hang = True
                self._interrupter.knock()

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


def _catch_crashes() -> int:
    """Have a fatal signal write the Python stack to a file that the agent reads."""
    dumps = os.memfd_create("regroup-stacks")
    faulthandler.enable(dumps)
    faulthandler.register(DUMP_STACKS, dumps)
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
