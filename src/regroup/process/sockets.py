"""TCP connections: finding them, ending them, and telling when they have gone silent.

Those that a library owns go through libc: a `socket` object could change their mode.
"""

import contextlib
import ctypes
import os
import socket
import struct
from typing import Any

from regroup.core import config
from regroup.process.linux import libc

_MAX_PROBES = 127
_TCP_INFO = struct.Struct("=BxBB52xI")
_ESTABLISHED, _SYN_SENT = 1, 2


def peer_port(fd: int) -> int | None:
    """None for anything but a connected TCP socket."""
    address = _address(libc.getpeername, fd)
    return address[1] if address else None


def stop_reading(fd: int, inode: int) -> int | None:
    """Make a connection's owner read its end, and tell the peer nothing yet.

    Returns a copy that keeps the connection open until `hang_up`. None if the number has since
    been given to something else, or is a listener's.
    """
    # Look before the dup too: closing a copy of the user's file would drop their locks on it.
    with contextlib.suppress(OSError):
        if os.fstat(fd).st_ino == inode:
            copy = os.dup(fd)
            if os.fstat(copy).st_ino == inode and peer_port(copy) is not None:
                libc.shutdown(copy, socket.SHUT_RD)
                return copy
            os.close(copy)
    return None


def hang_up(copy: int | None) -> None:
    if copy is not None:
        libc.shutdown(copy, socket.SHUT_RDWR)
        os.close(copy)


def connected_to(port: int) -> set[tuple[int, int]]:
    """The descriptor and inode of each of this process's connections to that port."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        if peer_port(fd) == port:
            with contextlib.suppress(OSError):
                found.add((fd, os.fstat(fd).st_ino))
    return found


def listening_at(fd: int, inode: int) -> tuple[str, int] | None:
    """The address of this TCP listener. None for anything else."""
    address = _address(libc.getsockname, fd)
    with contextlib.suppress(OSError):
        if os.fstat(fd).st_ino == inode and peer_port(fd) is None:
            return address
    return None


def _address(ask: Any, fd: int) -> tuple[str, int] | None:
    packed, size = ctypes.create_string_buffer(128), ctypes.c_uint32(128)
    family = 0 if ask(fd, packed, ctypes.byref(size)) else ctypes.c_ushort.from_buffer(packed).value
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host = packed.raw[4:8] if family == socket.AF_INET else packed.raw[8:24]
    return socket.inet_ntop(family, host), int.from_bytes(packed.raw[2:4], "big")


def keep_alive(fd: int, silence_s: float) -> None:
    """Keep an idle connection known to firewalls, and fail it once it is that long unanswered.

    A suspended process's kernel still answers. TCP_USER_TIMEOUT would cover data that is under way
    too, but it also fails a connection whose suspended peer has a full buffer.
    """
    every_s = min(max(int(silence_s / 3), 1), config.MAX_KEEPALIVE_GAP_S)
    for level, option, value in (
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, every_s),
        (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, every_s),
        (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, int(min(silence_s / every_s - 1, _MAX_PROBES))),
    ):
        libc.setsockopt(fd, level, option, ctypes.byref(ctypes.c_int(value)), 4)


def is_connecting(sock: socket.socket) -> bool:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _SYN_SENT


def is_unanswered(sock: socket.socket, silence_s: float) -> bool:
    """Whether data is being sent again and again to a machine that has been silent that long.

    What this machine's own firewall drops has never left, and those tries count as probes.
    """
    facts = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    state, resent, probed, since_answer_ms = _TCP_INFO.unpack(facts)
    tries = max(resent, probed)
    return bool(state == _ESTABLISHED and tries > 1 and since_answer_ms > 1000 * silence_s)
