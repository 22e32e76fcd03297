"""The first node of an attempt keeps a coordinator for each State, and sends what they decide."""

import bisect

from msgspec.structs import replace

from regroup.core.actions import Output
from regroup.core.snapshot import coordinator, writing
from regroup.core.snapshot.coordinator import Coordinator, NewAttempt
from regroup.core.snapshot.state import Snapshots, Step, learn
from regroup.core.wire.peers import Gone, Tell
from regroup.core.wire.snapshots import Commit, Write


def begin(snapshots: Snapshots, anew: bool, now: float) -> Step:
    place, outputs = snapshots.place, list[Output]()
    for state in {**snapshots.coordinators, **snapshots.states} if place.node_rank == 0 else ():
        attempt = NewAttempt(place.world_size, place.nodes, snapshots.of(state).newest, anew)
        snapshots, more = hear(snapshots, state, attempt, now)
        outputs += more
    return snapshots, outputs


def hear(snapshots: Snapshots, state: str, event: coordinator.Event, now: float) -> Step:
    """With no State, it is about all of them."""
    if isinstance(event, Gone):
        snapshots = replace(snapshots, gone=(*snapshots.gone, event))
    outputs: list[Output] = []
    for name in [state] if state else snapshots.coordinators:
        snapshots, more = _tell(snapshots, name, event, now)
        outputs += more
    return snapshots, outputs


def _tell(snapshots: Snapshots, state: str, event: coordinator.Event, now: float) -> Step:
    nodes, ours = snapshots.nodes, snapshots.coordinators.get(state)
    if ours is None:
        ours = Coordinator(snapshots.place.world_size, len(nodes))
        for gone in snapshots.gone:
            ours, _ = coordinator.decide(ours, gone, now)
    ours, actions = coordinator.decide(ours, event, now)
    snapshots = replace(snapshots, coordinators={**snapshots.coordinators, state: ours})
    snapshots, outputs = learn(snapshots, ours.whole, now)
    for action in actions:
        match action:
            case Tell():
                after = bisect.bisect(nodes, action.rank, key=lambda node: node.first)
                outputs.append(snapshots.send(nodes[after - 1], state, action))
            case Write():
                outputs += [snapshots.send(node, state, action) for node in nodes]
            case Commit():
                snapshots, more = writing.order(snapshots, action.write, action, now)
                outputs += more
            case _:
                outputs.append(action)
    return snapshots, outputs
