"""Thousands of real `Launcher`s in one process, on a virtual clock, with a model of the back end.

The first one leads and has rank 0. All that it is told is put on a tape, as it would arrive.
"""

import contextlib
import functools
import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from msgspec.structs import replace

from benchmarks import simulated_ranks
from benchmarks.harness import BenchmarkError
from benchmarks.simulated_ranks import CULPRIT, SNAPSHOT_S, Rank
from benchmarks.tape import KEY, Tape
from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.job import abridging
from regroup.core.job.assigning import Member
from regroup.core.launcher import Launcher, new_parts
from regroup.core.member import following
from regroup.core.member import state as member_state
from regroup.core.report import Report
from regroup.core.snapshot import placement
from regroup.core.spec import ClusterSpec, JobSpec
from regroup.core.wire import messages as m
from regroup.core.wire import rendezvous as r
from regroup.rendezvous import records

HOP_S = 0.001
ARRIVALS_S = 10.0  # Nodes come evenly over this time, in a random order.
NODES_A_SPARE = 16
HEALTHY_S = 2 * SNAPSHOT_S
PHASES = ("forming", "first steps", "healthy", "failure", "loss", "hang")


class Node:
    """Does for its launcher what the agent does."""

    def __init__(self, job: "SimulatedJob", number: int) -> None:
        draw = job.draw.randrange
        pid = draw(1000, 4_000_000)
        member = Member(
            f"{pid}-{draw(1 << 48):012x}",
            f"node-{number:04}",
            pid,
            job.spec.nproc,
            f"10.0.{number // 250}.{number % 250}",
            draw(32768, 61000),
            terms=job.spec.terms,
            arguments="0123456789abcdef",
            transfer_port=draw(32768, 61000),
        )
        parts = new_parts(job.spec, member, job.now)
        parts = replace(parts, membership=replace(parts.membership, report=job.first_report))
        self.job, self.name, self.address = job, member.name, member.address
        self.launcher, self.tape = Launcher(parts), None if number else job.tape
        self.ranks: dict[int, Rank] = {}
        self.alive, self.wake_at = True, math.inf
        if self.tape:
            self.tape.begin(parts)
        self.later(e.StoreBound(29500), m.Loaded())

    def later(self, *events: Any) -> None:
        self.job.at(self.job.now + HOP_S, self.handle, *events)

    def tell(self, worker: int, messages: list[Any]) -> None:
        if messages:
            self.later(*(e.FromWorker(worker, message) for message in messages))

    def handle(self, *events: Any) -> None:
        for event in events if self.alive else ():
            actions = self.launcher.handle(event, self.job.now)
            if self.tape:
                self.tape.add(self.job.phase, self.job.now, event, len(actions))
            for action in actions:
                self._carry_out(action)
        if (wake_at := max(self.launcher.deadline, self.job.now)) < self.wake_at:
            self.wake_at = wake_at
            self.job.at(wake_at, self._wake, wake_at)

    def _wake(self, wake_at: float) -> None:
        if wake_at == self.wake_at and self.alive:
            self.wake_at = math.inf
            self.handle(*[e.Tick()] * (self.launcher.deadline <= self.job.now))

    def _carry_out(self, action: a.Action) -> None:
        job, now = self.job, self.job.now
        match action:
            case a.TellProbes(worker, m.Granted() as granted) | a.GiveBuffers(worker, granted):
                if rank := self.ranks.get(worker):
                    self.tell(worker, rank.granted(granted, now))
            case a.TellKeeper(message=m.Ping()):
                self.tell(action.worker, [m.Pong()])
            case a.SendToPeer() | a.SendToMember():
                job.nodes[action.node].later(action.message)
            case a.TellProbes(worker, m.Ask() as ask) if worker in self.ranks:
                self.tell(worker, self.ranks[worker].asked(ask.deep, now))
            case a.TellProbes(worker, m.Abort()) if worker in self.ranks:
                self.tell(worker, self.ranks.pop(worker).dies(now))
            case a.Fork():
                self.tell(action.worker, [m.Forked(1000 + action.worker)])
            case a.StartWorker(worker=worker):
                self.ranks[worker] = Rank(worker, self.launcher.node.place, action.local_rank)
                self.tell(worker, self.ranks[worker].start())
            case a.Template(do="ping"):
                self.later(m.Pong())
            case a.CheckHealth():
                self.later(e.HealthChecked())
            case a.Transfer():
                self.later(e.Transferred(action.number))
            case a.Watch(node=node):
                self.later(e.WatchChanged(node, "open" if job.nodes[node].alive else "refused"))
            case a.Exit():
                raise BenchmarkError(f"a simulated launcher exits with status {action.status}")
            case _ if isinstance(action, r.ToClient):
                job.serve(self, action)


