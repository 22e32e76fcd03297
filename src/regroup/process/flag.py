"""The abort flag: a word in a shared page, which the agent and a device can reach."""

import ctypes
import mmap
import os

from regroup.process import linux

_WORDS = mmap.PAGESIZE // 4


class FlagPage:
    """Word 0 says which of the other words is the flag now.

    Every attempt takes the next word, so a kernel that is left over from an aborted attempt goes
    on seeing its own flag set, and the page never has to be unmapped under a device.
    """

    def __init__(self, fd: int | None = None) -> None:
        self.fd = linux.memfd("regroup-flag") if fd is None else fd
        os.ftruncate(self.fd, mmap.PAGESIZE)
        self._map = mmap.mmap(self.fd, mmap.PAGESIZE)
        self.words = memoryview(self._map).cast("I")
        if fd is None:
            self.words[0] = 1

    @property
    def current(self) -> int:
        return self.words[0] % _WORDS

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def set(self) -> None:
        self.words[self.current] = 1

    def advance(self) -> None:
        following = self.current % (_WORDS - 1) + 1
        self.words[following] = 0
        self.words[0] = following

    def close(self) -> None:
        self.words.release()
        self._map.close()
        os.close(self.fd)
