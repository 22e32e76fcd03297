"""`regroup drill`: which faults to try, when a run has shown enough, and what it has shown."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from regroup.core.faults import Fault, FaultKind
from regroup.core.incident import Incident, Kind
from regroup.core.judging import PROGRESS_COLLECTIVES, PROGRESS_S
from regroup.core.story import Story

AFTER_S = 2.0
HANG_TIMEOUT_S = 10.0
MAX_RESTARTS = 1
TRAIN_ON_S = 1.0

_EXPECTED: dict[FaultKind, Kind] = {
    "raise": "exception",
    "kill": "signal",
    "hang": "hang",
    "freeze": "hang",
}

Result = Literal[
    "recovered",
    "needs-peers",  # Not run: a lone rank keeps no one waiting.
    "not-run",
    "not-started",
    "own-failure",
    "ended-early",
    "not-injected",
    "unnoticed",
    "not-restarted",
    "not-up",
    "failed-again",
    "wrong-verdict",
    "not-stopped",
    "leftovers",
]


class Run(NamedTuple):
    """What was seen of one job."""

    story: Story  # Until the job ended or was told to stop.
    left: tuple[str, ...] = ()
    stopped: bool = True  # False if the launcher had to be killed.

    @property
    def fired(self) -> bool:
        return any(injection.delivered for injection in self.story.injections)


class Finding(NamedTuple):
    fault: Fault
    result: Result
    incident: Incident | None = None  # The first.
    right: bool | None = None
    left: tuple[str, ...] | None = None
    relapse: Incident | None = None

    @property
    def failed(self) -> bool:
        return self.result not in ("recovered", "needs-peers")


def plan(given: Sequence[Fault], ranks: int) -> list[Fault]:
    """A verdict can only be checked against a known rank, so `any` takes each rank in turn."""
    faults = given or [Fault(kind, after_s=AFTER_S) for kind in get_args(FaultKind)]
    return [
        replace(fault, rank=turn % ranks) if fault.rank is None else fault
        for turn, fault in enumerate(faults, 1)
    ]


def needs_peers(fault: Fault) -> bool:
    return _EXPECTED[fault.kind] == "hang"


def passed_over(fault: Fault, ranks: int, earlier: Sequence[Finding]) -> Finding | None:
    """If a run with this fault could show nothing."""
    if any(finding.result in ("own-failure", "not-started") for finding in earlier):
        return Finding(fault, "not-run")
    return Finding(fault, "needs-peers") if ranks == 1 and needs_peers(fault) else None


def patience_s(hang_timeout_s: float) -> float:
    """For the verdict once the fault is due, and again for the recovery."""
    return 60 + 5 * hang_timeout_s


def is_up_again(story: Story) -> bool:
    return bool(story.incidents) and story.incidents[0].downtime_s is not None


def has_gone_wrong(story: Story) -> bool:
    return len(story.incidents) > 1 or not all(one.delivered for one in story.injections)


def has_trained_on(up_s: float, collectives: int, hang_timeout_s: float) -> bool:
    """With no collectives to show for it, a job has to outlast the time in which a hang shows."""
    enough_s = TRAIN_ON_S if collectives >= PROGRESS_COLLECTIVES else math.inf
    return up_s >= min(enough_s, max(PROGRESS_S, 1.5 * hang_timeout_s))


def judge(fault: Fault, run: Run) -> Finding:
    story = run.story
    if not story.incidents:
        return Finding(fault, _without_verdict(run), left=run.left)
    first, *later = story.incidents
    if not first.injected and (not run.fired or any(other.injected for other in later)):
        return Finding(fault, "own-failure", first, left=run.left)
    right = (first.kind, first.rank) == (_EXPECTED[fault.kind], fault.rank)
    problems: list[tuple[Result, object]] = [
        ("failed-again", later),
        ("not-restarted", story.attempts <= first.attempt + 1 and story.outcome != "running"),
        ("not-up", first.downtime_s is None and story.outcome != "succeeded"),
        ("wrong-verdict", not right),
        ("not-stopped", not run.stopped),
        ("leftovers", run.left),
    ]
    result: Result = next((name for name, found in problems if found), "recovered")
    return Finding(fault, result, first, right, run.left, later[0] if later else None)


def _without_verdict(run: Run) -> Result:
    if not run.story.attempts:
        return "not-started"
    if run.fired:
        return "unnoticed"
    return "ended-early" if run.story.outcome == "succeeded" else "not-injected"
