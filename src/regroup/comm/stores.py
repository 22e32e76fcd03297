"""The client side: giving each block keys that no earlier one has touched, on any kind of store.

torch names a process's groups 0, 1, 2 ... anew after every destroy, so a second default group
would read the first one's addresses.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore

from regroup.comm import construction
from regroup.comm.threads import Call
from regroup.process import sockets

_blocks = itertools.count()
_prefix: str | None = None
_connections: list[tuple[int, int]] = []  # Of our own clients: descriptor and inode.
_meeting: tuple[object, Call] | None = None


def in_block() -> bool:
    return _prefix is not None


@contextlib.contextmanager
def fresh_keys() -> Iterator[None]:
    """Ranks agree on the prefix by counting their blocks."""
    global _prefix
    # torchrun reuses its store after a restart. With several nodes its counts differ among them.
    one_node = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if one_node else ""
    _prefix = f"regroup/{attempt}/{next(_blocks)}"
    try:
        yield
    finally:
        _prefix = None
        _connections.clear()


def meet(arguments: object, rendezvous: Callable[[], Any]) -> Any:
    """The store that these arguments name. The last one is kept for the next block.

    Rank 0 may host it, or the last rank to let go may delete its file, and either would pull it
    from under a peer that is already in its next block.
    """
    global _meeting
    key = (os.getpid(), arguments, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    if _meeting and _meeting[0] == key:
        with contextlib.suppress(Exception):
            return construction.outcome(_meeting[1])
    _meeting = (key, Call(rendezvous))
    return construction.outcome(_meeting[1])


def for_default_group(store: Store) -> Store:
    """On the builder's thread. A client of our own can be cut without harm to the user's."""
    if _prefix is None:
        return store
    inner: Any = store
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    if isinstance(inner, TCPStore) and hasattr(store, "clone"):
        before = sockets.connected_to(inner.port)
        store = store.clone()
        new = sockets.connected_to(inner.port) - before
        if len(new) == 1:  # Else another thread connected too, and we cannot tell which is ours.
            _connections.extend(new)
    return PrefixStore(_prefix, store)


def cut_connections() -> None:
    for fd, inode in list(_connections):
        sockets.cut(fd, inode)
