"""One live job to a checkpoint folder."""

import errno
import fcntl
import os

from regroup.core.errors import StateError

_NAME = ".regroup.lock"


def claim(directory: str) -> int:
    """Returns the descriptor that holds the lock; the kernel drops it with its process."""
    try:
        os.makedirs(directory, exist_ok=True)
        fd = os.open(os.path.join(directory, _NAME), os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
    except OSError as error:
        raise StateError(
            f"cannot keep checkpoints in {directory}: {error.strerror}; name another directory"
        ) from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:  # Else this file system has no locks.
            os.close(fd)
            raise StateError(
                f"another live job keeps its checkpoints in {directory}; end it, or name another"
            ) from None
    return fd
