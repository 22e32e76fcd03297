"""`regroup drill`: which faults to try, when a run has shown enough, and what it has shown."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.incident import Incident, Kind
from regroup.core.drill.faults import Fault, FaultKind
from regroup.core.drill.trail import Trail, is_beyond, steps_of
from regroup.core.report import Report

MAX_RESTARTS = 1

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
    "no-step",  # The steps of a State were awaited, and the fault's never came.
    "not-beyond",
    # With --compare.
    "differs",
    "unrepeatable",
    "nothing-compared",
]


class Run(NamedTuple):
    """What was seen of one job."""

    report: Report  # Until the job ended or was told to stop.
    left: tuple[str, ...] = ()
    stopped: bool = True  # False if the launcher had to be killed.
    trail: Trail = MappingProxyType({})  # Empty if no State showed.
    watched_s: float = 0.0  # Since it was up again.
    collectives: int | None = None  # The slowest rank's since the restart, when last asked.

    @property
    def fired(self) -> bool:
        return any(injection.delivered for injection in self.report.injections)


class Finding(NamedTuple):
    fault: Fault
    result: Result
    incident: Incident | None = None  # The first.
    right: bool | None = None
    left: tuple[str, ...] | None = None
    second: Incident | None = None
    run: Run | None = None

    @property
    def failed(self) -> bool:
        return self.result not in ("recovered", "needs-peers")


def plan(given: Sequence[Fault], ranks: int) -> list[Fault]:
    """A verdict can only be checked against a known rank, so `any` takes each rank in turn."""
    faults = given or [Fault(kind, after_s=config.DRILL_AFTER_S) for kind in get_args(FaultKind)]
    return [
        replace(fault, rank=turn % ranks) if fault.rank is None else fault
        for turn, fault in enumerate(faults, 1)
    ]


def needs_peers(fault: Fault) -> bool:
    return _EXPECTED[fault.kind] == "hang"


def skipped(fault: Fault, ranks: int, earlier: Sequence[Finding]) -> Finding | None:
    """If a run with this fault could show nothing."""
    if any(finding.result in ("own-failure", "not-started", "unrepeatable") for finding in earlier):
        return Finding(fault, "not-run")
    return Finding(fault, "needs-peers") if ranks == 1 and needs_peers(fault) else None


def timeout_s(hang_timeout_s: float) -> float:
    """For the verdict once the fault is due, and again for the recovery."""
    return config.DRILL_TIMEOUT_S + 5 * hang_timeout_s


def is_up_again(report: Report) -> bool:
    return bool(report.incidents) and report.incidents[0].downtime_s is not None


def has_gone_wrong(report: Report) -> bool:
    return len(report.incidents) > 1 or not all(one.delivered for one in report.injections)


def has_shown_enough(
    trail: Trail, up_s: float, fault: Fault, ranks: int, hang_timeout_s: float
) -> bool:
    """Collectives are no sign of training, since setting up has them too. So a job whose steps
    are not known has to outlast the time in which a hang shows.
    """
    if not trail:
        return up_s >= max(config.PROGRESS_S, 1.5 * hang_timeout_s)
    if _came_before_steps(fault, trail):
        return True  # The run will be done again.
    return up_s >= config.DRILL_TRAIN_ON_S and is_beyond(trail, fault.rank or 0, ranks)


def missed_the_steps(finding: Finding, given: bool) -> bool:
    """Whether a fault by the clock fell outside a State's steps, and should come after one."""
    fault, run = finding.fault, finding.run
    if run is None or not run.trail or fault.after_s is None or (fault.step or 1) > 1:
        return False
    if finding.result in ("ended-early", "no-step"):
        return not given and run.report.outcome == "succeeded"
    if finding.result == "not-beyond" and run.report.outcome == "succeeded":
        return True
    return finding.result in ("recovered", "not-beyond") and _came_before_steps(fault, run.trail)


def after_a_step(fault: Fault, missed_s: float | None) -> Fault:
    """For a script that is known to have steps. A fault at `missed_s` has missed them."""
    if (fault.step or 1) > 1:
        return fault
    return replace(fault, step=1, after_s=None if fault.after_s == missed_s else fault.after_s)


def _came_before_steps(fault: Fault, trail: Trail) -> bool:
    return fault.step is None and not steps_of(trail, 0, fault.rank or 0)


def judge(fault: Fault, run: Run, ranks: int = 0) -> Finding:
    """With `ranks`, so many have to get beyond the step at which the job was struck."""
    report = run.report
    if not report.incidents:
        return Finding(fault, _without_verdict(fault, run), left=run.left, run=run)
    first, *later = report.incidents
    if not first.injected and (not run.fired or any(other.injected for other in later)):
        return Finding(fault, "own-failure", first, left=run.left)
    right = (first.kind, first.rank) == (_EXPECTED[fault.kind], fault.rank)
    problems: list[tuple[Result, object]] = [
        ("failed-again", later),
        ("not-restarted", report.attempts <= first.attempt + 1 and report.outcome != "running"),
        ("not-up", first.downtime_s is None and report.outcome != "succeeded"),
        ("wrong-verdict", not right),
        ("not-stopped", not run.stopped),
        ("leftovers", run.left),
        ("not-beyond", ranks and run.trail and not is_beyond(run.trail, fault.rank or 0, ranks)),
    ]
    result: Result = next((name for name, found in problems if found), "recovered")
    return Finding(fault, result, first, right, run.left, later[0] if later else None, run)


def _without_verdict(fault: Fault, run: Run) -> Result:
    if not run.report.attempts:
        return "not-started"
    if run.fired:
        return "unnoticed"
    if fault.step is not None and not run.report.injections:
        return "no-step"
    return "ended-early" if run.report.outcome == "succeeded" else "not-injected"
