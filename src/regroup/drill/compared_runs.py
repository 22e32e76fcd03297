"""The runs of `regroup drill --compare`: one unbroken, one for each fault, and maybe a control."""

import functools
from typing import NamedTuple

from regroup.core.drill import comparing, runs
from regroup.core.drill.comparing import Outcome, Reference
from regroup.core.drill.faults import Fault
from regroup.core.drill.runs import Finding, Run
from regroup.core.drill.trail import Orders, Trail
from regroup.core.spec import JobSpec
from regroup.drill.compared_text import conclusion, name_keys, why_not
from regroup.drill.rehearsal import Enough, Stage, say


class Unusable(Exception):
    """An unbroken run gives nothing to compare with. The text says why."""


class Compared(NamedTuple):
    findings: list[Finding]
    lines: list[str]


def compare(stage: Stage, spec: JobSpec) -> Compared:
    faults = runs.plan(spec.faults or comparing.DEFAULT_FAULTS, spec.nproc)
    enough = functools.partial(comparing.has_run_enough, faults=faults, ranks=spec.nproc)
    run = _unbroken(stage, "0-unbroken", "first a run with no fault", enough)
    unbroken = comparing.reference(run.trail, spec.nproc, run.report.outcome == "succeeded")
    placed = comparing.place(faults, unbroken)
    if not placed:
        raise _unusable(stage, run, "0-unbroken")
    if keys := comparing.unreadable(unbroken):
        say(f"not compared, since State cannot keep it: {name_keys(keys)}")
    findings: list[Finding] = []
    outcomes: list[tuple[Fault, Outcome]] = []
    again: Trail | None = None
    for number, (fault, state) in enumerate(placed, 1):
        if finding := runs.passed_over(fault, spec.nproc, findings):
            findings.append(finding)
            continue
        orders = Orders(compare=True, struck=state)
        run = stage.strike(fault, number, len(placed), orders, _caught_up(unbroken, 1))
        finding = runs.judge(fault, run)
        if finding.result == "recovered":
            outcome = comparing.judge(unbroken, run.trail, again)
            if outcome.kind != "same" and again is None:
                why = "a second run with no fault, to see whether the script repeats itself"
                again = _unbroken(stage, "0-unbroken-again", why, _caught_up(unbroken, 0)).trail
                outcome = comparing.judge(unbroken, run.trail, again)
            outcomes.append((fault, outcome))
            if outcome.kind != "same":
                finding = finding._replace(result=outcome.kind)
        findings.append(finding)
    # "The same" is said only of a drill that has passed.
    failed = any(finding.failed for finding in findings)
    told = [(fault, outcome) for fault, outcome in outcomes if not failed or outcome.kind != "same"]
    return Compared(findings, conclusion(told, unbroken))


def _caught_up(unbroken: Reference, attempt: int) -> Enough:
    return lambda trail, _: comparing.has_caught_up(unbroken, trail, attempt)


def _unbroken(stage: Stage, name: str, why: str, enough: Enough) -> Run:
    say(why)
    run = stage.unbroken(name, enough)
    if run.report.incidents or not run.trail:
        raise _unusable(stage, run, name)
    return run


def _unusable(stage: Stage, run: Run, name: str) -> Unusable:
    why = why_not(run, stage.patience_s)
    return Unusable(f"nothing to compare: {why}. Output: {stage.log(name)}")
