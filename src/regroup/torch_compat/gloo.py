"""Abort for Gloo, whose own `abort()` does nothing: cut its connections.

Each group has a thread named gloo_tcp_loop that waits on an epoll descriptor, and the sockets
registered there are the group's and no one else's.
"""

import atexit
import contextlib
import ctypes
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from regroup.core import config
from regroup.process import sockets
from regroup.torch_compat.threads import Call

_TASKS = "/proc/self/task"
_WATCHED = re.compile(rb"^tfd:\s*(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)
_MAX_STAND_INS = 256
_MAX_NAME = 16  # Of a thread, in bytes.
_LOOP = b"gloo_tcp_loop"
MAY_BE_UNNAMED = torch.__version__ < "2.13"
BUILDER = "group_builder"  # The threads that a builder starts inherit its name.
_epolls: dict[str, int] = {}  # By thread.
_Handler = ctypes.CFUNCTYPE(None)
_terminate_handlers: list[object] = []


def threads() -> set[str]:
    return set(os.listdir(_TASKS))


def cut_connections(peers_are_told: bool) -> None:
    """Free every wait of every Gloo group of this process, and then those of its peers.

    Gloo loses a send that meets a connection which is already reset, and its rank then waits for
    ever. So our own side stops first, and peers get a moment to finish what they were sending.
    Listeners are spared: Gloo would answer that with SIGABRT.
    """
    if MAY_BE_UNNAMED:
        _name_loops(threads(), 0)
    copies = [sockets.stop_reading(fd, inode) for fd, inode in _sockets(threads())]

    def hang_up() -> None:
        time.sleep(config.GLOO_TOLD_PEERS_S if peers_are_told else config.GLOO_PEERS_S)
        for copy in copies:
            sockets.hang_up(copy)

    if any(copy is not None for copy in copies):
        Call(hang_up)


def listeners(among: set[str]) -> list[tuple[str, int]]:
    """Where the groups that these threads serve are listening."""
    _name_loops(among)
    return [found for entry in _sockets(among) if (found := sockets.listening_at(*entry))]


def stand_in_for_peers(addresses: list[tuple[str, int]], size: int) -> None:
    """Let a construction that we left behind end, so that its threads and sockets go.

    It waits for each peer to connect and say its rank, for five times the group's timeout.
    """
    for address in addresses:
        for rank in range(min(size, _MAX_STAND_INS)):
            with contextlib.suppress(OSError), socket.create_connection(address, 1) as connection:
                connection.sendall(struct.pack("n", rank))


def note_epolls(among: set[str]) -> None:
    """Note the descriptors of a new group's loop now, while it is idle.

    A loop that has data for an operation which has failed spins, and never shows its system call.
    """
    _name_loops(among)
    for gone in _epolls.keys() - threads():
        _epolls.pop(gone, None)
    for thread in among:
        _epolls.pop(thread, None)
        _epoll_of(thread)


def before_terminate(last_words: Callable[[], None]) -> None:
    """Gloo answers a message of the wrong size with an exception that nothing catches, on one of
    its own threads, and the flight recorder would go with the process. `std::terminate` runs in
    ordinary context, unlike a handler for the SIGABRT that follows it, so Python can run there.
    """
    if _terminate_handlers:
        return
    with contextlib.suppress(OSError, AttributeError):
        set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
        set_terminate.argtypes, set_terminate.restype = [_Handler], _Handler

        def handle() -> None:
            with contextlib.suppress(BaseException):
                if b"gloo" in Path("/proc/thread-self/comm").read_bytes():
                    last_words()
            previous()

        _terminate_handlers.append(_Handler(handle))
        previous = set_terminate(_terminate_handlers[0])
        atexit.register(set_terminate, previous)  # Python cannot be called once it finalises.
        os.register_at_fork(after_in_child=lambda: set_terminate(previous))


def _sockets(among: Iterable[str]) -> list[tuple[int, int]]:
    """Descriptors and inodes."""
    found = []
    for thread in among:
        if (epoll := _epoll_of(thread)) is not None:
            with contextlib.suppress(OSError):
                watched = _read(f"/proc/self/fdinfo/{epoll}")
                if _name_of(thread) == _LOOP:  # Else the number may be the user's by now.
                    found += [(int(fd), int(inode, 16)) for fd, inode in _WATCHED.findall(watched)]
    return found


def _name_loops(among: set[str], patience_s: float = config.GLOO_FIND_S) -> None:
    """An older Gloo does not. Of the threads that it starts, only the loops wait on an epoll."""
    deadline = time.monotonic() + patience_s
    running = [thread for thread in among if _name_of(thread) == BUILDER.encode()]
    while running:
        looked_at, running = running, []
        for thread in looked_at:
            with contextlib.suppress(OSError):
                if _epoll_in(call := _system_call(thread)) is not None:
                    Path(f"{_TASKS}/{thread}/comm").write_bytes(_LOOP)
                elif call[0] in ("running", "-1") and time.monotonic() < deadline:
                    running.append(thread)
        time.sleep(config.GLOO_FIND_AGAIN_S * bool(running))


def _epoll_of(thread: str) -> int | None:
    deadline = time.monotonic() + config.GLOO_FIND_S
    while _name_of(thread) == _LOOP and time.monotonic() < deadline:
        if thread in _epolls:
            return _epolls[thread]
        try:
            epoll = _epoll_in(_system_call(thread))
        except OSError:
            return None
        if epoll is not None:
            return _epolls.setdefault(thread, epoll)
        time.sleep(config.GLOO_FIND_AGAIN_S)
    return None


def _system_call(thread: str) -> list[str]:
    return _read(f"{_TASKS}/{thread}/syscall").decode().split()


def _epoll_in(call: list[str]) -> int | None:
    with contextlib.suppress(OSError, IndexError):
        if os.readlink(f"/proc/self/fd/{int(call[1], 16)}") == "anon_inode:[eventpoll]":
            return int(call[1], 16)
    return None


def _name_of(thread: str) -> bytes:
    try:
        with open(f"{_TASKS}/{thread}/comm", "rb", buffering=0) as name:
            return name.read(_MAX_NAME).rstrip()
    except OSError:
        return b""


def _read(path: str) -> bytes:
    """A restart reads dozens of these, and `Path.read_text` costs more than the kernel's answer."""
    with open(path, "rb", buffering=0) as file:
        return file.read()
