"""Which snapshot an attempt resumes from: each State's newest whole one, if its nodes can have it.

When an attempt has ended, each node tells the leader the newest whole snapshot that it knows of.
One node's word is enough, since every rank has voted for what is whole. The leader names the
newest in StartAttempt, so all ranks resume from the same.

The same nodes can always restore it. Other nodes can if it has no shards, so that every node held
all the replicated state, and if each rank's own state is still on its node or on the next one.

If they cannot, no older one will do: its buffers have been written over. The ranks are then given
none, and read the newest checkpoint in their directory, or start afresh. Where no node is lost yet,
`job/starting` has that checkpoint written first or, with no directory, keeps the same nodes.
"""

from collections.abc import Iterable, Mapping

from regroup.core.job.assigning import Assignments, world_size
from regroup.core.snapshot.placement import Kept, replica_peer
from regroup.core.wire.snapshots import Whole


def newest(
    before: Mapping[str, Kept], reports: Iterable[Mapping[str, Whole]], nodes: Assignments
) -> dict[str, Kept]:
    """After an attempt of these nodes, which began with `before` and has taken `reports`."""
    taken = sorted((whole for report in reports for whole in report.values()), key=lambda w: w.age)
    return {**before, **{whole.name.state: Kept(whole, nodes) for whole in taken}}


def is_usable(kept: Kept, nodes: Assignments) -> bool:
    old = kept.assignments
    if old == nodes:
        return True
    if kept.whole.bound:
        return False
    present = {node.name for node in nodes}
    needed = range(len(old) if world_size(old) == world_size(nodes) else 1)
    return all({old[i].name, old[replica_peer(old, i)].name} & present for i in needed)


def going_back(kept: Kept) -> str:
    back = "the newest checkpoint in its directory" if kept.whole.lasting else "the start"
    return f"a part of step {kept.whole.name.step}'s state went with a node; going back to {back}"
