"""Where a job's time has gone, and what each incident has cost. docs/internals.md has the rules.

Both follow from the report's timeline alone, so every node comes to the same figures.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.incident import Incident
from regroup.core.progress.goal import Goal, goes_back_on, with_loops
from regroup.core.wire.progress import Spent, Stretch

if TYPE_CHECKING:
    from regroup.core.report import Report, Span

_OF_STEPS = ("useful_s", "redone_s", "snapshot_s")
_AROUND_THEM = ("startup_s", "stalled_s", "recovery_s")


class Loss(NamedTuple):
    lost_s: float
    back_at: float


class Totals(NamedTuple):
    time: dict[str, float]  # Those of the report's keys that are known.
    losses: dict[int, Loss]  # By the attempt that an incident has ended.


class _Attempt(NamedTuple):
    span: "Span"
    spent: Spent
    incident: Incident | None
    redone_s: float


def has_ended_attempt(incident: Incident) -> bool:
    """A node that fails its check while it has no ranks does not."""
    return incident.kind != "unhealthy" or bool(incident.ranks)


def goal(report: "Report") -> Goal:
    """For the next attempt. After a rollback on purpose there is nothing to catch up with."""
    rollbacks = (one.attempt for one in report.interventions if one.from_step is not None)
    since, found = max(rollbacks, default=-1), Goal()
    for span in report.timeline:
        if span.spent and span.attempt > since:
            found = with_loops(found, span.spent.stretches, span.spent.back_s is not None)
    return found


def count(report: "Report", end: float) -> Totals:
    """Up to `end`, or as far as its account goes if the last attempt is still running."""
    attempts = list(_backwards(report))[::-1]
    held = {one.attempt for one in report.interventions if one.step is not None}
    has_state = any(attempt.spent.stretches for attempt in attempts)
    parts = defaultdict[str, float](float)
    ends = [*(attempt.span.started_at for attempt in attempts[1:]), end]
    for attempt, ended_at in zip(attempts, ends, strict=True):
        followed = attempt is not attempts[-1]
        for part, seconds in _split(attempt, ended_at, followed, attempt.span.attempt in held):
            parts[part] += max(seconds, 0.0)
    if has_state:  # What looked like training before its loop was set-up.
        parts["startup_s"] += parts.pop("unknown", 0.0)
    begun = any(attempt.spent.begun_s is not None for attempt in attempts)
    rounded = {part: round(seconds, 4) for part, seconds in parts.items()}
    known = (*_OF_STEPS * has_state, *_AROUND_THEM * begun)
    time = {part: rounded.get(part, 0.0) for part in known}
    return Totals(time | {"total_s": round(sum(rounded.values()), 4)}, _losses(attempts))


def _backwards(report: "Report") -> Iterator[_Attempt]:
    """Which of an attempt's steps were kept shows only in where later States have resumed."""
    incidents = {one.attempt: one for one in report.incidents if has_ended_attempt(one)}
    later: dict[str, Stretch] = {}
    goals = [Goal()]  # What was reached before each.
    for span in report.timeline[:-1]:
        goals.append(with_loops(goals[-1], span.spent.stretches if span.spent else (), False))
    for span in reversed(report.timeline):
        reached = goals.pop().steps
        spent, incident = span.spent or Spent(), incidents.get(span.attempt)
        if not spent.final and span.ended_at is not None:  # All of its nodes are lost.
            ended_at = min((incident and incident.at) or math.inf, span.ended_at)
            spent = replace(spent, ended_s=max(spent.ended_s, ended_at - span.started_at))
        spent = _with_untold(spent, later, reached)
        redone_s, beyond = 0.0, dict(later)
        for stretch in reversed(spent.stretches):
            after = later.get(stretch.loop)
            if after and stretch.last < after.first <= reached.get(stretch.loop, 0):
                redone_s += stretch.seconds  # The job has gone on from an earlier attempt's work.
                continue
            undoes = after if after and goes_back_on(after, stretch) else beyond.get(stretch.loop)
            redone_s += stretch.seconds * _undone(stretch, undoes)
            if stretch.loop and (after is None or stretch.first < min(stretch.last, after.first)):
                later[stretch.loop] = stretch
        yield _Attempt(span, spent, incident, redone_s)


def _undone(stretch: Stretch, after: Stretch | None) -> float:
    if after is None or after.first >= stretch.last:
        return 0.0
    return min((stretch.last - after.first) / max(stretch.last - stretch.first, 1), 1.0)


def _with_untold(spent: Spent, later: Mapping[str, Stretch], reached: Mapping[str, int]) -> Spent:
    """The next attempt has resumed from steps that this one did not live to tell of.

    If it had no time for them and an earlier attempt has `reached` them, they are that one's.
    """
    if not spent.stretches or spent.progress_s is None:
        return spent
    own = spent.stretches[-1]
    after = later.get(own.loop)
    if after is None or after.first <= own.last:
        return spent
    known = max(own, after, key=lambda one: one.last - one.first)
    needed_s = (after.first - own.last) * known.seconds / max(known.last - known.first, 1)
    most_s = config.MAX_SAMPLE_GAP_S if spent.final else math.inf
    untold_s = max(min(needed_s, most_s, spent.ended_s - spent.progress_s), 0.0)
    if after.first <= reached.get(own.loop, 0) and not 0 < needed_s <= untold_s:
        return spent
    longer = replace(own, last=after.first, seconds=own.seconds + untold_s)
    stretches = (*spent.stretches[:-1], longer)
    return replace(spent, stretches=stretches, progress_s=spent.progress_s + untold_s)


def _split(
    attempt: _Attempt, ended_at: float, followed: bool, held: bool
) -> Iterator[tuple[str, float]]:
    span, spent, incident, redone_s = attempt
    waited = incident is not None and incident.kind in ("hang", "mismatch", "node-lost")
    progress_s = spent.progress_s
    if progress_s is None or (spent.begun_s is None and not waited):
        progress_s = spent.ended_s
    begun_s = progress_s if spent.begun_s is None else spent.begun_s
    yield "startup_s", spent.launch_s
    yield "recovery_s" if span.attempt else "startup_s", begun_s

    steps_s = sum(stretch.seconds for stretch in spent.stretches)
    yield "useful_s", steps_s - redone_s
    yield "redone_s", redone_s
    yield "snapshot_s", spent.snapshot_s
    yield "stalled_s", spent.paused_s
    rest_s = progress_s - begun_s - steps_s - spent.snapshot_s - spent.paused_s
    yield "startup_s" if spent.stretches else "unknown", rest_s

    after = "recovery_s" if followed or incident or held else "startup_s"
    quiet_s = spent.ended_s - progress_s
    stalled = spent.training and not held and (quiet_s > config.PAUSE_S or not followed)
    yield "stalled_s" if incident or stalled else after, quiet_s
    if spent.final or span.ended_at is not None:
        yield after, ended_at - span.started_at - max(spent.ended_s, progress_s)


def _losses(attempts: Sequence[_Attempt]) -> dict[int, Loss]:
    """Incidents that come before training is back have the same last progress, and share a loss."""
    losses, waiting, since = dict[int, Loss](), list[int](), 0.0
    for span, spent, incident, _ in attempts:
        if waiting and spent.back_s is not None:
            back_at = span.started_at + spent.back_s
            loss = Loss(round(max(back_at - since, 0.0), 4), round(back_at, 4))
            losses |= dict.fromkeys(waiting, loss)
            waiting = []
        if not waiting:
            since = span.started_at + (spent.progress_s or spent.ended_s)
        if incident:
            waiting.append(span.attempt)
    return losses
