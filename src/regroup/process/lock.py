"""One live job to a checkpoint folder.

A job holds a read lock on one byte of an empty file, and which byte says whose it is. Nothing is
written or read, so no cache and no storage that cannot change a file makes a job a stranger to
itself. The locks are those of an open file description, and no process id has a part in them.
"""

import contextlib
import errno
import fcntl
import os
import struct
import time
import zlib
from pathlib import Path

from regroup.core import config
from regroup.core.errors import StateError
from regroup.process import storage

_NAME = ".regroup.lock"
_FLOCK = struct.Struct("hhqqi4x")  # Its kind, whence, start, length (0: to the end) and pid.
_BYTES = 2**31 - 2  # Some file servers have offsets of 32 bits.
_TRIES = 5
_NO_LOCKS = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EINVAL)


def acquire(directory: str, job: str = "") -> int | None:
    """Returns the descriptor that holds the lock; the kernel drops it with its process.

    None if another process of this `job` holds it. A file server keeps a lost machine's locks for a
    while, so the fewer hold it, the seldomer the next job is refused.
    """
    byte = 1 + zlib.crc32(job.encode() or os.urandom(8)) % _BYTES
    try:
        with contextlib.ExitStack() as unless_held:
            fd = storage.retried(lambda: _open(Path(directory)))
            unless_held.callback(release, fd)
            if not _take(fd, byte, directory):
                return None
            storage.check_usable(Path(directory))
            unless_held.pop_all()
            return fd
    except OSError as error:
        why = "it is no directory" if error.errno == errno.ENOTDIR else error.strerror
        words = f"cannot keep checkpoints in {directory}: {why}; name another directory"
        raise StateError(words) from None


def is_current(fd: int, directory: str) -> bool:
    """False once the lock's file has been deleted or replaced."""
    path = os.path.join(directory, _NAME)
    try:
        return storage.retried(lambda: os.path.samestat(os.fstat(fd), os.stat(path)))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def release(fd: int) -> None:
    """Closing would not do while a fork lives, such as a loader's persistent worker."""
    with contextlib.suppress(OSError):
        _ask(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
    os.close(fd)


def _open(directory: Path) -> int:
    with contextlib.suppress(FileExistsError):  # If it is no directory, the next line says so.
        os.makedirs(directory, exist_ok=True)
    storage.touch(directory / _NAME)  # An object store lets nobody open what is open for writing.
    # With O_CREAT, NFS asks the server for a name that it remembers as absent.
    return os.open(directory / _NAME, os.O_RDONLY | os.O_CREAT | os.O_CLOEXEC, 0o666)


def _take(fd: int, byte: int, directory: str) -> bool:
    """False if this job has it already. Of two jobs that take it at once, one sees the other."""

    def has_stranger() -> bool:
        return _is_held(fd, 0, byte) or _is_held(fd, byte + 1, 0)

    for _ in range(_TRIES):
        is_ours = _is_held(fd, byte, 1)
        if not has_stranger():  # First, or the holder's other nodes would see this job's byte.
            if is_ours:
                return False
            if _has_flock(fd):
                break
            _ask(fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte, 1)
            if not has_stranger():
                return True
            _ask(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
        # Not by `random`, whose state may be the script's.
        time.sleep(config.STRANGERS_LOCK_S / _TRIES * os.urandom(1)[0] / 128)
    raise StateError(
        f"another live job keeps its checkpoints in {directory}; end it, or name another"
    )


def _is_held(fd: int, start: int, length: int) -> bool:
    return _ask(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, length) != fcntl.F_UNLCK


def _ask(fd: int, command: int, kind: int, start: int, length: int) -> int:
    """Returns the kind of lock that was found."""

    def ask() -> int:
        try:
            found = fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return fcntl.F_UNLCK
        return int(_FLOCK.unpack(found)[0])

    return storage.retried(ask)


def _has_flock(fd: int) -> bool:
    """An earlier release uses `flock`, which only NFS shows as a range.

    We take none to keep such a job out: on NFS it would cover every job's byte.
    """
    with contextlib.suppress(OSError):
        file = os.fstat(fd)
        name = f" {os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino} "
        locks = Path("/proc/locks").read_text().splitlines()
        return any(" FLOCK " in line and name in line for line in locks)
    return False
