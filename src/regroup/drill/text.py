"""`regroup drill`, as text."""

from collections.abc import Sequence

from regroup.core.diagnosis.incident import Incident
from regroup.core.drill.comparing import Difference, Outcome, Reference
from regroup.core.drill.faults import Fault
from regroup.core.drill.runs import Finding, Result, Run, why_unchecked
from regroup.core.drill.trail import GENERATORS, Key, Point, steps_of
from regroup.core.text import counted, one_line
from regroup.report.status import table
from regroup.report.verdict import headline
from regroup.report.words import duration

_SHOWN_KEYS = 3
# The table's words, and the explanation below it.
_RESULTS: dict[Result, tuple[str, str]] = {
    "recovered": ("recovered", ""),
    "ended": (
        "ended",
        "with no other node, the job ended with status 1, as it should{saved}. Not shown: that a"
        " spare takes over",
    ),
    "needs-state": (
        "skipped",
        "this fault does not apply: regroup looks for NaN in a regroup.State, and none was seen",
    ),
    "unchecked": ("skipped", "this fault does not apply: {unchecked}"),
    "used-up": (
        "skipped",
        "the script had too few steps left; if it resumes from checkpoints of its own, give"
        " it a new folder and --inject {kind}:step=1",
    ),
    "needs-peers": (
        "skipped",
        "a hang shows only when another rank waits; give --nproc-per-node 2",
    ),
    "not-run": ("not run", ""),
    "not-started": ("NOT DRILLED", "the job did not start"),
    "own-failure": ("NOT DRILLED", "the script fails by itself, before the fault: {first}"),
    "ended-early": (
        "NOT DRILLED",
        "the script ended before the fault, due {after:g} s into training; let it train for"
        " longer, or give --inject {kind}:after=SECONDS. If it resumes from checkpoints of its own,"
        " the earlier runs may have used up its steps",
    ),
    "not-injected": (
        "NOT DRILLED",
        "the fault could not be injected: the rank runs no Python, or its group was never built",
    ),
    "unnoticed": (
        "FAILED",
        "no verdict came: the script caught the fault, was nearly over, or no rank waited for"
        " this one{snapshot}",
    ),
    "not-restarted": ("FAILED", "the job was not restarted after this: {first}"),
    "not-up": ("FAILED", "the next attempt did not come up"),
    "failed-again": ("FAILED", "the job failed again after the restart: {second}"),
    "wrong-verdict": ("FAILED", "the verdict was wrong: {first}"),
    "not-stopped": ("FAILED", "the job recovered, but did not stop when told to, and was killed"),
    "not-ended": ("FAILED", "the job did not end with status 1 when its only node was unhealthy"),
    "unsaved": ("FAILED", "the job ended{saved}"),
    "leftovers": ("FAILED", "the job left processes behind, now killed: {left}"),
    "no-step": ("NOT DRILLED", "the fault was due {moment}, but {steps}"),
    "not-beyond": ("FAILED", "the job came up again, but {short}"),
    # The lines of --compare explain these.
    "differs": ("DIFFERS", ""),
    "unrepeatable": ("NOT COMPARED", ""),
    "nothing-compared": ("NOT COMPARED", ""),
}


def name_fault(fault: Fault) -> str:
    return f"{fault.kind} on rank {fault.rank}"


def name_moment(fault: Fault) -> str:
    if fault.after_s is None:
        return f"after step {fault.step}"
    return f"{fault.after_s:g} s into training" + f" and after step {fault.step}" * bool(fault.step)


def name_verdict(incident: Incident) -> str:
    if incident.kind == "unhealthy":
        return "unhealthy, this node"
    return f"{incident.kind}, {'no rank' if incident.rank is None else f'rank {incident.rank}'}"


def findings_table(findings: Sequence[Finding]) -> str:
    head = ("FAULT", "VERDICT", "RIGHT", "RUNG", "DOWNTIME", "LEFT", "RESULT")
    return table([head, *map(_row, findings)])


def _row(finding: Finding) -> tuple[str, ...]:
    incident = finding.incident
    drilled = incident if finding.right is not None else None
    return (
        name_fault(finding.fault),
        name_verdict(incident) if incident else "-",
        {True: "yes", False: "NO", None: "-"}[finding.right],
        drilled.recovery if drilled else "-",
        duration(drilled.downtime_s if drilled else None),
        "-" if finding.left is None else str(len(finding.left)),
        _RESULTS[finding.result][0],
    )


def explanation(finding: Finding) -> str:
    """Empty if the table says it all."""
    text = _RESULTS[finding.result][1].format(
        first=_cause(finding.incident),
        second=_cause(finding.second),
        left=one_line(", ".join(finding.left or ())),
        kind=finding.fault.kind,
        after=finding.fault.after_s or 0,
        moment=name_moment(finding.fault),
        steps=_steps_done(finding.run) if finding.run else "",
        short=_fell_short(finding.fault, finding.run) if finding.run else "",
        saved=_saved(finding.run) if finding.run else "",
        unchecked=why_unchecked(finding.fault, finding.run.trail) if finding.run else "",
        snapshot="; or no snapshot came to find the NaN, which step= brings about"
        * (finding.fault.kind == "diverged"),
    )
    return text and f"{name_fault(finding.fault)}: {text}."


