"""What a snapshot's buffer holds, and how it is read. `allocation` gives it its pages.

It is a memfd of the agent's, which has no name in any file system to be left behind. It begins with
the place of its manifest, so that it can be read when its rank is dead.
"""

import ctypes
import mmap
import os
import struct
import weakref
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import xxhash

from regroup.core.snapshot.manifest import Manifest

HEAD = 64
FROZEN_AT = 1 << 56  # A piece that starts this far on lies in the rank's buffer for frozen weights.
_HEAD = struct.Struct("<6Q")
_PLACE = struct.Struct("<4Q")  # The part of the head that a snapshot writes.
_VERIFY_AT_ONCE = 64 << 20


def path_of(fd: int) -> str:
    """How the same user's other processes open one of our descriptors."""
    return f"/proc/{os.getpid()}/fd/{fd}"


class Reader:
    """Of a rank's share. Reading is quicker than mapping its pages first."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)
        weakref.finalize(self, os.close, self._fd)
        self.mapping = mmap.mmap(self._fd, 0)

    def read_into(self, address: int, start: int, length: int) -> None:
        target = memoryview((ctypes.c_char * length).from_address(address))
        while target:
            count = os.preadv(self._fd, [target], start + length - len(target))
            if not count:
                raise ValueError("a share is cut short")
            target = target[count:]


class Regions(NamedTuple):
    """Of a share. Between them lie the shards that other nodes have too."""

    replica_end: int  # Up to here is what no other node has.
    rows_start: int  # From here to the manifest is this rank's part of what every node has.


class Head(NamedTuple):
    manifest_start: int
    manifest_length: int  # 0: the buffer holds nothing whole.
    replica_end: int
    rows_start: int
    steps: int  # As `step_count` writes it, also after the snapshot.
    digest: int  # Of a replica: of its tensors and then its manifest. Else 0.

    def holds(self, start: int, length: int) -> bool:
        return HEAD <= start <= start + length <= self.manifest_start + self.manifest_length


def head_of(memory: mmap.mmap | bytearray | bytes) -> Head:
    return Head(*_HEAD.unpack_from(memory))


def encoded_head(head: Head) -> bytes:
    return _HEAD.pack(*head).ljust(HEAD, b"\0")


def put_manifest(
    memory: mmap.mmap | bytearray, start: int, encoded: bytes, regions: Regions
) -> None:
    memory[start : start + len(encoded)] = encoded
    memory[: _PLACE.size] = _PLACE.pack(start, len(encoded), *regions)


def clear_manifest(memory: mmap.mmap | bytearray) -> None:
    """Before it is written over, so that a half-filled buffer is never taken for what it was."""
    memory[: _PLACE.size] = bytes(_PLACE.size)


def get_manifest(memory: mmap.mmap | bytearray) -> Manifest:
    start, length, *_ = _PLACE.unpack_from(memory)
    return msgspec.msgpack.decode(memory[start : start + length], type=Manifest)


def manifest_at(path: str) -> Manifest | None:
    """None if that buffer holds nothing whole."""
    with open(path, "rb") as file:
        start, length, *_ = _PLACE.unpack(file.read(_PLACE.size).ljust(_PLACE.size, b"\0"))
        file.seek(start)
        return msgspec.msgpack.decode(file.read(length), type=Manifest) if length else None


def digest_of(tensors: bytes | memoryview, manifest: bytes | memoryview) -> int:
    digest = xxhash.xxh3_64(tensors)
    digest.update(manifest)
    return digest.intdigest()


def is_intact(replica: mmap.mmap | bytearray, meanwhile: Callable[[], None] = lambda: None) -> bool:
    head, digest = head_of(replica), xxhash.xxh3_64()
    with memoryview(replica) as view, view[HEAD : head.replica_end] as tensors:
        for at in range(0, len(tensors), _VERIFY_AT_ONCE):
            digest.update(tensors[at : at + _VERIFY_AT_ONCE])
            meanwhile()
        digest.update(view[head.manifest_start :][: head.manifest_length])
    return digest.intdigest() == head.digest


def small_replica(fd: int) -> bytes:
    """All of a replica's buffer, with the manifest straight after the tensors."""
    head = head_of(os.pread(fd, HEAD, 0))
    tensors = os.pread(fd, head.replica_end - HEAD, HEAD)
    manifest = os.pread(fd, head.manifest_length, head.manifest_start)
    end, digest = head.replica_end, digest_of(tensors, manifest)
    head = head._replace(manifest_start=end, rows_start=end, digest=digest)
    return encoded_head(head) + tensors + manifest
