"""A new store for every attempt, each on a new port that is bound before any rank starts."""

import errno
import socket
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from regroup.agent.switchboard import Switchboard
from regroup.agent.template import Template
from regroup.core import messages as m
from regroup.core.spec import JobSpec, Refusal
from regroup.process.channel import Channel

_RECENT_PORTS = 64


class _Store(NamedTuple):
    port: int
    channel: Channel


def bind(spec: JobSpec, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in spec.master_addr else socket.AF_INET
    try:
        return socket.create_server(
            (spec.master_addr, port), family=family, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        why = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise Refusal(
            f"cannot listen on port {port} of {spec.master_addr}: {why};"
            " name another port, or none to have a free one picked",
            1,
        ) from error


class Stores:
    def __init__(
        self,
        spec: JobSpec,
        first: socket.socket,
        template: Template,
        board: Switchboard,
        on_lost: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._first: socket.socket | None = first
        self._template = template
        self._board = board
        self._on_lost = on_lost
        self._recent: deque[int] = deque(maxlen=_RECENT_PORTS)
        self._next: _Store | None = None
        self._current: _Store | None = None

    def prepare(self) -> _Store:
        if self._next is None or self._next.channel.ended:
            ours, theirs = socket.socketpair()
            with self._listen() as listener, theirs:
                self._template.order(m.ForkStore(), [theirs.fileno(), listener.fileno()])
                channel = self._board.connect(ours, m.Forked, lambda *_: None, self._ended)
                self._next = _Store(listener.getsockname()[1], channel)
            self._recent.append(self._next.port)
        return self._next

    def open(self) -> int:
        """Make the next store the current one. Returns its port."""
        self._current, self._next = self.prepare(), None
        return self._current.port

    def close(self) -> None:
        if self._current:
            self._board.close(self._current.channel)
            self._current = None

    def _listen(self) -> socket.socket:
        """Never on a recent attempt's port, where one of its clients may still be knocking."""
        listener, self._first = self._first or bind(self._spec, 0), None
        if listener.getsockname()[1] not in self._recent:
            return listener
        with listener:
            return self._listen()

    def _ended(self) -> None:
        if self._current and self._current.channel.ended:
            self._on_lost()
