"""What the job knows, and how each decision changes it. `job` has the rules.

Every node follows the decisions with `apply`, so any of them can go on as the leader. What comes
from facts is the leader's alone. It is told again to the next one, which only begins anew to
count repeats and to find the nodes pinned.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto

from msgspec.structs import replace

from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.incident import Incident
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.job.assigning import STRIKES, Assignment, Assignments, Member
from regroup.core.job.hang_detector import HangDetector
from regroup.core.snapshot.placement import Kept
from regroup.core.spec import JobSpec
from regroup.core.wire import protocol as p
from regroup.core.wire.record import Record


class Phase(Enum):
    WAITING = auto()
    RUNNING = auto()
    JUDGING = auto()
    ENDING = auto()
    OVER = auto()


class Job(Record, frozen=True):
    spec: JobSpec
    # From decisions.
    lead: p.Lead = p.Lead("", 0, "")
    roster: Mapping[str, Member] = {}
    gone: frozenset[str] = frozenset()
    leaving: Mapping[str, int] = {}  # With the signal that each got.
    phase: Phase = Phase.WAITING
    attempt: int = -1
    assignments: Assignments = ()
    assigned: frozenset[str] = frozenset()  # Those of them that are still on the roster.
    done: frozenset[str] = frozenset()  # Those that went once their ranks had ended.
    kept: Mapping[str, Kept] = {}
    restarts: int = 0
    verdict: p.Verdict | None = None  # Of this attempt.
    last: Incident | None = None  # The newest incident that a restart followed.
    recovering: bool = False
    culprits: tuple[str, ...] = ()
    stragglers: frozenset[int] = frozenset()  # Those that have been named.
    settle: p.Settle | None = None
    stop: int | None = None
    result: p.Finish | None = None  # Once it is certain.
    since: float = 0.0  # Of the wait for nodes, or of the attempt.
    joined_at: float = 0.0
    failed_at: float = 0.0
    restart_at: float = 0.0
    settle_at: float = 0.0
    # From facts.
    store_ports: Mapping[str, int] = {}
    knocking: Mapping[str, tuple[Member, float]] = {}  # Those whose node rank is taken, and since.
    training: Mapping[str, p.Training] = {}
    returned: frozenset[str] = frozenset()
    accounts: Mapping[str, p.Account] = {}
    cleared: Mapping[str, p.Cleared] = {}
    settled: frozenset[str] = frozenset()
    streak: int = 0  # How often running `last` has come with no progress in between.
    watch: HangDetector = HangDetector(None)
    paces: Mapping[int, Pace] = {}
    pinned: bool = False  # A change of assignments would cost the state, so none is made by choice.
    noticed_s: float = 0.0  # How long the wait for nodes had lasted at the last notice.
    wake_at: float = math.inf  # When a rule next wants to be asked.

    def all_in(self, answers: "Mapping[str, object] | frozenset[str]") -> bool:
        """Whether every assigned node has answered or expired."""
        return len(answers) >= len(self.assigned) and all(name in answers for name in self.assigned)

    @property
    def lost(self) -> list[Assignment]:
        """Assignments whose nodes went before their ranks were done."""
        if len(self.assigned) == len(self.assignments):
            return []
        return [
            s for s in self.assignments if s.name not in self.assigned and s.name not in self.done
        ]


Step = tuple[Job, list[p.Decision]]


def ranks_of(answers: Mapping[str, p.Account | p.Survey | p.Cleared]) -> list[RankEvidence]:
    ranks = (rank for answer in answers.values() for rank in answer.ranks)
    return sorted(ranks, key=lambda rank: rank.rank)


def decided(job: Job, now: float, *decisions: p.Decision) -> Step:
    for decision in decisions:
        job = apply(job, decision, now)
    return job, list(decisions)


def apply(job: Job, decision: p.Decision, now: float) -> Job:
    match decision:
        case p.Lead():
            return replace(job, lead=decision, since=now if job.attempt < 0 else job.since)
        case p.Admitted(member=member):
            return replace(job, roster={**job.roster, member.name: member}, joined_at=now)
        case p.Refused():
            return replace(job, gone=job.gone | {decision.node})
        case p.Dropped(member=Member(name=name)):
            return replace(
                job,
                roster={key: member for key, member in job.roster.items() if key != name},
                leaving={key: signum for key, signum in job.leaving.items() if key != name},
                assigned=job.assigned - {name},
                done=job.done | {name} if decision.done else job.done,
                gone=job.gone | {name},
            )
        case p.StartAttempt():
            return _started(job, decision, now)
        case p.Testify():
            return replace(job, phase=Phase.JUDGING, failed_at=now)
        case p.EndAttempt(verdict=verdict):
            if job.phase is Phase.RUNNING:  # A lost node was last heard of a timeout ago.
                job = replace(job, failed_at=now - job.spec.cluster.node_timeout_s * bool(job.lost))
            restarts = verdict.restarts if verdict else job.restarts
            return replace(job, phase=Phase.ENDING, verdict=verdict, restarts=restarts)
        case p.AttemptOver():
            return _over(job, decision, now)
        case p.Settle():
            return replace(job, settle=decision, settled=frozenset(), settle_at=now)
        case p.Recovered():
            return replace(job, recovering=False)
        case p.Straggling():
            return replace(job, stragglers=job.stragglers | {decision.straggler.rank})
        case p.Stop(node=str(name)):
            return replace(job, leaving={**job.leaving, name: decision.signum})
        case p.Stop(signum=signum):
            phase = Phase.WAITING if job.phase is Phase.WAITING else Phase.ENDING
            return replace(job, phase=phase, stop=signum, result=p.Finish("stopped", 128 + signum))
        case p.GiveUp():
            return replace(job, result=p.Finish("failed", 1))
        case p.Finish():
            return replace(job, phase=Phase.OVER, result=decision)
    return job


def _started(job: Job, start: p.StartAttempt, now: float) -> Job:
    return replace(
        job,
        phase=Phase.RUNNING,
        attempt=start.attempt,
        assignments=start.assignments,
        assigned=frozenset(assignment.name for assignment in start.assignments),
        done=frozenset(),
        kept=start.kept,
        verdict=None,
        settle=None,
        culprits=job.culprits if start.assignments == job.assignments else (),
        since=now,
        watch=HangDetector(job.spec.hang_timeout_s, familiar=job.watch.familiar),
        paces={},
        training={},
        returned=frozenset(),
        accounts={},
        cleared={},
    )


def _over(job: Job, over: p.AttemptOver, now: float) -> Job:
    verdict = over.verdict
    job = replace(job, phase=Phase.WAITING, verdict=verdict, since=now, noticed_s=0.0)
    job = replace(job, restart_at=now + (verdict.delay_s if verdict else 0), recovering=False)
    if job.result:
        return job
    if over.succeeded:
        return replace(job, result=p.Finish("succeeded", 0))
    if verdict is None:
        return job
    incident = verdict.incident
    if verdict.then != "restart":
        return replace(job, result=p.Finish("failed", incident.status))
    guilty = set(incident.ranks if not incident.injected else ())
    culprit = next(
        (
            assignment.name
            for assignment in job.assignments
            if guilty and guilty <= {*assignment.ranks}
        ),
        "",
    )
    culprits = (*job.culprits, culprit)[-STRIKES:]
    return replace(job, last=incident, recovering=True, culprits=culprits)
