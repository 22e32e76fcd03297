"""Making forks of a large process quick to start and to end. Neither changes any memory's content.

Most of a fork's first milliseconds, and of its last, go to the kernel's work on each page. A kernel
that lacks these features, as before Linux 6.1 and 5.14, leaves that work where it was.
"""

import contextlib
import ctypes
import mmap
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from regroup.core import config
from regroup.process.linux import libc

_POPULATE_READ, _POPULATE_WRITE, _COLLAPSE = 22, 23, 25
_STRIDE = 8 << 20
_MAX_REGION = 4 << 30
_REGION = re.compile(rb"^(\w+)-(\w+) r(.).p \S+ \S+ (\d+).*?^Rss: +(\d+)", re.M | re.S)
# Runs of pages, by the last byte of their entries in a pagemap: present, and then a file's, or
# else this process's alone.
_OF_FILES = re.compile(rb"[\xa0-\xa3]+")
_WRITTEN = re.compile(rb"[\x81\x83]+")


class _Region(NamedTuple):
    start: int
    size: int
    writable: bool
    anonymous: bool
    resident: int


def gather() -> None:
    """Put this process's heap on huge pages, of which a fork has far fewer to map and to free."""
    deadline = time.monotonic() + config.HUGE_PAGES_S
    for region in _regions():
        if region.writable and region.anonymous and region.resident > 0.75 * region.size:
            end = region.start + region.size
            for at in range(region.start // _STRIDE * _STRIDE, end, _STRIDE):
                if time.monotonic() < deadline:
                    start = max(at, region.start)
                    _advise(start, min(at + _STRIDE, end) - start, _COLLAPSE)


def copy_ahead(twin: int) -> None:
    """Take now the page faults that another fork of the same parent has taken."""
    with contextlib.suppress(OSError), open(f"/proc/{twin}/pagemap", "rb", buffering=0) as pagemap:
        for region in _regions():
            first, count = region.start // mmap.PAGESIZE, region.size // mmap.PAGESIZE
            pages = os.pread(pagemap.fileno(), 8 * count, 8 * first)[7::8]
            for runs, advice in ((_OF_FILES, _POPULATE_READ), (_WRITTEN, _POPULATE_WRITE)):
                for run in runs.finditer(pages):
                    start = region.start + run.start() * mmap.PAGESIZE
                    _advise(start, len(run[0]) * mmap.PAGESIZE, advice)


def _regions() -> Iterator[_Region]:
    """The private ones that can be read."""
    with contextlib.suppress(OSError):
        for found in _REGION.finditer(Path("/proc/self/smaps").read_bytes()):
            start, end = int(found[1], 16), int(found[2], 16)
            if end - start < _MAX_REGION:
                resident = int(found[5]) * 1024
                yield _Region(start, end - start, found[3] == b"w", found[4] == b"0", resident)


def _advise(start: int, size: int, advice: int) -> None:
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
