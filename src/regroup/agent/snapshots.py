"""Snapshots, as one node takes part in them.

A rank's word goes by way of the node's buddy to the tally on the first seat, and Grants come
straight back. On one node all three are this agent.
"""

import socket
import time
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from regroup.agent.peers import Peers
from regroup.agent.shelf import Shelf
from regroup.agent.switchboard import Switchboard
from regroup.agent.tally import Tally
from regroup.agent.template import Template
from regroup.agent.writers import Writers
from regroup.core import ledger, parcels, seal
from regroup.core import messages as m
from regroup.core import protocol as p
from regroup.core.errors import StateError
from regroup.core.ledger import Whole
from regroup.core.manifest import Sharing
from regroup.core.membership import Seat, Seats, index_of
from regroup.core.text import one_line
from regroup.core.whereabouts import buddy


class Snapshots:
    def __init__(
        self,
        listener: socket.socket | None,
        template: Template,
        board: Switchboard,
        tell: Callable[[int, m.ToProbe], None],
        say: Callable[[str], None],
        now: Callable[[], float],
        on_broken: Callable[[], None],
        on_stranger: Callable[[], None],
    ) -> None:
        self._alone = listener is None
        self._tell = tell
        self._on_broken = on_broken
        self._peers = Peers(listener, board, self._take, self._broken, on_stranger)
        self._tally = Tally(self._peers.send, self._commit, self._learn, say, now)
        self._writers = Writers(template, board, self._to_tally)
        self._shelves: defaultdict[str, Shelf] = defaultdict(Shelf)
        self._directories: dict[str, bytes] = {}  # Shared storage may be mounted elsewhere here.
        self.latest: tuple[int, float] | None = None  # A whole step, and when it became so.
        self._job = self._draft = ""
        # Of this attempt.
        self._seats: Seats = ()
        self._index = 0
        self._first: dict[str, Whole] = {}  # What it began with.
        self._newest: dict[str, Whole] = {}
        self._reported: dict[str, Whole] | None = None
        self._opening: dict[tuple[str, int], ledger.Grant | None] = {}  # With one that has to wait.
        self._looping: set[tuple[str, int]] = set()
        self._in_use = self._torn = False

    @property
    def writing(self) -> bool:
        return self._tally.writing

    def identify(self, name: str, key: bytes) -> None:
        self._job = seal.seal(key, "directory", b"").hex()
        self._peers.identify(name, key)

    def begin(self, start: p.StartAttempt, index: int | None) -> None:
        """`index` is this node's seat."""
        if not self._alone:  # The last attempt's connections go, and what was on its way with them.
            self._writers.disown()
        self._seats, self._index = (start.seats, index) if index is not None else ((), 0)
        self._draft = "writer" if self._alone else f"{self._job[:8]}_{start.attempt}"
        self._first = {
            series: replace(kept.whole, foreign=kept.seats != start.seats)
            for series, kept in start.kept.items()
        }
        self._newest, self._reported, self._opening = dict(self._first), None, {}
        self._looping, self._in_use, self._torn = set(), bool(start.kept), False
        wants = [
            (node, series, want)
            for series in {*self._shelves, *start.kept}
            if self._seats
            for node, want in self._shelves[series].begin(
                start.kept.get(series), self._seats, self._index
            )
        ]
        self._peers.begin(start.attempt, self._seats)
        self._tally.begin(self._seats if index == 0 else (), self._first, anew=not self._alone)
        self._peers.take_early()
        for want in wants:
            self._peers.send(*want)

    def hear(self, local_rank: int, about: m.AboutState) -> None:
        series, word, copy = about.series, about.message, b""
        self._in_use = True
        known = self._newest.get(series)
        if isinstance(word, ledger.Open):
            try:
                self._writers.claim(word.directory, self._job)
            except StateError as error:
                self._tell(local_rank, m.Granted(series, refusal=one_line(str(error))))
                return
            if self._torn:
                self._on_broken()
            self._looping.add((series, local_rank))
            self._opening[series, local_rank], self._directories[series] = None, word.directory
        elif isinstance(word, ledger.Close):
            self._looping.discard((series, local_rank))
        elif len(self._seats) > 1 and not word.bound:
            copy = (
                b""
                if word.unable
                else self._shelves[series].small_part(local_rank, ledger.free_slot(known))
            )
        relay = parcels.Relay(ledger.FromRank(self._seat.first + local_rank, word), known, copy)
        self._peers.send(buddy(self._seats, self._index), series, relay)

    def rank_died(self, local_rank: int) -> None:
        gone = parcels.Relay(ledger.Gone(self._seat.first + local_rank))
        self._peers.send(buddy(self._seats, self._index), "", gone)

    def report(self) -> dict[str, Whole]:
        """The newest whole snapshots of this attempt. What this node holds of them now stays."""
        self._reported = dict(self._newest)
        return {series: w for series, w in self._newest.items() if w != self._first.get(series)}

    def flush(self) -> None:
        """Have the whole snapshots written, if their loops have directories."""
        if self._torn:
            self.abandon("a node that holds a part of it is out of reach")
        elif self._seats and (self._in_use or self._index == 0):
            self._to_tally("", ledger.Flush())

    def abandon(self, reason: str) -> None:
        self._tally.hear("", ledger.Abandon(reason))

    def note_dropped(self, name: str) -> None:
        if index_of(self._seats, name) is not None:
            self._tear()

    @property
    def _seat(self) -> Seat:
        return self._seats[self._index]

    def _tear(self) -> None:
        """Something of this attempt will never arrive."""
        self._torn = True
        if self.writing:
            self.flush()

    def _broken(self) -> None:
        self._tear()
        if self._looping:
            self._on_broken()

    def _to_tally(self, series: str, event: parcels.ToLedger) -> None:
        if self._seats:
            self._peers.send(self._seats[0].name, series, event)

    def _take(self, parcel: parcels.Parcel) -> None:
        series, body = parcel.series, parcel.body
        match body:
            case None:
                pass
            case parcels.Relay():
                self._relay(series, body)
            case ledger.Tell():
                self._grant(series, body.rank - self._seat.first, body.grant)
            case ledger.Write():
                body = self._here(series, body)
                ranks = range(self._seat.member.nproc)
                slots = tuple(self._shelves[series].path(rank, body.whole.slot) for rank in ranks)
                self._writers.order(
                    series, m.WriteShares(body, self._draft, self._seat.first, slots)
                )
            case parcels.Want():
                self._peers.send(parcel.sender, series, self._shelves[series].serve(body))
            case parcels.Chunk():
                if want := self._shelves[series].take(body):
                    self._peers.send(parcel.sender, series, want)
                for (waiting, local_rank), grant in list(self._opening.items()):
                    if grant and waiting == series:
                        self._grant(series, local_rank, grant)
            case _:
                self._tally.hear(series, body)

    def _relay(self, series: str, relay: parcels.Relay) -> None:
        if relay.copy:
            if self._reported is not None and relay.known != self._reported.get(series):
                return  # It would overwrite what the job has been told is here.
            local_rank = relay.word.rank - self._seats[self._index - 1].first
            self._shelves[series].keep_copy(local_rank, ledger.free_slot(relay.known), relay.copy)
            if relay.known:
                self._learn(series, relay.known)
        self._to_tally(series, relay.word)

    def _learn(self, series: str, whole: Whole) -> None:
        old = self._newest.get(series)
        if old is None or (whole.step, not whole.foreign) > (old.step, not old.foreign):
            self._newest[series], self.latest = whole, (whole.step, time.monotonic())
            self._shelves[series].drop_fetched()

    def _grant(self, series: str, local_rank: int, grant: ledger.Grant) -> None:
        shelf, opened = self._shelves[series], None
        if grant.whole:
            self._learn(series, grant.whole)
        if (series, local_rank) in self._opening:
            if not shelf.is_complete:
                self._opening[series, local_rank] = grant
                return
            del self._opening[series, local_rank]
            sharing = Sharing(local_rank, self._seat.member.nproc, self._index, len(self._seats))
            slots = shelf.path(local_rank, 0), shelf.path(local_rank, 1)
            opened = m.Opened(slots, sharing, *shelf.shares())
        self._tell(local_rank, m.Granted(series, grant, opened))

    def _commit(self, series: str, commit: ledger.Commit) -> None:
        commit = replace(commit, write=self._here(series, commit.write))
        self._writers.order(series, m.CommitShares(commit, self._draft))

    def _here(self, series: str, write: ledger.Write) -> ledger.Write:
        return replace(write, directory=self._directories.get(series) or write.directory)
