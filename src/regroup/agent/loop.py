"""The agent: it gathers events, asks core, and carries out what core says."""

import contextlib
import hashlib
import os
import signal
import socket
import termios
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from regroup.agent import ports
from regroup.agent.clock import Clock
from regroup.agent.event_loop import EventLoop
from regroup.agent.output import Output
from regroup.agent.ports import Listeners
from regroup.agent.ranks import Ranks
from regroup.agent.rendezvous import Client, Echo
from regroup.core import config
from regroup.core.job import assigning
from regroup.core.member import membership
from regroup.core.member import state as s
from regroup.core.node import injection, ranks
from regroup.core.node import state as n
from regroup.core.spec import WARNINGS, JobSpec
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k
from regroup.core.wire import signing
from regroup.process import linux, tree
from regroup.process.signals import SignalPipe


def run(spec: JobSpec, notices: Sequence[str]) -> int:
    """Run the job and return its exit status. A Refusal comes before anything has started."""
    with contextlib.ExitStack() as stack:
        listeners = ports.open_all(spec)
        serve_metrics = _metrics(*spec.metrics) if spec.metrics else None
        signals = _catch_signals(spec)
        output = Output(spec)
        stack.callback(output.close)
        stack.enter_context(_terminal_kept())
        for notice in notices:
            output.say(notice)
        linux.become_subreaper()
        agent = Agent(spec, output, signals, listeners)
        stack.callback(agent.close)
        if serve_metrics:
            serve_metrics(output, agent.ranks)
        return agent.run()


class Agent:
    def __init__(
        self, spec: JobSpec, output: Output, signals: SignalPipe, listeners: Listeners
    ) -> None:
        self._spec = spec
        self._output = output
        self._signals = signals
        self._clock = Clock()
        self._news: deque[s.Event] = deque()
        self._status: int | None = None
        self._membership = s.new_membership(spec, _member(spec, listeners), self._clock.now())
        self._board = board = EventLoop()
        board.watch(signals, self._take_signals)
        hear = self._news.append
        self.ranks = Ranks(spec, listeners, board, self._clock, output, hear)
        template = self.ranks.template
        link = Client(listeners.backend, template, board, hear)
        self._link = Echo(spec.master_addr, hear) if spec.cluster.alone else link
        if output.folders.temporary:
            template.order(m.RemoveAtEnd(os.fsencode(output.folders.root)))
        linux.allow_all_descriptors()  # Only now, so that workers inherit the user's limit.

    def run(self) -> int:
        while self._status is None:
            deadline = min(ranks.deadline(self.ranks.node), membership.deadline(self._membership))
            for handle in self._board.wait(self._clock.sleep_until(deadline)):
                handle()
            self.ranks.post(n.Tick())
            self.ranks.work()
            self._news.append(s.Tick())
            while self._news and self._status is None:
                self._take(self._news.popleft())
                self.ranks.work()
        return self._status

    def close(self) -> None:
        for line in injection.unfired(self.ranks.node):
            self._output.say(line)
        tree.kill_all(config.EXIT_S)

    def _take(self, news: s.Event) -> None:
        cluster = self._spec.cluster
        if isinstance(news, k.Renewed):
            self.ranks.hold(news.at + config.FENCE * cluster.node_timeout_s)
            self.ranks.snapshots.check_peers()
        self._membership, actions = membership.decide(self._membership, news, self._clock.now())
        name = self._membership.name
        if self._membership.welcomed or self._membership.end:
            self._output.keep(self._membership.report)
        for action in actions:
            match action:
                case s.Show():
                    self._output.show(action.decision)
                case s.Obey(decision=p.Admitted()):
                    key = signing.job_key(cluster.secret, cluster.job_id, self._membership.nonce)
                    self.ranks.snapshots.identify(name, key)
                case s.Obey():
                    self.ranks.obey(action.decision, name)
                case s.Spare():
                    self._output.say("this node waits as a spare", once=True)
                    self.ranks.post(n.Spare())
                case s.Evict():
                    self.ranks.post(n.Evicted())
                case s.Say():
                    self._output.say(action.text)
                case s.Exit():
                    self._status = action.status
                case _:
                    self._link.send(action)

    def _take_signals(self) -> None:
        for signum in self._signals.take():
            if signum == signal.SIGCHLD:
                tree.reap()
            elif signum == signal.SIGTSTP:
                self.ranks.workers.pause(True)
                os.kill(os.getpid(), signal.SIGSTOP)
                self.ranks.workers.pause(False)
            else:
                self.ranks.post(n.Signalled(signum))


def _metrics(host: str, port: int) -> Callable[[Output, Ranks], None]:
    """Takes the port now. The result begins to serve."""
    from regroup.report.metrics import Metrics, Reading  # It needs the extra.

    metrics = Metrics(host, port)

    def serve(output: Output, ranks: Ranks) -> None:
        metrics.read = lambda: Reading(output.report, ranks.node.waited_s, ranks.snapshots.latest)

    return serve


def _member(spec: JobSpec, listeners: Listeners) -> assigning.Member:
    host, cluster = socket.gethostname(), spec.cluster
    arguments = hashlib.sha256(ascii(spec.command[1:]).encode()).hexdigest()[:16]
    return assigning.Member(
        f"{os.getpid()}-{os.urandom(6).hex()}",
        host,
        os.getpid(),
        spec.nproc,
        peer_port=listeners.peers.getsockname()[1] if listeners.peers else 0,
        node_rank=cluster.node_rank,
        hosts_backend=listeners.backend is not None,
        terms=spec.terms,
        arguments="" if cluster.any_arguments or cluster.static else arguments,
    )


def _catch_signals(spec: JobSpec) -> SignalPipe:
    wanted = {*spec.stop_signals, *WARNINGS, signal.SIGCHLD, signal.SIGTSTP}
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # nohup
        wanted.discard(signal.SIGHUP)
    if signal.SIGINT not in wanted:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return SignalPipe(wanted)


@contextlib.contextmanager
def _terminal_kept() -> Iterator[None]:
    """A rank that is killed at a debugger's prompt leaves the terminal without its echo."""
    modes = None
    with contextlib.suppress(termios.error, OSError):
        if os.tcgetpgrp(0) == os.getpgrp():
            modes = termios.tcgetattr(0)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error, OSError):
            if modes and os.tcgetpgrp(0) == os.getpgrp():
                termios.tcsetattr(0, termios.TCSANOW, modes)
