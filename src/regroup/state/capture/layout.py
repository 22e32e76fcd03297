"""Where each tensor goes in a rank's share of a snapshot."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import (
    MAX_SMALL_PART,
    Omitted,
    Piece,
    Sharing,
    TensorInfo,
    share_out,
)
from regroup.core.wire.snapshots import Footprint
from regroup.process import memory
from regroup.state.capture import leaves, tree
from regroup.torch_compat import dtensors

Found = Sequence[tuple[torch.Tensor, tree.Path]]

SMALL = 128 << 10  # Bytes. A CPU copies less in the time that it takes to put the copy off.
_ALIGN = 64
# Of what is replicated. Each rank reads them all on a resume, so they must not grow with the job.
_MAX_SHARES = 32


class Replicated(NamedTuple):
    """A tensor of which only one copy is kept, so that the ranks have to show it equal."""

    number: int
    key: str
    among: str  # Which ranks have the same. Empty for all.


class _Portion(NamedTuple):
    """What a rank keeps of one tensor."""

    number: int
    data: torch.Tensor
    offsets: tuple[int, ...]
    rows: slice | None = None
    copy: bool = False  # Another node has the same, and takes it to disk.


class FrozenPiece(NamedTuple):
    """One that is kept in the buffer for frozen weights."""

    piece: Piece
    copy: bool
    number: int
    rows: slice | None

    def source(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[self.number] if self.rows is None else tensors[self.number][self.rows]


def local(tensor: torch.Tensor) -> torch.Tensor:
    return dtensors.local_of(tensor) if dtensors.is_sharded(tensor) else tensor


def storage_of(tensor: torch.Tensor) -> int:
    """0 for one with no memory of its own."""
    plain = local(tensor)
    opaque = type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return 0 if opaque or not plain.numel() else plain.untyped_storage().data_ptr()


def form_of(found: Found) -> list[object]:
    """All that a Layout and the parts' lists of parameters depend on, and no address."""
    storages: dict[int, int] = {}
    objects: dict[int, int] = {}
    return [
        (
            (path, t.shape, t.dtype, t.device, t.requires_grad, t.stride(), type(t)),
            objects.setdefault(id(t), number),
            id(t) if type(t) is torch.nn.Parameter else None,
            storages.setdefault(storage_of(t) or -1 - number, number),
            (local(t).storage_offset(), t.is_conj(), t.is_neg()),
        )
        for number, (t, path) in enumerate(found)
    ]


