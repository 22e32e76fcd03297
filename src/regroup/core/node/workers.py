"""What a node notes of each message from a worker's keeper or probes."""

import math

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.diagnosis.cause import has_failed
from regroup.core.diagnosis.evidence import Diagnostics, RankEvidence
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.node import ending, liveness, stale, standbys
from regroup.core.node.state import Node, Step
from regroup.core.text import signal_name
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p


def hear(node: Node, worker: int, message: object, now: float) -> Step:
    for local_rank, standby in node.standbys.items():
        if standby.worker == worker:
            if isinstance(message, m.Stale):
                return stale.in_standby(node, local_rank, message, now)
            return standbys.hear(node, local_rank, message, now)
    rank = next((rank for rank in node.ranks if rank.worker == worker), None)
    if rank is None or rank.swept:
        return node, []
    evidence = rank.evidence
    outputs: list[a.Output] = []
    match message:
        case m.AboutState():
            return node, [e.RankSaid(evidence.rank, worker, message)]
        case m.Pong():
            rank = replace(rank, pinged_at=math.inf)
        case m.Forked():
            rank = replace(rank, evidence=replace(evidence, pid=message.pid))
        case m.Attached():
            if not has_failed(evidence):  # A wrapper's next Python starts with a clean record.
                evidence = replace(evidence, diagnostics=Diagnostics(own=message.own))
            probes = (*rank.probes, message.pid)
            rank = replace(rank, evidence=evidence, probes=probes, warm=message.warm)
        case e.Detached():
            left = list(rank.probes)  # A worker that went cold attaches twice with one pid.
            if message.pid in left:
                left.remove(message.pid)
            rank = replace(rank, probes=tuple(left), asked=False, stall=None)
            rank = ending.detached(node, rank, now)
        case m.Joining():
            node, rank = replace(node, uses_groups=True), replace(rank, joining=True)
        case m.Joined():
            rank = replace(rank, joined=True)
        case m.Stepped():
            rank = replace(rank, step=max(rank.step, message.step))
        case m.Reported():
            rank = replace(rank, evidence=_with(evidence, message.diagnostics), asked=False)
            rank = ending.reported(node, rank, now)
        case m.Entered():
            said = replace(evidence.diagnostics, returned=False)  # That was of the last call.
            rank = replace(rank, inside=message, evidence=replace(evidence, diagnostics=said))
        case m.Left():
            rank = replace(rank, inside=None)
        case m.Parked() if rank.staying:
            rank = replace(rank, parked=True, kill_at=math.inf)
        case m.Answering():
            rank = replace(rank, answering=True)
        case m.Stall():
            rank = replace(rank, stall=message, stall_since=now - message.waited_s)
        case m.Moving():
            rank = replace(rank, stall=None)
        case Pace():
            total_s = node.waited_s.get(evidence.rank, 0.0) + message.waited_s
            node = replace(node, waited_s={**node.waited_s, evidence.rank: total_s})
            rank = replace(rank, pace=message)
        case m.Unwinding() if evidence.diagnostics.ended_at is None:
            rank = replace(rank, term_at=math.inf)
        case m.Imported():
            node = standbys.outdate(node, evidence.rank - node.place.first)
            rank = replace(rank, imports=message.imports)
        case m.CannotStay():
            return ending.cannot_stay(node, rank, message, now)
        case m.OnDevices():
            rank = replace(rank, devices=message)
            outputs = [a.TellKeeper(worker, m.WatchCards(message.uuids))]
        case m.CannotPreimport():
            node, outputs = standbys.note_cannot_preimport(node, message.module, message.reason)
        case m.WentCold():
            node, outputs = standbys.note_went_cold(node, message)
            outputs += [p.Redo(node.attempt)] if message.late else []
        case m.Stale():
            return stale.in_rank(node, rank, message)
        case m.Edited():
            why = f"{message.file} has changed on disk, and some ranks have the code from before"
            outputs = [a.Say(f"all ranks get new processes: {why}", once=True)]
            outputs += [p.Redo(node.attempt)]
        case m.Outdated():
            outputs = [a.Say(stale.OUTDATED, once=True)]
        case m.Unheard():
            text = f"{signal_name(message.signum)} was not passed to scripts that have no handler"
            outputs = [a.Say(text, once=True)]
        case m.Died():
            rank = liveness.died(node, rank, message.death, now)
            outputs = [] if rank.parked else [e.RankDied(evidence.rank)]
        case m.Swept():
            rank = replace(rank, swept=True)
            outputs = [
                a.Say(f"SIGKILL did not end {process} of rank {evidence.rank}; it is left behind")
                for process in message.stuck
            ]
            outputs += [
                a.Say(f"{card} has not given back the memory of rank {evidence.rank}; going on")
                for card in message.cards
            ]
    return node.having([rank]), outputs


def _with(evidence: RankEvidence, said: Diagnostics) -> RankEvidence:
    """An answer that the probe took earlier can arrive after the script's last words."""
    newer = replace(evidence, diagnostics=said)
    ended = evidence.diagnostics.ended_at is not None and said.ended_at is None
    return newer if has_failed(newer) or not (has_failed(evidence) or ended) else evidence
