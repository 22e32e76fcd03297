"""The probe: a rank's link to its agent, with one thread that hears orders and sends news.

It hands each order to the part that carries it out: `aborter`, `orders`, `loops` or `pausing`.
"""

import _thread
import contextlib
import os
import queue
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple, NoReturn

import msgspec

from regroup import torch_compat
from regroup.core import config
from regroup.core.errors import Aborted, InjectedFault
from regroup.core.wire import messages as m
from regroup.core.wire.snapshots import Pause
from regroup.process import linux
from regroup.process.channel import Channel, connect
from regroup.process.signals import DUMP_STACKS
from regroup.torch_compat import flag
from regroup.torch_compat.notes import notes
from regroup.worker.launch import cold_exit, exits
from regroup.worker.monitor import progress
from regroup.worker.monitor.aborter import Aborter
from regroup.worker.monitor.diagnostics import Observer
from regroup.worker.monitor.interrupt import Interrupter
from regroup.worker.monitor.loops import Loops
from regroup.worker.monitor.orders import Order, Orders
from regroup.worker.monitor.pausing import Pausing

CONTACT = "REGROUP_CONTACT"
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


class Probe:
    def __init__(self, contact: Contact, warm: bool) -> None:
        global _probe
        self._pid = os.getpid()
        self._own = contact.pid == self._pid
        self.quiet = self._own and contact.console  # The verdict will show its traceback.
        self.interrupter = Interrupter()
        self.more_news: Callable[[], list[m.FromProbe]] = list
        self._main = threading.get_ident()
        self._agent = Channel(connect(contact.address), m.ToProbe)
        self._sending = threading.RLock()
        self._dumps = exits.catch_crashes()
        self._observer = Observer(self._own, self._main, self._dumps)
        self._aborter = Aborter(self.interrupter, self._main, self.send)
        self._orders = Orders()
        self._parked = self._has_ended = self._has_lost_news = False
        self.calls = 0  # Of restartable functions.
        self.owes_nan = False  # To `--inject diverged`.
        self.pausing = Pausing()
        self.loops = Loops()
        born: queue.SimpleQueue[int] = queue.SimpleQueue()
        # Not a `threading.Thread`: the script's `threading.enumerate()` should not change.
        _thread.start_new_thread(self._run, (born,))
        attached = m.Attached(contact.worker, self._pid, self._own, warm, born.get())
        self.send(attached, [flag.page().fd, self._dumps])
        notes.on_joining = self._joining
        notes.on_joined = lambda: self.send(m.Joined())
        notes.on_leaving = lambda error: self._observer.leaves_group(error)
        notes.on_abort = lambda: None if self._parked else self.send(self._observer.report())
        notes.supervised = True
        os.register_at_fork(after_in_child=lambda: setattr(notes, "supervised", False))
        exits.watch(self._script_ended, self.quiet)
        _probe = self

    def send(self, message: m.FromProbe, descriptors: Sequence[int] = ()) -> None:
        if os.getpid() == self._pid:  # A fork of the script's inherits the hooks.
            with self._sending:
                for news in progress.last_news() if isinstance(message, m.Reported) else ():
                    self._agent.send(news)
                self._agent.send(message, descriptors)

    # On the main thread.

    def await_abort(self) -> NoReturn:
        while True:
            time.sleep(config.FLAG_POLL_S)
            flag.check()

    @contextlib.contextmanager
    def inside(self, abort_timeout_s: float, caller: FrameType) -> Iterator[None]:
        """Around a restartable function, with all of its restarts."""
        interrupter = self.interrupter
        interrupter.base, interrupter.outer_error = caller, sys.exc_info()[1]
        self._observer.restartable = True
        self.send(m.Entered(self.calls, abort_timeout_s))
        self.calls += 1
        try:
            yield
            self._observer.restartable = self._observer.returned = False
        finally:
            self.send(m.Left())
            interrupter.base = interrupter.outer_error = None
            interrupter.off = False

    def await_peers(self) -> bool:
        """The function has returned. False if the attempt fails before it has on every rank."""
        if flag.abort_flag().is_set() and flag.attempt_ended():
            return False
        self._observer.returned = True
        self.send(self._observer.report())
        return self._orders.await_release()

    def await_verdict(self, error: BaseException) -> bool:
        """The function has raised. True if this process is to take part in the next attempt."""
        self._observer.function_failed(error)
        self.send(self._observer.report())
        return self._orders.await_abort()

    def park(self) -> m.Start | None:
        """Wait for the next attempt. None if there will be none for this process."""
        self._parked = True
        self.send(m.Parked())
        return self._orders.await_resume()

    @property
    def has_state(self) -> bool:
        return bool(self.loops)

    def _joining(self) -> None:
        from regroup.torch_compat import gloo, loaders, transfers

        transfers.install()
        loaders.install()
        gloo.before_terminate(self._last_words)
        self.send(m.Joining())

    def _script_ended(self, error: BaseException | None, status: int | None) -> None:
        if not status and (failure := self._finish_device_work()):
            self._observer.script_ended(failure, 1)
            self.send(self._observer.report())
            exits.fail()
            return
        self.interrupter.off = self._has_ended = True
        self._observer.script_ended(error, status)
        # Peers may go on after a success, and need to know which collectives this rank was in.
        self.send(self._observer.report(deep=not status and notes.began_group))

    def _finish_device_work(self) -> BaseException | None:
        """A script can end ahead of its collectives. Until they are done, they can hang or fail."""
        try:
            if notes.hooked and torch_compat.device_groups.live():
                torch_compat.cuda.drain()
        except (Aborted, KeyboardInterrupt, RuntimeError) as error:
            self.interrupter.off = True
            return error
        return None

    # On a thread of Gloo's that is about to end the process.

    def _last_words(self) -> None:
        """While this thread stays, the peers stay in their collective, and can be asked."""
        time.sleep(config.ARRIVALS_S)
        self._observer.transport_broke = True
        self.send(self._observer.report(deep=True))
        deadline = time.monotonic() + config.VERDICT_S
        while not flag.attempt_ended() and time.monotonic() < deadline:
            time.sleep(config.FLAG_POLL_S)

    # On the probe's own thread.

    def _run(self, born: queue.SimpleQueue[int]) -> None:
        linux.set_name("regroup-probe")
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _UNBLOCKED)
        born.put(threading.get_native_id())
        try:
            self._answer()
        except Exception as error:
            if self._has_ended:
                return  # Python starts no thread while it shuts down, and exit handlers may run.
            # Without this thread the rank would wait for ever for a snapshot's grant, and an
            # abort that is half done may not have marked the tensors that it spoils.
            _show("regroup itself has failed in this rank, and ends it", error)
            os._exit(1)

    def _answer(self) -> None:
        poll = select.poll()
        poll.register(self._agent, select.POLLIN)
        while True:
            busy = self._aborter.is_busy
            sleep_s = (
                config.FLAG_POLL_S
                if busy
                else max(self._observer.stall_sampler.due - time.monotonic(), 0)
            )
            if poll.poll(1000 * sleep_s):
                taken = self._agent.take()
                if taken is None:
                    return
                self._obey(taken[0])
            elif busy:
                self._aborter.insist(self._observer.stall_sampler)
            else:
                self._send_news()

    def _send_news(self) -> None:
        for source in (self._observer.sample, progress.news, self.more_news):
            self._send_from(source)

    def _send_from(self, source: Callable[[], Sequence[m.FromProbe]]) -> None:
        """The rank trains as well without it."""
        try:
            for news in source():
                self.send(news)
        except Exception as error:
            if not self._has_lost_news:
                self._has_lost_news = True
                _show("cannot tell the launcher how this rank is doing; it trains on", error)

    def _obey(self, order: m.ToProbe) -> None:
        match order:
            case m.Ask():
                if order.deep:
                    self.send(m.Answering())
                # `regroup status` asks a healthy rank too. A silent one is examined from outside.
                self._send_from(lambda: [self._observer.report(order.deep)])
            case m.Abort():
                self._aborter.abort(order)
            case m.Raise():
                self.interrupter.request(InjectedFault("raised by --inject"))
            case m.Hang():
                self.interrupter.hang = True
                self.interrupter.knock()
            case m.Granted(answer=Pause() as pause):
                if answer := self.pausing.hear(pause):
                    self.send(m.AboutState("", answer))
            case m.Diverge():
                self.owes_nan = True
            case m.Granted():
                self.loops.hear(order)
            case m.Resume():
                self._begin_anew()
        if isinstance(order, Order):
            self._orders.put(order)

    def _begin_anew(self) -> None:
        self._aborter.forget_attempt()
        self._observer = Observer(self._own, self._main, self._dumps)
        self._observer.restartable = True
        self.loops = Loops()
        self.owes_nan = False
        self.pausing = Pausing()
        notes.forget_attempt()
        progress.begin_attempt()
        flag.begin_attempt()
        self._parked = False


def _show(words: str, error: Exception) -> None:
    text = "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError):
        os.write(2, f"regroup: {words}:\n{text}".encode(errors="replace"))


_probe: Probe | None = None


def current() -> Probe | None:
    """This process's, if it is a rank under `regroup run`."""
    return _probe if notes.supervised else None


def attach_cold() -> None:
    """In a new interpreter, before its script."""
    with contextlib.suppress(OSError):  # The attempt may be over.
        Probe(msgspec.json.decode(os.environ.pop(CONTACT), type=Contact), warm=False)
        cold_exit.install()
