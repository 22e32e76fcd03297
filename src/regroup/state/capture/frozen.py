"""Which weights are frozen, and those that `frozen="omit"` leaves out.

`requires_grad=False` promises nothing: a script may still write to such a weight, and through
`.data` torch does not count that. So every snapshot reads all of them, and one that has changed is
from then on kept like any other tensor.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import Manifest, Omitted, Shape, TensorInfo
from regroup.state.capture import digests
from regroup.state.capture.layout import Found, keys_of, local, storage_of
from regroup.state.capture.placing import Snapshot
from regroup.state.parts.kinds import Part, fits
from regroup.state.parts.modules import Module
from regroup.state.parts.shards import Shards
from regroup.state.ranks import say
from regroup.torch_compat import dtensors

# Bytes. A smaller one saves little, and may be a new head that each start draws anew.
LEAST = 1 << 20


def frozen_in(parts: Sequence[Part], found: Found) -> dict[int, str]:
    """The keys, by number, of modules' large frozen parameters whose memory nothing else has."""
    modules = {part.name for part in parts if isinstance(part, Module | Shards)}
    numbers = {
        number for number, (t, path) in enumerate(found) if path[0] in modules and _is_frozen(t)
    }
    if not numbers:
        return {}
    places = [storage_of(tensor) or -id(tensor) for tensor, _ in found]
    others = {place for number, place in enumerate(places) if number not in numbers}
    return {
        number: key for number, key in enumerate(keys_of(found)) if places[number] not in others
    }


def _is_frozen(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):
        return False
    data = local(tensor)
    plain = type(data).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and (data.is_cpu or data.is_cuda) and tensor.numel() * tensor.itemsize >= LEAST


class Fingerprint:
    """Of the weights that the script has made frozen, for as long as they stay as it made them."""

    def __init__(self, parts: Sequence[Part], found: Found) -> None:
        keys = frozen_in(parts, found)
        of_each = digests.of_each([local(found[number][0]) for number in keys])
        self._digests = dict(zip(keys.values(), of_each, strict=True))
        self._has_said = False
        if not keys:
            say('frozen="omit" finds no frozen parameter of 1 MiB or more that it can leave out')

    def omitted(self, frozen: Mapping[int, str], found: Found) -> dict[int, Omitted]:
        """By number. Tied weights go together, since a restore ties them."""
        kept = {storage_of(found[at][0]) for at, key in frozen.items() if key not in self._digests}
        return {
            number: Omitted(*_box_of(found[number][0]), self._digests[key])
            for number, key in frozen.items()
            if key in self._digests and storage_of(found[number][0]) not in kept - {0}
        }

    def drop_changed(self, infos: Sequence[TensorInfo], tensors: Sequence[torch.Tensor]) -> bool:
        """Whether any of those that are to be left out has changed."""
        numbers = [at for at, info in enumerate(infos) if info.omitted and not info.same_as]
        now = digests.of_each([tensors[at] for at in numbers])
        by_key = {infos[at].key: digest for at, digest in zip(numbers, now, strict=True)}
        changed = [
            info.key
            for info in infos
            if info.omitted and info.omitted.digest != by_key[info.same_as or info.key]
        ]
        self._drop(changed)
        if changed and not self._has_said:
            self._has_said = True
            say(f'{changed[0]} has changed, so frozen="omit" keeps it, and any other that does')
        return bool(changed)

    def follow(self, restored: Manifest) -> None:
        """A model that has outlived a restart is no longer as a new process would make it."""
        if restored.omits:
            self._drop(info.key for info in restored.tensors if not info.omitted)

    def _drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._digests.pop(key, None)


def check(
    infos: Collection[TensorInfo],
    live: Mapping[str, torch.Tensor],
    snapshot: Snapshot,
    same_ranks: bool,
) -> None:
    """StateError unless the model has the very weights that were left out.

    Shards that are now cut in another way are gathered, a tensor at a time. So a rank that has
    found a difference goes on to the end with the others.
    """
    differing, boxes = [], None
    for info in infos:
        own, omitted = live.get(info.key), info.omitted
        assert omitted
        if own is None or not fits(info, own):
            differing.append(info.key)
            continue
        sharded = dtensors.is_sharded(own)
        cut_alike = info.placements == (dtensors.placements_of(own) if sharded else "")
        if cut_alike and (same_ranks or not sharded):
            same = _box_of(own)[0] == omitted.offsets and digests.matches(
                local(own), omitted.digest
            )
        else:
            boxes = _boxes_in(snapshot) if boxes is None else boxes
            same = _has_all(own, info, boxes[info.key], snapshot)
        differing += [] if same else [info.key]
    if differing:
        more = f", nor are {len(differing) - 1} more" if differing[1:] else ""
        raise StateError(
            f'it was saved with frozen="omit", and the frozen {differing[0]} is not the one that it'
            f" left out{more}; load the same base model, and seed what is drawn at random"
        )


def _box_of(tensor: torch.Tensor) -> tuple[Shape, Shape]:
    data, offsets = dtensors.shard_of(tensor) if dtensors.is_sharded(tensor) else (tensor, None)
    return offsets or (0,) * data.dim(), tuple(data.shape)


def _boxes_in(snapshot: Snapshot) -> dict[str, set[Omitted]]:
    boxes: dict[str, set[Omitted]] = {}
    for manifest in snapshot.manifests.values():
        for info in manifest.tensors:
            if info.omitted:
                boxes.setdefault(info.key, set()).add(info.omitted)
    return boxes


def _has_all(own: torch.Tensor, info: TensorInfo, boxes: set[Omitted], snapshot: Snapshot) -> bool:
    places = {(box.offsets, box.shape) for box in boxes}
    if not info.shared or sum(math.prod(shape) for _, shape in places) != own.numel():
        if snapshot.missing and info.shared:
            snapshot.missing(info.key)
        raise StateError(
            f"the frozen {info.key} has changed on some ranks, or was not sharded over the whole"
            f" job, so it cannot be resharded; resume with {snapshot.world_size} ranks"
        )
    whole = dtensors.gathered(own) if dtensors.is_sharded(own) else own

    def part(box: Omitted) -> torch.Tensor:
        cuts = zip(box.offsets, box.shape, strict=True)
        return whole[tuple(slice(at, at + size) for at, size in cuts)]

    return all(digests.matches(part(box), box.digest) for box in boxes)