def has_gaps_or_overlaps(tensor: torch.Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != span:
            return True
        span *= size
    return False


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(
        not step and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


class Layout:
    """`candidates` should be equal on all ranks, but for the keys in `unequal`."""

    def __init__(
        self,
        found: Found,
        candidates: set[int],
        unequal: Collection[str] | None,
        sharing: Sharing,
        together: Collection[int],
        frozen: Collection[int],
        omitted: Mapping[int, Omitted],
    ) -> None:
        """With `unequal` of None, this rank keeps all that it has. The tensors whose numbers are
        in `together` lie side by side, by kind, so that they can be read at once. Those in
        `frozen` are kept apart, unless they have to be in a replica.
        """
        self.frozen: list[FrozenPiece] = []
        self.unchanging = set(omitted)  # The numbers of those that a snapshot does not copy.
        self._together = together
        self.infos: list[TensorInfo] = []
        self.pieces: list[tuple[Piece, bool]] = []  # Each with whether it is a copy.
        self.sources: list[tuple[int, slice | None]] = []  # Each one's number and rows.
        self.replicated: list[Replicated] = []
        self.size = memory.HEAD
        self.twins: dict[tuple[int, ...], list[str]] = {}  # As in the manifest.
        self._sharded = self._unshardable = False
        own, alone, twinned, on_all = [], [], [], []
        for number, info in enumerate(_describe(found)):
            tensor = found[number][0]
            shard = dtensors.shard_of(tensor) if dtensors.is_sharded(tensor) else None
            data = shard.local if shard else tensor
            shared = id(tensor) in candidates if shard is None else shard.offsets is not None
            # A shard keeps its place in the whole tensor, without which none can be made anew.
            shared &= shard is not None if unequal is None else info.key not in unequal
            info = replace(info, omitted=omitted.get(number), frozen=number in frozen)
            if info.same_as:
                twin = next(other for other in self.infos if other.key == info.same_as)
                self.infos.append(replace(info, shared=twin.shared, shape=twin.shape))
                continue
            shape = tuple((tensor if shared else data).shape)
            self.infos.append(replace(info, shared=shared, shape=shape))
            if info.omitted:
                self._sharded |= shard is not None and shared
                self._unshardable |= shard is not None and not shared
            elif not shared:
                own.append(_Portion(number, data, (0,) * data.dim()))
                self._unshardable |= shard is not None
            elif shard is None:
                on_all.append(number)
                self.replicated.append(Replicated(number, info.key, ""))
            elif unequal is None:
                own.append(_Portion(number, data, shard.offsets or ()))
            else:
                ranks, self._sharded = dtensors.ranks_with_shard(tensor), True
                if len(ranks) > 1:
                    self.replicated.append(Replicated(number, info.key, str(ranks)))
                rank = torch.distributed.get_rank()
                here = [one for one in ranks if 0 <= one - rank + sharing.index < sharing.of]
                portion = _Portion(number, data, shard.offsets or (), copy=rank != ranks[0])
                if rank == here[0] and len(here) == len(ranks):
                    alone.append(portion)
                elif rank == here[0]:  # Each node restores from its own memory.
                    twinned.append(portion)
                    self.twins.setdefault(ranks, []).append(info.key)
        if sharing.nodes == 1:
            self.unchanging.update(frozen)
        self._add(own)
        self._own_end, self._own_frozen = self.size, self._frozen_size()
        self._add(alone)
        replica_end = self.size
        self._add(twinned)
        self.regions = memory.Regions(replica_end, self.size)
        on_all.sort(key=lambda number: self.infos[number].key)
        self.unchanging.update(number for number in on_all if number in frozen)
        # Apart, or a rank's rows of the frozen weights would move as the optimizer's state grows.
        for are_parameters in (True, False):
            some = (at for at in on_all if self.infos[at].parameter == are_parameters)
            self._add(_rows([(number, found[number][0]) for number in some], sharing))

    def footprint(self, manifest_length: int, fixed: bool) -> Footprint:
        large = self._own_end + manifest_length > MAX_SMALL_PART
        return Footprint(
            self.size + self._frozen_size() + manifest_length,
            self.regions.replica_end + manifest_length,
            bound=large or self.regions.replica_end > self._own_end,
            sharded=self._sharded,
            rigid=large or self._own_frozen > MAX_SMALL_PART or self._unshardable,
            fixed=fixed,
        )

    def _frozen_size(self) -> int:
        return sum(one.piece.length for one in self.frozen)

    def _add(self, portions: Iterable[_Portion]) -> None:
        def place(portion: _Portion) -> str:
            data = portion.data
            kind = f"{data.dtype} {data.device} {data.is_cpu and data.nbytes >= SMALL}"
            return kind if portion.number in self._together else ""

        for portion in sorted(portions, key=place):
            if portion.data.numel():
                key, shape = self.infos[portion.number].key, tuple(portion.data.shape)
                piece = Piece(key, portion.offsets, shape, self.size, portion.data.nbytes)
                if portion.number in self.unchanging:
                    self.frozen.append(
                        FrozenPiece(piece, portion.copy, portion.number, portion.rows)
                    )
                    continue
                self.pieces.append((piece, portion.copy))
                self.sources.append((portion.number, portion.rows))
                self.size += -(-portion.data.nbytes // _ALIGN) * _ALIGN


def keys_of(found: Found) -> Iterator[str]:
    uses: Counter[str] = Counter()
    for _, path in found:
        key = tree.key_of(path)
        while uses[key]:  # As for "a.b" beside "b" in "a".
            uses[key] += 1
            key = f"{key}#{uses[key]}"
        uses[key] = 1
        yield key


def _describe(found: Found) -> Iterator[TensorInfo]:
    """With how each shares its memory."""
    storages = [storage_of(tensor) for tensor, _ in found]
    uses = Counter(storages)
    first_on: dict[int, str] = {}
    first_of: dict[object, tuple[str, torch.Tensor]] = {}
    for key, (tensor, _), storage in zip(keys_of(found), found, storages, strict=True):
        if tensor.is_meta:
            raise StateError(f"{key} cannot be kept: it is a meta tensor, and has no values")
        data, sharded = local(tensor), dtensors.is_sharded(tensor)
        reading = (data.dtype, data.is_conj(), data.is_neg())
        place = (storage, data.storage_offset(), data.shape, data.stride(), reading, sharded)
        twin, other = first_of.setdefault(place if storage else id(tensor), (key, tensor))
        sharing = bool(storage) and uses[storage] > 1
        odd = not data.is_contiguous() and not has_gaps_or_overlaps(data)
        strided = (sharing or odd) and not is_expanded(data)
        yield TensorInfo(
            key,
            leaves.name_of(tensor.dtype),
            (),
            False,
            same_as="" if twin == key else twin,
            gpu=data.device.index if data.is_cuda else None,
            detached=other is not tensor,
            storage=first_on.setdefault(storage, key) if sharing else "",
            offset=int(data.storage_offset()) if sharing else 0,
            stride=data.stride() if strided else None,
            parameter=isinstance(tensor, torch.nn.Parameter),
            requires_grad=tensor.requires_grad and tensor.is_leaf,
            placements=dtensors.placements_of(tensor) if sharded else "",
            conj=sharing and data.is_conj(),
            neg=sharing and data.is_neg(),
        )


def _rows(replicated: Sequence[tuple[int, torch.Tensor]], sharing: Sharing) -> Iterator[_Portion]:
    sizes = [(tuple(tensor.shape), tensor.nbytes) for _, tensor in replicated]
    shares = share_out(sizes, sharing.index, min(sharing.of, _MAX_SHARES))
    for (number, tensor), rows in zip(replicated, shares, strict=True):
        if rows:
            cut = slice(rows.start, rows.stop) if tensor.dim() and len(rows) < len(tensor) else None
            offsets = (rows.start, *[0] * (tensor.dim() - 1))[: tensor.dim()]
            data = tensor if cut is None else tensor[cut]
            yield _Portion(number, data, offsets, rows=cut, copy=sharing.node_rank > 0)
