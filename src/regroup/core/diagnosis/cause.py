"""From the evidence of a failed attempt to its cause.

The rank that dies first is often a victim, so the order of deaths says little. Instead each rank
is asked what it would be guilty of, and the strongest charge wins, then the earliest:

    KILLED   SIGKILL, which no failure of a peer brings about
    FAILED   its own exception, exit status, fatal signal or call of `regroup.abort`
    LEFT     it ended well or gave up its group, and a peer lost contact afterwards
    HANDLING it is handling an exception, which may be harmless
"""

import signal
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec.structs import replace

from regroup.core.diagnosis import device_faults, stacks
from regroup.core.diagnosis.evidence import Death, Raised, RankEvidence
from regroup.core.diagnosis.incident import Incident, Kind, OtherError
from regroup.core.text import signal_name

MAX_OTHER_ERRORS = 20  # So that a verdict fits into one record of the back end.
SYNC_BUFFERS = "_sync_buffers"  # The method of DDP's, as it shows in stacks.
DDP_BUFFERS = (
    "DDP broadcasts its model's buffers, such as BatchNorm's, in the forward pass, so all ranks"
    " have to make the same forward passes. To validate on one rank alone, call model.module(...)"
    " there, not model(...). In training, give every rank the same number of batches."
)
_NOT_ITS_OWN = ("lost-contact", "timed-out", "aborted")


class Weight(IntEnum):
    KILLED = 0
    FAILED = 1
    LEFT = 2
    HANDLING = 3


class Charge(NamedTuple):
    weight: Weight
    at: float
    incident: Incident


def has_failed(rank: RankEvidence) -> bool:
    """Whether this rank dooms its attempt, as its cause or as a victim."""
    said = rank.diagnostics
    if said.aborted or said.transport_broke or said.group_error:
        return True
    if rank.death:
        return rank.death.status != 0
    return said.own and bool(said.status)


def is_suspect(rank: RankEvidence) -> bool:
    """Whether this rank's evidence is enough to explain a failure."""
    charge = _charge(rank)
    return charge is not None and charge.weight <= Weight.FAILED


def is_victim(rank: RankEvidence) -> bool:
    """Whether it has an error that only another rank's failure explains."""
    raised = rank.diagnostics.raised
    return raised is not None and raised.nature in _NOT_ITS_OWN and raised.handling is None


def diagnose(ranks: Sequence[RankEvidence]) -> Incident:
    """The cause of an attempt in which some rank has failed."""
    charges = [(charge, rank) for rank in ranks if (charge := _charge(rank))]
    if not charges:
        return _undecided(ranks)
    charge, culprit = min(charges, key=lambda pair: pair[0][:2])
    incident = blame(charge.incident, culprit)
    if (raised := culprit.diagnostics.raised) and raised.device:
        notes = (*device_faults.notes_on(raised.device), *incident.notes)
        incident = replace(incident, device_fault=raised.device, notes=notes)
    if charge.weight == Weight.LEFT and any(map(_was_sending_buffers, ranks)):
        incident = replace(incident, notes=(*incident.notes, DDP_BUFFERS))
    alike = {
        rank.rank
        for other, rank in charges
        if other.incident.summary == incident.summary and other.weight == charge.weight
    }
    return _with_culprits(incident, alike, ranks)


def amend(incident: Incident, ranks: Sequence[RankEvidence]) -> Incident:
    """Add the errors that ranks ended with, once all have gone, so that none is lost."""
    errors: dict[str, list[RankEvidence]] = {}
    for rank in ranks:
        if raised := fatal_error(rank):
            errors.setdefault(raised.summary, []).append(rank)
    alike = errors.pop(incident.summary, [])
    others = tuple(
        OtherError(tuple(rank.rank for rank in group), summary, raised.traceback)
        for summary, group in errors.items()
        if (raised := fatal_error(group[0])) and raised.traceback != incident.traceback
    )
    incident = replace(incident, other_errors=others[:MAX_OTHER_ERRORS])
    if (incident.parties or incident.kind in ("node-lost", "diverged")) and not alike:
        return incident  # It was not judged on how its ranks ended.
    return _with_culprits(incident, {*incident.ranks, *(rank.rank for rank in alike)}, ranks)


def diagnose_stop(ranks: Sequence[RankEvidence]) -> Incident | None:
    """An error of the script's own while the job was told to stop, if there was one."""
    errors = [(raised, rank) for rank in ranks if (raised := fatal_error(rank))]
    if not errors:
        return None
    raised, rank = min(errors, key=lambda pair: pair[0].at)
    cause = Incident(kind="exception", summary=raised.summary, traceback=raised.traceback)
    return replace(amend(blame(cause, rank), ranks), victims=())


def blame(incident: Incident, culprit: RankEvidence) -> Incident:
    return replace(
        incident,
        rank=culprit.rank,
        host=culprit.host,
        pid=culprit.pid,
        ranks=(culprit.rank,),
        injected=culprit.injected,
    )


def _with_culprits(
    incident: Incident, culprits: set[int], ranks: Sequence[RankEvidence]
) -> Incident:
    victims = (rank.rank for rank in ranks if rank.rank not in culprits and was_cut_short(rank))
    return replace(incident, ranks=tuple(sorted(culprits)), victims=tuple(victims))


def was_cut_short(rank: RankEvidence) -> bool:
    if (raised := fatal_error(rank)) and raised.nature == "own":
        return False
    return rank.death is None or rank.death.status != 0 or rank.diagnostics.raised is not None


