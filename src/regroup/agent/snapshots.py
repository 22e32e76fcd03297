"""Snapshot memory and its writer. The agent holds the descriptors; `core.ledger` decides."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from regroup.agent.switchboard import Switchboard
from regroup.agent.template import Template
from regroup.core import ledger
from regroup.core import messages as m
from regroup.core.errors import StateError
from regroup.core.text import one_line
from regroup.process import lock, memory
from regroup.process.channel import Channel


@dataclass
class _Series:
    """What one State of the script has, over all attempts."""

    ledger: ledger.Ledger
    slots: tuple[tuple[str, str], ...]  # Two for each rank.
    opening: set[int] = field(default_factory=set)  # Ranks that have yet to learn of those.
    writer: Channel | None = None


class Snapshots:
    def __init__(
        self,
        ranks: int,
        template: Template,
        board: Switchboard,
        tell: Callable[[int, m.ToProbe], None],
        say: Callable[[str], None],
    ) -> None:
        self._ranks = ranks
        self._template = template
        self._board = board
        self._tell = tell
        self._say = say
        self._series: dict[str, _Series] = {}
        self._locks: dict[bytes, int] = {}
        self._gone: set[int] = set()

    @property
    def writing(self) -> bool:
        return any(series.ledger.busy for series in self._series.values())

    def hear(self, rank: int, about: m.AboutState) -> None:
        opening = isinstance(about.message, ledger.Open)
        if isinstance(about.message, ledger.Open):
            try:
                self._claim(about.message.directory)
            except StateError as error:
                self._tell(rank, m.Granted(about.series, refusal=one_line(str(error))))
                return
        if opening and about.series not in self._series:
            slots = tuple((_new_slot(), _new_slot()) for _ in range(self._ranks))
            self._series[about.series] = _Series(ledger.Ledger(self._ranks), slots)
            for gone in self._gone:
                self._feed(about.series, ledger.Gone(gone))
        if about.series in self._series:
            self._series[about.series].opening |= {rank} if opening else set()
            self._feed(about.series, ledger.FromRank(rank, about.message))

    def note(self, event: ledger.Gone | ledger.NewAttempt | ledger.Flush) -> None:
        self._gone = self._gone | {event.rank} if isinstance(event, ledger.Gone) else set()
        for name in self._series:
            self._feed(name, event)

    def _claim(self, directory: bytes) -> None:
        directory = directory and os.path.realpath(directory)
        if directory and directory not in self._locks:
            self._locks[directory] = lock.claim(os.fsdecode(directory))

    def _feed(self, name: str, event: ledger.Event) -> None:
        series = self._series[name]
        series.ledger, actions = ledger.decide(series.ledger, event, time.monotonic())
        for action in actions:
            match action:
                case ledger.Tell():
                    slots = series.slots if action.rank in series.opening else ()
                    series.opening.discard(action.rank)
                    self._tell(action.rank, m.Granted(name, action.grant, slots))
                case ledger.Write():
                    self._write(name, series, action.whole)
                case ledger.Say():
                    self._say(action.text)

    def _write(self, name: str, series: _Series, whole: ledger.Whole) -> None:
        if series.writer is None or series.writer.ended:
            ours, theirs = socket.socketpair()
            with theirs:
                self._template.order(m.ForkWriter(), [theirs.fileno()])
            series.writer = self._board.connect(
                ours,
                ledger.Copied | ledger.Written,
                lambda message, _: self._feed(name, message),
                lambda: self._feed(name, ledger.WriterLost()),
            )
        settings, slots = series.ledger.settings, tuple(pair[whole.slot] for pair in series.slots)
        order = m.WriteCheckpoint(whole.step, slots, settings.directory, settings.keep)
        self._board.send(series.writer, order)


def _new_slot() -> str:
    return memory.path_of(os.memfd_create("regroup-snapshot"))
