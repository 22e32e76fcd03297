"""How ranks under another launcher tell each other things: through their process group.

A rank may leave its loop early, and would never come to a collective. So after the first, which
each rank reaches, they wait for each other in the group's store, where one that leaves says so.
"""

import os
import time
from typing import Any

import msgspec

from regroup.core import config
from regroup.torch_compat import flag, world


class Meeting:
    """For one loop."""

    def __init__(self, ranks: int, gpu: int | None) -> None:
        self._ranks, self._gpu, self._count = ranks, gpu, 0
        self._store = world.default_store()
        # The store may still hold an earlier attempt's keys.
        self._prefix = f"regroup/{world.gather_bytes(os.urandom(8), gpu)[0].hex()}"

    def gather(self, own: Any, kind: Any) -> list[Any] | None:
        """Every rank's. None if one has left."""
        self._count += 1
        key, waited_s = f"{self._prefix}/{self._count}", 0.0
        arrived = self._store.add(key, 1)
        # A rank that was killed says nothing, and only the collective can find that out.
        while arrived < self._ranks and waited_s < config.DISK_S:
            if self._store.check([f"{self._prefix}/left"]):
                return None
            flag.check()
            time.sleep(nap_s := min(max(waited_s / 4, config.MAX_NAP_S), config.SLOW_POLL_S))
            arrived, waited_s = self._store.add(key, 0), waited_s + nap_s
        every = world.gather_bytes(msgspec.msgpack.encode(own), self._gpu)
        return [msgspec.msgpack.decode(each, type=kind) for each in every]

    def leave(self) -> None:
        self._store.set(f"{self._prefix}/left", "")
