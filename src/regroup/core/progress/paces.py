"""The way of the ranks' paces to the first node, which looks for a straggler among them.

They come every few seconds, so they go between the launchers, by the tree of the snapshots' votes.
The job hears only of what is found. A pace that is lost is not missed: the next ones say as much.
"""

from msgspec.structs import replace

from regroup.core.actions import Output, Say
from regroup.core.diagnosis import stragglers
from regroup.core.job.assigning import Assignments
from regroup.core.snapshot import tree
from regroup.core.spec import Place
from regroup.core.wire.peers import Paces
from regroup.core.wire.progress import Straggled
from regroup.core.wire.record import Record

_LOSSES = 3  # One is a node's loss, which has words of its own.
_UNREACHED = (
    "cannot reach the launcher of {}, so no straggler can be found; unless that node is lost,"
    " look for a firewall"
)


class Pacing(Record, frozen=True):
    nodes: Assignments = ()
    tally: stragglers.Tally = stragglers.Tally()  # Of a group's first node, only `arrived`.
    told: Straggled | None = None  # Last,
    named: frozenset[int] = frozenset()  # and the ranks that it has ever told of.
    sent_to: int | None = None  # The node that the last went to, until a connection is lost.
    losses: int = 0


Step = tuple[Pacing, list[Output]]


def from_ranks(pacing: Pacing, place: Place, paces: Paces) -> Step:
    return _send(pacing, place, tree.group_of(place.node_rank, place.nodes).start, paces)


def from_node(pacing: Pacing, place: Place, paces: Paces, swaps: bool) -> Step:
    if place.node_rank:
        ranks = tree.ranks_of_group(pacing.nodes, place.node_rank)
        tally, of_all = stragglers.gather(pacing.tally, paces.ranks, ranks)
        pacing = replace(pacing, tally=tally)
        return _send(pacing, place, 0, Paces(of_all)) if of_all else (pacing, [])
    tally = stragglers.note(pacing.tally, paces.ranks, place.world_size, place.attempt)
    pacing, found = replace(pacing, tally=tally), tally.found
    steady = swaps and tally.steady
    if found is None:
        if not (pacing.told and pacing.told.steady):
            return pacing, []
        fact = replace(pacing.told, steady=False)
    elif found.rank in pacing.named and (found.rank if steady else None) == _steady(pacing):
        return pacing, []
    else:
        host = next(node.member.host for node in pacing.nodes if found.rank in node.ranks)
        fact = Straggled(place.attempt, replace(found, host=host), steady)
    return replace(pacing, told=fact, named=pacing.named | {fact.straggler.rank}), [fact]


def lost(pacing: Pacing) -> Step:
    if pacing.sent_to is None:
        return pacing, []
    said = Say(_UNREACHED.format(pacing.nodes[pacing.sent_to].member), once=True)
    pacing = replace(pacing, sent_to=None, losses=pacing.losses + 1)
    return pacing, [said] if pacing.losses == _LOSSES else []


def _steady(pacing: Pacing) -> int | None:
    return pacing.told.straggler.rank if pacing.told and pacing.told.steady else None


def _send(pacing: Pacing, place: Place, to: int, paces: Paces) -> Step:
    pacing = pacing if to == place.node_rank else replace(pacing, sent_to=to)
    return pacing, [tree.send(pacing.nodes, place, to, "", paces)]
