"""The node's state machine: one machine's processes and their deadlines.

    IDLE -----a Place----> RUNNING --EndAttempt or Stop--> ENDING
      ^-----------------------+-------every rank swept-------+

`decide` first notes an event in the state. Then every rule in `_RULES` looks at the new state and
the time, and acts if its moment has come. So the order in which news arrives does not matter.
"""

import math
import signal
from collections.abc import Callable

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.cause import has_failed, is_suspect
from regroup.core.diagnosis.evidence import Diagnostics, RankEvidence
from regroup.core.diagnosis.incident import Incident, RestartMode
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.drill.faults import Plan
from regroup.core.node import collecting, ending, in_place, injection, stalls, standbys
from regroup.core.node import state as n
from regroup.core.node.state import Node, Phase, Rank, Step
from regroup.core.snapshot import node_snapshots
from regroup.core.spec import WARNINGS, JobSpec, Place
from regroup.core.text import signal_name
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p

_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def new_node(spec: JobSpec, host: str) -> Node:
    return Node(spec, host, cold=spec.cold, plans=tuple(Plan(fault) for fault in spec.faults))


def decide(node: Node, event: n.Event, now: float) -> Step:
    node, actions = _note(node, event, now)
    for rule in _RULES:
        node, more = rule(node, now)
        actions += more
    return node, actions


def deadline(node: Node) -> float:
    """When the node next needs a Tick."""
    moments = [collecting.deadline(node), ending.deadline(node)]
    if node.healthy:
        moments += [node.stock_at, injection.deadline(node)]
    return min(moments)


def _note(node: Node, event: n.Event, now: float) -> Step:
    match event:
        case m.Loaded():
            node, actions = _go_cold(node, event.cold_reason) if event.cold_reason else (node, [])
            return node, [*actions, *([] if node.evicted else [n.Announce()])]
        case m.LoadFailed():
            return node, [n.Say(event.reason), n.TellJob(p.Broken(event.status))]
        case Place():
            return _start(node, event, now)
        case n.Spare():
            return standbys.stock(node, range(node.spec.nproc))
        case n.Evicted():
            return ending.kill(ending.dismiss(replace(node, evicted=True, settle=None), now), now)
        case p.Settle():
            return ending.dismiss(replace(node, settle=event), now), []
        case n.WritesDone() if node.saving:
            settled = p.Settled(node.saving.attempt, node.saving.save)
            return replace(node, saving=None), [n.TellJob(settled)]
        case p.Testify():
            return collecting.testify(node, event, now)
        case p.Release():
            return in_place.release(node)
        case p.Look():
            return collecting.look(node, event, now)
        case n.Queried():
            return collecting.query(node, now)
        case n.Examinations():
            return collecting.examined(node, event)
        case p.EndAttempt():
            node = replace(node, restarts=event.verdict.restarts) if event.verdict else node
            return ending.abort(node, event.verdict, now)
        case p.Stop():
            return ending.stop(node, event.signum, now)
        case n.Signalled():
            return _signalled(node, event.signum, now)
        case n.Broke() if node.healthy and event.attempt == node.attempt:
            lost = Incident(kind="signal", summary=event.summary) if event.summary else None
            text = "lost the connection to another node's launcher, which snapshots need"
            said: list[n.Action] = [] if lost else [n.Say(text)]
            return replace(node, troubled=True), [*said, n.TellJob(p.Trouble(node.attempt, lost))]
        case n.FromWorker():
            return _from_worker(node, event, now)
    return node, []


def _go_cold(node: Node, reason: str) -> Step:
    actions: list[n.Action] = [] if node.cold else [n.Say(f"starting workers cold: {reason}")]
    return replace(node, cold=True), actions


