"""Giving each saved tensor memory, shared as it was, and filling that from the snapshot."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import torch

from regroup.core.errors import StateError
from regroup.core.snapshot.holders import Holders, elements_in, ranks_holding
from regroup.core.snapshot.manifest import (
    Manifest,
    Piece,
    Shape,
    TensorInfo,
    overlap,
    pieces_by_tensor,
)
from regroup.state.capture import gpus, leaves, leftovers
from regroup.state.capture.layout import is_expanded, local, storage_of
from regroup.torch_compat import dtensors, views


class Reader(Protocol):
    def read_into(self, address: int, start: int, length: int) -> None: ...


class Snapshot(NamedTuple):
    world_size: int
    manifests: Mapping[int, Manifest]  # Each is read when asked for. The likeliest come first.
    read: Callable[[int, Piece, torch.dtype], torch.Tensor]  # A piece of that rank's.
    in_memory: bool = False
    readers: Mapping[int, Reader] = {}
    holders: Holders | None = None  # Without them, any manifest may have a piece of any tensor.
    known_step: int | None = None  # So that no manifest is read for it.
    outdated: bool = False  # A newer one was lost, so the disk may be further on.
    fleeting: bool = False  # It is taken anew as the loop begins, and may then be overwritten.
    missing: Callable[[str], object] | None = None  # Is told of a key whose pieces do not add up.

    @property
    def step(self) -> int:
        if self.known_step is not None:
            return self.known_step
        return next(iter(self.manifests.values())).step


class Placing:
    def __init__(self, snapshot: Snapshot, rank: int, same_ranks: bool, gpu: int | None) -> None:
        """`rank` is the one whose own tensors are taken."""
        self.placed: dict[str, torch.Tensor] = {}
        self.sharded: list[torch.Tensor] = []  # Live DTensors, whose meshes new ones can use.
        self._snapshot, self._rank, self._same_ranks, self._gpu = snapshot, rank, same_ranks, gpu
        self._manifest = snapshot.manifests[rank]
        self._pieces: dict[int, dict[tuple[str, int | None], list[tuple[int, Piece]]]] = {}
        self._holders: dict[int, TensorInfo] = {}  # By the address of a storage that is in use.
        self._bases: dict[str, torch.UntypedStorage] = {}  # By `TensorInfo.storage`.

    def check(self, info: TensorInfo) -> None:
        """Also so that nothing is made larger than what was saved of it, whatever it claims."""
        leaves.dtype_named(info.dtype)
        if not (info.shared or self._same_ranks) and set(info.placements.split(";")[1:]) - {"R"}:
            raise self._not_reshardable(info)
        # Other nodes are asked only for the shards that this rank needs.
        partial = self._snapshot.in_memory and bool(info.placements)
        # And other ranks may have left out theirs, of a frozen weight that has changed only here.
        partial |= self._manifest.omits and info.parameter and bool(info.placements)
        partial |= info.omitted is not None
        if min(info.shape, default=0) < 0 or (not partial and self._exceeds_saved(info)):
            raise _not_whole(info)

    def is_free(self, info: TensorInfo, own: torch.Tensor) -> bool:
        """Whether the script's tensor can be filled with no harm to another that it overlaps."""
        holder = self._holders.get(storage_of(own))
        if is_expanded(local(own)) or own.is_inference():
            return False
        if holder is None or (info.storage and holder.storage == info.storage):
            return True
        if self._manifest.format > 1 or dtensors.is_sharded(own):
            return False
        # Format 1 does not say what shared memory. Parts that lie apart may, and equal values.
        start, end = _span(own)
        if all(end <= low or high <= start for low, high in map(_span, self.placed.values())):
            return True
        saved = self._new(info)
        self._fill(info, saved)
        return torch.equal(saved.to(own.device), own)

    def use(self, info: TensorInfo, target: torch.Tensor) -> None:
        """Fills the target, or one like it with the placements that were saved."""
        if dtensors.is_sharded(target) and not info.shared:
            target = self._placed_as_saved(info, target)
        twin = self.placed.get(info.same_as)
        if twin is None or local(twin).data_ptr() != local(target).data_ptr():
            self._fill(info, target)
        self.note(info, target)

    def make(self, info: TensorInfo) -> None:
        twin = self.placed.get(info.same_as)
        if twin is not None and not info.detached:
            self.placed[info.key] = twin
            return
        if twin is None:
            self._fill(info, twin := self._new(info))
        made = twin.detach()
        if info.parameter:
            made = torch.nn.Parameter(made, info.requires_grad)
        self.note(info, made.requires_grad_(info.requires_grad))

    def note(self, info: TensorInfo, tensor: torch.Tensor) -> None:
        """This is where the tensor lives now."""
        self.placed[info.key] = tensor
        if dtensors.is_sharded(tensor):
            self.sharded.append(tensor)
        if address := storage_of(tensor):
            data = local(tensor)
            self._holders.setdefault(address, info)
            if info.storage and (data.storage_offset(), data.stride()) == (
                info.offset,
                info.stride,
            ):
                self._bases[info.storage] = data.untyped_storage()

    def _placed_as_saved(self, info: TensorInfo, target: torch.Tensor) -> torch.Tensor:
        """A rank's own values mean something else under other placements.

        The gradient of a replicated parameter may be Partial, and an optimizer may keep its state
        of a shard in a plain tensor.
        """
        if not self._same_ranks:
            raise self._not_reshardable(info)
        if not info.placements:
            is_state = not isinstance(target, torch.nn.Parameter) and dtensors.is_cut(target)
            if is_state and any(other.placements for other in self._manifest.tensors):
                return torch.empty_like(local(target))
            return target
        if (placed := dtensors.placed_as(target, info.placements)) is None:
            raise StateError(
                f"{info.key} was not sharded over the whole job, or its replicas differed, so it"
                " cannot be given other placements; shard it as when it was saved"
            )
        return placed

    def _not_reshardable(self, info: TensorInfo) -> StateError:
        return StateError(
            f"{info.key} was not sharded over the whole job, or its replicas differed, so"
            f" it cannot be resharded; resume with {self._snapshot.world_size} ranks"
        )

    def _new(self, info: TensorInfo) -> torch.Tensor:
        dtype = leaves.dtype_named(info.dtype)
        if info.placements:
            made = dtensors.new_sharded(info.shape, dtype, info.placements, self.sharded)
            if made is None or not info.shared:
                raise StateError(f"{info.key} is a DTensor, and no part has one like it to go by")
            return made
        if self._exceeds_saved(info):
            raise _not_whole(info)
        device = gpus.device_for(info, self._manifest.gpu, self._gpu)
        if info.stride is None:
            old = leftovers.take(info.shape, dtype) if device == "cpu" else None
            return torch.empty(info.shape, dtype=dtype, device=device) if old is None else old
        base = self._bases.get(info.storage)
        if base is None or base.nbytes() < _extent([info]):
            mates = (i for i in self._manifest.tensors if i.storage == info.storage)
            size = _extent(mates if info.storage else [info])
            base = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        view = torch.empty(0, dtype=dtype, device=base.device)
        view.set_(base, info.offset, info.shape, info.stride)
        return views.lazily(view, info.conj, info.neg)

    def _fill(self, info: TensorInfo, target: torch.Tensor) -> None:
        offsets = None
        if dtensors.is_sharded(target):
            target, offsets = dtensors.shard_of(target)
            if offsets is None and info.shared:
                raise StateError(f"{info.key} is sharded over only some ranks, unlike when saved")
        target, shape = target.detach(), tuple(target.shape)
        box = offsets if offsets and info.shared else (0,) * len(shape)
        pieces = self._pieces_of(info, box, shape)
        distinct = {(p.offsets, p.shape): (rank, p) for rank, p in reversed(pieces)}
        filled, plain = 0, _is_plain_memory(target)
        for rank, piece in distinct.values():
            reader = self._snapshot.readers.get(rank)
            if reader and plain and (rows := _rows_in_common(piece, box, shape)):
                if piece.length != math.prod(piece.shape) * target.itemsize:
                    raise _not_whole(info)
                of_piece, of_box, length = (
                    n * math.prod(shape[1:]) * target.itemsize for n in rows
                )
                reader.read_into(target.data_ptr() + of_box, piece.start + of_piece, length)
                filled += length // target.itemsize
            elif common := overlap(piece, box, shape):
                source = self._snapshot.read(rank, piece, target.dtype)[common[0]]
                filled += target[common[1]].copy_(source).numel()
        torch.autograd.graph.increment_version(target)  # For what caches by it.
        if filled != math.prod(shape):
            if self._snapshot.missing:
                self._snapshot.missing(info.key)
            raise _not_whole(info)

    def _exceeds_saved(self, info: TensorInfo) -> bool:
        holders = self._snapshot.holders
        if info.shared and holders is not None:
            elements = elements_in(holders.get(info.same_as or info.key, ()))
            size = elements * leaves.dtype_named(info.dtype).itemsize
        else:
            pieces = self._pieces_of(info, (0,) * len(info.shape), info.shape)
            size = sum(piece.length for _, piece in pieces)
        return math.prod(info.shape) > size

    def _pieces_of(self, info: TensorInfo, box: Shape, shape: Shape) -> list[tuple[int, Piece]]:
        """At least those that reach into the box."""
        key, snapshot = info.same_as or info.key, self._snapshot
        ranks: Iterable[int] = snapshot.manifests if info.shared else [self._rank]
        if info.shared and snapshot.holders is not None:
            ranks = ranks_holding(snapshot.holders.get(key, ()), box, shape)
        found: list[tuple[int, Piece]] = []
        covered: dict[tuple[Shape, Shape], int] = {}
        for rank in ranks:
            if snapshot.in_memory and sum(covered.values()) >= math.prod(shape):
                break
            if rank not in self._pieces:
                self._pieces[rank] = pieces_by_tensor({rank: snapshot.manifests[rank]})
            its = self._pieces[rank].get((key, None if info.shared else rank), [])
            for _, piece in its if snapshot.in_memory else ():
                if common := overlap(piece, box, shape):
                    size = math.prod(cut.stop - cut.start for cut in common[0])
                    covered[piece.offsets, piece.shape] = size
            found += its
        return found


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    data = local(tensor)
    return data.data_ptr(), data.data_ptr() + _reach(data.shape, data.stride()) * data.itemsize


def _reach(shape: Shape, stride: Shape) -> int:
    """In elements, from a tensor's first to just past its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    dense = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
    return dense and not tensor.is_conj() and not tensor.is_neg()


def _rows_in_common(piece: Piece, box: Shape, shape: Shape) -> tuple[int, int, int] | None:
    """The first of them in the piece and in the box, and how many, if they are whole rows."""
    if len(piece.shape) != len(shape) or (piece.offsets[1:], piece.shape[1:]) != (
        box[1:],
        shape[1:],
    ):
        return None
    if not shape:
        return 0, 0, 1
    low, high = max(piece.offsets[0], box[0]), piece.offsets[0] + piece.shape[0]
    count = min(high, box[0] + shape[0]) - low
    return (low - piece.offsets[0], low - box[0], count) if count > 0 else None


def _extent(infos: Iterable[TensorInfo]) -> int:
    """In bytes, of a storage that holds all of them."""
    return max(
        (i.offset + _reach(i.shape, i.stride)) * leaves.dtype_named(i.dtype).itemsize
        for i in infos
        if i.stride is not None
    )


def _not_whole(info: TensorInfo) -> StateError:
    return StateError(f"the saved {info.key} is incomplete: did the ranks keep different state?")
