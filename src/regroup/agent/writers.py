"""The agent's side of its writers, one for each State."""

import socket
from collections.abc import Callable

from regroup.agent.event_loop import EventLoop
from regroup.agent.template import Template
from regroup.core.snapshot import coordinator
from regroup.core.wire import messages as m
from regroup.process.channel import Channel


class Writers:
    def __init__(
        self,
        template: Template,
        board: EventLoop,
        hear: Callable[[str, coordinator.FromWriter | coordinator.WriterLost], None],
    ) -> None:
        self._template = template
        self._board = board
        self._hear = hear
        self._channels: dict[str, Channel] = {}
        self._owed: dict[str, int] = {}  # Orders that each has yet to finish.

    def order(self, state: str, order: m.ToWriter) -> None:
        if state not in self._channels or self._channels[state].ended:
            ours, theirs = socket.socketpair()
            with theirs:
                self._template.order(m.ForkWriter(), [theirs.fileno()])
            self._owed[state] = 0
            self._channels[state] = self._board.connect(
                ours,
                coordinator.FromWriter,
                lambda message, _: self._heard(state, message),
                lambda: self._hear(state, coordinator.WriterLost()),
            )
        self._owed[state] += 1
        self._board.send(self._channels[state], order)

    def disown(self) -> None:
        """What those that are at work still write will never be committed."""
        for state, channel in self._channels.items():
            if self._owed[state]:
                self._board.close(channel)

    def _heard(self, state: str, message: coordinator.FromWriter) -> None:
        self._owed[state] -= not isinstance(message, coordinator.Copied)
        self._hear(state, message)
