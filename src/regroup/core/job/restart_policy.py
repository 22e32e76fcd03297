"""From an attempt's evidence to its verdict: the cause, and whether a restart follows."""

from collections.abc import Sequence

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis import hangs
from regroup.core.diagnosis.cause import amend, diagnose, diagnose_stop, has_failed, is_suspect
from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.incident import Incident
from regroup.core.job import hang_detector
from regroup.core.job.state import Job, Step, decided, ranks_of
from regroup.core.wire import protocol as p

# An attempt made progress if it ran this long, or if a rank finished more collectives than
# setting up a model takes.
PROGRESS_COLLECTIVES = 8
BACK_OFF_FROM = 3


def cause(job: Job) -> Incident:
    """Once every node has given its account or been lost."""
    ranks = ranks_of(job.accounts)
    if job.lost and not any(is_suspect(r) and not (r.death and r.death.fenced) for r in ranks):
        return _node_lost(job)
    if len(job.assignments) > 1 and not any(map(has_failed, ranks)):
        summary = "the launchers lost contact with each other; look at the network between them"
        return Incident(kind="node-lost", summary=summary, victims=tuple(r.rank for r in ranks))
    found = diagnose(ranks)
    if job.lost:
        return found  # Waits cannot be followed through ranks that gave no evidence.
    hidden = hangs.find_fatal_mismatch(ranks) or hang_detector.timed_out(job.watch, ranks, found)
    return hidden or hangs.explain_timeout(ranks) or found


def judge(job: Job, incident: Incident, now: float) -> Step:
    incident = replace(incident, attempt=job.attempt)
    restartable = any(rank.diagnostics.restartable for rank in _evidence(job))
    if not incident.restartable:
        repeats = any((said := r.diagnostics.raised) and said.repeats for r in _evidence(job))
        verdict = p.Verdict(incident, "would-repeat" if repeats else "user-quit", job.restarts)
    elif incident.status in job.spec.no_restart_on:
        verdict = p.Verdict(incident, "status-listed", job.restarts)
    elif job.restarts >= job.spec.max_restarts:
        verdict = p.Verdict(incident, "budget-spent", job.restarts, in_place=restartable)
    else:
        streak = job.streak + 1 if _is_repeat(job, incident, now) else 1
        job = replace(job, streak=streak)
        # A failure that two restarts in place have not cured may lie in what the process keeps.
        in_place = streak < BACK_OFF_FROM
        verdict = p.Verdict(incident, "restart", job.restarts + 1, _back_off_s(streak), in_place)
    return decided(job, now, p.EndAttempt(job.attempt, verdict))


def final_verdict(job: Job) -> p.Verdict | None:
    """Once every node has cleared."""
    ranks, verdict = ranks_of(job.cleared), job.verdict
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


def _node_lost(job: Job) -> Incident:
    lost = job.lost
    others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
    silence_s = job.spec.cluster.node_timeout_s
    return Incident(
        kind="node-lost",
        host=lost[0].member.host,
        summary=f"node {lost[0].member}{others} fell silent for {silence_s:g} s",
        ranks=tuple(rank for assignment in lost for rank in assignment.ranks),
        victims=tuple(
            rank
            for assignment in job.assignments
            if assignment.name in job.assigned
            for rank in assignment.ranks
        ),
    )


def _evidence(job: Job) -> Sequence[RankEvidence]:
    """What this attempt's verdict rests on."""
    return ranks_of(job.accounts) or job.watch.evidence


def _is_repeat(job: Job, incident: Incident, now: float) -> bool:
    last = job.last
    if last is None or incident.injected or last.summary != incident.summary:
        return False
    # When all ranks meet one outage, chance picks the first. An exception's words then suffice.
    if last.rank != incident.rank and len(last.ranks) < 2 and len(incident.ranks) < 2:
        return False
    collectives = max((rank.diagnostics.collectives for rank in _evidence(job)), default=0)
    return now - job.since < config.PROGRESS_S and collectives < PROGRESS_COLLECTIVES


def _back_off_s(streak: int) -> float:
    if streak < BACK_OFF_FROM:
        return 0.0
    return min(2.0 ** min(streak - BACK_OFF_FROM, 10), config.MAX_BACK_OFF_S)