def fatal_error(rank: RankEvidence) -> Raised | None:
    """The error of its own that ended this rank."""
    raised = rank.diagnostics.raised
    return raised if raised and raised.own_error and rank.diagnostics.status else None


def kind_of(raised: Raised) -> Kind:
    return "exit" if raised.exit_status and not raised.turned_into else "exception"


def _charge(rank: RankEvidence) -> Charge | None:
    said, death = rank.diagnostics, rank.death
    raised = said.raised
    if said.aborted:
        cause = Incident(
            kind="abort", summary=said.aborted.summary, traceback=said.aborted.traceback
        )
        return Charge(Weight.FAILED, said.aborted.at, cause)
    if raised and raised.nature in _NOT_ITS_OWN:
        if raised.handling is None:
            return None
        cause = Incident(kind="exception", summary=raised.handling, traceback=raised.traceback)
        return Charge(Weight.HANDLING, raised.at, cause)
    if said.transport_broke and not death:
        death = Death(
            -signal.SIGABRT,
            stack=stacks.show(said.wait_snapshot.stack if said.wait_snapshot else ()),
        )
    moments = (raised and raised.at, said.left_at, said.ended_at, death and death.at)
    at = min((moment for moment in moments if isinstance(moment, float)), default=0.0)
    if death and death.status < 0 and not said.status:
        weight = Weight.KILLED if death.status == -signal.SIGKILL else Weight.FAILED
        return Charge(weight, at, _killed(death))
    status = said.status or (death.status if death else 0)
    if raised and raised.exit_status and not (death and death.status == 0):
        cause = Incident(
            kind=kind_of(raised),
            summary=raised.summary,
            traceback=raised.traceback or None,
            status=raised.exit_status,
            notes=(f"It was caught, and the rank {raised.turned_into}.",)
            * bool(raised.turned_into),
            restartable=raised.nature != "debugger-quit" and not raised.repeats,
        )
        return Charge(Weight.FAILED, at, cause)
    if status and not (raised and said.status):
        trace = (death and death.stack) or (raised and raised.traceback) or None
        summary = f"exited with status {status}"
        shell = f"That is how a shell reports a command killed by {signal_name(status - 128)}."
        notes = (shell,) if not said.own and 128 < status < 160 else ()
        cause = Incident(kind="exit", summary=summary, traceback=trace, status=status, notes=notes)
        return Charge(Weight.FAILED, at, cause)
    if raised and (status or not death):
        gave_up = bool(status) or said.left_at is not None
        cause = Incident(
            kind="exception",
            summary=raised.summary,
            traceback=raised.traceback,
            status=status or 1,
            notes=() if status else ("The exception was still in flight.",),
            restartable=raised.nature != "debugger-quit" and not (raised.repeats and bool(status)),
        )
        return Charge(Weight.FAILED if gave_up else Weight.HANDLING, at, cause)
    if death or said.returned or said.ended_at is not None or said.left_at is not None:
        return Charge(Weight.LEFT, at, left_early(rank))
    return None


def _was_sending_buffers(rank: RankEvidence) -> bool:
    raised = rank.diagnostics.raised
    return raised is not None and f", in {SYNC_BUFFERS}\n" in raised.traceback


def left_early(rank: RankEvidence) -> Incident:
    if error := rank.diagnostics.left_under:
        note = "It was caught, but the rank had destroyed its process group on the way."
        return Incident(
            kind="exception", summary=error.summary, traceback=error.traceback, notes=(note,)
        )
    if rank.death or rank.diagnostics.status == 0:
        deed = "exited with status 0"
    elif rank.diagnostics.returned:
        deed = "returned from its restartable function"
    elif rank.diagnostics.ended_at is not None:
        deed = "reached the end of its script"
    else:
        deed = "destroyed its process group"
    return Incident(
        kind="exit",
        summary=f"{deed} while other ranks still needed it",
        notes=("Every rank has to make the same collective calls before it leaves.",),
    )


def _killed(death: Death) -> Incident:
    if death.fenced:
        return Incident(kind="node-lost", summary="a node lost touch with the job for a while")
    notes = []
    if death.keeper == "stuck":
        notes.append("The regroup process that kept this rank did not answer, so both were killed.")
    elif death.keeper == "killed":
        notes.append("The regroup process that kept this rank was killed, and the rank with it.")
    elif death.status == -signal.SIGKILL and death.out_of_memory:
        notes.append("Likely out of memory: its cgroup's count of OOM kills rose in this attempt.")
    return Incident(
        kind="signal",
        summary=f"killed by {signal_name(-death.status)}",
        traceback=death.stack or None,
        status=128 - death.status,
        notes=tuple(notes),
    )


def _symptom(rank: RankEvidence) -> Raised | None:
    return rank.diagnostics.group_error or rank.diagnostics.raised


def _undecided(ranks: Sequence[RankEvidence]) -> Incident:
    errors = [raised for rank in ranks if (raised := _symptom(rank))]
    first = min(errors, key=lambda raised: raised.at, default=Raised("the cause is unknown", ""))
    note = "Ranks lost contact, but none failed first. Look at the network between them."
    return Incident(
        kind="exception",
        summary=first.summary,
        traceback=first.traceback or None,
        victims=tuple(rank.rank for rank in ranks),
        notes=(
            "The wait was too short to be looked into." if first.nature == "timed-out" else note,
        ),
    )
