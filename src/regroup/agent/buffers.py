"""The memory that holds a node's snapshots and its peer's replicas."""

import os
import socket
from collections import defaultdict

from msgspec.structs import replace

from regroup.agent.event_loop import EventLoop
from regroup.agent.transfers import Transfers
from regroup.agent.workers import Workers
from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.snapshot.placement import Source, is_part
from regroup.core.wire import messages as m
from regroup.core.wire import signing
from regroup.core.wire.peers import PeerMessage
from regroup.core.wire.snapshots import BUFFERS, BufferId, Remote
from regroup.process import allocation, linux, memory
from regroup.process.channel import close_all


class Buffers:
    def __init__(
        self, listener: socket.socket | None, silence_s: float, loop: EventLoop, workers: Workers
    ) -> None:
        self._workers = workers
        self._fds = defaultdict[BufferId, int](lambda: linux.memfd("regroup-snapshot"))
        self._key, self._silence_s, self._loop = b"", silence_s, loop
        self._transfers = Transfers(listener, silence_s, loop, self._fds.get)

    def identify(self, key: bytes) -> None:
        self._key = signing.sign(key, "transfers", b"")  # Ranks get it, and so it signs no more.
        self._transfers.identify(self._key)

    def carry_out(self, action: a.ForBuffers) -> None:
        match action:
            case a.FillBuffer():
                os.pwrite(self._fds[action.buffer], action.data, 0)
            case a.Transfer():
                self._transfers.start(action, [self._fds[target] for _, target in action.shares])
            case a.CancelTransfers():
                self._transfers.cancel()
            case a.CheckRoom(state=state, needed=needed):
                taken = sum(os.fstat(self._fds[one]).st_blocks * 512 for one in self._of(state))
                room = allocation.available() - allocation.headroom(needed - taken)
                self._loop.post(e.RoomChecked(state, needed, taken + max(room, 0)))
            case a.FreeBuffers():
                self._free([one for one in action.buffers if one in self._fds])
            case a.FreeReplicas(state=state):
                self._free([one for one in self._of(state) if one.kind == "replica"])
            case a.FreeState(state=state, but=but):
                self._free([one for one in self._of(state) if not (but and is_part(one, but))])
            case a.GiveBuffers():
                self._give(action)

    def path(self, buffer: BufferId) -> str:
        return memory.path_of(self._fds[buffer])

    def attached(self, send: a.SendToPeer) -> PeerMessage:
        if send.attach is None:
            return send.message
        return replace(send.message, data=memory.small_replica(self._fds[send.attach]))

    def _of(self, state: str) -> list[BufferId]:
        return [buffer for buffer in self._fds if buffer.state == state]

    def _free(self, buffers: list[BufferId]) -> None:
        self._transfers.forget(buffers)
        close_all([self._fds.pop(buffer) for buffer in buffers])

    def _give(self, give: a.GiveBuffers) -> None:
        state, rank = give.granted.state, give.sharing.index
        own = tuple(self.path(BufferId(state, "own", rank, number)) for number in range(BUFFERS))
        shares = tuple(map(self._share, give.shares))
        opened = m.Opened(
            give.attempt, own, give.sharing, shares, give.world_size, self._key, self._silence_s
        )
        opened = replace(opened, frozen=self.path(BufferId(state, "own", rank).frozen))
        self._workers.tell_probes(give.worker, replace(give.granted, opened=opened))

    def _share(self, source: Source) -> m.Share:
        where, rows = source.where, self.path(source.rows) if source.rows else ""
        if isinstance(where, Remote):
            return m.Share(source.rank, where, where.buffer.kind == "replica", rows)
        frozen = self.path(where.frozen) if where.kind == "own" else ""
        return m.Share(source.rank, self.path(where), where.kind == "replica", rows, frozen)