def _start(node: Node, place: Place, now: float) -> Step:
    parked = {i: rank for i, rank in enumerate(node.ranks) if rank.parked and not rank.swept}
    if node.attempt < 0 < place.attempt:  # A spare does not repeat what was done before it came.
        node = replace(node, plans=tuple(replace(plan, fired=1) for plan in node.plans))
    node, kills = standbys.move(node, place)
    node, forks = standbys.stock(node, (i for i in range(node.spec.nproc) if i not in parked))
    left, ranks = dict(node.standbys), []
    for local_rank, number in enumerate(range(place.first, place.first + node.spec.nproc)):
        if old := parked.get(local_rank):
            evidence = RankEvidence(number, node.host, old.evidence.pid, death=old.evidence.death)
            rank = Rank(old.worker, evidence, old.probes, imports=old.imports, inside=old.inside)
            ranks.append(replace(rank, resumed=True))
        else:
            standby = left.pop(local_rank)
            ranks.append(Rank(standby.worker, RankEvidence(number, node.host, standby.pid)))
    starts = [n.StartWorker(r.worker, i, node.cold, r.resumed) for i, r in enumerate(ranks)]
    node = replace(
        node,
        phase=Phase.RUNNING,
        place=replace(place, marks=injection.marks(node, place)),
        ranks=tuple(ranks),
        standbys=left,
        returned=False,
        troubled=False,
        stalls_told=0,
        training=False,
        verdict=None,
        armed=False,
        arm_at=now + config.GROUPLESS_AFTER_S if node.plans else math.inf,
        caught_at=math.inf,
        stock_at=math.inf,
        close_store_at=math.inf,
    )
    return node, [n.OpenAttempt(place), *kills, *forks, *starts]


def _signalled(node: Node, signum: int, now: float) -> Step:
    if signum in WARNINGS:
        program = node.spec.mode == "program"
        warnings: list[n.Action] = [
            n.TellKeeper(rank.worker, m.Warn(signum, rank.probes, program))
            for rank in node.ranks
            if rank.alive
        ]
        unheard = n.Say(f"{signal_name(signum)} came while no rank was running")
        # A scheduler's time is nearly up.
        return node, [n.TellCustody(node_snapshots.Flush()), *(warnings or [unheard])]
    actions: list[n.Action] = []
    if signum == signal.SIGINT and node.saving:
        actions.append(n.TellCustody(node_snapshots.Interrupted()))
    if node.stop is None:
        return node, [*actions, n.TellJob(p.StopAsked(signum))]
    # Schedulers repeat their SIGTERM. Only the keyboard's signals mean "now" the second time.
    node, kills = ending.kill(node, now) if signum in _KEYBOARD else (node, [])
    return node, actions + kills


def _from_worker(node: Node, event: n.FromWorker, now: float) -> Step:
    worker, message = event.worker, event.message
    for local_rank, standby in node.standbys.items():
        if standby.worker == worker:
            return standbys.hear(node, local_rank, message, now)
    rank = next((rank for rank in node.ranks if rank.worker == worker), None)
    if rank is None or rank.swept:
        return node, []
    evidence = rank.evidence
    actions: list[n.Action] = []
    match message:
        case m.AboutState() if not node.evicted:
            word = node_snapshots.FromRank(message.state, evidence.rank, message.message)
            return node, [n.TellCustody(word)]
        case m.Forked():
            rank = replace(rank, evidence=replace(evidence, pid=message.pid))
        case m.Attached():
            if not has_failed(evidence):  # A wrapper's next Python starts with a clean record.
                evidence = replace(evidence, diagnostics=Diagnostics(own=message.own))
            probes = (*rank.probes, message.pid)
            rank = replace(rank, evidence=evidence, probes=probes, warm=message.warm)
        case n.Detached():
            left = list(rank.probes)  # A worker that went cold attaches twice with one pid.
            if message.pid in left:
                left.remove(message.pid)
            rank = ending.detached(
                node, replace(rank, probes=tuple(left), asked=False, stall=None), now
            )
        case m.Joining():
            node, rank = replace(node, uses_groups=True), replace(rank, joining=True)
        case m.Joined():
            rank = replace(rank, joined=True)
        case m.Stepped():
            rank = replace(rank, step=max(rank.step, message.step))
        case m.Reported():
            newer = replace(evidence, diagnostics=message.diagnostics)
            # An answer that the probe took earlier can arrive after the script's last words.
            ended = evidence.diagnostics.ended_at is not None and newer.diagnostics.ended_at is None
            if has_failed(newer) or not (has_failed(evidence) or ended):
                evidence = newer
            rank = ending.testified(node, replace(rank, evidence=evidence, asked=False), now)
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
            rank = replace(rank, imports=message.imports)
        case m.CannotStay():
            return ending.cannot_stay(node, rank, message, now)
        case m.OnDevices():
            rank = replace(rank, devices=message)
            actions = [n.TellKeeper(worker, m.WatchCards(message.uuids))]
        case m.Unfit():
            node, actions = standbys.note_unfit(node, message.module, message.reason)
        case m.WentCold():
            if message.recorded:
                node, actions = standbys.note_unfit(node, message.recorded, message.reason)
            else:
                node, actions = _go_cold(node, message.reason)
            if message.late:
                actions.append(n.TellJob(p.Unfaithful(node.attempt)))
        case m.Unheard():
            text = f"{signal_name(message.signum)} was not passed to scripts that have no handler"
            actions = [n.Say(text, once=True)]
        case m.Died():
            rank = replace(rank, evidence=replace(evidence, death=message.death))
            if not (rank.parked or node.evicted):
                actions = [n.TellCustody(node_snapshots.RankDied(evidence.rank))]
        case m.Swept():
            rank = replace(rank, swept=True)
            actions = [
                n.Say(f"SIGKILL did not end {process} of rank {evidence.rank}; it is left behind")
                for process in message.stuck
            ]
            actions += [
                n.Say(f"{card} has not given back the memory of rank {evidence.rank}; going on")
                for card in message.cards
            ]
    return node.having([rank]), actions


