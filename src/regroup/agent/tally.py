"""The ledgers of an attempt, which its first seat keeps. `core.ledger` decides."""

import bisect
from collections.abc import Callable, Mapping

from regroup.core import ledger
from regroup.core.membership import Seats, world_size
from regroup.core.parcels import Body


class Tally:
    def __init__(
        self,
        send: Callable[[str, str, Body], None],
        commit: Callable[[str, ledger.Commit], None],
        on_whole: Callable[[str, ledger.Whole], None],
        say: Callable[[str], None],
        now: Callable[[], float],
    ) -> None:
        self._send = send
        self._commit = commit
        self._on_whole = on_whole
        self._say = say
        self._now = now
        self._ledgers: dict[str, ledger.Ledger] = {}
        self._seats: Seats = ()
        self._gone: list[ledger.Gone] = []

    @property
    def writing(self) -> bool:
        return any(book.writing for book in self._ledgers.values())

    def begin(self, seats: Seats, wholes: Mapping[str, ledger.Whole], anew: bool) -> None:
        """With no seats, this node is not the first any more."""
        self._seats, self._gone = seats, []
        if not seats:
            self._ledgers = {}
            return
        for series in {*self._ledgers, *wholes}:
            whole = wholes.get(series)
            self._feed(series, ledger.NewAttempt(world_size(seats), len(seats), whole, anew))

    def hear(self, series: str, event: ledger.Event) -> None:
        """With no series, it is about all of them."""
        if isinstance(event, ledger.Gone):
            self._gone.append(event)
        for name in [series] if series else list(self._ledgers):
            self._feed(name, event)

    def _feed(self, series: str, event: ledger.Event) -> None:
        if series not in self._ledgers:
            self._ledgers[series] = ledger.Ledger(world_size(self._seats), len(self._seats))
            for gone in self._gone:
                self._feed(series, gone)
        book, actions = ledger.decide(self._ledgers[series], event, self._now())
        self._ledgers[series] = book
        if book.whole:
            self._on_whole(series, book.whole)
        for action in actions:
            match action:
                case ledger.Tell():
                    after = bisect.bisect(self._seats, action.rank, key=lambda seat: seat.first)
                    self._send(self._seats[after - 1].name, series, action)
                case ledger.Write():
                    for seat in self._seats:
                        self._send(seat.name, series, action)
                case ledger.Commit():
                    self._commit(series, action)
                case ledger.Say():
                    self._say(action.text)
