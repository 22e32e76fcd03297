"""From the parts to this rank's share of a snapshot."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import torch

from regroup.comm import cuda, replicas, spoiled
from regroup.core.errors import StateError
from regroup.core.manifest import MAX_SMALL_PART, Manifest, Piece, Sharing, TensorInfo, share_out
from regroup.process import memory
from regroup.state import tree
from regroup.state.parts import Module, Part

Buffer = mmap.mmap | bytearray

_ALIGN = 64
_ROOM = 1 << 16  # So that a manifest that grows a little needs no new mapping.


def tensor_in(buffer: Buffer, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
    if not piece.length:
        return torch.empty(piece.shape, dtype=dtype)
    count = math.prod(piece.shape)
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=piece.start).view(piece.shape)


class _Cut(NamedTuple):
    """What a rank keeps of one tensor."""

    number: int
    data: torch.Tensor
    offsets: tuple[int, ...]
    sharded: bool = False
    rows: slice | None = None
    copy: bool = False  # Another node has the same, and takes it to disk.


class Layout:
    """Where each tensor goes. It is worked out again only when the tensors change their form."""

    def __init__(
        self, found: Sequence[tuple[torch.Tensor, tree.Path]], equal: set[int], sharing: Sharing
    ) -> None:
        self.infos: list[TensorInfo] = []
        self.pieces: list[tuple[Piece, bool]] = []  # Each with whether it is a copy.
        self.sources: list[tuple[int, bool, slice | None]] = []  # Its number, sharded, its rows.
        self.size = memory.HEAD
        first_keys: dict[int, str] = {}
        own, shards, keys, replicated = [], [], set(), []
        for number, (tensor, path) in enumerate(found):
            key = tree.key_of(path)
            key = f"{key}#{number}" if key in keys else key
            keys.add(key)
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
                raise StateError(f"{key} cannot be kept: it is a sparse, quantized or meta tensor")
            shard = replicas.shard_of(tensor) if replicas.is_sharded(tensor) else None
            shared = id(tensor) in equal if shard is None else shard.offsets is not None
            local = shard.local if shard else tensor
            shape = tuple((tensor if shared else local).shape)
            same_as = first_keys.setdefault(id(tensor), key)
            dtype = tree.name_of(tensor.dtype)
            twin, gpu = (
                "" if same_as == key else same_as,
                local.device.index if local.is_cuda else None,
            )
            self.infos.append(TensorInfo(key, dtype, shape, shared, twin, gpu))
            if same_as != key:
                continue
            if not shared:
                own.append(_Cut(number, local, (0,) * local.dim(), bool(shard)))
            elif shard is None:
                replicated.append(number)
            elif shard.first or sharing.nodes > 1:  # Each node restores from its own memory.
                shards.append(_Cut(number, local, shard.offsets or (), True, copy=not shard.first))
        self._add(own)
        self.own_end = self.size
        self.has_shards = bool(shards)
        self._add(shards)
        replicated.sort(key=lambda number: self.infos[number].key)
        self._add(_rows([(number, found[number][0]) for number in replicated], sharing))

    def _add(self, cuts: Iterable[_Cut]) -> None:
        for cut in cuts:
            if cut.data.numel():
                key, shape = self.infos[cut.number].key, tuple(cut.data.shape)
                piece = Piece(key, cut.offsets, shape, self.size, cut.data.nbytes)
                self.pieces.append((piece, cut.copy))
                self.sources.append((cut.number, cut.sharded, cut.rows))
                self.size += -(-cut.data.nbytes // _ALIGN) * _ALIGN


def _rows(replicated: Sequence[tuple[int, torch.Tensor]], sharing: Sharing) -> Iterator[_Cut]:
    sizes = [(tuple(tensor.shape), tensor.nbytes) for _, tensor in replicated]
    shares = share_out(sizes, sharing.index, sharing.of)
    for (number, tensor), rows in zip(replicated, shares, strict=True):
        if rows:
            cut = slice(rows.start, rows.stop) if tensor.dim() else None
            offsets = (rows.start, *[0] * (tensor.dim() - 1))[: tensor.dim()]
            data = tensor if cut is None else tensor[cut]
            yield _Cut(number, data, offsets, rows=cut, copy=sharing.node_rank > 0)


class Capture:
    def __init__(self, parts: Sequence[Part], sharing: Sharing, gpu: int | None) -> None:
        self._parts = parts
        self._gpu = gpu
        self._sharing = sharing
        wrappers = (part.wrapper for part in parts if isinstance(part, Module) and part.wrapper)
        self._replicated = {id(p) for wrapper in wrappers for p in replicas.replicated(wrapper)}
        self._form: object = None
        self._layout: Layout
        self._views: dict[int, tuple[Buffer, list[torch.Tensor]]] = {}

    def survey(self, step: int) -> tuple[bytes, list[torch.Tensor]]:
        """The manifest, and what is to be copied. StateError for what cannot be kept."""
        found: list[tuple[torch.Tensor, tree.Path]] = []

        def number(tensor: torch.Tensor, path: tree.Path) -> int:
            found.append((tensor, path))
            return len(found) - 1

        states = [part.state() for part in self._parts]
        pairs = list(zip(self._parts, states, strict=True))
        encoded = {part.name: tree.encode(state, (part.name,), number) for part, state in pairs}
        distinct = len({id(tensor) for tensor, _ in found})
        form = distinct, [(path, t.shape, t.dtype, t.device) for t, path in found]
        if form != self._form:
            equal = {
                id(t) for part, state in pairs for t in part.replicated(state, self._replicated)
            }
            self._layout, self._form, self._views = Layout(found, equal, self._sharing), form, {}
        layout, sources = self._layout, []
        for index, sharded, cut in layout.sources:
            tensor = replicas.local_of(found[index][0]) if sharded else found[index][0]
            sources.append(tensor if cut is None else tensor.detach()[cut])
        pieces = tuple(piece for piece, copy in layout.pieces if not copy)
        copies = tuple(piece for piece, copy in layout.pieces if copy)
        manifest = Manifest(step, encoded, tuple(layout.infos), pieces, copies, self._gpu)
        return msgspec.msgpack.encode(manifest), sources

    def take(self, step: int, buffer_for: Callable[[int, int], Buffer]) -> bool:
        """`buffer_for(needed, wanted)` gives memory of at least the first size.

        Returns whether the share is bound to this node. It waits for the step's device work, and
        raises if that has failed or an abort may have cut it short.
        """
        cuda.drain()
        manifest, sources = self.survey(step)
        layout = self._layout
        needed = layout.size + len(manifest)
        buffer = buffer_for(needed, needed + len(manifest) + _ROOM)
        if id(buffer) not in self._views:
            pairs = zip(layout.pieces, sources, strict=True)
            self._views = dict(list(self._views.items())[-1:])
            self._views[id(buffer)] = buffer, [tensor_in(buffer, p, s.dtype) for (p, _), s in pairs]
        with torch.no_grad():
            for view, source in zip(self._views[id(buffer)][1], sources, strict=True):
                view.copy_(source, non_blocking=source.is_cuda)
        cuda.drain()
        spoiled.check()
        memory.put_manifest(buffer, layout.size, manifest, layout.own_end)
        return layout.has_shards or layout.own_end + len(manifest) > MAX_SMALL_PART
