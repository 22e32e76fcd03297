"""One State's memory on this node: its ranks' buffers, its neighbour's copies, fetched shares."""

import os
from collections import defaultdict

from regroup.core.job.assigning import Assignments, index_of, world_size
from regroup.core.snapshot.placement import Kept, Source, sources
from regroup.core.wire import messages as m
from regroup.core.wire.peers import Chunk, Want
from regroup.process import linux, memory
from regroup.process.channel import close_all

_CHUNK = 4 << 20


def _new() -> int:
    return linux.memfd("regroup-snapshot")


class Buffers:
    def __init__(self) -> None:
        # Both by a rank's number within its node, and by buffer.
        self._buffers: defaultdict[tuple[int, int], int] = defaultdict(_new)
        self._copies: defaultdict[tuple[int, int], int] = defaultdict(_new)
        self._fetched: defaultdict[int, int] = defaultdict(_new)
        self._missing: dict[int, Source] = {}
        self._sources: list[Source] = []
        self._kept: Kept | None = None
        self._name = ""

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def begin(
        self, kept: Kept | None, assignments: Assignments, index: int
    ) -> list[tuple[str, Want]]:
        """Returns what has to be asked of other nodes before the ranks can restore."""
        self.drop_fetched()
        self._kept, self._name = kept, assignments[index].name
        self._sources = sources(kept, assignments, index) if kept else []
        self._missing = {s.rank: s for s in self._sources if s.node != self._name}
        return [(s.node, Want(s.rank, s.full, 0)) for s in self._missing.values()]

    def path(self, local_rank: int, buffer: int) -> str:
        return memory.path_of(self._buffers[local_rank, buffer])

    def small_part(self, local_rank: int, buffer: int) -> bytes:
        return memory.small_part(self._buffers[local_rank, buffer])

    def keep_copy(self, local_rank: int, buffer: int, copy: bytes) -> None:
        fd = self._copies[local_rank, buffer]
        os.ftruncate(fd, os.pwrite(fd, copy, 0))

    def shares(self) -> tuple[tuple[m.Share, ...], int]:
        """Of the snapshot that this attempt began with, and the number of ranks that took it."""
        shares = []
        for source in self._sources:
            here = source.node == self._name
            fd = self._held(source.rank) if here else self._fetched[source.rank]
            shares.append(m.Share(source.rank, memory.path_of(fd), source.full))
        return tuple(shares), world_size(self._kept.assignments) if self._kept else 0

    def serve(self, want: Want) -> Chunk:
        fd = self._held(want.rank)
        if not want.full:
            small = memory.small_part(fd)
            return Chunk(want.rank, len(small), 0, small)
        data = os.pread(fd, _CHUNK, want.offset)
        return Chunk(want.rank, os.fstat(fd).st_size, want.offset, data)

    def take(self, chunk: Chunk) -> Want | None:
        """Returns what to ask for next."""
        if chunk.rank not in self._missing:
            return None
        end = chunk.offset + os.pwrite(self._fetched[chunk.rank], chunk.data, chunk.offset)
        if end < chunk.size:
            return Want(chunk.rank, True, end)
        del self._missing[chunk.rank]
        return None

    def drop_fetched(self) -> None:
        close_all(list(self._fetched.values()))
        self._fetched.clear()
        self._sources = []

    def _held(self, rank: int) -> int:
        """That rank's share of the kept snapshot: one of this node's own, or its neighbour's."""
        index = index_of(self._kept.assignments, self._name) if self._kept else None
        if self._kept is None or index is None:
            raise LookupError(rank)
        own, neighbour = self._kept.assignments[index], self._kept.assignments[index - 1]
        files, assignment = (self._buffers, own) if rank in own.ranks else (self._copies, neighbour)
        return files[assignment.ranks.index(rank), self._kept.whole.buffer]
