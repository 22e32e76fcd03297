"""Where the shares of a whole snapshot lie, and what a node has to fetch to restore from it.

A node holds its own ranks' shares, which between them have all replicated state. The next assignment,
its replica peer, holds a copy of each one's small part: the manifest and the per-rank tensors.
"""

from regroup.core.job.assigning import Assignments, index_of, world_size
from regroup.core.snapshot.coordinator import Whole
from regroup.core.wire.record import Record


class Kept(Record, frozen=True):
    """A State's newest whole snapshot, and the assignments of the attempt that took it."""

    whole: Whole
    assignments: Assignments


class Source(Record, frozen=True):
    node: str
    rank: int
    full: bool  # Else its small part is enough.


def replica_peer(assignments: Assignments, index: int) -> str:
    return assignments[(index + 1) % len(assignments)].name


def is_usable(kept: Kept, assignments: Assignments) -> bool:
    if kept.assignments == assignments:
        return True
    if kept.whole.bound:
        return False
    present = {assignment.name for assignment in assignments}
    needed = (
        kept.assignments
        if world_size(kept.assignments) == world_size(assignments)
        else kept.assignments[:1]
    )
    return all(
        {assignment.name, replica_peer(kept.assignments, i)} & present
        for i, assignment in enumerate(needed)
    )


def sources(kept: Kept, assignments: Assignments, index: int) -> list[Source]:
    """The shares from which the ranks of `assignments[index]` restore a snapshot that is usable."""
    present = {assignment.name for assignment in assignments}
    survivors = [assignment for assignment in kept.assignments if assignment.name in present]
    before = index_of(kept.assignments, assignments[index].name)
    donor = survivors[index % len(survivors)] if before is None else kept.assignments[before]
    found = [Source(donor.name, rank, True) for rank in donor.ranks]
    # In a job of another size every rank takes rank 0's part, as it does from disk.
    wanted = (
        assignments[index].ranks
        if world_size(kept.assignments) == world_size(assignments)
        else range(1)
    )
    for at, assignment in enumerate(kept.assignments):
        holder = (
            assignment.name if assignment.name in present else replica_peer(kept.assignments, at)
        )
        found += [
            Source(holder, r, False)
            for r in assignment.ranks
            if r in wanted and assignment != donor
        ]
    return found
