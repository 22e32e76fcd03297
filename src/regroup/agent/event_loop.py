"""The agent's sockets, and whom to call when one has news."""

import contextlib
import math
import selectors
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from regroup.process.channel import Channel

T = TypeVar("T")
OnMessage = Callable[[Any, list[int]], None]


class EventLoop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, source: Any, on_readable: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def connect(
        self, sock: socket.socket, incoming: Any, on_message: OnMessage, on_end: Callable[[], None]
    ) -> Channel:
        sock.setblocking(False)
        channel = Channel(sock, incoming)

        def on_ready() -> None:
            if channel.ended:
                return
            self._flush(channel)
            while taken := channel.take():
                on_message(*taken)
            if channel.ended and channel.fileno() >= 0:
                self.close(channel)
                on_end()

        self.watch(channel, on_ready)
        return channel

    def aside(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Do work that may block for ever on a thread, and `then` back on the loop."""
        ours, theirs = socket.socketpair()
        results: list[T] = []

        def run() -> None:
            with theirs:
                results.append(work())

        def on_done() -> None:
            self._selector.unregister(ours)
            ours.close()
            then(results[0])

        self.watch(ours, on_done)
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # The user has no thread left.
            run()

    def send(self, channel: Channel, message: Any, descriptors: tuple[int, ...] = ()) -> None:
        if not channel.ended:
            channel.send(message, descriptors)
            self._flush(channel)

    def drain(self, channel: Channel) -> None:
        """Handle what is waiting on this channel now, ahead of its turn."""
        if not channel.ended:
            self._selector.get_key(channel).data()

    def close(self, channel: Channel) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(channel)
        channel.close()

    def wait(self, timeout_s: float) -> list[Callable[[], None]]:
        ready = self._selector.select(None if timeout_s == math.inf else timeout_s)
        return [key.data for key, _ in ready]

    def _flush(self, channel: Channel) -> None:
        channel.flush()
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backlog else 0)
        self._selector.modify(channel, events, self._selector.get_key(channel).data)
