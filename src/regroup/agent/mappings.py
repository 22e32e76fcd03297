"""The buffers as the threads of transfers see them.

A mapping is kept from one transfer to the next: faulting its pages in costs more than the copy.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Collection

from regroup.core.wire.snapshots import BufferId
from regroup.process import allocation
from regroup.process.linux import libc

_POPULATE_WRITE = 23
_POPULATE_AT_ONCE = 4 << 20  # The event loop cannot map or unmap anything meanwhile.


class Mapped:
    """It has a descriptor of its own, and lasts as long as any thread uses it."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        weakref.finalize(self, os.close, self.fd)
        self.filling = threading.Lock()  # Held by the one transfer that may write to it.
        self._mapping: mmap.mmap | None = None
        self._taken = range(0)

    def whole(self) -> mmap.mmap:
        """Of all that it has now, which must not be nothing."""
        mapping = self._mapping
        if mapping is None or len(mapping) != os.fstat(self.fd).st_size:
            mapping = mmap.mmap(self.fd, 0)
            mapping.madvise(mmap.MADV_DONTFORK)
            self._mapping, self._taken = mapping, range(0)
        return mapping

    def writable(self, start: int, end: int, check: Callable[[], None]) -> memoryview:
        """That stretch, with its pages there. OSError if there is no room."""
        mapping = self.whole()
        if start not in self._taken or end - 1 not in self._taken:
            allocation.take(self.fd, start, end)
            mapping = self.whole()
            base = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            for at in range(start - start % mmap.PAGESIZE, end, _POPULATE_AT_ONCE):
                check()
                size = ctypes.c_size_t(min(_POPULATE_AT_ONCE, end - at))
                libc.madvise(ctypes.c_void_p(base + at), size, _POPULATE_WRITE)
            self._taken = range(start, end)
        return memoryview(mapping)[start:end]


class Mappings:
    """For the event loop's thread."""

    def __init__(self) -> None:
        self._known: dict[BufferId, Mapped] = {}

    def of(self, buffer: BufferId, fd: int) -> Mapped:
        if buffer not in self._known or not os.path.sameopenfile(self._known[buffer].fd, fd):
            self._known[buffer] = Mapped(fd)
        return self._known[buffer]

    def forget(self, buffers: Collection[BufferId]) -> None:
        for buffer in buffers:
            self._known.pop(buffer, None)
