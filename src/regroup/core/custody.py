"""A node's part in one attempt's snapshots: which it takes for whole, and what it may overwrite.

A rank's word goes by way of the node's buddy to the ledger on the first seat, and Grants come
straight back. On one node all three are the same. A series is one State.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core import ledger, parcels
from regroup.core import protocol as p
from regroup.core.ledger import Grant, Whole
from regroup.core.membership import Seat, Seats, index_of
from regroup.core.record import Record
from regroup.core.whereabouts import buddy


class Custody(Record, frozen=True):
    seats: Seats = ()  # None, for a spare.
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
    def seat(self) -> Seat:
        return self.seats[self.index]


class FromRank(Record, frozen=True):
    series: str
    rank: int
    word: ledger.Open | ledger.Vote | ledger.Close


class RankDied(Record, frozen=True):
    rank: int


class Relayed(Record, frozen=True):
    """By the node whose buddy this one is."""

    series: str
    relay: parcels.Relay


class Granted(Record, frozen=True):
    series: str
    rank: int
    grant: Grant


class Counted(Record, frozen=True):
    """This node's own ledger has a whole step."""

    series: str
    whole: Whole


class Fetched(Record, frozen=True):
    series: str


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
    series: str
    relay: parcels.Relay
    copy_of: tuple[int, int] | None = None  # The local rank and slot whose small part goes along.


class ToLedger(Record, frozen=True):
    series: str
    event: parcels.ToLedger


class KeepCopy(Record, frozen=True):
    series: str
    local_rank: int
    slot: int
    copy: bytes


class Advance(Record, frozen=True):
    """A newer step is whole, so what was fetched of an older one can go."""

    series: str
    step: int


class TellRank(Record, frozen=True):
    series: str
    local_rank: int
    grant: Grant
    opens: bool  # It answers an Open, and the rank needs to know where its memory is.


class FailAttempt(Record, frozen=True):
    """Ranks wait for a Grant that cannot come."""


Action = ToBuddy | ToLedger | KeepCopy | Advance | TellRank | FailAttempt | ledger.Abandon
Step = tuple[Custody, list[Action]]

_OUT_OF_REACH = ledger.Abandon("a node that holds a part of it is out of reach")


def begin(start: p.StartAttempt, index: int | None, fetching: frozenset[str]) -> Custody:
    """`index` is this node's seat."""
    first = {
        series: replace(kept.whole, foreign=kept.seats != start.seats)
        for series, kept in start.kept.items()
    }
    seats = () if index is None else start.seats
    return Custody(seats, index or 0, first, first, fetching=fetching, in_use=bool(first))


def report(custody: Custody) -> tuple[Custody, dict[str, Whole]]:
    """The whole snapshots that this attempt has taken. What the node holds of them now stays."""
    taken = {series: w for series, w in custody.newest.items() if w != custody.first.get(series)}
    return replace(custody, reported=custody.newest), taken


def decide(custody: Custody, event: Event) -> Step:
    if not custody.seats:
        return custody, []
    match event:
        case FromRank():
            return _from_rank(replace(custody, in_use=True), event)
        case RankDied():
            gone = parcels.Relay(ledger.Gone(event.rank))
            return custody, [ToBuddy(buddy(custody.seats, custody.index), "", gone)]
        case Relayed():
            return _relayed(custody, event.series, event.relay)
        case Granted():
            return _granted(custody, event.series, event.rank, event.grant)
        case Counted():
            return _learn(custody, event.series, event.whole)
        case Fetched():
            return _fetched(custody, event.series)
        case Flush() if custody.torn:
            return custody, [_OUT_OF_REACH]
        case Flush() if custody.in_use or custody.index == 0:
            return custody, [ToLedger("", ledger.Flush())]
        case Interrupted():
            return custody, [ledger.Abandon("Ctrl-C")]
        case Dropped() if index_of(custody.seats, event.node) is not None:
            return _tear(custody, event.writing)
        case Disconnected():
            custody, actions = _tear(custody, event.writing)
            return custody, [*actions, FailAttempt()] if custody.looping else actions
    return custody, []


def _from_rank(custody: Custody, event: FromRank) -> Step:
    word, key, copy_of = event.word, (event.series, event.rank), None
    known, actions = custody.newest.get(event.series), list[Action]()
    if isinstance(word, ledger.Open):
        opening = {**custody.opening, key: None}
        custody = replace(custody, looping=custody.looping | {key}, opening=opening)
        actions += [FailAttempt()] if custody.torn else []
    elif isinstance(word, ledger.Close):
        custody = replace(custody, looping=custody.looping - {key})
    elif len(custody.seats) > 1 and not (word.bound or word.unable):
        copy_of = event.rank - custody.seat.first, ledger.free_slot(known)
    relay = parcels.Relay(ledger.FromRank(event.rank, word), known)
    onward = ToBuddy(buddy(custody.seats, custody.index), event.series, relay, copy_of)
    return custody, [*actions, onward]


def _relayed(custody: Custody, series: str, relay: parcels.Relay) -> Step:
    onward = ToLedger(series, relay.word)
    if not relay.copy:
        return custody, [onward]
    if custody.reported is not None and relay.known != custody.reported.get(series):
        return custody, []  # It would overwrite what the job has been told is here.
    local_rank = relay.word.rank - custody.seats[custody.index - 1].first
    keep = KeepCopy(series, local_rank, ledger.free_slot(relay.known), relay.copy)
    custody, actions = _learn(custody, series, relay.known)
    return custody, [keep, *actions, onward]


def _learn(custody: Custody, series: str, whole: Whole | None) -> Step:
    old = custody.newest.get(series)
    if whole is None or (old and (whole.age, not whole.foreign) <= (old.age, not old.foreign)):
        return custody, []
    return replace(custody, newest={**custody.newest, series: whole}), [Advance(series, whole.step)]


def _granted(custody: Custody, series: str, rank: int, grant: Grant) -> Step:
    custody, actions = _learn(custody, series, grant.whole)
    opens = (series, rank) in custody.opening
    if opens and series in custody.fetching:
        return replace(custody, opening={**custody.opening, (series, rank): grant}), actions
    if opens:
        opening = {key: held for key, held in custody.opening.items() if key != (series, rank)}
        custody = replace(custody, opening=opening)
    return custody, [*actions, TellRank(series, rank - custody.seat.first, grant, opens)]


def _fetched(custody: Custody, series: str) -> Step:
    custody, actions = replace(custody, fetching=custody.fetching - {series}), list[Action]()
    for (waiting, rank), grant in custody.opening.items():
        if grant and waiting == series:
            custody, more = _granted(custody, series, rank, grant)
            actions += more
    return custody, actions


def _tear(custody: Custody, writing: bool) -> Step:
    return replace(custody, torn=True), [_OUT_OF_REACH] if writing else []
