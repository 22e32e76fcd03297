"""A node's rules for ranks inside a restartable function."""

from msgspec.structs import replace

from regroup.core.diagnosis.evidence import Diagnostics
from regroup.core.diagnosis.incident import RestartMode
from regroup.core.node import state as n
from regroup.core.node.state import Node, Phase, Rank, Step
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p


def can_stay(node: Node, rank: Rank) -> bool:
    """A new process begins at the script's top, so it can only join others in their first call."""
    if rank.inside is None or not rank.alive or rank.evidence.diagnostics.transport_broke:
        return False
    return rank.inside.call == 0 or all(
        other.alive and other.inside and other.inside.call == rank.inside.call
        for other in node.ranks
    )


def next_mode(node: Node) -> RestartMode:
    """How the next attempt's ranks would start, were it now."""
    if node.ranks and all(rank.parked and not rank.swept for rank in node.ranks):
        return "in-process"
    return "cold" if node.cold else "warm"


def parked_in(node: Node) -> int | None:
    return next((r.inside.call for r in node.ranks if r.parked and r.inside and not r.swept), None)


def reconsider(node: Node, now: float) -> Step:
    """Let a rank go that was meant to stay, and give it the usual time to end."""
    if node.phase is not Phase.ENDING:
        return node, []
    over = node.stop is not None or node.settle is not None
    going = [rank for rank in node.ranks if rank.staying and (over or not can_stay(node, rank))]
    ranks = (
        replace(r, staying=False, parked=False, kill_at=now + node.spec.grace_s) for r in going
    )
    return node.having(ranks), [n.TellProbes(rank.worker, m.Dismiss()) for rank in going]


def report_returned(node: Node, now: float) -> Step:
    """Once no rank is left whose failure would call the others back."""
    if not node.healthy or node.returned:
        return node, []
    living = [rank for rank in node.ranks if rank.alive]
    returned = [rank for rank in living if rank.inside and rank.evidence.diagnostics.returned]
    if not returned or len(returned) < len(living):
        return node, []
    return replace(node, returned=True), [n.TellJob(p.Returned(node.attempt))]


def release(node: Node) -> Step:
    inside = [rank for rank in node.ranks if rank.inside]
    ranks = (
        replace(r, inside=None, evidence=replace(r.evidence, diagnostics=_gone_on(r)))
        for r in inside
    )
    node = replace(node.having(ranks), returned=False)
    return node, [n.TellProbes(rank.worker, m.Release()) for rank in inside]


def _gone_on(rank: Rank) -> Diagnostics:
    return replace(rank.evidence.diagnostics, returned=False, restartable=False)
