"""A node's rules for ranks inside a restartable function. `restart_mode` says which can stay."""

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core.job import restart_mode
from regroup.core.node.state import Ending, Node, Rank, Running, Step
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p


def reconsider(node: Node, now: float) -> Step:
    """Let a rank go that was meant to stay, and give it the usual time to end."""
    if not isinstance(node.phase, Ending):
        return node, []
    over = node.stop is not None or node.settle is not None
    going = [
        replace(rank, staying=False, parked=False, kill_at=now + node.spec.grace_s)
        for rank in node.ranks
        if rank.staying and (over or not restart_mode.can_stay(rank, node.ranks))
    ]
    return node.having(going), [a.TellProbes(rank.worker, m.Dismiss()) for rank in going]


def report_returned(node: Node, running: Running, now: float) -> Step:
    """Once no rank is left whose failure would call the others back."""
    returned = [
        rank.inside and rank.evidence.diagnostics.returned for rank in node.ranks if rank.alive
    ]
    if running.returned or not (returned and all(returned)):
        return node, []
    return replace(node, phase=replace(running, returned=True)), [p.Returned(node.attempt)]


def release(node: Node) -> Step:
    released = [_released(rank) for rank in node.ranks if rank.inside]
    if isinstance(node.phase, Running):
        node = replace(node, phase=replace(node.phase, returned=False))
    return node.having(released), [a.TellProbes(rank.worker, m.Release()) for rank in released]


def _released(rank: Rank) -> Rank:
    said = replace(rank.evidence.diagnostics, returned=False, restartable=False)
    return replace(rank, inside=None, evidence=replace(rank.evidence, diagnostics=said))