def _report_trouble(node: Node, now: float) -> Step:
    if node.healthy and any(has_failed(rank.evidence) for rank in node.ranks):
        explained = any(map(is_suspect, node.evidence))
        trouble = p.Trouble(node.attempt, None, explained, collecting.failed_after(node))
        return replace(node, troubled=True), [n.TellJob(trouble)]
    return node, []


def _report_training(node: Node, now: float) -> Step:
    if not node.healthy or node.training:
        return node, []
    if node.uses_groups:
        up = all(rank.joined for rank in node.ranks)
    else:
        up = all(rank.probes or (node.cold and rank.evidence.pid) for rank in node.ranks)
    if not up:
        return node, []
    new = [rank for rank in node.ranks if not rank.resumed]
    mode: RestartMode = "in-process" if not new else "warm" if all(r.warm for r in new) else "cold"
    node = replace(node, training=True, stock_at=now + config.STOCK_AFTER_S)
    return node, [n.TellJob(p.Training(node.attempt, mode))]


def _report_cleared(node: Node, now: float) -> Step:
    failed_unjudged = node.phase is Phase.RUNNING and node.troubled
    if (
        node.phase is Phase.IDLE
        or failed_unjudged
        or not all(r.swept or r.parked for r in node.ranks)
    ):
        return node, []
    if node.settle or node.evicted:
        return replace(node, phase=Phase.IDLE), []
    cleared = p.Cleared(
        node.attempt, node.evidence, in_place.next_mode(node), in_place.parked_in(node)
    )
    # Unless the attempt has failed, ranks on other nodes may still need the store.
    close: list[n.Action] = [n.CloseStore()] if node.phase is Phase.ENDING and not node.stop else []
    return replace(node, phase=Phase.IDLE), [*close, n.TellJob(cleared)]


def _report_settled(node: Node, now: float) -> Step:
    if node.phase is not Phase.IDLE or not (node.settle or node.evicted):
        return node, []
    actions: list[n.Action] = [n.CloseStore()]
    if node.settle is None:
        actions.append(n.Announce())
    elif node.settle.save and node.place.node_rank == 0:
        actions.append(n.TellCustody(node_snapshots.Flush()))
    return replace(node, settle=None, saving=node.settle or node.saving, evicted=False), actions


_RULES: tuple[Callable[[Node, float], Step], ...] = (
    _report_trouble,
    _report_training,
    standbys.restock,
    standbys.teach,
    standbys.make_contexts,
    injection.inject,
    injection.notice_caught,
    stalls.report_stalls,
    stalls.report_pace,
    in_place.report_returned,
    collecting.conclude,
    in_place.reconsider,
    ending.escalate,
    _report_cleared,
    _report_settled,
    collecting.conclude,  # Again, for one that the end of the attempt has overtaken.
)
