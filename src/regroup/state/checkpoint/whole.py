"""One part of a checkpoint in one process, with each tensor put together from its pieces."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import Manifest, TensorInfo
from regroup.state.capture import leaves, tree
from regroup.state.capture.placing import Placing, Snapshot
from regroup.state.capture.rebuild import Decoder
from regroup.state.checkpoint import unflatten

Say = Callable[[str], None]

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_MEND = "give --rank N for one rank's own"


def part_of(snapshot: Snapshot, name: str, rank: int | None, say: Say) -> Any:
    """With no `rank`, StateError unless one rank's state can stand for the job's."""
    manifests, none = snapshot.manifests, tree.encode(None)[0]
    holders = [at for at in sorted(manifests) if manifests[at].parts.get(name, none) != none]
    if name.startswith("_") or not holders:
        parts = ((n, raw) for manifest in manifests.values() for n, raw in manifest.parts.items())
        names = sorted({n for n, raw in parts if raw != none and not n.startswith("_")})
        raise StateError(f"it has no part {name!r}; give --part one of: {', '.join(names)}")
    if rank is not None and rank not in holders:
        words = f"{holders[0]} to {holders[-1]}" if holders[1:] else holders[0]
        raise StateError(f"rank {rank} has saved no {name}; the ranks that have are {words}")
    own = _Share(snapshot, name, holders[0] if rank is None else rank)
    if unflatten.is_flat(own.outline):  # With a `rank`, the buffers are that one's.
        order = sorted(holders, key=lambda at: at != own.rank)
        return unflatten.state_dict_of((_Share(snapshot, name, at).whole() for at in order), name)
    shards = [
        own.shown(key) for key, info in own.infos.items() if info.placements and not info.shared
    ]
    if shards and rank is None:
        raise StateError(
            f"{shards[0]} was not sharded over the whole job, or its replicas differed, so its"
            f" pieces cannot be put together; {_MEND}"
        )
    if shards:
        say(f"only rank {rank}'s shard is written of {_some(shards)}")
    tensors = own.read()
    if rank is None:
        others = (_Share(snapshot, name, at) for at in holders[1:])
        _compare(own, tensors, others, say)
    state, decoder = own.decode(lambda info: tensors.get(info.key, info))
    if omitted := [own.shown(key) for key, info in own.infos.items() if info.omitted]:
        _drop_omitted(state)
        say(
            f'it was saved with frozen="omit", so the file lacks {_some(omitted)}; load the base'
            " model first, and then this with strict=False"
        )
    if decoder.replaced:
        kinds = ", ".join(sorted(decoder.replaced))
        say(f"plain values stand in for what torch.load would refuse: {kinds}")
    return state


def _drop_omitted(state: Any) -> None:
    for key, value in list(state.items()):
        if isinstance(value, TensorInfo):
            del state[key]
        elif isinstance(value, dict):
            _drop_omitted(value)


class _Share:
    """A part as one rank has saved it."""

    def __init__(self, snapshot: Snapshot, name: str, rank: int) -> None:
        self.name, self.rank = name, rank
        self.manifest: Manifest = snapshot.manifests[rank]
        self.outline = self.decode(lambda info: info)[0]
        self.infos = {info.key: info for info in _infos_in(self.outline, set())}
        self._snapshot = snapshot

    def shown(self, key: str) -> str:
        """As the exported file has it."""
        return key.removeprefix(f"{self.name}.")

    def decode(self, tensor: Callable[[TensorInfo], Any]) -> tuple[Any, Decoder]:
        manifest = self.manifest
        decoder = Decoder(lambda number, _: tensor(manifest.tensors[number]), plain=True)
        if self.name in manifest.containers:  # It may refer to the objects of those before it.
            for earlier in manifest.containers[: manifest.containers.index(self.name)]:
                decoder.decode(manifest.parts[earlier], ())
            decoder.replaced.clear()
        return decoder.decode(manifest.parts[self.name], ()), decoder

    def whole(self) -> Any:
        tensors = self.read()
        return self.decode(lambda info: tensors.get(info.key, info))[0]

    def read(self, shared: bool = True) -> dict[str, torch.Tensor]:
        """Each is contiguous, and tied ones are one object."""
        stored = (info for info in self.infos.values() if not info.omitted)
        infos = [info for info in stored if shared or not info.shared]
        if not infos:
            return {}
        placing = Placing(self._snapshot, self.rank, True, None)
        made: dict[str, torch.Tensor] = {}
        for info in infos:
            if (key := info.same_as or info.key) not in made:
                placing.check(info)
                made[key] = torch.empty(info.shape, dtype=leaves.dtype_named(info.dtype))
                placing.use(info, made[key])
        return {info.key: made[info.same_as or info.key] for info in infos}


def _compare(
    own: _Share, tensors: dict[str, torch.Tensor], others: Iterator[_Share], say: Say
) -> None:
    """Ranks may differ in a module's buffers, as under DDP, and in values that are no tensors."""
    differing: dict[str, None] = {}
    values = _values_of(own)
    for other in others:
        ranks = f"ranks {own.rank} and {other.rank}"
        if odd := sorted(own.infos.keys() ^ other.infos.keys()):
            raise StateError(f"only one of {ranks} has {own.shown(odd[0])}; {_MEND}")
        for key, info in own.infos.items():
            ours, theirs = info.omitted, other.infos[key].omitted
            if ours != theirs and not (ours and theirs and info.placements):
                raise StateError(f"{own.shown(key)} differs between {ranks}; {_MEND}")
        for key, tensor in other.read(shared=False).items():
            if not _is_same(tensor, tensors[key]):
                if tensor.shape != tensors[key].shape or not _is_buffer(own, own.infos[key]):
                    raise StateError(f"{own.shown(key)} differs between {ranks}; {_MEND}")
                differing[own.shown(key)] = None
        if _values_of(other) != values:
            differing["the values that are no tensors"] = None
    if differing:
        say(f"the ranks differ in {_some(list(differing))}; rank {own.rank}'s are written")


def _values_of(share: _Share) -> bytes | None:
    try:
        encoded, arrays = tree.encode(share.decode(lambda info: info.key)[0])
    except StateError:
        return None
    return encoded + repr([array.tolist() for array in arrays]).encode()


def _is_buffer(share: _Share, info: TensorInfo) -> bool:
    if share.manifest.format == 1:  # It does not say what is a parameter.
        return info.key.endswith(_STATISTICS)
    is_module = isinstance(share.outline, dict) and "param_groups" not in share.outline
    return is_module and f"_form_{share.name}" in share.manifest.parts and not info.parameter


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """By their bytes, since NaN equals nothing."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return not one.numel() or torch.equal(*(t.view(-1).view(torch.uint8) for t in (one, other)))


def _infos_in(value: Any, seen: set[int]) -> Iterator[TensorInfo]:
    if isinstance(value, TensorInfo):
        yield value
    elif isinstance(value, dict | list | tuple | set) and id(value) not in seen:
        seen.add(id(value))
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _infos_in(item, seen)


def _some(keys: list[str]) -> str:
    return keys[0] + (f" and {len(keys) - 1} more" if keys[1:] else "")
