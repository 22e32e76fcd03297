"""The one buffer for a rank's frozen weights, to which all its snapshots refer.

It is only added to, so that no snapshot can spoil another's. A piece's memory is given back once no
buffer's manifest has the piece, and the writer is not reading.
"""

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Iterable, Iterator, Sequence

import torch
from msgspec.structs import replace

from regroup.core.snapshot.manifest import Piece, Shape
from regroup.process import allocation, memory
from regroup.state.capture import digests, finite
from regroup.state.capture.copying import tensor_in
from regroup.state.capture.layout import FrozenPiece

_Box = tuple[str, Shape, Shape]


class FrozenBuffer:
    """In each snapshot call `note_changes` until it finds none, and then `keep`."""

    def __init__(self, path: str, others: Sequence[str] = ()) -> None:
        """`others` are the rank's buffers whose snapshots may still be wanted."""
        self.path = path
        self.changed: set[str] = set()  # The keys of those that have to be in each snapshot.
        self.copied_s = 0.0
        self._others = others
        self._digests: dict[_Box, str] = {}
        self._starts: dict[tuple[_Box, str], int] | None = None
        self._kept_for: object = None
        self._pieces: list[Piece] = []
        self._unchanged_for = 0  # Snapshots.

    def note_changes(self, frozen: Sequence[FrozenPiece], tensors: Sequence[torch.Tensor]) -> bool:
        """One that is not finite counts too, so that the usual check sees it."""
        sources, before = [one.source(tensors) for one in frozen], len(self.changed)
        for one, source, digest in zip(frozen, sources, digests.of_each(sources), strict=True):
            box = _box_of(one.piece)
            unchecked = (box, digest) not in self._held() and finite.can_be_nonfinite(source)
            if self._digests.setdefault(box, digest) != digest or (
                unchecked and not finite.is_finite(source)
            ):
                self.changed.add(one.piece.key)
        return len(self.changed) > before

    def keep(self, frozen: Sequence[FrozenPiece], tensors: Sequence[torch.Tensor]) -> list[Piece]:
        """Where each is: the same list, as long as `frozen` is. OSError if there is no room."""
        if frozen is not self._kept_for:
            began = time.monotonic()
            self._give_back()  # A rank that was killed while it copied has left that room taken.
            self._pieces = self._add(frozen, tensors) if frozen else []
            self._kept_for, self._unchanged_for = frozen, 0
            self.copied_s += time.monotonic() - began
        self._unchanged_for += 1
        if self._unchanged_for.bit_count() == 1:  # Ever more rarely, since it reads manifests.
            self._give_back()
        return self._pieces

    def _held(self) -> dict[tuple[_Box, str], int]:
        """What an earlier attempt has put there is not copied again."""
        if self._starts is None:
            self._starts = _starts_of(self._in_others())
        return self._starts

    def _in_others(self) -> list[Piece]:
        manifests = filter(None, map(memory.manifest_at, self._others))
        return [piece for one in manifests for piece in one.pieces + one.copies if piece.digest]

    def _add(self, frozen: Sequence[FrozenPiece], tensors: Sequence[torch.Tensor]) -> list[Piece]:
        pieces = [replace(one.piece, digest=self._digests[_box_of(one.piece)]) for one in frozen]
        held, new = self._held(), []
        with open(self.path, "r+b", buffering=0) as file:
            begin = end = _paged(os.fstat(file.fileno()).st_size)
            for one, piece in zip(frozen, pieces, strict=True):
                if (_box_of(piece), piece.digest) not in held:
                    new.append((replace(piece, start=end), one.source(tensors)))
                    end += _paged(piece.length)
            if new:
                allocation.take(file.fileno(), begin, end)
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                mapping = mmap.mmap(file.fileno(), end - begin, flags, offset=begin)
        for piece, source in new:
            tensor_in(mapping, replace(piece, start=piece.start - begin), source.dtype).copy_(
                source
            )
            held[_box_of(piece), piece.digest] = memory.FROZEN_AT + piece.start
        return [replace(piece, start=held[_box_of(piece), piece.digest]) for piece in pieces]

    def _give_back(self) -> None:
        status = os.stat(self.path)
        if status.st_blocks * 512 <= sum(_paged(piece.length) for piece in self._pieces):
            return
        with contextlib.suppress(BlockingIOError), _locked(self.path, fcntl.LOCK_EX) as fd:
            wanted, end = self._pieces + self._in_others(), 0
            self._starts = _starts_of(reversed(wanted))
            for start, length in sorted({(p.start - memory.FROZEN_AT, p.length) for p in wanted}):
                allocation.give_back(fd, range(end, start))
                end = start + _paged(length)
            allocation.give_back(fd, range(end, status.st_size))


@contextlib.contextmanager
def reading(path: str) -> Iterator[mmap.mmap | None]:
    """For the writer, which may still need a piece when the rank has overwritten its manifest."""
    with _locked(path, fcntl.LOCK_SH) as fd:
        yield mmap.mmap(fd, 0) if os.fstat(fd).st_size else None


@contextlib.contextmanager
def _locked(path: str, how: int) -> Iterator[int]:
    """Only a reader waits."""
    with open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, how if how == fcntl.LOCK_SH else how | fcntl.LOCK_NB)
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A mapping or a fork would keep it.


def _starts_of(pieces: Iterable[Piece]) -> dict[tuple[_Box, str], int]:
    return {(_box_of(piece), piece.digest): piece.start for piece in pieces}


def _box_of(piece: Piece) -> _Box:
    return piece.key, piece.offsets, piece.shape


def _paged(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
