"""From a snapshot, in memory or on disk and of any number of ranks, back into the parts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from regroup.comm import replicas
from regroup.core.errors import StateError
from regroup.core.manifest import Manifest, Piece, TensorInfo, overlap, pieces_by_tensor
from regroup.core.text import error_line
from regroup.state import gpus, tree
from regroup.state.parts import Buckets, Part


class Snapshot(NamedTuple):
    world_size: int
    manifests: Mapping[int, Manifest]  # By rank: all from disk, and from memory those needed.
    read: Callable[[int, Piece, torch.dtype], torch.Tensor]  # A piece of that rank's.

    @property
    def step(self) -> int:
        return next(iter(self.manifests.values())).step


class _Copy(NamedTuple):
    rank: int
    piece: Piece
    source: tuple[slice, ...]
    target: torch.Tensor


def restore(
    parts: Sequence[Part], snapshot: Snapshot, rank: int, ranks: int, gpu: int | None
) -> list[str]:
    """All is checked before anything is changed. Returns the parts that could not be kept."""
    try:
        return _restore(parts, snapshot, rank, ranks, gpu)
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        words = error_line(error)
        raise StateError(f"it is malformed, or a part cannot load it ({words})") from error


def _restore(
    parts: Sequence[Part], snapshot: Snapshot, rank: int, ranks: int, gpu: int | None
) -> list[str]:
    same_ranks = snapshot.world_size == ranks
    home = rank if same_ranks else 0
    manifest = snapshot.manifests[home]
    theirs = {name for name in manifest.parts if not name.startswith("_")}
    ours = {part.name for part in parts if not part.name.startswith("_")}
    if theirs != ours:
        raise StateError(f"the saved state has the parts {sorted(theirs)}, and this {sorted(ours)}")
    present = [part for part in parts if part.name in manifest.parts]
    usable = [p for p in present if same_ranks or (p.portable and not isinstance(p, Buckets))]
    pieces = pieces_by_tensor(snapshot.manifests)

    tensors: dict[str, torch.Tensor] = {}
    copies: list[_Copy] = []
    for part in usable:
        needed: list[TensorInfo] = []

        def info_of(number: int, needed: list[TensorInfo] = needed) -> TensorInfo:
            needed.append(manifest.tensors[number])
            return needed[-1]

        targets = part.targets(tree.decode(manifest.parts[part.name], info_of))
        for info in needed:
            target, twin = targets.get(info.key), tensors.get(info.same_as)
            if twin is not None and (target is None or target is twin):
                tensors[info.key] = twin
                continue
            found = pieces.get((info.same_as or info.key, None if info.shared else home), [])
            if target is None:
                target = _new(info, found, gpus.device_for(info, manifest.gpu, gpu))
            elif replicas.is_sharded(target) and not (info.shared or same_ranks):
                raise StateError(
                    f"{info.key} was not sharded over the whole job, and cannot be resharded;"
                    f" resume with {snapshot.world_size} ranks"
                )
            tensors[info.key] = target
            copies += _plan(info, target, found)

    with torch.no_grad():
        for copy in copies:
            copy.target.copy_(snapshot.read(copy.rank, copy.piece, copy.target.dtype)[copy.source])
    for part in usable:
        part.load(
            tree.decode(manifest.parts[part.name], lambda n: tensors[manifest.tensors[n].key])
        )
    return [part.name for part in present if not (same_ranks or part.portable)]


def _new(info: TensorInfo, pieces: list[tuple[int, Piece]], device: str) -> torch.Tensor:
    """No larger than what was saved of it, whatever its shape claims."""
    if min(info.shape, default=0) < 0 or math.prod(info.shape) > sum(p.length for _, p in pieces):
        raise StateError(f"the saved {info.key} is not whole: did the ranks keep different state?")
    return torch.empty(info.shape, dtype=tree.dtype_named(info.dtype), device=device)


def _plan(info: TensorInfo, target: torch.Tensor, pieces: list[tuple[int, Piece]]) -> list[_Copy]:
    offsets = None
    if replicas.is_sharded(target):
        target, offsets, _ = replicas.shard_of(target)
        if offsets is None and info.shared:
            raise StateError(f"{info.key} is sharded over only some ranks here, unlike when saved")
    box = offsets if offsets and info.shared else (0,) * target.dim()
    distinct = {(piece.offsets, piece.shape): (rank, piece) for rank, piece in pieces}
    copies = [
        _Copy(rank, piece, common[0], target.detach()[common[1]])
        for rank, piece in distinct.values()
        if (common := overlap(piece, box, tuple(target.shape)))
    ]
    if sum(copy.target.numel() for copy in copies) != math.prod(target.shape):
        raise StateError(f"the saved {info.key} is not whole: did the ranks keep different state?")
    return copies
