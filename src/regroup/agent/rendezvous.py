"""The agent's handle on its link. A job on one node has a backend that is only an echo."""

import os
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from regroup.agent.event_loop import EventLoop
from regroup.agent.template import Template
from regroup.core.member.state import ClientDied
from regroup.core.wire import messages as m
from regroup.core.wire import rendezvous as k
from regroup.process.channel import Channel

Hear = Callable[[k.FromClient | ClientDied], None]


class Echo:
    def __init__(self, address: str, hear: Hear) -> None:
        self._address = address
        self._hear = hear
        self._entries = 0

    def send(self, order: k.ToClient) -> None:
        match order:
            case k.Join():
                self._hear(k.Connected(os.urandom(16).hex(), True, self._address))
            case k.Post():
                self._hear(k.Heard(order.term, order.node, order.fact))
            case k.Publish():
                self._hear(k.Entry(self._entries, order.decisions, time.time()))
                self._entries += 1


class Client:
    def __init__(
        self, listener: socket.socket | None, template: Template, board: EventLoop, hear: Hear
    ) -> None:
        self._listener = listener
        self._template = template
        self._board = board
        self._hear = hear
        self._channel: Channel | None = None
        self._address = ""

    def send(self, order: k.ToClient) -> None:
        """Each Join has a new process."""
        if isinstance(order, k.Join):
            cluster = order.cluster
            # The host may reach itself over loopback, where no other node could.
            self._address = cluster.local_addr or (
                cluster.endpoints[0][0] if self._listener else ""
            )
            self._start()
        if self._channel:
            self._board.send(self._channel, order)

    def _start(self) -> None:
        if self._channel:
            self._board.close(self._channel)
        ours, theirs = socket.socketpair()
        with theirs:
            listener = [self._listener.fileno()] if self._listener else []
            self._template.order(m.ForkClient(), [theirs.fileno(), *listener])
        self._channel = self._board.connect(
            ours, k.FromClient, self._heard, lambda: self._hear(ClientDied())
        )

    def _heard(self, message: k.FromClient, descriptors: list[int]) -> None:
        if isinstance(message, k.Connected) and self._address:
            message = replace(message, address=self._address)
        self._hear(message)
