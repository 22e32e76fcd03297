"""Abort for Gloo, whose own `abort()` does nothing: cut its connections.

Each group has a thread named gloo_tcp_loop that waits on an epoll descriptor, and the sockets
registered there are the group's and no one else's.
"""

import contextlib
import os
import re
import socket
import struct
import time
from collections.abc import Iterable
from pathlib import Path

from regroup.process import sockets

_TASKS = Path("/proc/self/task")
_WATCHED = re.compile(r"^tfd:\s*(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)
_FIND_S = 1.0
_MAX_STAND_INS = 256


def threads() -> set[str]:
    return set(os.listdir(_TASKS))


def cut_connections() -> None:
    """Free every wait of every Gloo group of this process, and those of its peers."""
    for fd, inode in _sockets(threads()):
        sockets.cut(fd, inode)  # It spares listeners: Gloo would answer that with SIGABRT.


def listeners(among: Iterable[str]) -> list[tuple[str, int]]:
    """Where the groups that these threads serve are listening."""
    return [found for entry in _sockets(among) if (found := sockets.listening_at(*entry))]


def stand_in_for_peers(addresses: list[tuple[str, int]], size: int) -> None:
    """Let a construction that we left behind end, so that its threads and sockets go.

    It waits for each peer to connect and say its rank, for five times the group's timeout.
    """
    for address in addresses:
        for rank in range(min(size, _MAX_STAND_INS)):
            with contextlib.suppress(OSError), socket.create_connection(address, 1) as connection:
                connection.sendall(struct.pack("n", rank))


def _sockets(among: Iterable[str]) -> list[tuple[int, int]]:
    """Descriptors and inodes."""
    deadline = time.monotonic() + _FIND_S
    loops = [_TASKS / thread for thread in among if _is_loop(_TASKS / thread)]
    found = []
    while loops and time.monotonic() < deadline:
        if (watched := _watched(loops[0])) is None:
            loops.append(loops[0])
            time.sleep(0.0002)  # A busy loop shows no system call, but is soon back in epoll.
        found += [(int(fd), int(inode, 16)) for fd, inode in _WATCHED.findall(watched or "")]
        del loops[0]
    return found


def _is_loop(task: Path) -> bool:
    with contextlib.suppress(OSError):
        return (task / "comm").read_bytes() == b"gloo_tcp_loop\n"
    return False


def _watched(task: Path) -> str | None:
    """What the kernel says of this thread's epoll descriptor. None: look again."""
    try:
        call = (task / "syscall").read_text().split()
    except OSError:
        return ""
    try:
        epoll = int(call[1], 16)
        if os.readlink(f"/proc/self/fd/{epoll}") != "anon_inode:[eventpoll]":
            return None
        watched = Path(f"/proc/self/fdinfo/{epoll}").read_text()
    except (OSError, IndexError):
        return None
    return watched if task.exists() else ""  # Else the number may by now be the user's.
