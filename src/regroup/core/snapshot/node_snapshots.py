"""A node's part in one attempt's snapshots: which it takes for whole, and what it may overwrite.

A rank's word goes by way of the node's replica peer to the coordinator on the first assignment, and Grants come
straight back. On one node all three are the same. A state is one State.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core.job.assigning import Assignment, Assignments, index_of
from regroup.core.snapshot import coordinator
from regroup.core.snapshot.coordinator import Grant, Whole
from regroup.core.snapshot.placement import replica_peer
from regroup.core.wire import peers
from regroup.core.wire import protocol as p
from regroup.core.wire.record import Record


class Custody(Record, frozen=True):
    assignments: Assignments = ()  # None, for a spare.
    index: int = 0
    first: Mapping[str, Whole] = {}  # What the attempt began with.
    newest: Mapping[str, Whole] = {}
    reported: Mapping[str, Whole] | None = None
    fetching: frozenset[str] = frozenset()  # Series of which other nodes still have to send shares.
    opening: Mapping[tuple[str, int], Grant | None] = {}  # With a Grant that waits for those.
    looping: frozenset[tuple[str, int]] = frozenset()
    in_use: bool = False
    torn: bool = False  # Something of this attempt will never arrive.

    @property
    def assignment(self) -> Assignment:
        return self.assignments[self.index]


class FromRank(Record, frozen=True):
    state: str
    rank: int
    word: coordinator.Open | coordinator.Vote | coordinator.Close


class RankDied(Record, frozen=True):
    rank: int


class Relayed(Record, frozen=True):
    """By the node whose replica peer this one is."""

    state: str
    relay: peers.Relay


class Granted(Record, frozen=True):
    state: str
    rank: int
    grant: Grant


class Counted(Record, frozen=True):
    """This node's own coordinator has a whole step."""

    state: str
    whole: Whole


class Fetched(Record, frozen=True):
    state: str


class Flush(Record, frozen=True):
    """The whole snapshots are wanted on disk, if their loops have directories."""


class Interrupted(Record, frozen=True):
    """The user will not wait for that."""


class Dropped(Record, frozen=True):
    node: str
    writing: bool


class Disconnected(Record, frozen=True):
    writing: bool


Event = (
    FromRank
    | RankDied
    | Relayed
    | Granted
    | Counted
    | Fetched
    | Flush
    | Interrupted
    | Dropped
    | Disconnected
)


class ToBuddy(Record, frozen=True):
    node: str
    state: str
    relay: peers.Relay
    copy_of: tuple[int, int] | None = None  # The local rank and buffer whose small part goes along.


class ToCoordinator(Record, frozen=True):
    state: str
    event: peers.ToCoordinator


class KeepCopy(Record, frozen=True):
    state: str
    local_rank: int
    buffer: int
    copy: bytes


class Advance(Record, frozen=True):
    """A newer step is whole, so what was fetched of an older one can go."""

    state: str
    step: int


class TellRank(Record, frozen=True):
    state: str
    local_rank: int
    grant: Grant
    opens: bool  # It answers an Open, and the rank needs to know where its memory is.


class FailAttempt(Record, frozen=True):
    """Ranks wait for a Grant that cannot come."""


Action = ToBuddy | ToCoordinator | KeepCopy | Advance | TellRank | FailAttempt | coordinator.Abandon
Step = tuple[Custody, list[Action]]

_OUT_OF_REACH = coordinator.Abandon("a node that holds a part of it is out of reach")


def begin(start: p.StartAttempt, index: int | None, fetching: frozenset[str]) -> Custody:
    """`index` is this node's assignment."""
    first = {
        state: replace(kept.whole, foreign=kept.assignments != start.assignments)
        for state, kept in start.kept.items()
    }
    assignments = () if index is None else start.assignments
    return Custody(assignments, index or 0, first, first, fetching=fetching, in_use=bool(first))


def report(custody: Custody) -> tuple[Custody, dict[str, Whole]]:
    """The whole snapshots that this attempt has taken. What the node holds of them now stays."""
    taken = {state: w for state, w in custody.newest.items() if w != custody.first.get(state)}
    return replace(custody, reported=custody.newest), taken


