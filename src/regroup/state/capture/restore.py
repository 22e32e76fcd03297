"""From a snapshot, in memory or on disk and of any number of ranks, back into the parts."""

from collections.abc import Collection
from typing import Any

from regroup.core.errors import MALFORMED, StateError
from regroup.core.snapshot.manifest import Manifest, TensorInfo
from regroup.core.text import error_line
from regroup.process import memory
from regroup.state.capture import frozen, tree
from regroup.state.capture.copying import tensor_in
from regroup.state.capture.layout import keys_of
from regroup.state.capture.parts import Parts
from regroup.state.capture.placing import Placing, Snapshot
from regroup.state.capture.rebuild import Decoder
from regroup.state.capture.taking import Capture
from regroup.state.parts.kinds import Absent, Buckets, Part, Source, fits
from regroup.state.parts.modules import Module
from regroup.state.parts.shards import Shards

_NONE = tree.encode(None)[0]

Needed = list[tuple[TensorInfo, str]]  # Each with the place that it began at.


def restore(
    parts: Parts, snapshot: Snapshot, rank: int, ranks: int, only: Collection[str] | None = None
) -> list[str]:
    """All is checked before anything is changed. Returns the parts that could not be kept."""
    try:
        return _restore(parts, snapshot, rank, ranks, only)
    except MALFORMED as error:
        words = error_line(error)
        raise StateError(f"it is malformed, or a part cannot load it ({words})") from error


def _restore(
    parts: Parts, snapshot: Snapshot, rank: int, ranks: int, only: Collection[str] | None
) -> list[str]:
    source = Source(snapshot.in_memory, snapshot.world_size == ranks)
    saved_rank = rank if source.same_ranks else 0
    manifest = snapshot.manifests[saved_rank]
    theirs = {name for name in manifest.parts if not name.startswith("_")}
    ours = {part.name for part in parts.all if not part.name.startswith("_")}
    if theirs != ours:
        raise StateError(f"the saved state has the parts {sorted(theirs)}, and this {sorted(ours)}")
    order = list(manifest.parts)
    wanted = manifest.parts.keys() & (manifest.parts if only is None else only)
    present = [part for part in parts.all if part.name in wanted]
    usable = [p for p in present if source.same_ranks or (p.portable and type(p) is not Buckets)]
    # Containers refer to each other's objects, and so are read in the order they were written.
    containers = iter(sorted((p for p in usable if p.in_place), key=lambda p: order.index(p.name)))
    usable = [next(containers) if part.in_place else part for part in usable]
    placing = Placing(snapshot, saved_rank, source.same_ranks, parts.gpu)
    plans = _check(usable, manifest, placing, source)
    omitted = [info for _, _, needed in plans for info, _ in needed if info.omitted]
    if omitted:
        live = _tensors_by_key(parts, [p for p in usable if isinstance(p, Module | Shards)])
        frozen.check(omitted, live, snapshot, source.same_ranks)
        for info in omitted:
            placing.note(info, live[info.key])
    if parts.fingerprint:
        parts.fingerprint.follow(manifest)

    objects = dict((parts.origins or {}).values())
    objects |= {tree.label_of((part.name,)): part.thing for part in usable if part.in_place}
    referred_to = {key for info in manifest.tensors for key in (info.same_as, info.storage)}

    def tensor(number: int, _: str) -> Any:
        return placing.placed[manifest.tensors[number].key]

    of_containers = Decoder(tensor, objects)
    for part, saved, needed in plans:
        _place(placing, needed, part.targets(saved), objects, manifest.format > 1)
        decoder = of_containers if part.in_place else Decoder(tensor)
        part.load(_decode(decoder, part, manifest))
        # The part may have copied them, and a later one may have to share its memory.
        infos = {info.key: info for info, _ in needed}
        if not part.in_place and (manifest.format == 1 or infos.keys() & referred_to):
            for key, own in _tensors_by_key(parts, [part]).items():
                if key in infos and fits(infos[key], own):
                    placing.note(infos[key], own)
    return [part.name for part in present if not (source.same_ranks or part.portable)]


def _tensors_by_key(parts: Parts, some: list[Part]) -> dict[str, Any]:
    found = [one for part in some for one in parts.tensors_of(part)]
    return {key: tensor for key, (tensor, _) in zip(keys_of(found), found, strict=True)}


def _check(
    parts: list[Part], manifest: Manifest, placing: Placing, source: Source
) -> list[tuple[Part, Any, Needed]]:
    plans, needed = [], Needed()

    def info_of(number: int, origin: str) -> TensorInfo:
        placing.check(manifest.tensors[number])
        needed.append((manifest.tensors[number], origin))
        return manifest.tensors[number]

    of_containers = Decoder(info_of)
    for part in parts:
        if isinstance(part, Absent):
            part.check(None if manifest.parts[part.name] == _NONE else part, source)
            continue
        if manifest.parts[part.name] == _NONE and part.state() is not None:
            raise StateError(f"the saved {part.name} is None")
        saved = _decode(of_containers if part.in_place else Decoder(info_of), part, manifest)
        part.check(saved, source)
        plans.append((part, saved, needed.copy()))
        needed.clear()
    return plans


def _decode(decoder: Decoder, part: Part, manifest: Manifest) -> Any:
    unmarked = part.in_place and manifest.format == 1
    return decoder.decode(manifest.parts[part.name], (part.name,), unmarked)


def _place(
    placing: Placing,
    needed: Needed,
    targets: dict[str, Any],
    objects: dict[str, Any],
    has_flags: bool,
) -> None:
    """The script's own tensors first, since new ones may be views of them."""
    for info, origin in needed:
        if info.omitted:
            continue
        own = objects.get(origin)
        if info.key in targets:
            placing.use(info, targets[info.key])
        elif own is not None and fits(info, own) and placing.is_free(info, own):
            placing.use(info, own)
            if own.is_leaf and own.requires_grad != info.requires_grad and has_flags:
                own.requires_grad_(info.requires_grad)
    for info, _ in needed:
        if info.key not in placing.placed:
            placing.make(info)


def copy_of(parts: Parts, step: int, rank: int, ranks: int) -> Snapshot:
    """Of the parts as they are now, for this rank alone."""
    buffers: list[bytearray] = []

    def allocate(needed: int, _: int) -> bytearray:
        buffers.append(bytearray(needed))
        return buffers[0]

    Capture(parts, None).take(step, 0, allocate)
    manifests = {rank: memory.get_manifest(buffers[0])}
    return Snapshot(ranks, manifests, lambda _, *piece: tensor_in(buffers[0], *piece), True)
