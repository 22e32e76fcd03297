"""What one rank's share of a snapshot holds, in memory or on disk."""

import math
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from regroup.core.wire.snapshots import Salvage, SnapshotName

Shape = tuple[int, ...]

FORMAT = 3
PLAIN_FORMAT = 2  # For what has no frozen weights apart or left out, so earlier releases read it.
MAX_SMALL_PART = 8 << 20  # A rank's manifest and per-rank tensors, if they go with its vote.


class Omitted(msgspec.Struct, frozen=True, gc=False):
    """In place of pieces: the box that this rank had of a frozen weight."""

    offsets: Shape
    shape: Shape
    digest: str


class TensorInfo(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    key: str
    dtype: str
    shape: Shape  # Of the whole tensor, however it is sharded.
    shared: bool  # One tensor for the job, whose pieces may lie with any rank; else this rank's.
    same_as: str = ""  # A tied weight has no pieces of its own.
    gpu: int | None = None  # The CUDA device that it was on.
    detached: bool = False  # It has the memory of `same_as`, but is another object.
    storage: str = ""  # If it shares a storage with others: the first of them.
    offset: int = 0
    stride: Shape | None = None  # If it shares a storage, or is not contiguous.
    parameter: bool = False
    requires_grad: bool = False
    placements: str = ""  # Of a DTensor.
    omitted: Omitted | None = None
    frozen: bool = False  # Its pieces go in a file of their own, which checkpoints can share.
    conj: bool = False  # It shares a storage, and reads it conjugated,
    neg: bool = False  # or negated.


class Piece(msgspec.Struct, frozen=True, gc=False):
    """A box cut out of a tensor, and where its bytes are."""

    key: str
    offsets: Shape
    shape: Shape
    start: int = 0
    length: int = 0
    crc32: int | None = None  # On disk, of those bytes,
    data: int = 0  # and where among them its elements begin. 0: only `torch.load` can tell.
    digest: str = ""  # Of a frozen weight's piece. It lies in the buffer, or the file, for those.


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    step: int
    parts: dict[str, bytes]  # Each part's state, encoded, with its tensors as numbers in `tensors`.
    tensors: tuple[TensorInfo, ...]
    pieces: tuple[Piece, ...]
    copies: tuple[Piece, ...] = ()  # In memory only: pieces that another node takes to disk.
    gpu: int | None = None  # The rank's own CUDA device.
    epoch: int = 0  # How many are done. The end of one has the same step as its last batch.
    format: int = 1
    containers: tuple[str, ...] = ()  # The parts that may refer to each other's objects.
    name: SnapshotName | None = None  # If it was taken under `regroup run`.
    # In memory only: the keys of the shards that other nodes have too, by the ranks that have them.
    twins: tuple[tuple[tuple[int, ...], tuple[str, ...]], ...] = ()
    omits: bool = False  # It was taken with frozen="omit".


class Sharing(msgspec.Struct, frozen=True):
    """A rank's place among those that keep one copy of replicated state between them."""

    index: int = 0
    of: int = 1
    node_rank: int = 0
    nodes: int = 1


def pieces_by_tensor(
    manifests: Mapping[int, Manifest],
) -> dict[tuple[str, int | None], list[tuple[int, Piece]]]:
    """By key and, unless it is shared, by whose it is. Each piece is with its holder."""
    found: dict[tuple[str, int | None], list[tuple[int, Piece]]] = {}
    for rank, manifest in manifests.items():
        shared = {info.key for info in manifest.tensors if info.shared}
        for piece in manifest.pieces:
            owner = None if piece.key in shared else rank
            found.setdefault((piece.key, owner), []).append((rank, piece))
    return found


def omitted_shared(manifests: Iterable[Manifest]) -> set[str]:
    """The keys of the job's tensors of which some rank has left out its part."""
    return {info.key for one in manifests for info in one.tensors if info.omitted and info.shared}


def salvaged(manifest: Manifest, rank: int, salvage: Salvage) -> list[Piece]:
    """The pieces that this share takes to disk. Where ranks have the same, the first left does."""
    lost = set(salvage.lost)
    writes = {i.key: salvage.rows for i in manifest.tensors if i.shared and not i.placements}
    for ranks, keys in manifest.twins:
        writes |= dict.fromkeys(keys, rank == min(set(ranks) - lost, default=None))
    return [piece for piece in manifest.pieces + manifest.copies if writes.get(piece.key, True)]


def share_out(tensors: Sequence[tuple[Shape, int]], rank: int, ranks: int) -> list[range]:
    """Which rows of each replicated tensor, given as shape and bytes, this rank copies.

    The bytes are laid end to end and cut into equal stretches; a row goes where it begins.
    """
    total, begin, rows = sum(size for _, size in tensors), 0, []
    low, high = total * rank // ranks, total * (rank + 1) // ranks
    for shape, size in tensors:
        count = shape[0] if shape else 1
        row = size // count if size else 1
        first, last = (min(max(math.ceil((edge - begin) / row), 0), count) for edge in (low, high))
        rows.append(range(first, last) if size else range(0))
        begin += size
    return rows


def overlap(
    piece: Piece, offsets: Shape, shape: Shape
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """The part that a piece and a box have in common, as slices of the one and of the other."""
    of_piece, of_box = [], []
    for at, size, box_at, box_size in zip(piece.offsets, piece.shape, offsets, shape, strict=True):
        low, high = max(at, box_at), min(at + size, box_at + box_size)
        if low >= high:
            return None
        of_piece.append(slice(low - at, high - at))
        of_box.append(slice(low - box_at, high - box_at))
    return tuple(of_piece), tuple(of_box)
