"""The place in an epoch of a DataLoader that another library iterates.

Unlike `Batches` it changes no seed, so a run has the weights that it has without regroup. It notes
the generators as the loader draws indices, and puts them back when the same indices come again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from regroup.core.errors import StateError
from regroup.state.parts.kinds import Generators
from regroup.torch_compat import replicas

GENERATORS = Generators("", None)


def obstacle(loader: Any) -> str | None:
    """Why this loader's place cannot be kept."""
    if not isinstance(loader, DataLoader):
        return f"training data in a {type(loader).__name__}, rather than one DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "an IterableDataset"
    if loader.batch_sampler is None:
        return "a DataLoader with batch_size=None"
    if replicas.is_stateful_loader(loader):
        return "a StatefulDataLoader"
    if loader.num_workers and not loader.in_order:
        return "a DataLoader with in_order=False"
    return None


def has_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def start_workers(loader: Any) -> None:
    """Persistent workers draw a seed on their first pass only, which a resumed run has had."""
    loader = getattr(loader, "base_dataloader", loader)
    if getattr(loader, "persistent_workers", False) and not has_workers(loader):
        iter(loader)


class Cursor:
    def __init__(self) -> None:
        self._loader: Any = None
        self._batch = 0  # The first of the step that is about to be trained.
        self._at_start: Any = None
        self._at_batch: dict[int, Any] = {}
        self._replay: dict[str, Any] | None = None

    def attach(self, loader: DataLoader[Any]) -> None:
        self.detach()
        sampler = loader.batch_sampler
        inner = sampler.inner if isinstance(sampler, _Followed) else sampler
        self._loader = loader
        vars(loader)["batch_sampler"] = _Followed(inner, self)
        if has_workers(loader):  # Of an earlier run.
            vars(loader._iterator)["_index_sampler"] = loader.batch_sampler

    def detach(self) -> None:
        loader, self._loader = self._loader, None
        if loader is not None and getattr(loader.batch_sampler, "cursor", None) is self:
            vars(loader)["batch_sampler"] = loader.batch_sampler.inner

    def move_to(self, batch: int) -> None:
        self._batch = batch
        self._at_batch = {at: kept for at, kept in self._at_batch.items() if at >= batch}

    def state(self) -> dict[str, Any]:
        # Accelerate loads a step's first batch before the step ahead of it, and the rest after.
        loads = [self._at_batch.get(self._batch + ahead) for ahead in (0, 1)]
        of = len(self._loader.batch_sampler)
        return {"batch": self._batch, "of": of, "start": self._at_start, "loads": loads}

    def replay(self, state: dict[str, Any]) -> None:
        """Have the loader's next pass begin at a saved place."""
        if state["of"] != (of := len(self._loader.batch_sampler)):
            raise StateError(
                f"cannot resume: the saved epoch has {state['of']} batches, and this one {of}."
                " Use the same data and batch size, or another directory"
            )
        self._replay = state

    def follow(self, batch_sampler: Any) -> Iterator[Any]:
        """A generator, since a loader with workers makes one iterator that it never uses."""
        if self._loader is None:
            yield from batch_sampler
            return
        replay, self._replay = self._replay, None
        own = _own_generators(self._loader, batch_sampler)
        first, loads = 0, {}
        if replay:
            first, (shared, owned) = replay["batch"], replay["start"]
            loads = dict(enumerate(replay["loads"], first))
            GENERATORS.load(shared)
            for place in own.keys() & owned.keys():
                own[place].set_state(owned[place])
        self._at_start = GENERATORS.state(), {at: each.get_state() for at, each in own.items()}
        self._at_batch = {}
        loads_here = not self._loader.num_workers
        for at, indices in enumerate(batch_sampler):
            if at < first:
                continue
            if loads_here:
                if loads.get(at):
                    GENERATORS.load(loads[at])
                self._at_batch[at] = GENERATORS.state()
            yield indices


def _own_generators(loader: Any, sampler: Any) -> dict[int, torch.Generator]:
    holders = [loader]
    while sampler is not None:
        holders.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    found = enumerate(getattr(holder, "generator", None) for holder in holders)
    return {place: each for place, each in found if isinstance(each, torch.Generator)}


class _Followed:
    """Stands in for a batch sampler."""

    def __init__(self, inner: Any, cursor: Cursor) -> None:
        self.inner, self.cursor = inner, cursor

    def __iter__(self) -> Iterator[Any]:
        return self.cursor.follow(self.inner)

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self.inner, name)
