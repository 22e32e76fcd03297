"""Lets the job's other launchers and their ranks read this node's buffers.

A connection stays on the event loop until it has shown the job's signature, and then gets a thread.
"""

import contextlib
import functools
import mmap
import os
import socket
import threading
from collections.abc import Callable

import msgspec
import xxhash

from regroup.agent.event_loop import EventLoop
from regroup.agent.mappings import Mapped
from regroup.core.wire import signing
from regroup.core.wire.snapshots import BufferId, SnapshotName
from regroup.process import memory
from regroup.process import transfer_link as t
from regroup.process.channel import Channel, decoder

_MAX_UNKNOWN = 4096
_ACCEPT_AT_ONCE = 64
_SMALL = 32 << 10  # So little is quicker to copy, and to send along with its checksum.
_ANOTHER = "it holds another snapshot"
_NOTHING = "it holds no snapshot"


class ShareServer:
    def __init__(
        self,
        listener: socket.socket | None,
        silence_s: float,
        loop: EventLoop,
        find: Callable[[BufferId], Mapped | None],
    ) -> None:
        self.key = b""
        self._silence_s, self._loop, self._find = silence_s, loop, find
        self._unknown: dict[Channel, t.Challenge] = {}
        if listener:
            listener.setblocking(False)
            loop.watch(listener, functools.partial(self._accept, listener))

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            for _ in range(_ACCEPT_AT_ONCE):
                self._greet(listener.accept()[0])

    def _greet(self, sock: socket.socket) -> None:
        channel: Channel = self._loop.connect(
            sock, t.Proof, lambda it, _: self._admit(channel, it), lambda: self._close(channel)
        )
        channel.limit = t.MAX_RECORD
        self._unknown[channel] = challenge = t.Challenge(os.urandom(16))
        self._loop.send(channel, challenge)
        if len(self._unknown) > _MAX_UNKNOWN:
            self._close(next(iter(self._unknown)))

    def _admit(self, channel: Channel, proof: t.Proof) -> None:
        challenge, signed = self._unknown.get(channel), proof.signed_ask
        if challenge and self.key and (asked := signing.verify(self.key, challenge.place, signed)):
            # Out of descriptors or threads, it hangs up: the reader has other sources.
            with contextlib.suppress(OSError, RuntimeError, msgspec.DecodeError):
                ask = decoder(t.Ask).decode(asked)
                buffers = self._find(ask.buffer), self._find(ask.buffer.frozen)
                work = (*buffers, channel.socket.dup(), challenge, ask)
                threading.Thread(target=self._serve, args=work, daemon=True).start()
        self._close(channel)

    def _close(self, channel: Channel) -> None:
        self._unknown.pop(channel, None)
        self._loop.close(channel)

    def _serve(
        self,
        buffer: Mapped | None,
        frozen: Mapped | None,
        sock: socket.socket,
        challenge: t.Challenge,
        ask: t.Ask,
    ) -> None:
        with sock, contextlib.suppress(OSError, t.TransferError):
            link = t.Link(sock, self._silence_s)
            link.begin(self.key, challenge, ask, reading=False)
            try:
                share = _Share(buffer, ask, lambda: link.tell(t.Verifying()))
            except _NotServed as why:
                link.tell(t.Refused(str(why)))
                return
            link.tell(t.Offer(share.head))
            while True:
                link.idle()
                read = link.hear(t.Read)
                start = read.start - memory.FROZEN_AT
                if share.head.holds(read.start, read.length):
                    share.send(link, read.start, read.start + read.length)
                elif frozen and 0 <= start < start + read.length <= os.fstat(frozen.fd).st_size:
                    share.send(link, start, start + read.length, frozen.whole())
                else:
                    return


class _NotServed(Exception):
    """Its text says why, to the reader."""


class _Named(msgspec.Struct):
    """Of a manifest, whose other fields would hold the GIL for long."""

    name: SnapshotName | None = None


class _Share:
    """A buffer for as long as it holds the snapshot that was asked for."""

    def __init__(self, buffer: Mapped | None, ask: t.Ask, meanwhile: Callable[[], None]) -> None:
        if buffer is None or os.fstat(buffer.fd).st_size < memory.HEAD:
            raise _NotServed(_NOTHING)
        self._mapping = buffer.whole()
        self.head = head = memory.head_of(self._mapping)
        start, end = head.manifest_start, head.manifest_start + head.manifest_length
        if start == end:
            raise _NotServed(_NOTHING)
        in_order = memory.HEAD <= head.replica_end <= head.rows_start <= start
        if not in_order or end > len(self._mapping):
            raise _NotServed("its head is damaged")
        manifest = os.pread(buffer.fd, end - start, start)
        try:
            name = decoder(_Named).decode(manifest).name
        except (ValueError, RecursionError, msgspec.DecodeError):
            name = None
        if name and name != ask.name:
            raise _NotServed(_ANOTHER)
        # The next snapshot mostly has the same head. Its name is what tells it from this one.
        self._name = msgspec.msgpack.encode(ask.name)
        self._name_at = start + manifest.rfind(self._name)
        if ask.buffer.kind == "replica" and not memory.is_intact(self._mapping, meanwhile):
            raise _NotServed(_ANOTHER if name and not self._is_unchanged() else t.BAD_CHECKSUM)
        if not name or not self._is_unchanged():
            raise _NotServed(_ANOTHER)

    def send(self, link: t.Link, start: int, end: int, frozen: mmap.mmap | None = None) -> None:
        digest, small, mapping = xxhash.xxh3_64(), b"", frozen or self._mapping
        if end - start <= _SMALL:
            digest.update(small := mapping[start:end])
        else:
            view = memoryview(mapping)[:end]
            for at in range(start, end, t.CHUNK):
                link.send(chunk := view[at : at + t.CHUNK])
                digest.update(chunk)
        link.tell(
            t.Sent(digest.intdigest()) if self._is_unchanged() else t.Refused(_ANOTHER), small
        )

    def _is_unchanged(self) -> bool:
        """The head first: whoever fills a buffer clears that first, and writes it last."""
        head = memory.head_of(self._mapping)._replace(steps=self.head.steps)
        name = self._mapping[self._name_at : self._name_at + len(self._name)]
        return head == self.head and name == self._name
