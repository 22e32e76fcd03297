"""What State has to know of a loader's samplers."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from regroup.core.errors import StateError
from regroup.state.capture import leaves, rebuild, tree
from regroup.state.parts import generators

_MAX_ITEMS = 2_000_000  # Of an attribute. A larger one is taken for data, which does not change.
_EPOCH_STRIDE = 1_000_003  # Of format 1's seeds.


def can_skip(loader: Any) -> bool:
    """Whether its batches can be skipped without being loaded."""
    return is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        and loader.batch_sampler is not None
        and not hasattr(loader, "base_dataloader")
    )


def has_persistent_workers(loader: Any) -> bool:
    """Also inside a wrapper, such as a progress bar or a prefetcher."""
    held = (x for x in getattr(loader, "__dict__", {}).values() if isinstance(x, DataLoader))
    return any(getattr(each, "persistent_workers", False) for each in (loader, *held))


def chain(loader: Any) -> list[Any]:
    """What decides the order of its samples, outermost first."""
    if not is_indexed(loader):
        return [loader, getattr(loader, "dataset", None), getattr(loader, "sampler", None)]
    found = [loader.batch_sampler]
    while len(found) < 8:
        inner = (getattr(found[-1], name, None) for name in ("batch_sampler", "sampler"))
        if (sampler := next((each for each in inner if each is not None), None)) is None:
            break
        found.append(sampler)
    return found


def length_of(batches: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(batches)
    return None


def stride(loader: Any) -> int:
    """The samples that one step takes on all ranks, as far as its samplers say."""
    replicas = max(getattr(sampler, "num_replicas", 1) for sampler in chain(loader))
    return int(replicas * (getattr(chain(loader)[0], "batch_size", None) or 1))


def can_split(loader: Any) -> bool:
    """Whether all ranks take turns at one order, which any number of ranks can work out."""
    outer, *inner = chain(loader)
    return (
        type(outer) is BatchSampler
        and isinstance(inner[0], DistributedSampler)
        and type(inner[0]).__iter__ is DistributedSampler.__iter__
    )


def split_rest(loader: Any, seen: int) -> list[list[int]]:
    """This rank's batches of an epoch of which all ranks together have had `seen` samples."""
    outer, sampler = chain(loader)[:2]
    whole, ranks = copy.copy(sampler), sampler.num_replicas
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(sampler.dataset)
    order = list(whole)
    rest = order[seen:]
    if sampler.drop_last:
        rest = rest[: len(rest) - len(rest) % ranks]
    else:  # As the sampler pads, so that no rank has a batch less.
        rest += itertools.islice(itertools.cycle(order), -len(rest) % ranks)
    return list(BatchSampler(rest[sampler.rank :: ranks], outer.batch_size, outer.drop_last))


def seeded(loader: Any, epoch: int, *seeds: int) -> Iterator[Any]:
    """An epoch that was begun under format 1, which seeded the generators itself."""
    holders = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    own = {getattr(holder, "generator", None): None for holder in holders}
    with torch.random.fork_rng(devices=[]):
        for generator, seed in zip((torch.default_generator, *filter(None, own)), seeds):  # noqa: B905
            generator.manual_seed((seed + epoch * _EPOCH_STRIDE) % 2**64)
        rest = iter(loader.batch_sampler)
        return itertools.chain(list(itertools.islice(rest, 1)), rest)


def given_generators(loader: Any) -> dict[int, Any]:
    """The `generator` arguments of the loader and its samplers, by depth."""
    given = (getattr(holder, "generator", None) for holder in (loader, *chain(loader)))
    return {depth: each for depth, each in enumerate(given) if each is not None}


def may_have_state(loader: Any) -> bool:
    """By classes and arguments alone, so that all ranks answer alike."""
    return any(_own(loader)) or bool(given_generators(loader))


def attributes(loader: Any) -> dict[str, bytes]:
    """The plain data of the script's own samplers, which may carry over from epoch to epoch."""
    found = {}
    for depth, holder in _own(loader):
        for name, value in vars(holder).items():
            if value is getattr(loader, "dataset", ...) or generators.kind_of(value):
                continue
            with contextlib.suppress(StateError, TypeError):  # No plain data.
                if raw := _encode_if_small(value):
                    found[f"{depth}:{name}"] = raw
    return found


def _encode_if_small(value: Any) -> bytes | None:
    if isinstance(value, list | tuple | dict) and len(value) > _MAX_ITEMS:
        return None
    if type(value).__module__ == "numpy" and getattr(value, "size", 0) > _MAX_ITEMS:
        return None
    encoded, tensors = tree.encode(value)
    if any(tensor.numel() > _MAX_ITEMS for tensor in tensors):
        return None
    listed = [(leaves.name_of(each.dtype), str(each.device), each.tolist()) for each in tensors]
    return msgspec.msgpack.encode((encoded, listed))


def set_attributes(loader: Any, wanted: dict[str, bytes]) -> None:
    holders = dict(_own(loader))
    for key, raw in wanted.items():
        depth, _, name = key.partition(":")
        encoded, listed = msgspec.msgpack.decode(raw)
        tensors = [torch.tensor(x, dtype=leaves.dtype_named(d), device=at) for d, at, x in listed]
        if int(depth) in holders:
            vars(holders[int(depth)])[name] = rebuild.decode(encoded, tensors)


def _own(loader: Any) -> Iterator[tuple[int, Any]]:
    for depth, holder in enumerate(chain(loader)):
        if hasattr(holder, "__dict__") and not type(holder).__module__.startswith("torch.utils"):
            yield depth, holder
