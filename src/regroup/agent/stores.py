"""A new store for every attempt, each on a new port that is bound before any rank starts."""

import socket
from collections import deque
from collections.abc import Callable

from regroup.agent import ports
from regroup.agent.event_loop import EventLoop
from regroup.agent.template import Template
from regroup.core.spec import JobSpec
from regroup.core.wire import messages as m
from regroup.process.channel import Channel

_RECENT_PORTS = 64


class Stores:
    def __init__(
        self,
        spec: JobSpec,
        first: socket.socket,
        template: Template,
        board: EventLoop,
        on_lost: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._listener = first  # The next store's.
        self._template = template
        self._board = board
        self._on_lost = on_lost
        self._recent: deque[int] = deque(maxlen=_RECENT_PORTS)
        self._next: Channel | None = None
        self._current: Channel | None = None

    @property
    def next_port(self) -> int:
        return int(self._listener.getsockname()[1])

    def prepare(self) -> Channel:
        if self._next is None or self._next.ended:
            ours, theirs = socket.socketpair()
            with theirs:
                self._template.order(m.ForkStore(), [theirs.fileno(), self._listener.fileno()])
            self._next = self._board.connect(ours, m.Forked, lambda *_: None, self._ended)
        return self._next

    def open(self) -> None:
        """Make the next store the current one."""
        self._current, self._next = self.prepare(), None
        self._recent.append(self.next_port)
        with self._listener:
            self._listener = self._listen()

    def close(self) -> None:
        if self._current:
            self._board.close(self._current)
            self._current = None

    def _listen(self) -> socket.socket:
        """Never on a recent attempt's port, where one of its clients may still be knocking."""
        listener = ports.listen(self._spec)
        if listener.getsockname()[1] not in self._recent:
            return listener
        with listener:
            return self._listen()

    def _ended(self) -> None:
        if self._current and self._current.ended:
            self._on_lost()
