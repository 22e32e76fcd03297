"""The job's state machine: the verdict, the attempt number and the budget. The leader runs it.

    WAITING --every node Ready, back-off over--> RUNNING --Trouble--> JUDGING
       ^                                            |                    | every node's Account
       |                                            | all Cleared        v
       |                                            +-----> OVER <--- ENDING
       +------------------- every node Cleared, budget left -------------+

A hang that `watch` finds leads from RUNNING straight to ENDING. A stop leads from any phase
through ENDING to OVER.
"""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from msgspec.structs import replace

from regroup.core import hangs, stragglers, watch
from regroup.core import protocol as p
from regroup.core.diagnosis import amend, diagnose, diagnose_stop
from regroup.core.evidence import RankEvidence
from regroup.core.incident import Incident
from regroup.core.record import Record
from regroup.core.spec import JobSpec
from regroup.core.stragglers import Pace
from regroup.core.watch import Watch

# An attempt made progress if it ran this long, or if a rank finished more collectives than
# setting up a model takes.
PROGRESS_S = 10.0
PROGRESS_COLLECTIVES = 8
BACK_OFF_FROM = 3
MAX_BACK_OFF_S = 30.0


class Phase(Enum):
    WAITING = auto()
    RUNNING = auto()
    JUDGING = auto()
    ENDING = auto()
    OVER = auto()


class Job(Record, frozen=True):
    spec: JobSpec
    nodes: frozenset[str]
    phase: Phase = Phase.WAITING
    attempt: int = -1
    restarts: int = 0
    restart_at: float = math.inf
    started_at: float = 0.0
    failed_at: float = 0.0
    ready: frozenset[str] = frozenset()
    training: Mapping[str, p.Training] = {}
    returned: frozenset[str] = frozenset()
    accounts: Mapping[str, p.Account] = {}
    cleared: Mapping[str, p.Cleared] = {}
    verdict: p.Verdict | None = None  # Of this attempt.
    last: Incident | None = None  # The newest incident that a restart followed.
    streak: int = 0  # How often running `last` has come with no progress in between.
    stop: int | None = None
    watch: Watch = Watch(None)
    paces: Mapping[int, Pace] = {}
    stragglers: frozenset[int] = frozenset()  # Those that have been named.

    @property
    def deadline(self) -> float:
        """When the job next needs a `tick`."""
        if self.phase is Phase.RUNNING:
            return self.watch.deadline
        return self.restart_at if self.phase is Phase.WAITING else math.inf


Step = tuple[Job, list[p.Decision]]


def decide(job: Job, node: str, fact: p.Fact, now: float) -> Step:
    """Take one fact from one node."""
    if job.phase is Phase.OVER:
        return job, []
    match fact:
        case p.StopAsked():
            return _stop(job, fact.signum)
        case p.Broken():
            return _finish(job, "failed", fact.status)
        case p.Ready():
            job = replace(job, ready=job.ready | {node})
            return _start(job, now) if job.ready == job.nodes and job.attempt < 0 else (job, [])
    if fact.attempt != job.attempt or job.phase is Phase.WAITING:
        return job, []  # Late news of an attempt that is over.
    match job.phase, fact:
        case Phase.RUNNING, p.Training():
            return _training(replace(job, training={**job.training, node: fact}), now)
        case Phase.RUNNING, p.Stalled():
            return tick(replace(job, watch=watch.stalled(job.watch, node, fact, now)), now)
        case Phase.RUNNING, p.Survey():
            return _surveyed(job, {**job.watch.surveys, node: fact}, now)
        case Phase.RUNNING, p.Returned():
            returned = job.returned | {node}
            if returned | job.cleared.keys() != job.nodes:
                return replace(job, returned=returned), []
            return replace(job, returned=frozenset()), [p.Release(job.attempt)]
        case Phase.RUNNING, p.Paces():
            return _paced(replace(job, paces=stragglers.add(job.paces, fact.ranks)))
        case Phase.RUNNING, p.Trouble(incident=None):
            linger = job.restarts >= job.spec.max_restarts
            job = replace(job, phase=Phase.JUDGING, failed_at=now)
            return job, [p.Testify(job.attempt, linger)]
        case Phase.RUNNING, p.Trouble(incident=Incident() as incident):
            return _judge(replace(job, failed_at=now), incident, now)
        case Phase.RUNNING | Phase.JUDGING, p.Unfaithful():
            return replace(job, phase=Phase.ENDING), [p.EndAttempt(job.attempt, None)]
        case Phase.JUDGING, p.Account():
            job = replace(job, accounts={**job.accounts, node: fact})
            if job.accounts.keys() != job.nodes:
                return job, []
            ranks = _ranks(job.accounts)
            cause = diagnose(ranks)
            behind = hangs.find_fatal_mismatch(ranks) or watch.timed_out(job.watch, ranks, cause)
            return _judge(job, behind or cause, now)
        case _, p.Cleared():
            return _cleared(replace(job, cleared={**job.cleared, node: fact}), now)
    return job, []


def tick(job: Job, now: float) -> Step:
    if now < job.deadline:
        return job, []
    if job.phase is Phase.WAITING:
        return _start(job, now)
    looking, look = watch.look(job.watch, job.attempt, now)
    return replace(job, watch=looking), [look]


def _ranks(answers: Mapping[str, p.Account | p.Survey | p.Cleared]) -> list[RankEvidence]:
    return [rank for answer in answers.values() for rank in answer.ranks]


