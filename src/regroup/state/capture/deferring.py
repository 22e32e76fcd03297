"""The part of a snapshot's copy that runs beside the next step: parameters and optimizer state.

Only an optimizer's step should write to those, but nothing here relies on it. On a CPU the copy is
of lazy clones, so a tensor that is written to leaves its old values behind. A GPU's tensor must not
move, since a CUDA graph may have its address: there `staging` finds out that the copy is torn.
"""

import contextlib
import ctypes
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from regroup.core.errors import StateError
from regroup.core.overlap import Overlap
from regroup.core.wire.snapshots import Nonfinite
from regroup.process import allocation
from regroup.state.capture import staging
from regroup.state.capture.checking import Check
from regroup.state.capture.copying import DENSE, Buffer, Copier
from regroup.state.capture.layout import SMALL, Layout
from regroup.torch_compat import lazy_clones

CHUNK = 32 << 20  # Bytes. Large, since the thread takes the GIL from training between two.
_MOST_MOVES = 2  # A move costs more than a copy, so after these a tensor is copied at once.
_SAMPLE = 64


class Later(NamedTuple):
    """What one snapshot leaves for later."""

    on_cpu: frozenset[int] = frozenset()
    sides: Sequence[staging.Side] = ()

    @property
    def numbers(self) -> frozenset[int]:
        return self.on_cpu.union(*(side.numbers for side in self.sides))


class Deferrable:
    """Which tensors of one layout may be copied later."""

    def __init__(
        self,
        layout: Layout,
        trained: Collection[int],
        tensors: Sequence[torch.Tensor],
        moves: Counter[str],
    ) -> None:
        """`moves` is by key, and outlasts the layout."""
        self.moves = moves
        self._layout = layout
        self._on_cpu: dict[int, int] = {}  # With their bytes in the buffer.
        self._on_gpus: dict[torch.device, list[staging.Span]] = defaultdict(list)
        self._sides: list[staging.Side] | None = None
        for (piece, _), (at, rows) in zip(layout.pieces, layout.sources, strict=True):
            tensor = tensors[at]
            if at not in trained or type(tensor) not in DENSE:
                continue
            if tensor.is_cpu and piece.length >= SMALL:
                self._on_cpu[at] = piece.length
            elif staging.can_take(tensor):
                span = staging.Span(at, rows, piece.shape, tensor.dtype, piece.start)
                self._on_gpus[tensor.device].append(span)
        most_moved = sum(tensors[at].nbytes for at in self._on_cpu)
        if most_moved and not allocation.has_room(most_moved):
            self._on_cpu = {}

    def choose(self, tensors: Sequence[torch.Tensor], overlap: Overlap) -> Later:
        infos = self._layout.infos
        on_cpu = [
            at
            for at in (self._on_cpu if overlap.on_cpu else ())
            if self.moves[infos[at].key] < _MOST_MOVES
            and lazy_clones.is_safe(tensors[at], has_views=bool(infos[at].placements))
        ]
        if sum(self._on_cpu[at] for at in on_cpu) < overlap.least_bytes:
            on_cpu = []
        if self._sides is None:
            self._sides = []
            for device, spans in self._on_gpus.items():
                if sum(span.end - span.start for span in spans) >= overlap.least_bytes:
                    with contextlib.suppress(torch.OutOfMemoryError):
                        self._sides.append(staging.Side(spans, device))
        return Later(frozenset(on_cpu), self._sides)

    def key_of(self, number: int) -> str:
        return self._layout.infos[number].key


class Rest:
    """What is left to do of a snapshot, once training may go on. It is made with no gradients."""

    def __init__(
        self,
        deferrable: Deferrable,
        later: Later,
        tensors: Sequence[torch.Tensor],
        buffer: Buffer,
        copier: Copier,
        check: Check | None,
        seal: Callable[[], None],
    ) -> None:
        """`copier` is for the tensors on the CPU, and `seal` makes the buffer a snapshot."""
        self._deferrable, self._sides = deferrable, later.sides
        self._copier, self._check, self._seal = copier, check, seal
        self._numbers = list(later.on_cpu)
        self._storages = [tensors[at].untyped_storage() for at in self._numbers]
        self._addresses = list(lazy_clones.addresses(self._storages))
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._samples = list(map(_sample, self._addresses, self._sizes))
        self._clones = {at: lazy_clones.of(tensors[at]) for at in self._numbers}
        for side in self._sides:
            side.queue_copy(tensors, buffer)

    def finish(self, is_wanted: Callable[[], bool]) -> Nonfinite | None:
        """On any thread. StateError if the copy is torn, or is no longer wanted."""
        good = True
        with torch.inference_mode():
            torn = [at for side in self._sides if (at := side.wait()) is not None]
            for is_finite in self._copier.copying(self._clones):
                good &= is_finite
                if not is_wanted():
                    raise StateError("its copy was given up")
            now = map(_sample, self._addresses, self._sizes)
            torn += [
                at for at, a, b in zip(self._numbers, self._samples, now, strict=True) if a != b
            ]
            if torn:
                key = self._deferrable.key_of(torn[0])
                raise StateError(
                    f"{key}, or a tensor near it, was written to before the optimizer's step, while"
                    " it was being copied"
                )
            self._seal()
            return None if good or not self._check else self._check.first_worse_of(self._clones)

    def release(self) -> None:
        """Not on the copy's thread: a kernel may be reading the memory that a tensor has left."""
        for side in self._sides:
            side.release()
        self._clones = {}
        storages, self._storages = self._storages, []
        places = zip(lazy_clones.addresses(storages), self._addresses, self._numbers, strict=False)
        moved = (at for now, before, at in places if before != now)
        self._deferrable.moves.update(map(self._deferrable.key_of, moved))


def _sample(address: int, size: int) -> list[bytes]:
    """Shows most writes through an address that native code has kept, which torch cannot see."""
    starts = (0, size // 2, size - _SAMPLE) if size > 2 * _SAMPLE else ()
    return [ctypes.string_at(address + start, _SAMPLE) for start in starts]
