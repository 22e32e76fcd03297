"""`regroup drill`, as text."""

from collections.abc import Sequence

from regroup.core.drill import Finding, Result
from regroup.core.faults import Fault
from regroup.core.incident import Incident
from regroup.core.text import one_line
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
}


def name_fault(fault: Fault) -> str:
    return f"{fault.kind} on rank {fault.rank}"


def name_verdict(incident: Incident) -> str:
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
        relapse=_cause(finding.relapse),
        left=one_line(", ".join(finding.left or ())),
        kind=finding.fault.kind,
        after=finding.fault.after_s or 0,
    )
    return text and f"{name_fault(finding.fault)}: {text}."


def _cause(incident: Incident | None) -> str:
    if incident is None:
        return ""
    slow = incident.kind == "hang" and not incident.injected
    return one_line(headline(incident)) + " (if it was only slow, raise --hang-timeout)" * slow
