"""`regroup drill --compare`, as text."""

from collections.abc import Sequence

from regroup.core.drill.comparing import Difference, Outcome, Reference
from regroup.core.drill.faults import Fault
from regroup.core.drill.runs import Run
from regroup.core.drill.trail import GENERATORS, Key, Point
from regroup.core.text import counted, one_line
from regroup.drill.text import name_fault, name_moment
from regroup.report.verdict import headline

_SHOWN_KEYS = 3


def why_not(run: Run, patience_s: float) -> str:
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
        f"{need}, and this one began no loop of either in {patience_s:g} s; if its set-up takes"
        " longer, raise --hang-timeout"
    )


def conclusion(outcomes: Sequence[tuple[Fault, Outcome]], unbroken: Reference) -> list[str]:
    lines = [_line(fault, outcome, unbroken.states) for fault, outcome in outcomes]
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


def _line(fault: Fault, outcome: Outcome, states: Sequence[str]) -> str:
    run = f"{name_fault(fault)}, {name_moment(fault)}"
    if outcome.kind == "same":
        return f"{run}: the same as the unbroken run, at {_steps(outcome.compared, states)}."
    if outcome.difference is None:
        return f"{run}: the fault came after the unbroken run's last step; give an earlier one."
    what = _difference(outcome.difference, states)
    if outcome.kind == "differs":
        return f"{run}: the resumed run differs {what}."
    unseeded = f" Not seeded when the loop began: {', '.join(outcome.unseeded)}."
    return (
        f"Two unbroken runs differ already, {what}. So a resume cannot be judged: seed the random"
        " generators, use deterministic algorithms, and keep times out of State."
        + unseeded
        * bool(outcome.unseeded)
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
