"""The agent: it gathers events, asks core, and carries out what core says."""

import contextlib
import hashlib
import os
import resource
import signal
import socket
import termios
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from regroup.agent import ports
from regroup.agent.clock import Clock
from regroup.agent.link import Echo, Link
from regroup.agent.output import Output
from regroup.agent.queries import Queries
from regroup.agent.snapshots import Snapshots
from regroup.agent.stores import Stores
from regroup.agent.switchboard import Switchboard
from regroup.agent.template import Template
from regroup.agent.workers import Workers
from regroup.core import linkage as k
from regroup.core import membership, node, presence, seal
from regroup.core import messages as m
from regroup.core import node_state as n
from regroup.core import presence_state as s
from regroup.core import protocol as p
from regroup.core.spec import JobSpec, rank_environment
from regroup.process import channel, linux, tree
from regroup.process.signals import SignalPipe

_EXIT_S = 3.0  # For the template and standbys. A rank's unkillable process was waited for already.


class Listeners(NamedTuple):
    store: socket.socket  # The first attempt's.
    engine: socket.socket | None
    peers: socket.socket | None


def run(spec: JobSpec, notices: Sequence[str]) -> int:
    """Run the job and return its exit status. A Refusal comes before anything has started."""
    with contextlib.ExitStack() as stack:
        engine = ports.engine_listener(spec.cluster)
        peers = None if spec.cluster.alone else ports.listen(spec)
        listeners = Listeners(ports.listen(spec, spec.master_port), engine, peers)
        signals = _catch_signals(spec)
        output = Output(spec)
        stack.callback(output.close)
        stack.enter_context(_terminal_kept())
        for notice in notices:
            output.say(notice)
        linux.become_subreaper()
        agent = Agent(spec, output, signals, listeners)
        stack.callback(agent.close)
        return agent.run()


