"""The first node of an attempt keeps a coordinator for each State, and sends what they decide."""

import itertools
import math
from collections.abc import Sequence

from msgspec.structs import replace

from regroup.core.actions import Output
from regroup.core.diagnosis.incident import Divergence
from regroup.core.snapshot import coordinator, divergence, freeing, identity, writing
from regroup.core.snapshot.coordinator import Abandon, Coordinator, Diverged, NewAttempt
from regroup.core.snapshot.saving import Disk
from regroup.core.snapshot.state import Snapshots, Step, learn
from regroup.core.wire import protocol as p
from regroup.core.wire.peers import (
    AskRoom,
    Bundle,
    Flush,
    FromRanks,
    Gone,
    Replicate,
    Replicated,
    Reply,
    Room,
    Tell,
)
from regroup.core.wire.snapshots import Commit, Committed, Drop, Grant, Identity, Write

Events = Sequence[coordinator.Event]


def begin(snapshots: Snapshots, anew: bool, now: float) -> Step:
    place, outputs = snapshots.place, list[Output]()
    for state, kept in snapshots.known.items() if place.node_rank == 0 else ():
        held = snapshots.of(state)
        saved = kept.loop.left == "end" and bool(kept.whole.directory)
        attempt = NewAttempt(
            place.world_size, place.nodes, held.newest, anew, saved, kept.divergence, held.safe
        )
        snapshots, more = hear(snapshots, state, [attempt], now)
        outputs += more
    return snapshots, outputs


def deadline(snapshots: Snapshots) -> float:
    ours = snapshots.coordinators.values()
    return min((min(one.disk.deadline, one.replicas.deadline) for one in ours), default=math.inf)


def hear(snapshots: Snapshots, state: str, events: Events, now: float) -> Step:
    """With no State, they are about all of them."""
    if snapshots.abandoned and snapshots.cleared:
        # The node may have answered Settle, and then the rollback waits for no further write.
        events = [one for one in events if not _may_start_write(one)]
    outputs: list[Output] = []
    questions = [one for one in events if isinstance(one, FromRanks) and _says(one, Identity)]
    gone = [rank for one in events if isinstance(one, Gone) for rank in one.ranks]
    if questions or gone:
        everyone = snapshots.gone.union(gone) if gone else snapshots.gone
        snapshots = replace(snapshots, questions=(*snapshots.questions, *questions), gone=everyone)
        snapshots, outputs = _name(snapshots)
    events = [one for one in events if not _says(one, Identity)]
    for name in () if not events else [state] if state else snapshots.coordinators:
        snapshots, more = _tell(snapshots, name, events, now)
        outputs += more
    if any(isinstance(one, Committed | Room | Replicated) or _says(one, Drop) for one in events):
        outputs += freeing.orders(snapshots)
    return snapshots, outputs


def hear_bundle(snapshots: Snapshots, bundle: Bundle, now: float) -> Step:
    outputs: list[Output] = []
    for state, items in itertools.groupby(bundle.items, key=lambda item: item[0]):
        if state not in snapshots.salvaging:
            snapshots, more = hear(snapshots, state, [said for _, said in items], now)
            outputs += more
    return snapshots, outputs


def _may_start_write(event: coordinator.Event) -> bool:
    """Other than at the leader's word: a rank's message, or a scheduler's warning."""
    return isinstance(event, FromRanks) or (isinstance(event, Flush) and event.announce)


def _says(event: coordinator.Event, kind: type) -> bool:
    return isinstance(event, FromRanks) and isinstance(event.message, kind)


