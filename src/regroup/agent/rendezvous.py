"""The agent's handle on its rendezvous client. On one node the back end is only an echo."""

import os
import socket
import time

import msgspec
from msgspec.structs import replace

from regroup.agent.event_loop import EventLoop
from regroup.agent.template import Template
from regroup.core.events import ClientDied
from regroup.core.wire import messages as m
from regroup.core.wire import rendezvous as r
from regroup.process.channel import MAX_MESSAGE, Channel


class Echo:
    def __init__(self, address: str, loop: EventLoop) -> None:
        self._address = address
        self._loop = loop
        self._entries = 0

    def send(self, order: r.ToClient) -> None:
        match order:
            case r.Join():
                self._loop.post(r.Connected(os.urandom(16).hex(), True, self._address))
            case r.Post():
                self._loop.post(r.Heard(order.term, order.node, order.fact))
            case r.Publish():
                self._loop.post(r.Entry(self._entries, order.decisions, time.time()))
                self._entries += 1


class Client:
    def __init__(self, listener: socket.socket | None, template: Template, loop: EventLoop) -> None:
        self._listener = listener
        self._template = template
        self._loop = loop
        self._channel: Channel | None = None
        self._address = ""

    def send(self, order: r.ToClient) -> None:
        """Each Join has a new process."""
        if isinstance(order, r.Join):
            cluster, listeners = order.cluster, [self._listener] if self._listener else []
            # The host may reach itself over loopback, where no other node could.
            self._address = cluster.local_addr or (cluster.endpoints[0][0] if listeners else "")
            if self._channel:
                self._loop.close(self._channel)
            sock = self._template.fork(m.ForkClient(), *listeners)
            self._channel = self._loop.connect(
                sock, r.FromClient, self._heard, lambda: self._loop.post(ClientDied())
            )
        if isinstance(order, r.Summarise) and len(msgspec.msgpack.encode(order)) > MAX_MESSAGE:
            return  # The last one stays.
        if self._channel:
            self._loop.send(self._channel, order)

    def _heard(self, message: r.FromClient, descriptors: list[int]) -> None:
        if isinstance(message, r.Connected) and self._address:
            message = replace(message, address=self._address)
        self._loop.post(message)