class Agent:
    def __init__(
        self, spec: JobSpec, output: Output, signals: SignalPipe, listeners: Listeners
    ) -> None:
        self._spec = spec
        self._output = output
        self._signals = signals
        self._clock = Clock()
        self._events: deque[n.Event] = deque()
        self._news: deque[s.Event] = deque()
        self._status: int | None = None
        self._settling: p.Settle | None = None
        self._oom_kills = 0
        member = _member(spec, listeners)
        self._node = node.new_node(spec, member.host)
        self._presence = presence.new_presence(spec, member, self._clock.now())
        self._board = board = Switchboard()
        board.watch(signals, self._take_signals)
        address = channel.new_address()
        listener = channel.listen(address)
        post, hear = self._events.append, self._news.append
        self._template = template = Template(spec, address, board, post)
        self._queries = Queries(
            spec, board, lambda: output.story, lambda: self._node.place.world_size, post
        )
        self._workers = Workers(listener, template, board, post, self._queries.take)
        self._stores = Stores(spec, listeners.store, template, board, self._store_lost)
        self._snapshots = Snapshots(
            listeners.peers,
            template,
            board,
            self._tell_rank,
            output.say,
            lambda: post(n.Broke(self._node.attempt)),
            output.note_stranger,
        )
        alone = spec.cluster.alone
        self._link = (
            Echo(spec.master_addr, hear) if alone else Link(listeners.engine, template, board, hear)
        )
        hear(s.Offer(self._stores.next_port))
        if output.folders.temporary:
            template.order(m.RemoveAtEnd(os.fsencode(output.folders.root)))
        # Only now, so that workers inherit the user's limit.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def run(self) -> int:
        while self._status is None:
            deadline = min(node.deadline(self._node), presence.deadline(self._presence))
            for handle in self._board.wait(self._clock.sleep_until(deadline)):
                handle()
            self._events.append(n.Tick())
            self._news.append(s.Tick())
            while (self._events or self._news) and self._status is None:
                if self._events:
                    self._take_event(self._events.popleft())
                else:
                    self._take_news(self._news.popleft())
                if self._settling and not self._snapshots.writing:
                    settle, self._settling = self._settling, None
                    self._news.append(s.Tell(p.Settled(settle.attempt, settle.save)))
        return self._status

    def close(self) -> None:
        for plan in self._node.plans:
            if not plan.fired:
                self._output.say(f"--inject {plan.fault.kind} did not fire: the job ended first")
        tree.kill_all(_EXIT_S)

    # The node's presence in the job.

    def _take_news(self, news: s.Event) -> None:
        if isinstance(news, k.Ignored):
            self._output.note_stranger()
        elif isinstance(news, k.Renewed):
            self._workers.hold(news.at + presence.HOLD * self._spec.cluster.node_timeout_s)
        self._presence, actions = presence.decide(self._presence, news, self._clock.now())
        for action in actions:
            match action:
                case s.Show():
                    self._output.note(action.decision, action.history)
                case s.Obey():
                    self._obey(action.decision)
                case s.StandBy():
                    self._output.say("this node waits as a spare", once=True)
                    self._events.append(n.Spare())
                case s.Evict():
                    self._events.append(n.Evicted())
                case s.Say():
                    self._output.say(action.text)
                case s.Exit():
                    self._status = action.status
                case _:
                    self._link.send(action)

    def _obey(self, decision: p.Decision) -> None:
        name, cluster = self._presence.name, self._spec.cluster
        match decision:
            case p.Admitted() if decision.member.name == name:
                key = seal.job_key(cluster.secret, cluster.job_id, self._presence.nonce)
                self._snapshots.identify(name, key)
            case p.StartAttempt(attempt=attempt, seats=seats, store_port=port):
                index = membership.index_of(seats, name)
                self._snapshots.begin(decision, index)
                if index is not None:
                    self._events.append(membership.place(seats, index, attempt, port))
            case p.Dropped():
                self._snapshots.note_dropped(decision.member.name)
            case _:
                self._events.append(decision)

    # Its ranks.

    def _take_event(self, event: n.Event) -> None:
        self._note_for_snapshots(event)
        self._node, actions = node.decide(self._node, event, self._clock.now())
        for action in actions:
            self._carry_out(action)

    def _note_for_snapshots(self, event: n.Event) -> None:
        if isinstance(event, n.Signalled):
            if event.signum in node.WARNINGS:  # A scheduler's time is nearly up.
                self._snapshots.flush()
            elif event.signum == signal.SIGINT and self._settling:
                self._snapshots.abandon("Ctrl-C")
        elif isinstance(event, n.FromWorker) and isinstance(event.message, m.AboutState | m.Died):
            for local_rank, rank in enumerate(self._node.ranks):
                if rank.worker != event.worker or rank.swept or self._node.evicted:
                    continue
                if isinstance(event.message, m.AboutState):
                    self._snapshots.hear(local_rank, event.message)
                elif not rank.parked:
                    self._snapshots.rank_died(local_rank)

    def _tell_rank(self, local_rank: int, message: m.ToProbe) -> None:
        self._workers.tell_probes(self._node.ranks[local_rank].worker, message)

    def _store_lost(self) -> None:
        words = "the process that held the store was killed"
        self._events.append(n.Broke(self._node.attempt, words))

    def _carry_out(self, action: n.Action) -> None:
        match action:
            case n.Fork():
                self._workers.fork(action.worker)
            case n.ForkStore():
                self._stores.prepare()
            case n.OpenAttempt():
                if action.place.node_rank == 0:
                    self._stores.open()
                    self._news.append(s.Offer(self._stores.next_port))
                self._oom_kills = linux.oom_kills()
                self._output.open_attempt(action.place)
            case n.CloseStore():
                self._stores.close()
            case n.StartWorker():
                self._start_worker(action)
            case n.TellKeeper():
                self._workers.tell_keeper(action.worker, action.message)
            case n.TellProbes():
                self._workers.tell_probes(action.worker, action.message)
            case n.Examine():
                self._workers.examine(action.worker, action.wake)
            case n.ReadExaminations():
                self._events.append(self._workers.read_examinations())
            case n.AnswerUser():
                self._queries.answer(action.ranks)
            case n.GiveUp():
                self._workers.give_up(action.worker)
            case n.TellJob(fact=p.Cleared() as cleared):
                self._news.append(s.Tell(replace(cleared, wholes=self._snapshots.report())))
            case n.TellJob():
                self._news.append(s.Tell(action.fact))
            case n.Announce():
                self._news.append(s.Available())
            case n.FinishSettling():
                self._settling = action.settle
                if action.settle.save and self._node.place.node_rank == 0:
                    self._snapshots.flush()
            case n.Say():
                self._output.say(action.text, once=action.once)

    def _start_worker(self, action: n.StartWorker) -> None:
        spec, files = self._spec, self._output.rank_files[action.local_rank]
        run_id = self._output.story.run_id
        variables = rank_environment(spec, run_id, self._node.place, action.local_rank)
        variables["TORCHELASTIC_ERROR_FILE"] = files.error
        start = m.Start(
            action.local_rank,
            {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            os.fsencode(files.stdout),
            os.fsencode(files.stderr),
            action.cold,
            spec.cpus[action.local_rank] if spec.cpus else (),
        )
        order = m.Resume(start) if action.in_place else start
        self._workers.start(action.worker, order, files.error, self._oom_kills)

    def _take_signals(self) -> None:
        for signum in self._signals.take():
            if signum == signal.SIGCHLD:
                tree.reap()
            elif signum == signal.SIGTSTP:
                self._workers.pause(True)
                os.kill(os.getpid(), signal.SIGSTOP)
                self._workers.pause(False)
            else:
                self._events.append(n.Signalled(signum))


def _member(spec: JobSpec, listeners: Listeners) -> membership.Member:
    host, cluster = socket.gethostname(), spec.cluster
    arguments = hashlib.sha256(ascii(spec.command[1:]).encode()).hexdigest()[:16]
    return membership.Member(
        f"{os.getpid()}-{os.urandom(6).hex()}",
        host,
        os.getpid(),
        spec.nproc,
        peer_port=listeners.peers.getsockname()[1] if listeners.peers else 0,
        node_rank=cluster.node_rank,
        hosts_engine=listeners.engine is not None,
        terms=spec.terms,
        arguments="" if cluster.any_arguments or cluster.static else arguments,
    )


def _catch_signals(spec: JobSpec) -> SignalPipe:
    wanted = {*spec.stop_signals, *node.WARNINGS, signal.SIGCHLD, signal.SIGTSTP}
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