def decide(custody: Custody, event: Event) -> Step:
    if not custody.assignments:
        return custody, []
    match event:
        case FromRank():
            return _from_rank(replace(custody, in_use=True), event)
        case RankDied():
            gone = peers.Relay(coordinator.Gone(event.rank))
            return custody, [ToBuddy(replica_peer(custody.assignments, custody.index), "", gone)]
        case Relayed():
            return _relayed(custody, event.state, event.relay)
        case Granted():
            return _granted(custody, event.state, event.rank, event.grant)
        case Counted():
            return _learn(custody, event.state, event.whole)
        case Fetched():
            return _fetched(custody, event.state)
        case Flush() if custody.torn:
            return custody, [_OUT_OF_REACH]
        case Flush() if custody.in_use or custody.index == 0:
            return custody, [ToCoordinator("", coordinator.Flush())]
        case Interrupted():
            return custody, [coordinator.Abandon("Ctrl-C")]
        case Dropped() if index_of(custody.assignments, event.node) is not None:
            return _tear(custody, event.writing)
        case Disconnected():
            custody, actions = _tear(custody, event.writing)
            return custody, [*actions, FailAttempt()] if custody.looping else actions
    return custody, []


def _from_rank(custody: Custody, event: FromRank) -> Step:
    word, key, copy_of = event.word, (event.state, event.rank), None
    known, actions = custody.newest.get(event.state), list[Action]()
    if isinstance(word, coordinator.Open):
        opening = {**custody.opening, key: None}
        custody = replace(custody, looping=custody.looping | {key}, opening=opening)
        actions += [FailAttempt()] if custody.torn else []
    elif isinstance(word, coordinator.Close):
        custody = replace(custody, looping=custody.looping - {key})
    elif len(custody.assignments) > 1 and not (word.bound or word.unable):
        copy_of = event.rank - custody.assignment.first, coordinator.free_buffer(known)
    relay = peers.Relay(coordinator.FromRank(event.rank, word), known)
    onward = ToBuddy(replica_peer(custody.assignments, custody.index), event.state, relay, copy_of)
    return custody, [*actions, onward]


def _relayed(custody: Custody, state: str, relay: peers.Relay) -> Step:
    onward = ToCoordinator(state, relay.word)
    if not relay.copy:
        return custody, [onward]
    if custody.reported is not None and relay.known != custody.reported.get(state):
        return custody, []  # It would overwrite what the job has been told is here.
    local_rank = relay.word.rank - custody.assignments[custody.index - 1].first
    keep = KeepCopy(state, local_rank, coordinator.free_buffer(relay.known), relay.copy)
    custody, actions = _learn(custody, state, relay.known)
    return custody, [keep, *actions, onward]


def _learn(custody: Custody, state: str, whole: Whole | None) -> Step:
    old = custody.newest.get(state)
    if whole is None or (old and (whole.age, not whole.foreign) <= (old.age, not old.foreign)):
        return custody, []
    return replace(custody, newest={**custody.newest, state: whole}), [Advance(state, whole.step)]


def _granted(custody: Custody, state: str, rank: int, grant: Grant) -> Step:
    custody, actions = _learn(custody, state, grant.whole)
    opens = (state, rank) in custody.opening
    if opens and state in custody.fetching:
        return replace(custody, opening={**custody.opening, (state, rank): grant}), actions
    if opens:
        opening = {key: held for key, held in custody.opening.items() if key != (state, rank)}
        custody = replace(custody, opening=opening)
    return custody, [*actions, TellRank(state, rank - custody.assignment.first, grant, opens)]


def _fetched(custody: Custody, state: str) -> Step:
    custody, actions = replace(custody, fetching=custody.fetching - {state}), list[Action]()
    for (waiting, rank), grant in custody.opening.items():
        if grant and waiting == state:
            custody, more = _granted(custody, state, rank, grant)
            actions += more
    return custody, actions


def _tear(custody: Custody, writing: bool) -> Step:
    return replace(custody, torn=True), [_OUT_OF_REACH] if writing else []
