"""Abort for Gloo, whose own `abort()` does nothing: cut its connections.

Each group has a thread named gloo_tcp_loop that waits on an epoll descriptor, and the sockets
registered there are the group's and no one else's.
"""

import contextlib
import os
import re
import time
from pathlib import Path

from regroup.process import sockets

_WATCHED = re.compile(r"^tfd:\s*(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)
_FIND_S = 1.0


def cut_connections() -> None:
    """Free every wait of every Gloo group of this process, and those of its peers."""
    deadline = time.monotonic() + _FIND_S
    loops = [task for task in Path("/proc/self/task").iterdir() if _is_loop(task)]
    while (loops := [task for task in loops if not _cut_group(task)]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.0002)  # A loop that is busy shows no system call; it is soon back in epoll.


def _is_loop(task: Path) -> bool:
    with contextlib.suppress(OSError):
        return (task / "comm").read_bytes() == b"gloo_tcp_loop\n"
    return False


def _cut_group(task: Path) -> bool:
    """False if the thread has to be looked at again."""
    try:
        call = (task / "syscall").read_text().split()
    except OSError:
        return True
    try:
        epoll = int(call[1], 16)
        if os.readlink(f"/proc/self/fd/{epoll}") != "anon_inode:[eventpoll]":
            return False
        watched = Path(f"/proc/self/fdinfo/{epoll}").read_text()
    except (OSError, IndexError):
        return False
    if not task.exists():
        return True  # The group has gone, and the number may by now be the user's.
    for fd, inode in _WATCHED.findall(watched):
        sockets.cut(int(fd), int(inode, 16))  # It spares the listener: Gloo would SIGABRT.
    return True