def _name(snapshots: Snapshots) -> Step:
    """Rank 0's loop is looked up, and each rank's with the same number is taken to be that one."""
    named, gone = dict(snapshots.named), 0 in snapshots.gone
    asked = [(one, one.message) for one in snapshots.questions if isinstance(one.message, Identity)]
    for question, mine in asked:
        if mine.order not in named and (0 in question.ranks or gone):
            new = f"{snapshots.place.attempt}/{mine.order}"
            found = identity.find(
                mine, snapshots.known, named.values(), new, snapshots.place.reload
            )
            if kept := snapshots.known.get(found.state):
                lost_step = None if snapshots.of(found.state).kept else kept.whole.name.step
                found = replace(
                    found,
                    lost_step=lost_step,
                    divergence=kept.divergence,
                    back_to=kept.back_to,
                    handed_on=kept.handed_on,
                    rolled_back=kept.loop.rolled_back,
                )
            named[mine.order] = found
    replies: list[Output] = []
    for order in dict.fromkeys(mine.order for _, mine in asked if mine.order in named):
        ranks = (rank for one, mine in asked if mine.order == order for rank in one.ranks)
        replies += snapshots.send_down(order, Reply(tuple(sorted(ranks)), named[order]))
    waiting = tuple(question for question, mine in asked if mine.order not in named)
    return replace(snapshots, named=named, questions=waiting), replies


def _note_saves(snapshots: Snapshots, before: Disk, ours: Coordinator, now: float) -> Snapshots:
    saves, disk = snapshots.saves, ours.disk
    if not ours.settings.directory or (disk is before and saves.at is not None):
        return snapshots
    saves = replace(saves, failed=saves.failed + disk.failed - before.failed)
    step = (disk.saved[0] or None) if disk.saved else saves.step
    if saves.at is None or (disk.saved != before.saved and (before.saved or step != saves.step)):
        saves = replace(saves, step=step, at=now)
    return replace(snapshots, saves=saves)


def _tell(snapshots: Snapshots, state: str, events: Events, now: float) -> Step:
    nodes, ours, attempt = (
        snapshots.nodes,
        snapshots.coordinators.get(state),
        snapshots.place.attempt,
    )
    if ours is None:
        if not any(isinstance(event, FromRanks | NewAttempt) for event in events):
            return snapshots, []  # Late news of a State that has been freed.
        ours = Coordinator(snapshots.place.world_size, len(nodes))
        ours, _ = coordinator.decide(ours, [Gone(tuple(snapshots.gone))], now)
    before, whole = ours.disk, ours.whole
    ours, actions = coordinator.decide(ours, events, now)
    if snapshots.torn and ours.disk.is_busy:
        # Some node may never hear of the write, and the job's end would wait for it.
        ours, after = coordinator.decide(ours, [Abandon()], now)
        actions = [action for action in (*actions, *after) if not isinstance(action, Write)]
    if ours.owed and ours.whole is not whole and len(nodes) > 1:
        # Its Grants wait for the disk. Nodes that lose the back end must all write this one.
        actions.append(Tell((), Grant(ours.whole, None), ours.replicas.safe))
    snapshots = _note_saves(snapshots, before, ours, now)
    snapshots = replace(snapshots, coordinators={**snapshots.coordinators, state: ours})
    snapshots, outputs = learn(snapshots, ours.whole, ours.replicas.safe, now)
    for action in actions:
        match action:
            case Tell() if snapshots.saves.at is not None:
                told = replace(action, saves=snapshots.saves.shifted(-now))
                outputs += snapshots.send_down(state, told)
            case Tell() | Reply() | Write() | AskRoom() | Replicate():
                outputs += snapshots.send_down(state, action)
            case Commit():
                snapshots, more = writing.order(snapshots, action.write, now, commit=action)
                outputs += more
            case Diverged(votes=votes):
                finite_step = ours.whole.name.step if ours.whole else 0
                earlier, on_nan = ours.divergence, ours.settings.on_nan
                incident = divergence.incident(votes, finite_step, earlier, on_nan, nodes)
                outputs.append(p.Trouble(attempt, incident))
            case Divergence():
                outputs.append(p.Note(attempt, passed=action))
            case _:
                outputs.append(action)
    return snapshots, outputs
