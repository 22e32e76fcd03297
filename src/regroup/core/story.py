"""The report: what every node makes of the job's decisions."""

import msgspec
from msgspec.structs import replace

from regroup.core import protocol as p
from regroup.core.faults import FaultKind
from regroup.core.incident import Incident, Straggler
from regroup.core.membership import world_size

FORMAT = 1


class Span(msgspec.Struct, frozen=True):
    """One attempt. Moments in a report are the leader's, in seconds since 1970."""

    attempt: int
    started_at: float
    ended_at: float | None
    world_size: int
    nodes: int


class Injection(msgspec.Struct, frozen=True):
    """A fault of `--inject` that fell due."""

    attempt: int
    kind: FaultKind
    rank: int
    delivered: bool  # False if the rank was not running Python.


class Story(msgspec.Struct, frozen=True, kw_only=True):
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


def record(story: Story, decision: p.Decision, at: float) -> Story:
    at = round(at, 4)
    match decision:
        case p.Lead():
            return replace(story, run_id=decision.run_id)
        case p.StartAttempt(attempt=attempt, seats=seats):
            span = Span(attempt, at, None, world_size(seats), len(seats))
            story = replace(story, attempts=attempt + 1, timeline=(*story.timeline, span))
            return _revise(story, attempt - 1, recovery=decision.rung)
        case p.EndAttempt() | p.AttemptOver():
            story = _ended(story, at) if isinstance(decision, p.AttemptOver) else story
            kept = story.incidents
            if kept and kept[-1].attempt == decision.attempt:
                kept, at = kept[:-1], kept[-1].at or at
            new = (replace(decision.verdict.incident, at=at),) if decision.verdict else ()
            return replace(story, incidents=(*kept, *new))
        case p.Recovered(rung=rung):
            downtime_s = round(decision.downtime_s, 4)
            at = round(at - downtime_s, 4)
            return _revise(story, decision.attempt, recovery=rung, downtime_s=downtime_s, at=at)
        case p.Straggling():
            return replace(story, stragglers=(*story.stragglers, decision.straggler))
        case p.Finish():
            return replace(_ended(story, at), outcome=decision.outcome, status=decision.status)
    return story


def _ended(story: Story, at: float) -> Story:
    if not story.timeline or story.timeline[-1].ended_at is not None:
        return story
    last = replace(story.timeline[-1], ended_at=at)
    return replace(story, timeline=(*story.timeline[:-1], last))


def _revise(story: Story, attempt: int, **changes: object) -> Story:
    if not story.incidents or story.incidents[-1].attempt != attempt:
        return story
    revised = replace(story.incidents[-1], **changes)
    return replace(story, incidents=(*story.incidents[:-1], revised))
