"""Where the shares of a whole snapshot lie, and which of them a node restores it from.

A node holds its own ranks' shares, which between them have all that DDP replicates. Its replica
peer holds a replica of each: the manifest, and the tensors that no other node has anyway.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from regroup.core.diagnosis.incident import Divergence
from regroup.core.job.assigning import Assignment, Assignments, index_of, world_size
from regroup.core.wire.record import Record
from regroup.core.wire.snapshots import (
    BackTo,
    BufferId,
    Checkpoint,
    Identity,
    Left,
    Remote,
    Salvage,
    Whole,
)


class Loop(Record, frozen=True):
    """What a node has seen of the loop that a snapshot is of."""

    identity: Identity = Identity()
    left: Left = ""
    freed: bool = False  # Its buffers are gone.
    rolled_back: bool = False  # Ever. A Trainer's own checkpoints may then be of abandoned steps.


class Kept(Record, frozen=True):
    """A State's newest whole snapshot, and the nodes of the attempt that took it."""

    whole: Whole
    assignments: Assignments
    loop: Loop = Loop()
    divergence: Divergence | None = None  # One that it has yet to get past.
    earlier: "Kept | None" = None  # The newest with replicas, while this one has none.
    lost: frozenset[str] = frozenset()  # Those of its nodes that were gone as an attempt began.
    damage: str = ""  # Why a rank could not restore it.
    back_to: BackTo | None = None  # It is given up for this checkpoint, as the user has asked.
    handed_on: Checkpoint | None = None  # What nodes have written as they left, for this attempt.

    @property
    def safe(self) -> "Kept | None":
        """The newest that has replicas."""
        return self.earlier if self.whole.replica is None else self


class Source(Record, frozen=True):
    """Where a rank finds one share of the snapshot, or its replica."""

    rank: int
    where: BufferId | Remote
    rows: BufferId | None = None  # If this share's part of what DDP replicates is to be used.


ToWrite = tuple[int, BufferId, Salvage | None]  # Whose, where, and which of it if not the usual.


def is_part(buffer: BufferId, whole: Whole) -> bool:
    number = whole.replica if buffer.kind == "replica" else whole.buffer
    return buffer.buffer == number or buffer == buffer.frozen


def replica_peers(nodes: Assignments) -> list[int]:
    """For each node, the one that holds its replicas.

    They are pairs, which survive more double losses than a ring, and a ring of three if one is
    left over. Where that would stay within a host, a node of another takes a second one's.
    """
    hosts = [node.member.host for node in nodes]
    sizes, firsts = Counter(hosts), {host: at for at, host in reversed(list(enumerate(hosts)))}
    order = sorted(range(len(nodes)), key=lambda at: (-sizes[hosts[at]], firsts[hosts[at]]))
    peers, half = list(range(len(nodes))), len(nodes) // 2
    for one, other in zip(order[:half], order[len(order) - half :], strict=True):
        peers[one], peers[other] = other, one
    if half and len(nodes) % 2:
        peers[order[half]], peers[order[0]] = peers[order[0]], order[half]
    free = dict.fromkeys(reversed(order))
    for at in order if len(sizes) > 1 else ():
        if hosts[peers[at]] == hosts[at]:
            elsewhere = next((other for other in free if hosts[other] != hosts[at]), None)
            if elsewhere is None:  # Only the largest host can have more such nodes.
                break
            peers[at] = elsewhere
            del free[elsewhere]
    return peers


def replicas_on(nodes: Assignments, index: int) -> dict[int, int]:
    """The ranks whose replicas that node holds, each with its `BufferId.rank` there."""
    theirs = (node for node, peer in zip(nodes, replica_peers(nodes), strict=True) if peer == index)
    return {rank: at for at, rank in enumerate(rank for node in theirs for rank in node.ranks)}


def remote(node: Assignment, buffer: BufferId, whole: Whole) -> Remote:
    return Remote((node.member.address, node.member.transfer_port), buffer, whole.name)


def own_buffer(node: Assignment, rank: int, whole: Whole) -> BufferId:
    return BufferId(whole.name.state, "own", rank - node.first, whole.buffer)


class Holder(NamedTuple):
    """Where the shares of one node's ranks are, or else their replicas."""

    of: Assignment
    node: Assignment
    replicas_at: int | None = None  # The `BufferId.rank` of the first.

    def buffer(self, rank: int, whole: Whole) -> BufferId:
        if self.replicas_at is None:
            return own_buffer(self.of, rank, whole)
        assert whole.replica is not None
        at = self.replicas_at + rank - self.of.first
        return BufferId(whole.name.state, "replica", at, whole.replica)


def holders(kept: Kept, present: Collection[str]) -> list[Holder]:
    """For each node that took it, in their order, if one of these has its shares or replicas."""
    old, counts = kept.assignments, Counter[int]()
    if all(node.name in present for node in old):
        return [Holder(node, node) for node in old]
    found = []
    for node, peer in zip(old, replica_peers(old), strict=True):
        if node.name in present:
            found.append(Holder(node, node))
        elif kept.whole.replica is not None and old[peer].name in present:
            found.append(Holder(node, old[peer], counts[peer]))
        counts[peer] += node.member.nproc
    return found


def is_held(kept: Kept, present: Collection[str]) -> bool:
    """Whether these nodes have each share or its replica.

    A replica leaves out the shards that other nodes have too. Only a manifest tells if all those
    nodes are lost, and so a restore or a commit finds that out.
    """
    return not kept.damage and len(holders(kept, present)) == len(kept.assignments)


def sources(kept: Kept, nodes: Assignments, index: int) -> list[Source]:
    """Those from which the ranks of `nodes[index]` restore a snapshot that is usable."""
    old, own = kept.assignments, nodes[index]
    survivors = [node for node in old if node.name not in kept.lost]
    before = index_of(old, own.name)
    donor = survivors[index % len(survivors)] if before is None else old[before]
    # In a job of another size every rank takes rank 0's own state, as it does from disk.
    wanted = own.ranks if world_size(old) == world_size(nodes) else range(1)
    if kept.whole.footprint.sharded and old != nodes:
        wanted = range(world_size(old))
    found = []
    for holder in holders(kept, {node.name for node in survivors}):
        ranks, gives_rows = holder.of.ranks, holder.of is donor
        if not gives_rows:
            ranks = range(max(ranks.start, wanted.start), min(ranks.stop, wanted.stop))
        for rank in ranks:
            buffer, here = holder.buffer(rank, kept.whole), holder.node.name == own.name
            where = buffer if here else remote(holder.node, buffer, kept.whole)
            rows = buffer if here else BufferId(buffer.state, "fetched", rank)
            found.append(Source(rank, where, rows if gives_rows else None))
    return found


def to_salvage(kept: Kept, present: Collection[str], name: str) -> tuple[ToWrite, ...]:
    """What that node writes of it: its own shares first."""
    old = kept.assignments
    first = next((node for node in old if node.name in present), None)
    lost = tuple(rank for node in old if node.name not in present for rank in node.ranks)
    shares = [
        (rank, holder.buffer(rank, kept.whole), Salvage(lost, rows=holder.of is first))
        for holder in holders(kept, present)
        if holder.node.name == name
        for rank in holder.of.ranks
    ]
    return tuple(sorted(shares, key=lambda share: share[1].kind != "own"))
