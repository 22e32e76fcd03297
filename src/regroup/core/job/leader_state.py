"""What only the leader knows: the facts that nodes have told it.

Nodes tell a new leader again the facts that still stand. It only begins anew to count repeated
failures, and to find out whether the nodes are pinned.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.incident import Incident
from regroup.core.job.assigning import Member
from regroup.core.job.batching import Batch
from regroup.core.job.hang_detector import HangDetector
from regroup.core.job.state import Job, apply
from regroup.core.job.thinning import Common
from regroup.core.spec import JobSpec
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.record import Record


class Facts(Record, frozen=True):
    """Of one attempt, by node."""

    training: Mapping[str, p.Training] = {}
    returned: frozenset[str] = frozenset()
    collected: Mapping[str, p.Collected] = {}  # For its verdict.
    cleared: Mapping[str, p.Cleared] = {}
    failed_at: float = math.inf  # The earliest that they tell of.
    common: Common = Common()
    settled: Mapping[str, p.Settled] = {}
    unsettled: frozenset[str] = frozenset()  # Those whose answer is to an earlier Settle.
    can_pause: Mapping[str, int] = {}  # This and the next two: for the request under way.
    paused: Mapping[str, i.Paused] = {}
    unkept: bool = False
    set_aside: i.SetAside | None = None
    steady: int | None = None  # A straggler whose node is worth swapping, once there is a spare.
    notes: frozenset[p.Note] = frozenset()  # A node that reconnects tells them again.
    torn: bool = False
    overdue: bool = False  # The last checkpoint is not waited for any longer.


class Rival(NamedTuple):
    """A node whose node rank is taken. The one that has it may be its own dead predecessor."""

    member: Member
    of: str
    refuse_at: float


class Leader(Record, frozen=True, tag="role.leader"):
    spec: JobSpec
    job: Job  # With the decisions that are still on their way to the log.
    hangs: HangDetector
    facts: Facts = Facts()
    store_ports: Mapping[str, int] = {}
    failed: Mapping[str, Incident] = {}  # Nodes that have failed a check,
    awaited: frozenset[str] = frozenset()  # and those that ask to wait for one.
    applicants: Mapping[str, Member] = {}  # Not admitted yet.
    rivals: Mapping[str, Rival] = {}
    streak: int = 0  # How many times in a row the last incident has come with no progress.
    reached: tuple[int | None, int] = (None, 0)  # The steps and collectives done by then.
    swapped: frozenset[int] = frozenset()  # Ranks whose node has been swapped for their slowness.
    pinned: bool = False  # A change of nodes would cost the state, so none is made by choice.
    noticed_s: float = 0.0  # How long the wait for nodes had lasted at the last notice.
    batch: Batch = Batch()
    wake_at: float = math.inf  # When a rule next wants to be asked.

    def knowing(self, **facts: object) -> "Leader":
        return replace(self, facts=replace(self.facts, **facts))

    def until(self, moment: float) -> "Leader":
        return replace(self, wake_at=min(self.wake_at, moment))


Step = tuple[Leader, list[p.Decision]]


def new_leader(spec: JobSpec, job: Job) -> Leader:
    return Leader(spec, job, HangDetector(spec.hang_timeout_s))


def decided(leader: Leader, now: float, *decisions: p.Decision) -> Step:
    for decision in decisions:
        leader = replace(leader, job=apply(leader.spec, leader.job, decision, now))
        if isinstance(decision, p.StartAttempt):
            hangs = HangDetector(leader.spec.hang_timeout_s, familiar=leader.hangs.familiar)
            leader = replace(leader, facts=Facts(), hangs=hangs, noticed_s=0.0)
        elif isinstance(decision, p.Settle):
            told = leader.facts.settled.items()
            stale = frozenset(name for name, fact in told if not p.answers(fact, decision))
            leader = leader.knowing(unsettled=stale)
        elif isinstance(decision, i.Intervene):
            leader = leader.knowing(can_pause={}, paused={}, unkept=False)
    return leader, list(decisions)


def ranks_of(answers: Mapping[str, p.Collected | p.Cleared]) -> list[RankEvidence]:
    ranks = (rank for answer in answers.values() for rank in answer.ranks)
    return sorted(ranks, key=lambda rank: rank.rank)