def caveat(findings: Sequence[Finding]) -> str:
    """What "recovered" means for a script whose steps are not known."""
    runs = [f.run for f in findings if f.result == "recovered" and f.run and not f.run.trail]
    if not runs:
        return ""
    run = min(runs, key=lambda run: run.watched_s)
    lasted = f"ran for {duration(run.watched_s)}"
    lasted = "ran to its end" if run.report.outcome == "succeeded" else lasted
    count = run.collectives
    collectives = f", with at least {counted(count, 'collective')} on each rank" if count else ""
    return (
        f"shown: the job came up again and {lasted}{collectives}. Not shown: that it trains, or"
        " resumes where it was, since no step was seen. With regroup.State a drill sees steps."
    )


def _steps_done(run: Run) -> str:
    if not run.trail:
        return "no loop of a regroup.State began"
    notes = [note for notes in run.trail.values() for note in notes]
    last = max(note.step for note in notes)
    if all(note.restored for note in notes):
        own = f"; it resumed from its own checkpoint of step {last}, so let it begin anew"
        return "the job did no step" + own * bool(last)
    return f"the job {'ended' if run.report.outcome == 'succeeded' else 'stood'} at step {last}"


def _saved(run: Run) -> str:
    if not run.report.last_checkpoints:
        return ", and had no checkpoint to write" * bool(run.trail)
    last = run.report.last_checkpoints[-1]  # Those that have failed come last.
    if last.error:
        return f" without its checkpoint of step {last.step}: {one_line(last.error)}"
    return f", with step {last.step} on disk"


def _fell_short(fault: Fault, run: Run) -> str:
    steps = steps_of(run.trail, 0, fault.rank or 0)
    text = f"did not get beyond step {steps[-1].step if steps else 0}, at which it was struck"
    if run.report.outcome == "succeeded":
        return f"{text}, and ended with status 0; if that is its last step, give an earlier step="
    return text


def _cause(incident: Incident | None) -> str:
    if incident is None:
        return ""
    slow = incident.kind == "hang" and not incident.injected
    return one_line(headline(incident)) + " (if it was only slow, raise --hang-timeout)" * slow


def why_not(run: Run, timeout_s: float) -> str:
    """Why an unbroken run is of no use."""
    if run.report.incidents:
        return f"the script fails by itself: {one_line(headline(run.report.incidents[0]))}"
    if not run.report.attempts:
        return "the job did not start"
    if run.trail:
        return "its State did fewer than 2 steps, so no fault can come between two"
    need = "--compare needs a script with regroup.State or RegroupCallback"
    if run.report.outcome != "running":
        return f"{need}, and this one ended without either"
    return (
        f"{need}, and this one began no loop of either in {timeout_s:g} s; if its set-up takes"
        " longer, raise --hang-timeout"
    )


def conclusion(outcomes: Sequence[tuple[Fault, Outcome]], unbroken: Reference) -> list[str]:
    lines = [_outcome_line(fault, outcome, unbroken.states) for fault, outcome in outcomes]
    if any(outcome.kind == "differs" for _, outcome in outcomes):
        lines.append(
            "Two unbroken runs agree, so the resume loses something. Give State all that changes as"
            " the script trains: a scheduler, a scaler, the place in the data, a running average."
        )
    elif left_out := sorted({key for _, outcome in outcomes for key in outcome.left_out}):
        lines.append(f"Left out, since no two runs have it alike: {name_keys(left_out)}.")
    return lines


def name_keys(keys: Sequence[Key]) -> str:
    by_part: dict[str, list[str]] = {}
    for part, key in keys:
        by_part.setdefault(part, []).extend([key] if key else [])
    words = []
    for part, own in by_part.items():
        more = f" and {len(own) - _SHOWN_KEYS:,} more" * (len(own) > _SHOWN_KEYS)
        name = "the random generators" if part == GENERATORS else part
        words.append(name + f" ({', '.join(own[:_SHOWN_KEYS])}{more})" * bool(own))
    return ", ".join(words)


def _outcome_line(fault: Fault, outcome: Outcome, states: Sequence[str]) -> str:
    run = f"{name_fault(fault)}, {name_moment(fault)}"
    if outcome.kind == "same":
        return f"{run}: the same as the unbroken run, at {_steps(outcome.compared, states)}."
    if outcome.difference is None:
        return f"{run}: the fault came after the unbroken run's last step; give an earlier one."
    what = _difference(outcome.difference, states)
    if outcome.kind == "differs":
        return f"{run}: the resumed run differs {what}."
    unseeded = ", ".join(outcome.unseeded)
    return (
        f"Two unbroken runs differ already, {what}. So a resume cannot be judged: seed the random"
        " generators, use deterministic algorithms, and keep times out of State."
        + (unseeded and f" Not seeded when the loop began: {unseeded}.")
    )


def _difference(difference: Difference, states: Sequence[str]) -> str:
    state, step = difference.point
    where = f"step {step}{_of(state, states)}"
    if difference.kind == "missing":
        return f"in length: the later run never did {where}"
    if difference.kind == "extra":
        return f"in length: only the later run did {where}"
    when = f"at {where}" if step else f"at the start{_of(state, states)}"
    return f"first {when}, on rank {difference.rank}, in {name_keys(difference.keys)}"


def _steps(points: Sequence[Point], states: Sequence[str]) -> str:
    by_state: dict[str, list[int]] = {}
    for state, step in points:
        by_state.setdefault(state, []).append(step)
    if len(by_state) > _SHOWN_KEYS:
        return f"{counted(len(points), 'step')} of {len(by_state)} States"
    return " and ".join(
        (f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}")
        + _of(state, states)
        for state, steps in by_state.items()
    )


def _of(state: str, states: Sequence[str]) -> str:
    if state not in states:
        return " of another State"
    return f" of State {states.index(state) + 1}" * (len(states) > 1)
