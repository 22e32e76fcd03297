"""The report: what every node makes of the job's decisions."""

import msgspec
from msgspec.structs import replace

from regroup.core import protocol as p
from regroup.core.incident import Incident, Straggler

FORMAT = 1


class Story(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    run_id: str
    outcome: p.Outcome = "running"
    attempts: int = 0
    incidents: tuple[Incident, ...] = ()
    stragglers: tuple[Straggler, ...] = ()
    status: int | None = None
    ignored_records: int = 0  # That reached this node, and were not the job's.


def record(story: Story, decision: p.Decision) -> Story:
    match decision:
        case p.Lead():
            return replace(story, run_id=decision.run_id)
        case p.StartAttempt():
            story = replace(story, attempts=decision.attempt + 1)
            return _revise(story, decision.attempt - 1, recovery=decision.rung)
        case p.EndAttempt() | p.AttemptOver():
            kept = story.incidents
            if kept and kept[-1].attempt == decision.attempt:
                kept = kept[:-1]
            new = (decision.verdict.incident,) if decision.verdict else ()
            return replace(story, incidents=(*kept, *new))
        case p.Recovered():
            downtime_s = round(decision.downtime_s, 4)
            return _revise(story, decision.attempt, recovery=decision.rung, downtime_s=downtime_s)
        case p.Straggling():
            return replace(story, stragglers=(*story.stragglers, decision.straggler))
        case p.Finish():
            return replace(story, outcome=decision.outcome, status=decision.status)
    return story


def _revise(story: Story, attempt: int, **changes: object) -> Story:
    if not story.incidents or story.incidents[-1].attempt != attempt:
        return story
    revised = replace(story.incidents[-1], **changes)
    return replace(story, incidents=(*story.incidents[:-1], revised))
