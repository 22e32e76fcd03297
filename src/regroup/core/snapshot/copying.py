"""A node's part in replication: it copies the shares of those whose replica peer it is."""

from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.snapshot import placement
from regroup.core.snapshot.replicas import REPLICA_BUFFERS
from regroup.core.snapshot.state import Pending, Snapshots, Step, learn, transfer
from regroup.core.text import size_in_words
from regroup.core.wire.peers import Replicate, Replicated, Room
from regroup.core.wire.snapshots import BUFFERS, NO_MEMORY, BufferId, Footprint, Whole


def check_room(snapshots: Snapshots, state: str, footprint: Footprint) -> Step:
    own = BUFFERS * snapshots.own.member.nproc * footprint.size
    replicas = len(REPLICA_BUFFERS) * len(snapshots.replicas) * footprint.replica_size
    return snapshots, [a.CheckRoom(state, own + replicas)]


def room_checked(snapshots: Snapshots, event: e.RoomChecked) -> Step:
    shortage = ""
    if event.room < event.needed:
        shortage = (
            f"{NO_MEMORY} on {snapshots.own.member}, where they would take"
            f" {size_in_words(event.needed)} with the snapshots, of {size_in_words(event.room)}"
        )
    return snapshots, [snapshots.send_up(event.state, Room(shortage))]


def replicate(snapshots: Snapshots, state: str, order: Replicate, now: float) -> Step:
    if snapshots.cleared:  # It would overwrite what the job has been told is here.
        return snapshots, []
    snapshots, outputs = learn(snapshots, order.whole, order.safe, now)
    if order.whole:
        snapshots, more = _copy(snapshots, order.whole, order.buffer, Pending(state, "replicate"))
        outputs += more
    return snapshots, outputs


def settle(snapshots: Snapshots, wholes: Mapping[str, Whole]) -> Step:
    """The attempt is over, and the job waits for these so that nodes can leave."""
    outputs: list[a.Output] = []
    for state, whole in wholes.items():
        assert whole.replica is not None
        snapshots, more = _copy(snapshots, whole, whole.replica, Pending(state, "settle"))
        outputs += more
    return snapshots, outputs


def copied(snapshots: Snapshots, pending: Pending, event: e.Transferred) -> Step:
    own, state = snapshots.own.member, pending.state
    error = event.error and f"{own} could not copy its peer's share: {event.error}"
    if pending.purpose == "replicate":
        shortage = f"{NO_MEMORY} on {own}" if event.cause == "memory" else ""
        return snapshots, [snapshots.send_up(state, Replicated(error, shortage))]
    if error:
        return snapshots, [a.Say(error)]
    return replace(snapshots, replicated=snapshots.replicated | {state}), []


def _copy(snapshots: Snapshots, whole: Whole, buffer: int, pending: Pending) -> Step:
    shares = []
    for rank, at in snapshots.replicas.items():
        node = snapshots.node_of(rank)
        source = placement.remote(node, placement.own_buffer(node, rank, whole), whole)
        shares.append((source, BufferId(pending.state, "replica", at, buffer)))
    if not shares:
        return copied(snapshots, pending, e.Transferred(0))
    return transfer(snapshots, pending, "replica", shares)
