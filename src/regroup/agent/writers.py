"""The agent's side of its writers, one for each State."""

import socket
from collections.abc import Callable

from regroup.agent.switchboard import Switchboard
from regroup.agent.template import Template
from regroup.core import ledger
from regroup.core import messages as m
from regroup.process.channel import Channel


class Writers:
    def __init__(
        self,
        template: Template,
        board: Switchboard,
        hear: Callable[[str, ledger.FromWriter | ledger.WriterLost], None],
    ) -> None:
        self._template = template
        self._board = board
        self._hear = hear
        self._channels: dict[str, Channel] = {}
        self._owed: dict[str, int] = {}  # Orders that each has yet to finish.

    def order(self, series: str, order: m.ToWriter) -> None:
        if series not in self._channels or self._channels[series].ended:
            ours, theirs = socket.socketpair()
            with theirs:
                self._template.order(m.ForkWriter(), [theirs.fileno()])
            self._owed[series] = 0
            self._channels[series] = self._board.connect(
                ours,
                ledger.FromWriter,
                lambda message, _: self._heard(series, message),
                lambda: self._hear(series, ledger.WriterLost()),
            )
        self._owed[series] += 1
        self._board.send(self._channels[series], order)

    def disown(self) -> None:
        """What those that are at work still write will never be committed."""
        for series, channel in self._channels.items():
            if self._owed[series]:
                self._board.close(channel)

    def _heard(self, series: str, message: ledger.FromWriter) -> None:
        self._owed[series] -= not isinstance(message, ledger.Copied)
        self._hear(series, message)
