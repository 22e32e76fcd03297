"""A node's snapshots: its custody, with the memory, peers and writers that carry it out."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from regroup.agent.directories import Directories
from regroup.agent.peers import Peers
from regroup.agent.shelf import Shelf
from regroup.agent.switchboard import Switchboard
from regroup.agent.tally import Tally
from regroup.agent.template import Template
from regroup.agent.writers import Writers
from regroup.core import custody, ledger, parcels, seal
from regroup.core import messages as m
from regroup.core import protocol as p
from regroup.core.manifest import Sharing


class Snapshots:
    def __init__(
        self,
        listener: socket.socket | None,
        silence_s: float,
        template: Template,
        board: Switchboard,
        tell_rank: Callable[[int, m.ToProbe], None],
        say: Callable[[str], None],
        now: Callable[[], float],
        on_broken: Callable[[], None],
        on_stranger: Callable[[], None],
    ) -> None:
        self._alone = listener is None
        self._tell_rank = tell_rank
        self._on_broken = on_broken
        self._peers = Peers(listener, silence_s, board, self._take, self._cut_off, on_stranger)
        self._tally = Tally(self._peers.send, self._commit, self._counted, say, now)
        self._writers = Writers(template, board, self._to_ledger)
        self._directories = Directories(board)
        self._shelves: defaultdict[str, Shelf] = defaultdict(Shelf)
        self._custody = custody.Custody()
        self._attempt = -1
        self._job = ""
        self.latest: tuple[int, float] | None = None  # A whole step, and when it became so.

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
        wants = [
            (node, series, want)
            for series in {*self._shelves, *start.kept}
            if index is not None
            for node, want in self._shelves[series].begin(
                start.kept.get(series), start.seats, index
            )
        ]
        self._attempt = start.attempt
        self._custody = new = custody.begin(start, index, frozenset(want[1] for want in wants))
        self._peers.begin(start.attempt, new.seats)
        self._tally.begin(new.seats if index == 0 else (), new.first, anew=not self._alone)
        self._peers.take_early()
        for want in wants:
            self._peers.send(*want)

    def check_peers(self) -> None:
        self._peers.check()

    def report(self) -> dict[str, ledger.Whole]:
        self._custody, wholes = custody.report(self._custody)
        return wholes

    def tell(self, event: custody.Event) -> None:
        if isinstance(event, custody.FromRank) and isinstance(event.word, ledger.Open):
            self._open(event, event.word.directory)
        else:
            self._decide(event)

    def _open(self, event: custody.FromRank, directory: bytes) -> None:
        attempt = self._attempt

        def claimed(refusal: str) -> None:
            if attempt != self._attempt:
                return
            if refusal:
                local_rank = event.rank - self._custody.seat.first
                self._tell_rank(local_rank, m.Granted(event.series, refusal=refusal))
            else:
                self._decide(event)

        self._directories.claim(event.series, directory, self._job, claimed)

    def _decide(self, event: custody.Event) -> None:
        self._custody, actions = custody.decide(self._custody, event)
        for action in actions:
            self._carry_out(action)

    def _carry_out(self, action: custody.Action) -> None:
        match action:
            case custody.ToBuddy(series=series, relay=relay):
                if action.copy_of:
                    relay = replace(relay, copy=self._shelves[series].small_part(*action.copy_of))
                self._peers.send(action.node, series, relay)
            case custody.ToLedger():
                self._to_ledger(action.series, action.event)
            case custody.KeepCopy():
                self._shelves[action.series].keep_copy(action.local_rank, action.slot, action.copy)
            case custody.Advance():
                self.latest = action.step, time.monotonic()
                self._shelves[action.series].drop_fetched()
            case custody.TellRank(series=series, local_rank=local_rank):
                opened = self._opened(series, local_rank) if action.opens else None
                self._tell_rank(local_rank, m.Granted(series, action.grant, opened))
            case custody.FailAttempt():
                self._on_broken()
            case ledger.Abandon():
                self._tally.hear("", action)

    def _take(self, parcel: parcels.Parcel) -> None:
        series, body = parcel.series, parcel.body
        match body:
            case None:
                pass
            case parcels.Relay():
                self._decide(custody.Relayed(series, body))
            case ledger.Tell():
                self._decide(custody.Granted(series, body.rank, body.grant))
            case ledger.Write():
                self._write(series, body)
            case parcels.Want():
                self._peers.send(parcel.sender, series, self._shelves[series].serve(body))
            case parcels.Chunk():
                if want := self._shelves[series].take(body):
                    self._peers.send(parcel.sender, series, want)
                elif self._shelves[series].is_complete:
                    self._decide(custody.Fetched(series))
            case _:
                self._tally.hear(series, body)

    def _counted(self, series: str, whole: ledger.Whole) -> None:
        self._decide(custody.Counted(series, whole))

    def _cut_off(self) -> None:
        self._decide(custody.Disconnected(self.writing))

    def _to_ledger(self, series: str, event: parcels.ToLedger) -> None:
        if self._custody.seats:
            self._peers.send(self._custody.seats[0].name, series, event)

    def _opened(self, series: str, local_rank: int) -> m.Opened:
        shelf, ours = self._shelves[series], self._custody
        sharing = Sharing(local_rank, ours.seat.member.nproc, ours.index, len(ours.seats))
        slots = shelf.path(local_rank, 0), shelf.path(local_rank, 1)
        return m.Opened(slots, sharing, *shelf.shares())

    @property
    def _draft(self) -> str:
        return "writer" if self._alone else f"{self._job[:8]}_{self._attempt}"

    def _write(self, series: str, write: ledger.Write) -> None:
        seat, shelf = self._custody.seat, self._shelves[series]
        slots = tuple(shelf.path(rank, write.whole.slot) for rank in range(seat.member.nproc))
        write = self._directories.here(series, write)
        self._writers.order(series, m.WriteShares(write, self._draft, seat.first, slots))

    def _commit(self, series: str, commit: ledger.Commit) -> None:
        commit = replace(commit, write=self._directories.here(series, commit.write))
        self._writers.order(series, m.CommitShares(commit, self._draft))
