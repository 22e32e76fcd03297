"""How much memory is free, and giving a buffer its pages only while the job keeps its headroom."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from regroup.process import cgroups
from regroup.process.linux import libc

_POPULATE = mmap.MAP_SHARED | mmap.MAP_POPULATE
_PUNCH_HOLE = 3  # With FALLOC_FL_KEEP_SIZE.
_LEAST_HEADROOM = 128 << 20
_MOST_HEADROOM = 1 << 30
_RANKS_AT_ONCE = 32  # So many can each take a chunk unseen by the others, within the headroom.


def available(root: Path = Path("/")) -> int:
    """Bytes: the least of what the host has, and of what each cgroup above this process allows."""
    return max(min([psutil.virtual_memory().available, *cgroups.rooms(root)]), 0)


def headroom(size: int) -> int:
    """What has to stay free for the job itself, if regroup is to take so much."""
    return min(max(size, _LEAST_HEADROOM), _MOST_HEADROOM)


def has_room(size: int) -> bool:
    return size + headroom(size) <= available()


def reserve(path: str, size: int) -> mmap.mmap:
    """Map it for writing, with every page there already. What it holds is kept.

    OSError if there is no room, and it is then as long as it was.
    """
    fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)
    try:
        before = os.fstat(fd).st_size
        try:
            _allocate(fd, [range(before, size)])
            memory = mmap.mmap(fd, 0, _POPULATE)
        except BaseException:
            os.ftruncate(fd, before)
            raise
    finally:
        os.close(fd)
    memory.madvise(mmap.MADV_DONTFORK)
    return memory


def take(fd: int, start: int, end: int) -> None:
    """Give that stretch its pages, and none to the rest. It never gets shorter.

    OSError if there is no room, and it then takes no more than it did.
    """
    holes = list(_holes(fd, start, end))
    try:
        _allocate(fd, holes)
    except OSError:
        for hole in holes:
            give_back(fd, hole)
        raise


def give_back(fd: int, stretch: range) -> None:
    if stretch:
        libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(stretch.start), ctypes.c_int64(len(stretch)))


def _holes(fd: int, start: int, end: int) -> Iterator[range]:
    while start < end:
        hole = min(_seek(fd, start, os.SEEK_HOLE, start), end)
        start = min(_seek(fd, hole, os.SEEK_DATA, end), end)
        if hole < start:
            yield range(hole, start)


def _seek(fd: int, start: int, what: int, otherwise: int) -> int:
    try:
        return os.lseek(fd, start, what)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return otherwise


def _allocate(fd: int, stretches: Sequence[range]) -> None:
    """Only a part of the room at a time, since the node's other ranks have seen the same."""
    left = sum(map(len, stretches))
    spare = headroom(left)
    for stretch in stretches:
        while stretch:
            room = available() - spare
            if left > room:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            chunk = min(max(room, spare) // _RANKS_AT_ONCE, len(stretch))
            # An error here, instead of SIGBUS at a later write.
            os.posix_fallocate(fd, stretch.start, chunk)
            stretch, left = stretch[chunk:], left - chunk
