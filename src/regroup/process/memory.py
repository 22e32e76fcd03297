"""Snapshot memory: a memfd of the agent's, which has no name in any file system to be left behind.

It begins with the place of its manifest, so that it can be read when its rank is dead.
"""

import ctypes
import errno
import mmap
import os
import struct
import weakref

import msgspec
import psutil

from regroup.core.snapshot.manifest import Manifest

HEAD = 64
_PLACE = struct.Struct("=QQQ")  # The manifest's start and length, and the per-rank tensors' end.
_POPULATE = mmap.MAP_SHARED | mmap.MAP_POPULATE


def path_of(fd: int) -> str:
    """How the same user's other processes open one of our descriptors."""
    return f"/proc/{os.getpid()}/fd/{fd}"


def reserve(path: str, size: int) -> mmap.mmap:
    """Map it for writing, with every page there already. What it holds is kept."""
    fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)
    try:
        more = size - os.fstat(fd).st_size
        if more > 0:
            if more > psutil.virtual_memory().available:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            os.posix_fallocate(fd, 0, size)  # An error here, instead of SIGBUS at a later write.
        memory = mmap.mmap(fd, 0, _POPULATE)
    finally:
        os.close(fd)
    memory.madvise(mmap.MADV_DONTFORK)
    return memory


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


def put_manifest(memory: mmap.mmap | bytearray, start: int, encoded: bytes, own_end: int) -> None:
    memory[start : start + len(encoded)] = encoded
    memory[: _PLACE.size] = _PLACE.pack(start, len(encoded), own_end)


def get_manifest(memory: mmap.mmap | bytearray) -> Manifest:
    start, length, _ = _PLACE.unpack_from(memory)
    return msgspec.msgpack.decode(memory[start : start + length], type=Manifest)


def small_part(fd: int) -> bytes:
    """A buffer with only the per-rank tensors, which come first, and the manifest."""
    start, length, own_end = _PLACE.unpack(os.pread(fd, _PLACE.size, 0))
    head = _PLACE.pack(own_end, length, own_end)
    return head + os.pread(fd, own_end - len(head), len(head)) + os.pread(fd, length, start)
