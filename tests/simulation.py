"""The node and job machines, wired together on a clock of our own, with imaginary workers."""

import math
from collections import deque

from regroup.core.diagnosis.evidence import Death, Diagnostics, Raised
from regroup.core.job import assigning, leader, state
from regroup.core.node import ranks
from regroup.core.node import state as n
from regroup.core.report import Report, record
from regroup.core.spec import JobSpec
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p


class Simulation:
    def __init__(self, **spec):
        self.spec = JobSpec("id", ("train.py",), **{"nproc": 2, **spec})
        self.node = ranks.new_node(self.spec, "a")
        self.job = state.Job(self.spec)
        self.member = assigning.Member("a", nproc=self.spec.nproc, terms=self.spec.terms)
        self.report = Report(run_id="id")
        self.now = 0.0
        self.log = []  # (time, action or decision)
        self.living, self.parked = set(), set()
        self.unfit = set()
        self.writing = False
        self.feed(m.Loaded())

    def feed(self, event):
        events = deque([event])
        while events:
            self.node, actions = ranks.decide(self.node, events.popleft(), self.now)
            self.job, decisions = leader.tick(self.job, self.now)
            for action in actions:
                self.log.append((self.now, action))
                if fact := self.fact_of(action):
                    self.job, more = leader.decide(self.job, "a", fact, self.now)
                    decisions += more
                elif isinstance(action, n.OpenAttempt):
                    resumed = {rank.worker for rank in self.node.ranks if rank.resumed}
                    assert self.living == resumed <= self.parked, "two attempts overlap"
                    assert not resumed & self.unfit, "a rank that NCCL holds is resumed"
                    self.parked = set()
                elif isinstance(action, n.StartWorker):
                    self.living.add(action.worker)
                elif isinstance(action, n.GiveUp):
                    self.living.discard(action.worker)
            for decision in decisions:
                self.log.append((self.now, decision))
                self.report = record(self.report, decision, self.now)
                if isinstance(decision, p.StartAttempt):
                    decision = assigning.place(decision.assignments, 0, decision.attempt, 0)
                events.append(decision)
            if self.node.saving and not self.writing and not events:
                events.append(n.WritesDone())

    def fact_of(self, action):
        if isinstance(action, n.Announce):
            return p.Ready(self.member)
        return action.fact if isinstance(action, n.TellJob) else None

    @property
    def deadline(self):
        return min(ranks.deadline(self.node), self.job.wake_at)

    def wait(self, seconds):
        end = self.now + seconds
        for _ in range(100_000):
            if self.deadline > end or self.deadline == math.inf:
                self.now = end
                return
            self.now = max(self.now, self.deadline)
            self.feed(n.Tick())
        raise AssertionError("a deadline does not move on")

    def tell(self, rank, *messages):
        worker = self.node.ranks[rank].worker
        for message in messages:
            if isinstance(message, m.Swept):
                self.living.discard(worker)
            if isinstance(message, m.Parked):
                self.parked.add(worker)
            if isinstance(message, m.CannotStay) and self.node.phase is n.Phase.ENDING:
                self.unfit.add(worker)
            self.feed(n.FromWorker(worker, message))

    def all_tell(self, *messages):
        for rank in range(self.spec.nproc):
            self.tell(rank, *messages)

    def train(self):
        for rank in range(self.spec.nproc):
            self.tell(rank, m.Attached(0, 100 + rank, True, True), m.Joining())
        for rank in range(self.spec.nproc):
            self.tell(rank, m.Joined())

    def exit(self, rank, status):
        self.tell(rank, m.Died(Death(status, self.now)), m.Swept())

    def raises(self, rank, summary="ValueError: x", **more):
        said = Diagnostics(
            raised=Raised(summary, "", at=self.now), ended_at=self.now, status=1, **more
        )
        self.tell(rank, m.Reported(said))

    def fail(self, summary="ValueError: x", **more):
        """A whole attempt in which rank 0 raises."""
        self.train()
        self.raises(0, summary, **more)
        for rank in range(1, self.spec.nproc):
            self.tell(rank, m.Reported(Diagnostics(waiting=True, collectives=1)))
        for rank in range(self.spec.nproc):
            self.exit(rank, 1)

    def seen(self, kind):
        """(time, item) of each action, decision or message of this class."""
        items = [(at, getattr(item, "message", item)) for at, item in self.log]
        return [(at, item) for at, item in items if isinstance(item, kind)]

    @property
    def finish(self):
        return next((item for _, item in self.seen(p.Finish)), None)
