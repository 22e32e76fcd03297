"""The report: what every node makes of the job's decisions."""

import msgspec
from msgspec.structs import replace

from regroup.core.diagnosis.incident import Divergence, Incident, Straggler
from regroup.core.drill.faults import FaultKind
from regroup.core.intervention import Intervention
from regroup.core.job.assigning import world_size
from regroup.core.progress import accounting
from regroup.core.snapshot import divergence
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.progress import Spent
from regroup.core.wire.snapshots import Checkpoint, Resume

FORMAT = 1


class Span(msgspec.Struct, frozen=True):
    """One attempt. Moments in a report are the leader's, in seconds since 1970."""

    attempt: int
    started_at: float
    ended_at: float | None
    world_size: int
    nodes: int
    spent: Spent | None = None


class Injection(msgspec.Struct, frozen=True):
    """A fault of `--inject` that fell due."""

    attempt: int
    kind: FaultKind
    rank: int
    delivered: bool  # False if the rank was not running Python.


class Time(msgspec.Struct, frozen=True):
    """Where the job's time has gone. The others add up to `total_s`. None: it cannot be known."""

    total_s: float
    useful_s: float | None = None  # On steps that were kept.
    startup_s: float | None = None
    stalled_s: float | None = None
    recovery_s: float | None = None
    redone_s: float | None = None
    snapshot_s: float | None = None


class Report(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    run_id: str
    outcome: p.Outcome = "running"
    attempts: int = 0
    incidents: tuple[Incident, ...] = ()
    stragglers: tuple[Straggler, ...] = ()
    status: int | None = None
    timeline: tuple[Span, ...] = ()
    ignored_records: int = 0  # That reached this node, and were not the job's.
    injections: tuple[Injection, ...] = ()  # Into this node's ranks.
    resumes: tuple[Resume, ...] = ()
    last_checkpoints: tuple[Checkpoint, ...] = ()
    interventions: tuple[Intervention, ...] = ()
    time: Time | None = None  # None in earlier versions, and while a job runs without this node.


def record(report: Report, decision: p.Decision, at: float) -> Report:
    at = round(at, 4)
    match decision:
        case p.Lead():
            return replace(report, run_id=decision.run_id)
        case p.StartAttempt(attempt=attempt, assignments=assignments):
            span = Span(attempt, at, None, world_size(assignments), len(assignments))
            report = replace(report, attempts=attempt + 1, timeline=(*report.timeline, span))
            return _revise(report, attempt - 1, recovery=decision.mode)
        case p.EndAttempt():
            return _judged(report, decision.attempt, decision.verdict, at)
        case p.AttemptOver():
            failed_at = round(at - decision.failed_s, 4)
            return _judged(_ended(report, at), decision.attempt, decision.verdict, failed_at)
        case p.Unfit(incident=Incident() as incident):
            return replace(report, incidents=(*report.incidents, replace(incident, at=at)))
        case p.Recovered(mode=mode):
            downtime_s = round(decision.downtime_s, 4)
            at = round(at - downtime_s, 4)
            return _revise(report, decision.attempt, recovery=mode, downtime_s=downtime_s, at=at)
        case i.Intervened():
            done = replace(decision.intervention, at=at, downtime_s=0.0 if decision.spare else None)
            return replace(report, interventions=(*report.interventions, done))
        case i.RolledBack(outcome=i.SetAside(error=error)) if error and report.interventions:
            done = replace(report.interventions[-1], from_step=None)
            return replace(report, interventions=(*report.interventions[:-1], done))
        case p.Accounted(account=account):
            return with_time(with_spent(report, account.attempt, account.spent), at)
        case p.Straggling():
            return replace(report, stragglers=(*report.stragglers, decision.straggler))
        case p.Noted(note=p.Note(resumed=Resume() as resume)):
            return replace(report, resumes=(*report.resumes, resume))
        case p.Noted(note=p.Note(passed=Divergence() as passed)):
            return replace(report, incidents=tuple(_past(i, passed) for i in report.incidents))
        case p.Saved():
            return replace(report, last_checkpoints=decision.checkpoints)
        case p.Finish():
            report = with_time(_ended(report, at), at)
            return replace(report, outcome=decision.outcome, status=decision.status)
    return report


def with_spent(report: Report, attempt: int, spent: Spent) -> Report:
    """A new leader is told an early account again, perhaps after the final one."""
    last = report.timeline[-1] if report.timeline else None
    if last is None or last.attempt != attempt or (last.spent and last.spent.final):
        return report
    said = last.spent
    if said:  # The job began with the launcher that has waited longest.
        spent = replace(spent, launch_s=max(spent.launch_s, said.launch_s))
    if said and said.back_s is not None and bool(said.stretches) == bool(spent.stretches):
        spent = replace(spent, back_s=said.back_s)  # The console has had that rank's figure.
    return replace(report, timeline=(*report.timeline[:-1], replace(last, spent=spent)))


def with_time(report: Report, end: float) -> Report:
    """With `time` and each `lost_s` as its timeline has them at that moment."""
    if not report.timeline:
        return report
    time, losses = accounting.count(report, end)
    incidents = tuple(_with_loss(one, losses.get(one.attempt)) for one in report.incidents)
    return replace(report, time=Time(**time), incidents=incidents)


def _with_loss(incident: Incident, loss: accounting.Loss | None) -> Incident:
    """A loss stays as it was first known: a counter of the metrics is their sum."""
    if (
        loss is None
        or loss.back_at == incident.back_at
        or not accounting.has_ended_attempt(incident)
    ):
        return incident
    return replace(incident, lost_s=loss.lost_s, back_at=loss.back_at)


def _past(incident: Incident, passed: Divergence) -> Incident:
    if incident.divergence != passed:
        return incident
    notes = (*incident.notes, divergence.passed(passed))
    return replace(incident, notes=notes, divergence=replace(passed, repeats=False))


def _ended(report: Report, at: float) -> Report:
    if not report.timeline or report.timeline[-1].ended_at is not None:
        return report
    last = replace(report.timeline[-1], ended_at=at)
    return replace(report, timeline=(*report.timeline[:-1], last))


def _ended_by(report: Report, attempt: int) -> int | None:
    """Which incident has ended that attempt. Nodes may have failed their checks since."""
    for index in reversed(range(len(report.incidents))):
        incident = report.incidents[index]
        if incident.attempt < attempt:
            break
        if incident.attempt == attempt and accounting.has_ended_attempt(incident):
            return index
    return None


def _judged(report: Report, attempt: int, verdict: p.Verdict | None, at: float) -> Report:
    """A later verdict takes the place of an earlier one."""
    incidents, index = list(report.incidents), _ended_by(report, attempt)
    if index is None:
        index = len(incidents)
    else:
        at = min(incidents[index].at or at, at)
    incidents[index : index + 1] = [replace(verdict.incident, at=at)] if verdict else []
    return replace(report, incidents=tuple(incidents))


def _revise(report: Report, attempt: int, **changes: object) -> Report:
    """What has ended that attempt."""
    incidents = list(report.incidents)
    if (index := _ended_by(report, attempt)) is not None:
        incidents[index] = replace(incidents[index], **changes)
    interventions = (
        replace(one, **changes) if one.attempt == attempt and one.downtime_s is None else one
        for one in report.interventions
    )
    return replace(report, incidents=tuple(incidents), interventions=tuple(interventions))
