"""What a launcher shows of its ranks' failures when it leaves an attempt that has no verdict yet.

A rank prints no traceback, because the verdict will show it once. So a node that is cut off, stops
by itself or is dropped has to show what it knows, or no one ever will.
"""

import signal

from msgspec.structs import replace

from regroup.core.actions import Output, RunHook, Say, Show
from regroup.core.diagnosis.cause import amend, diagnose, fatal_error, is_suspect
from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.incident import Incident, OtherError
from regroup.core.job.state import Ending, Over
from regroup.core.member.state import Membership, recorded
from regroup.core.node.state import Failed, Node
from regroup.core.progress.accounting import has_ended_attempt
from regroup.core.text import name_ranks, quote
from regroup.core.wire import protocol as p
from regroup.core.wire.record import Record

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


class Shown(Record, frozen=True):
    attempt: int = -1
    summaries: tuple[str, ...] | None = None  # None: all that its ranks have failed with.


def in_own_verdict(
    shown: Shown, membership: Membership, node: Node, outputs: list[Output], now: float
) -> tuple[Shown, Membership, list[Output]]:
    """If these outputs have the verdict of a node that is cut off: with what its ranks say."""
    decisions = (one.decision for one in outputs if isinstance(one, Show))
    over = next((one for one in decisions if isinstance(one, p.AttemptOver)), None)
    if not (over and over.verdict and over.verdict.then == "severed"):
        return shown, membership, outputs
    if over.attempt != node.attempt:
        return shown, membership, outputs
    incident, phase = over.verdict.incident, membership.job.phase
    judged = isinstance(phase, Ending) and phase.verdict is not None
    if not judged and isinstance(node.phase, Failed) and (failed := _failed(node)):
        # As the leader would have it. Its status is the launcher's, which ends for want of the job.
        cause = amend(diagnose(failed), node.evidence)
        notes = (*cause.notes, f"No other node's evidence could be had: {incident.summary}.")
        incident = replace(cause, attempt=over.attempt, notes=notes, status=incident.status)
    else:
        incident = replace(incident, other_errors=amend(incident, node.evidence).other_errors)
    fuller = replace(over, verdict=replace(over.verdict, incident=incident))
    membership = recorded(membership, fuller, now)
    outputs = [Show(fuller) if one == Show(over) else one for one in outputs]
    as_reported = _reported(membership, over.attempt) or incident
    outputs = [RunHook(as_reported, o.then) if isinstance(o, RunHook) else o for o in outputs]
    return Shown(over.attempt, (incident.summary,)), membership, outputs


def on_attempt_over(shown: Shown, node: Node, over: p.AttemptOver) -> tuple[Shown, list[Say]]:
    """It has no verdict if it was ended on purpose, and a rank may have raised just then."""
    unshown = [] if over.verdict else _unshown(shown, node)
    return Shown(over.attempt), _lines([one for one in unshown if one.kind == "exception"])


def on_eviction(shown: Shown, node: Node) -> tuple[Shown, list[Say]]:
    """The report is the job's, which goes on, so only the console has them."""
    before = _summaries(shown, node)
    if before is None:
        return shown, []
    unshown = _unshown(shown, node)
    return Shown(node.attempt, (*before, *(one.summary for one in unshown))), _lines(unshown)


def on_available(shown: Shown, node: Node) -> tuple[Shown, list[Say]]:
    """After an eviction, again once its ranks have gone: an error may have been on its way."""
    if shown.attempt != node.attempt:
        return shown, []
    return Shown(node.attempt), _lines(_unshown(shown, node))


def on_exit(
    shown: Shown, membership: Membership, node: Node, now: float
) -> tuple[Membership, list[Say]]:
    unshown = _unshown(shown, node)
    if unshown and not isinstance(membership.job.phase, Over):  # Else all have the same report.
        incident = _reported(membership, node.attempt) or replace(unshown[0], attempt=node.attempt)
        known = {incident.summary, *(other.summary for other in incident.other_errors)}
        others = (
            OtherError(one.ranks, one.summary, one.traceback or "")
            for one in unshown
            if one.summary not in known
        )
        incident = replace(incident, other_errors=(*incident.other_errors, *others))
        verdict = p.Verdict(incident, "severed", membership.job.restarts)
        membership = recorded(membership, p.EndAttempt(node.attempt, verdict), now)
    return membership, _lines(unshown)


def _reported(membership: Membership, attempt: int) -> Incident | None:
    incidents = reversed(membership.report.incidents)
    return next((i for i in incidents if i.attempt == attempt and has_ended_attempt(i)), None)


def _failed(node: Node) -> list[RankEvidence]:
    """Once the node has begun to end its ranks, an exit or a kill may be its own doing."""
    untouched = isinstance(node.phase, Failed)
    return [
        rank
        for rank in filter(is_suspect, node.evidence)
        if fatal_error(rank)
        or rank.diagnostics.aborted
        or (rank.death and -rank.death.status in _CRASHES)
        or (untouched and not (rank.death and rank.death.fenced))
    ]


def _summaries(shown: Shown, node: Node) -> tuple[str, ...] | None:
    return shown.summaries if shown.attempt == node.attempt else ()


def _unshown(shown: Shown, node: Node) -> list[Incident]:
    """One for each different failure, the likeliest cause first."""
    summaries = _summaries(shown, node)
    if summaries is None:
        return []
    failed, found = _failed(node), list[Incident]()
    while failed:
        found.append(diagnose(failed))
        failed = [rank for rank in failed if rank.rank not in found[-1].ranks]
    return [replace(one, victims=()) for one in found if one.summary not in summaries]


def _lines(incidents: list[Incident]) -> list[Say]:
    return [
        Say(line)
        for one in incidents
        for line in (
            f"{name_ranks(one.ranks)} failed, and no verdict has shown it: {one.summary}",
            *quote(one.traceback or ""),
        )
    ]
