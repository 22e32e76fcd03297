"""`regroup drill`, as text."""

from collections.abc import Sequence

from regroup.core.diagnosis.incident import Incident
from regroup.core.drill.faults import Fault
from regroup.core.drill.runs import Finding, Result, Run
from regroup.core.drill.trail import steps_of
from regroup.core.text import counted, one_line
from regroup.report.status import table
from regroup.report.verdict import headline
from regroup.report.words import duration

# The table's words, and the explanation below it.
_RESULTS: dict[Result, tuple[str, str]] = {
    "recovered": ("recovered", ""),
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
        " longer, or give --inject {kind}:after=SECONDS",
    ),
    "not-injected": (
        "NOT DRILLED",
        "the fault could not be injected: the rank runs no Python, or its group was never built",
    ),
    "unnoticed": (
        "FAILED",
        "no verdict came: the script caught the fault, was nearly over, or no rank waited for"
        " this one",
    ),
    "not-restarted": ("FAILED", "the job was not restarted after this: {first}"),
    "not-up": ("FAILED", "the next attempt did not come up"),
    "failed-again": ("FAILED", "the job failed again after the restart: {relapse}"),
    "wrong-verdict": ("FAILED", "the job recovered, but the verdict was wrong: {first}"),
    "not-stopped": ("FAILED", "the job recovered, but did not stop when told to, and was killed"),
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
    return f"{incident.kind}, {'no rank' if incident.rank is None else f'rank {incident.rank}'}"


def findings_table(findings: Sequence[Finding]) -> str:
    head = ("FAULT", "VERDICT", "RIGHT", "MODE", "DOWNTIME", "LEFT", "RESULT")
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
        relapse=_cause(finding.relapse),
        left=one_line(", ".join(finding.left or ())),
        kind=finding.fault.kind,
        after=finding.fault.after_s or 0,
        moment=name_moment(finding.fault),
        steps=_steps_done(finding.run) if finding.run else "",
        short=_fell_short(finding.fault, finding.run) if finding.run else "",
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
        return "the job did no step" + f"; it resumed from a checkpoint of step {last}" * bool(last)
    return f"the job {'ended' if run.report.outcome == 'succeeded' else 'stood'} at step {last}"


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
