"""A new store for every attempt, each on a new port that is bound before any rank starts."""

import socket
from collections import deque

from regroup.agent import ports
from regroup.agent.event_loop import EventLoop
from regroup.agent.template import Template
from regroup.core.events import StoreBound, StoreDied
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
        loop: EventLoop,
    ) -> None:
        self._spec = spec
        self._listener = first  # The next store's.
        self._template = template
        self._loop = loop
        self._attempt = -1
        self._recent: deque[int] = deque(maxlen=_RECENT_PORTS)
        self._next: Channel | None = None
        self._current: Channel | None = None
        loop.post(StoreBound(self.next_port))

    @property
    def next_port(self) -> int:
        return int(self._listener.getsockname()[1])

    def prepare(self) -> Channel:
        if self._next is None or self._next.ended:
            ours = self._template.fork(m.ForkStore(), self._listener)
            self._next = self._loop.connect(ours, m.Forked, lambda *_: None, self._ended)
        return self._next

    def open(self, attempt: int) -> None:
        """Make the next store the current one."""
        self._current, self._next, self._attempt = self.prepare(), None, attempt
        self._recent.append(self.next_port)
        with self._listener:
            self._listener = self._listen()
        self._loop.post(StoreBound(self.next_port))

    def close(self) -> None:
        if self._current:
            self._loop.close(self._current)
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
            self._loop.post(StoreDied(self._attempt))
