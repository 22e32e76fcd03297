"""The agent's sockets and timers, whom to call for each, and the events that come of that."""

import contextlib
import math
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from regroup.agent.clock import Clock
from regroup.core.events import Event
from regroup.process.channel import Channel

OnMessage = Callable[[Any, list[int]], None]


@dataclass(eq=False)
class Timer:
    at: float
    call: Callable[[], object]


class EventLoop:
    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.post = self.events.append
        self._selector = selectors.DefaultSelector()
        self._clock = Clock()
        self._timers: set[Timer] = set()
        self._calls: deque[Callable[[], object]] = deque()
        self._backlogged: set[Channel] = set()  # These are also watched for room to write.
        self._awake_since = time.monotonic()
        self._waker, woken = socket.socketpair()
        self.watch(woken, lambda: woken.recv(4096))

    def post_from_thread(self, event: Event) -> None:
        self.post(event)
        self._waker.send(b".")

    def call_from_thread(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        self._waker.send(b".")

    def now(self) -> float:
        """The timers' clock, on which a suspension of the job does not count."""
        return self._clock.now()

    def call_later(self, delay_s: float, call: Callable[[], object]) -> Timer:
        timer = Timer(self.now() + delay_s, call)
        self._timers.add(timer)
        return timer

    def cancel(self, timer: Timer) -> None:
        self._timers.discard(timer)

    def busy_s(self) -> float:
        """For any thread: how long it is since the loop last listened. 0 while it does."""
        return max(time.monotonic() - self._awake_since, 0.0)

    def watch(self, source: Any, on_ready: Callable[[], object], writable: bool = False) -> None:
        events = selectors.EVENT_WRITE if writable else selectors.EVENT_READ
        self._selector.register(source, events, on_ready)

    def forget(self, source: Any) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def connect(
        self,
        sock: socket.socket,
        incoming: Any,
        on_message: OnMessage,
        on_end: Callable[[], object],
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

    def send(self, channel: Channel, message: Any, descriptors: tuple[int, ...] = ()) -> None:
        if not channel.ended:
            channel.send(message, descriptors)
            self._flush(channel)

    def drain(self, channel: Channel) -> None:
        """Handle what is waiting on this channel now, ahead of its turn."""
        if not channel.ended:
            self._selector.get_key(channel).data()

    def close(self, channel: Channel) -> None:
        self.forget(channel)
        self._backlogged.discard(channel)
        channel.close()

    def wait(self, timeout_s: float) -> None:
        first = min((timer.at for timer in self._timers), default=math.inf)
        timeout_s = min(timeout_s, self._clock.sleep_until(first))
        self._awake_since = math.inf
        ready = self._selector.select(None if timeout_s == math.inf else timeout_s)
        self._awake_since, now = time.monotonic(), self.now()
        for key, _ in ready:
            key.data()
        while self._calls:
            self._calls.popleft()()
        for timer in sorted(self._timers, key=lambda timer: timer.at):
            if timer.at <= now and timer in self._timers:
                self._timers.remove(timer)
                timer.call()

    def _flush(self, channel: Channel) -> None:
        channel.flush()
        if channel.backlog != (channel in self._backlogged):
            self._backlogged ^= {channel}
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backlog else 0)
            self._selector.modify(channel, events, self._selector.get_key(channel).data)