class SimulatedJob:
    """`counts` has, by phase and kind, what has passed through the back end."""

    def __init__(self, size: int, nproc: int, tape: Tape | None = None) -> None:
        cluster = ClusterSpec("etcd", (("etcd", 2379),), "id", size, size)
        limits = {"max_restarts": 9, "hang_timeout_s": simulated_ranks.HANG_TIMEOUT_S}
        self.spec = JobSpec("id", ("train.py",), nproc=nproc, cluster=cluster, **limits)
        self.size, self.tape, self.draw = size, tape, random.Random(0)
        self.now, self.phase = 1.0, PHASES[0]
        self.first_report = Report(run_id="id")
        self.nodes: dict[str, Node] = {}
        self.counts = {phase: Counter[str]() for phase in PHASES}
        self._log: list[tuple[r.Entry, int]] = []
        self._readers: list[Node] = []
        self._timers: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    @property
    def first(self) -> Node:
        return next(iter(self.nodes.values()))

    def run(self) -> None:
        with _shared_results():
            self._form()
            self.phase = "first steps"  # The first node tells the log that training has begun.
            self._train()
            self.phase = "healthy"
            for _ in range(int(HEALTHY_S / SNAPSHOT_S)):
                self._train()
            self._restart("failure", self._fail, ("exception", CULPRIT))
            self._restart("loss", self._lose, ("node-lost", None))
            self._restart("hang", self._hang, ("hang", CULPRIT))

    def at(self, moment: float, work: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._timers, (moment, next(self._order), work, arguments))

    def serve(self, node: Node, order: r.ToClient) -> None:
        counts = self.counts[self.phase]
        match order:
            case r.Join():
                node.later(r.Connected("0" * 32, not self._readers, node.address))
                self._readers.append(node)
                for entry, size in self._log:
                    self._pass_on(entry, size, [node])
            case r.Renew():
                counts["leases"] += 1
                node.later(r.Renewed(order.node, self.now))
            case r.Check():
                counts["leases"] += len(order.nodes)
                absent = tuple(name for name in order.nodes if not self.nodes[name].alive)
                node.later(r.Checked(absent, self.now))
            case r.Post():
                told = records.Told(order.node, order.number, self.now, order.fact)
                size = len(records.pack(KEY, "", told))
                counts.update(writes=1, written=size, reads=1, read=size)
                self.first.later(r.Heard(order.term, order.node, order.fact))
            case r.Publish():
                size = len(records.pack(KEY, "", records.StoredEntry(order.decisions, self.now)))
                counts.update(writes=1, written=size, entries=1, logged=size)
                self._log.append((r.Entry(len(self._log), order.decisions, self.now), size))
                self._pass_on(*self._log[-1], self._readers)

    def summary_size(self) -> int:
        membership = self.first.launcher.membership
        short = abridging.abridged_summary(membership.job, membership.report)
        return len(records.pack(KEY, "", r.Summary(len(self._log), *short)))

    def _pass_on(self, entry: r.Entry, size: int, readers: list[Node]) -> None:
        self.counts[self.phase].update(reads=len(readers), read=size * len(readers))
        for node in readers:
            node.later(entry)

    def _wait(self, seconds: float) -> None:
        until = self.now + seconds
        while self._timers and self._timers[0][0] <= until:
            self.now, _, work, arguments = heapq.heappop(self._timers)
            work(*arguments)
        self.now = until

    def _ranks(self) -> Iterator[tuple[Node, Rank]]:
        living = (node for node in self.nodes.values() if node.alive)
        return ((node, rank) for node in living for rank in node.ranks.values())

    def _await_training(self, attempt: int) -> None:
        """Until every rank has its state, and a buffer for its next snapshot."""
        for _ in range(60):
            self._wait(0.5)
            ready = sum(r.ready and r.place.attempt == attempt for _, r in self._ranks())
            if ready == self.size * self.spec.nproc:
                return
        raise BenchmarkError(f"{self.phase}: only {ready} ranks train in attempt {attempt}")

    def _add(self, number: int) -> None:
        node = Node(self, number)
        self.nodes[node.name] = node

    def _form(self) -> None:
        others = self.draw.sample(range(1, self.size), self.size - 1)
        for at, number in enumerate([0, *others]):
            self.at(self.now + ARRIVALS_S * at / self.size, self._add, number)
        self._wait(ARRIVALS_S)
        self._await_training(0)
        for spare in range(math.ceil(self.size / NODES_A_SPARE)):
            self._add(self.size + spare)
        self._wait(self.spec.cluster.node_timeout_s / 2 + 1)

    def _train(self) -> None:
        """Only the first node is told of each step, as the others pass none of that on."""
        until, steps = self.now + SNAPSHOT_S, int(SNAPSHOT_S)
        for _ in range(steps - 1):
            for rank in self.first.ranks.values():
                self.first.tell(rank.worker, rank.stepped(1, self.now))
            self._wait(1.0)
        for node, rank in self._ranks():
            stepped = rank.stepped(1 if node is self.first else steps, self.now)
            node.tell(rank.worker, stepped + rank.snapshot())
        self._await_training(self.first.launcher.node.attempt)
        self._wait(until - self.now)

    def _restart(self, phase: str, fault: Callable[[], None], cause: tuple[str, Any]) -> None:
        self.phase, attempt = phase, self.first.launcher.node.attempt
        fault()
        self._await_training(attempt + 1)
        incident = self.first.launcher.membership.report.incidents[-1]
        everyone = len(incident.ranks) + len(incident.victims) == self.size * self.spec.nproc
        steps = {rank.step for _, rank in self._ranks()}
        if (
            (incident.kind, incident.rank) != cause
            or not everyone
            or steps != {SNAPSHOT_S + HEALTHY_S}
        ):
            raise BenchmarkError(f"{phase}: {incident.summary!r}, and then steps {steps}")

    def _fail(self) -> None:
        node, rank = next(pair for pair in self._ranks() if pair[1].number == CULPRIT)
        node.tell(rank.worker, rank.raises(self.now))

    def _lose(self) -> None:
        node = list(self.nodes.values())[self.size // 2]
        node.alive = False
        self._readers.remove(node)
        self.first.later(e.WatchChanged(node.name, "ended"))

    def _hang(self) -> None:
        for node, rank in self._ranks():
            node.tell(rank.worker, rank.stalls())


@contextlib.contextmanager
def _shared_results() -> Iterator[None]:
    """What every launcher works out alike is worked out once, or they would not fit in memory.

    The first launcher always comes first. Its tape is played without this.
    """

    def once(function: Callable[..., Any], *keys: int) -> Callable[..., Any]:
        results: dict[tuple[int, ...], tuple[Any, Any]] = {}

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            key = tuple(id(arguments[at]) for at in keys)
            if key not in results:
                results[key] = function(*arguments), arguments  # Which keeps their ids taken.
            return results[key][0]

        return call

    with contextlib.ExitStack() as stack:
        for module, name, keys in (
            (abridging, "in_full", (0, 1)),
            (following, "apply", (1, 2)),
            (member_state, "record", (0, 1)),
            (placement, "replica_peers", (0,)),
            (placement, "holders", (0,)),
        ):
            stack.enter_context(mock.patch.object(module, name, once(getattr(module, name), *keys)))
        yield