def _evidence(job: Job) -> Sequence[RankEvidence]:
    """What this attempt's verdict rests on."""
    return _ranks(job.accounts) or job.watch.evidence


def _start(job: Job, now: float) -> Step:
    job = replace(
        job,
        phase=Phase.RUNNING,
        attempt=job.attempt + 1,
        watch=Watch(job.spec.hang_timeout_s, familiar=job.watch.familiar),
        paces={},
        started_at=now,
        training={},
        returned=frozenset(),
        accounts={},
        cleared={},
        verdict=None,
    )
    return job, [p.StartAttempt(job.attempt)]


def _training(job: Job, now: float) -> Step:
    if job.training.keys() != job.nodes or not job.last or job.last.attempt != job.attempt - 1:
        return job, []
    rungs = [fact.rung for fact in job.training.values()]
    rung = max(rungs, key=["in-process", "warm", "cold"].index)
    return job, [p.Recovered(job.last.attempt, rung, now - job.failed_at)]


def _surveyed(job: Job, surveys: Mapping[str, p.Survey], now: float) -> Step:
    if surveys.keys() != job.nodes:
        return replace(job, watch=replace(job.watch, surveys=surveys)), []
    weighed, finding = watch.weigh(job.watch, _ranks(surveys), now)
    job = replace(job, watch=weighed)
    if isinstance(finding, Incident):
        return _judge(replace(job, failed_at=now), finding, now)
    return job, [finding] if finding else []


def _paced(job: Job) -> Step:
    straggler = stragglers.find(job.paces, job.attempt)
    if straggler is None or straggler.rank in job.stragglers:
        return job, []
    return replace(job, stragglers=job.stragglers | {straggler.rank}), [p.Straggling(straggler)]


def _judge(job: Job, incident: Incident, now: float) -> Step:
    incident = replace(incident, attempt=job.attempt)
    restartable = any(rank.testimony.restartable for rank in _evidence(job))
    if not incident.restartable:
        verdict = p.Verdict(incident, "user-quit", job.restarts)
    elif incident.status in job.spec.no_restart_on:
        verdict = p.Verdict(incident, "status-listed", job.restarts)
    elif job.restarts >= job.spec.max_restarts:
        verdict = p.Verdict(incident, "budget-spent", job.restarts, in_place=restartable)
    else:
        streak = job.streak + 1 if _is_repeat(job, incident, now) else 1
        job = replace(job, restarts=job.restarts + 1, last=incident, streak=streak)
        # A failure that two restarts in place have not cured may lie in what the process keeps.
        in_place = streak < BACK_OFF_FROM
        verdict = p.Verdict(incident, "restart", job.restarts, _back_off_s(streak), in_place)
    return replace(job, phase=Phase.ENDING, verdict=verdict), [p.EndAttempt(job.attempt, verdict)]


def _is_repeat(job: Job, incident: Incident, now: float) -> bool:
    last = job.last
    if last is None or incident.injected or last.summary != incident.summary:
        return False
    # When all ranks meet one outage, chance picks the first. An exception's words then suffice.
    if last.rank != incident.rank and len(last.ranks) < 2 and len(incident.ranks) < 2:
        return False
    collectives = max((rank.testimony.collectives for rank in _evidence(job)), default=0)
    return now - job.started_at < PROGRESS_S and collectives < PROGRESS_COLLECTIVES


def _back_off_s(streak: int) -> float:
    if streak < BACK_OFF_FROM:
        return 0.0
    return min(2.0 ** min(streak - BACK_OFF_FROM, 10), MAX_BACK_OFF_S)


def _stop(job: Job, signum: int) -> Step:
    if job.stop is not None:
        return job, []
    job = replace(job, stop=signum)
    if job.phase is Phase.WAITING:
        job, decisions = _finish(job, "stopped", 128 + signum)
        return job, [p.Stop(signum), *decisions]
    return replace(job, phase=Phase.ENDING), [p.Stop(signum)]


def _cleared(job: Job, now: float) -> Step:
    if job.cleared.keys() != job.nodes:
        return job, []
    if job.phase is not Phase.ENDING:
        return _finish(job, "succeeded", 0)
    verdict = _final_verdict(job)
    if job.stop is not None:
        job, decisions = _finish(job, "stopped", 128 + job.stop)
    elif verdict and verdict.then != "restart":
        job, decisions = _finish(job, "failed", verdict.incident.status)
    else:
        job = replace(
            job, phase=Phase.WAITING, restart_at=now + (verdict.delay_s if verdict else 0)
        )
        job = replace(job, last=verdict.incident) if verdict else job
        over = p.AttemptOver(job.attempt, verdict)
        job, decisions = tick(job, now)
        return job, [over, *decisions]
    return job, [p.AttemptOver(job.attempt, verdict), *decisions]


def _final_verdict(job: Job) -> p.Verdict | None:
    ranks, verdict = _ranks(job.cleared), job.verdict
    if verdict:
        verdict = replace(verdict, incident=amend(verdict.incident, ranks))
    if job.stop is None:
        return verdict
    # A scheduler signals every process, so a rank can die of the stop before we hear of it.
    if verdict and verdict.incident.status != 128 + job.stop:
        return replace(verdict, then="stop")
    incident = diagnose_stop(ranks)
    if incident is None:
        return None
    return p.Verdict(replace(incident, attempt=job.attempt), "stop", job.restarts)


def _finish(job: Job, outcome: p.Outcome, status: int) -> Step:
    return replace(job, phase=Phase.OVER), [p.Finish(outcome, status)]
