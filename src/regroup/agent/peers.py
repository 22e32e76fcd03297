"""The agent's connections to the other agents of an attempt. Each carries messages one way.

A message goes only to the address of an assignment, and counts only with the job's sign for this node.
"""

import contextlib
import functools
import socket
from collections import deque
from collections.abc import Callable

import msgspec

from regroup.agent.event_loop import EventLoop
from regroup.core.job.assigning import Assignments
from regroup.core.wire import signing
from regroup.core.wire.peers import Body, PeerMessage, Signed
from regroup.process import sockets
from regroup.process.channel import MAX_MESSAGE, Channel, decoder

_GREETING = 2048  # Bytes that are read from a connection before it has shown a sign.
_MAX_UNKNOWN = 4096


class Peers:
    def __init__(
        self,
        listener: socket.socket | None,
        silence_s: float,
        board: EventLoop,
        deliver: Callable[[PeerMessage], None],
        on_broken: Callable[[], None],
        on_stranger: Callable[[], None],
    ) -> None:
        self._silence_s = silence_s
        self._board = board
        self._deliver = deliver
        self._on_broken = on_broken
        self._on_stranger = on_stranger
        self._name, self._key, self._attempt = "", b"", -1
        self._addresses: dict[str, tuple[str, int]] = {}
        self._outgoing: dict[str, Channel] = {}
        self._incoming: dict[Channel, int] = {}  # With its attempt, once it has shown a sign.
        self._unknown: dict[Channel, None] = {}
        self._sent = 0
        self._heard: dict[str, int] = {}
        self._due: deque[PeerMessage] = deque()
        self._early: list[PeerMessage] = []  # From nodes that have begun the next attempt already.
        if listener:
            listener.setblocking(False)
            board.watch(listener, functools.partial(self._accept, listener))

    def identify(self, name: str, key: bytes) -> None:
        self._name, self._key = name, key

    def begin(self, attempt: int, assignments: Assignments) -> None:
        self._attempt = attempt
        self._addresses = {s.name: (s.member.address, s.member.peer_port) for s in assignments}
        old = [channel for channel, its in self._incoming.items() if its < attempt]
        for channel in (*self._outgoing.values(), *old):
            self._close(channel)
        self._outgoing = {}

    def take_early(self) -> None:
        early, self._early = self._early, []
        for message in early:
            self._take(message)

    def send(self, node: str, state: str, body: Body | None) -> None:
        if node != self._name and node not in self._outgoing:
            self._dial(node)
        self._sent += 1
        message = PeerMessage(self._name, self._sent, self._attempt, state, body)
        if node == self._name:
            self._take(message)
        elif channel := self._outgoing.get(node):
            content = signing.sign(self._key, node, msgspec.msgpack.encode(message))
            self._board.send(channel, Signed(content))

    def check(self) -> None:
        """TCP itself would try for a quarter of an hour."""
        for channel in list(self._outgoing.values()):
            if not channel.ended and sockets.is_unanswered(channel.socket, self._silence_s):
                self._board.close(channel)
                self._on_broken()

    def _dial(self, node: str) -> None:
        try:
            family, address = _resolve(*self._addresses[node])
            sock = socket.socket(family)
        except OSError:
            self._on_broken()
            return
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets.keep_alive(sock.fileno(), self._silence_s)
        sock.setblocking(False)
        sock.connect_ex(address)
        channel = self._board.connect(sock, Signed, lambda *_: None, self._on_broken)
        channel.limit = 0
        self._outgoing[node] = channel
        self.send(node, "", None)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._greet(listener.accept()[0])

    def _greet(self, sock: socket.socket) -> None:
        def on_end() -> None:
            if channel in self._unknown:
                self._on_stranger()
            self._close(channel)

        channel = self._board.connect(
            sock, Signed, lambda signed, _: self._open(channel, signed), on_end
        )
        channel.limit = _GREETING
        self._unknown[channel] = None
        if len(self._unknown) > _MAX_UNKNOWN:
            self._close(next(iter(self._unknown)))

    def _open(self, channel: Channel, signed: Signed) -> None:
        message = None
        if self._key and (content := signing.verify(self._key, self._name, signed.content)):
            with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
                message = decoder(PeerMessage).decode(content)
        if message and message.attempt < self._attempt:
            self._close(channel)
        elif message is None or message.number <= self._heard.get(message.sender, 0):
            self._close(channel)
            self._on_stranger()
        else:
            self._unknown.pop(channel, None)
            channel.limit = MAX_MESSAGE
            self._incoming[channel], self._heard[message.sender] = message.attempt, message.number
            self._take(message)

    def _take(self, message: PeerMessage) -> None:
        """One at a time and in order, also where taking one sends another to this node."""
        if message.attempt > self._attempt:
            self._early.append(message)
        elif message.attempt == self._attempt and message.sender in self._addresses:
            self._due.append(message)
            if len(self._due) == 1:
                while self._due:
                    self._deliver(self._due[0])
                    self._due.popleft()

    def _close(self, channel: Channel) -> None:
        self._incoming.pop(channel, None)
        self._unknown.pop(channel, None)
        self._board.close(channel)


@functools.lru_cache(maxsize=_MAX_UNKNOWN)
def _resolve(host: str, port: int) -> tuple[int, tuple[object, ...]]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    return family, address
