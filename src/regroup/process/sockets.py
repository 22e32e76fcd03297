"""Sockets that a library owns. They go through libc: a `socket` object could change their mode."""

import contextlib
import ctypes
import os
import socket

from regroup.process.linux import libc


def peer_port(fd: int) -> int | None:
    """None for anything but a connected TCP socket."""
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint32(128)
    if libc.getpeername(fd, address, ctypes.byref(size)) != 0:
        return None
    if ctypes.c_ushort.from_buffer(address).value not in (socket.AF_INET, socket.AF_INET6):
        return None
    return int.from_bytes(address.raw[2:4], "big")


def cut(fd: int, inode: int) -> None:
    """Shut a connection down, unless its number has since been given to something else."""
    with contextlib.suppress(OSError):
        # Look before the dup too: closing a copy of the user's file would drop their locks on it.
        if os.fstat(fd).st_ino != inode:
            return
        copy = os.dup(fd)
        try:
            if os.fstat(copy).st_ino == inode and peer_port(copy) is not None:
                libc.shutdown(copy, socket.SHUT_RDWR)
        finally:
            os.close(copy)
