"""Where the shares of a whole snapshot lie, and what a node has to fetch to restore from it.

A node holds its own ranks' shares, which between them have all replicated state. The next seat,
its buddy, holds a copy of each one's small part: the manifest and the per-rank tensors.
"""

from regroup.core.ledger import Whole
from regroup.core.membership import Seats, index_of, world_size
from regroup.core.record import Record


class Kept(Record, frozen=True):
    """A State's newest whole snapshot, and the seats of the attempt that took it."""

    whole: Whole
    seats: Seats


class Source(Record, frozen=True):
    node: str
    rank: int
    full: bool  # Else its small part is enough.


def buddy(seats: Seats, index: int) -> str:
    return seats[(index + 1) % len(seats)].name


def is_usable(kept: Kept, seats: Seats) -> bool:
    if kept.seats == seats:
        return True
    if kept.whole.bound:
        return False
    present = {seat.name for seat in seats}
    needed = kept.seats if world_size(kept.seats) == world_size(seats) else kept.seats[:1]
    return all({seat.name, buddy(kept.seats, i)} & present for i, seat in enumerate(needed))


def sources(kept: Kept, seats: Seats, index: int) -> list[Source]:
    """The shares from which the ranks of `seats[index]` restore a snapshot that is usable."""
    present = {seat.name for seat in seats}
    survivors = [seat for seat in kept.seats if seat.name in present]
    before = index_of(kept.seats, seats[index].name)
    donor = survivors[index % len(survivors)] if before is None else kept.seats[before]
    found = [Source(donor.name, rank, True) for rank in donor.ranks]
    # In a job of another size every rank takes rank 0's part, as it does from disk.
    wanted = seats[index].ranks if world_size(kept.seats) == world_size(seats) else range(1)
    for at, seat in enumerate(kept.seats):
        holder = seat.name if seat.name in present else buddy(kept.seats, at)
        found += [Source(holder, r, False) for r in seat.ranks if r in wanted and seat != donor]
    return found
