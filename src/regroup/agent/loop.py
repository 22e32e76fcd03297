"""The agent: it gathers events, asks core, and carries out what core says."""

import contextlib
import math
import os
import resource
import signal
import socket
import termios
import time
from collections import deque
from collections.abc import Iterator, Sequence

from regroup.agent import stores
from regroup.agent.output import Output
from regroup.agent.queries import Queries
from regroup.agent.snapshots import Snapshots
from regroup.agent.switchboard import Switchboard
from regroup.agent.template import Template
from regroup.agent.workers import Workers
from regroup.cluster.engine import MemoryEngine
from regroup.cluster.link import Link
from regroup.core import in_place, job, ledger, node
from regroup.core import messages as m
from regroup.core import node_state as n
from regroup.core import protocol as p
from regroup.core.spec import JobSpec, rank_environment
from regroup.process import channel, linux, tree
from regroup.process.signals import SignalPipe

_EXIT_S = 3.0  # For the template and standbys. A rank's unkillable process was waited for already.
_LAST_WRITE_S = 1800.0
_LOOK_S = 1.0  # The longest sleep while a deadline runs, so that a suspension can be told from it.


def run(spec: JobSpec, notices: Sequence[str]) -> int:
    """Run the job and return its exit status. A Refusal comes before anything has started."""
    with contextlib.ExitStack() as stack:
        first_listener = stack.enter_context(stores.bind(spec, spec.master_port))
        signals = _catch_signals(spec)
        output = Output(spec)
        stack.callback(output.close)
        stack.enter_context(_terminal_kept())
        for notice in notices:
            output.say(notice)
        linux.become_subreaper()
        agent = Agent(spec, output, signals, first_listener)
        stack.callback(agent.close)
        return agent.run()


class Agent:
    def __init__(
        self, spec: JobSpec, output: Output, signals: SignalPipe, first_listener: socket.socket
    ) -> None:
        self._spec = spec
        self._output = output
        self._signals = signals
        self._events: deque[n.Event] = deque()
        self._suspended_s = 0.0
        self._status: int | None = None
        self._port = self._oom_kills = 0
        host = socket.gethostname()
        self._node = node.new_node(spec, host)
        self._job = job.Job(spec, frozenset({host}))
        self._link = Link(MemoryEngine(), host)
        self._board = board = Switchboard()
        board.watch(signals, self._take_signals)
        address = channel.new_address()
        listener = channel.listen(address)
        post = self._events.append
        self._template = Template(spec, address, board, post)
        self._queries = Queries(spec, board, lambda: output.story, post)
        self._workers = Workers(listener, self._template, board, post, self._queries.take)
        self._stores = stores.Stores(
            spec, first_listener, self._template, board, lambda: post(n.StoreLost())
        )
        self._snapshots = Snapshots(spec.nproc, self._template, board, self._tell_rank, output.say)
        if output.folders.temporary:
            self._template.order(m.RemoveAtEnd(os.fsencode(output.folders.root)))
        # Only now, so that workers inherit the user's limit.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def run(self) -> int:
        while self._status is None:
            self._wait()
            self._events.append(n.Tick())
            while self._events and self._status is None:
                event = self._events.popleft()
                self._note_for_snapshots(event)
                self._node, actions = node.decide(self._node, event, self._now())
                for action in actions:
                    self._carry_out(action)
                self._lead()
                for decision in self._link.decisions():
                    self._obey(decision)
        self._save_last_snapshot()
        return self._status

    def close(self) -> None:
        for plan in self._node.plans:
            if not plan.fired:
                self._output.say(f"--inject {plan.fault.kind} did not fire: the job ended first")
        tree.kill_all(_EXIT_S)

    def _now(self) -> float:
        """Time during which the job was suspended does not count towards any deadline."""
        return time.monotonic() - self._suspended_s

    def _wait(self) -> None:
        now = self._now()
        timeout_s = max(min(node.deadline(self._node), self._job.deadline) - now, 0)
        timeout_s = timeout_s if timeout_s == math.inf else min(timeout_s, _LOOK_S)
        ready = self._board.wait(timeout_s)
        overslept_s = self._now() - now - timeout_s
        if overslept_s > _LOOK_S:
            self._suspended_s += overslept_s
        for handle in ready:
            handle()

    def _note_for_snapshots(self, event: n.Event) -> None:
        if isinstance(event, p.StartAttempt):
            self._snapshots.note(ledger.NewAttempt())
        elif isinstance(event, n.FromWorker) and isinstance(event.message, m.AboutState | m.Died):
            for number, rank in enumerate(self._node.ranks):
                if rank.worker == event.worker and isinstance(event.message, m.AboutState):
                    self._snapshots.hear(number, event.message)
                elif rank.worker == event.worker:
                    self._snapshots.note(ledger.Gone(number))

    def _tell_rank(self, rank: int, message: m.ToProbe) -> None:
        self._workers.tell_probes(self._node.ranks[rank].worker, message)

    def _save_last_snapshot(self) -> None:
        self._snapshots.note(ledger.Flush())
        self._events.clear()
        deadline = time.monotonic() + _LAST_WRITE_S
        while self._snapshots.writing:
            for handle in self._board.wait(_LOOK_S):
                handle()
            if n.Signalled(signal.SIGINT) in self._events or time.monotonic() > deadline:
                self._output.say("gave up on the last checkpoint; the older ones are kept")
                return

    def _lead(self) -> None:
        steps = [job.tick(self._job, self._now())]
        for name, fact in self._link.facts(self._job.nodes):
            steps.append(job.decide(steps[-1][0], name, fact, self._now()))
        self._job = steps[-1][0]
        for _, decisions in steps:
            for decision in decisions:
                self._link.publish(decision)

    def _obey(self, decision: p.Decision) -> None:
        self._output.note(decision, in_place.next_rung(self._node))
        self._events.append(decision)
        if isinstance(decision, p.Finish):
            self._status = decision.status

    def _carry_out(self, action: n.Action) -> None:
        match action:
            case n.Fork():
                self._workers.fork(action.worker)
            case n.ForkStore():
                self._stores.prepare()
            case n.OpenAttempt():
                self._port, self._oom_kills = self._stores.open(), linux.oom_kills()
                self._output.open_attempt(action.attempt)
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
            case n.TellJob():
                self._link.tell(action.fact)
            case n.Say():
                self._output.say(action.text, once=action.once)

    def _start_worker(self, action: n.StartWorker) -> None:
        spec, files = self._spec, self._output.rank_files[action.rank]
        variables = rank_environment(spec, action.rank, self._node.attempt, self._port)
        variables["TORCHELASTIC_ERROR_FILE"] = files.error
        start = m.Start(
            action.rank,
            {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            os.fsencode(files.stdout),
            os.fsencode(files.stderr),
            action.cold,
            spec.cpus[action.rank] if spec.cpus else (),
        )
        order = m.Resume(start) if action.in_place else start
        self._workers.start(action.worker, order, files.error, self._oom_kills)

    def _take_signals(self) -> None:
        for signum in self._signals.take():
            if signum == signal.SIGCHLD:
                tree.reap()
            elif signum == signal.SIGTSTP:
                self._suspend()
            else:
                self._events.append(n.Signalled(signum))

    def _suspend(self) -> None:
        since = time.monotonic()
        self._workers.pause(True)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._workers.pause(False)
        self._suspended_s += time.monotonic() - since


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
