"""`regroup.Batches`: an ordinary DataLoader that can go on at the same sample."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from regroup.comm import replicas

_EPOCH_STRIDE = 1_000_003  # Seeds that differ by the rank must not meet in later epochs.


class Batches:
    """A loader's batches, epoch after epoch without end. Give it to State, and call `next` on it.

    It sets the sampler's epoch. After a restore it skips indices, and loads nothing twice.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            raise TypeError(
                "Batches takes a DataLoader that batches an indexed dataset; for any other, give"
                " State a StatefulDataLoader from torchdata"
            )
        if hasattr(loader, "base_dataloader"):
            raise TypeError(
                "Batches cannot find its place in a loader that Accelerate has prepared; leave the"
                " loader out of `prepare`, and give it a DistributedSampler"
            )
        self.epoch = 0
        self._taken = 0  # In this epoch.
        self._samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        self._batch_size = getattr(loader.batch_sampler, "batch_size", None) or 1
        own = {getattr(holder, "generator", None): None for holder in (loader, *self._samplers)}
        self._generators = [torch.default_generator, *filter(None, own)]
        self._seeds = [
            int(torch.randint(2**62, ())),
            *(g.initial_seed() for g in self._generators[1:]),
        ]
        self._indices = _Indices(loader.batch_sampler)
        self._loader = replicas.with_batch_sampler(loader, self._indices)
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        while True:
            if self._batches is None:
                self._batches = self._begin_epoch()
            for batch in self._batches:
                self._taken += 1
                return batch
            if not self._taken:
                raise ValueError("the loader gives no batch: its dataset is smaller than one")
            self.epoch, self._taken, self._batches = self.epoch + 1, 0, None

    def state_dict(self) -> dict[str, Any]:
        taken = self._taken * self._stride()
        return {"epoch": self.epoch, "samples": taken, "seeds": self._seeds, "rank": _rank()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._batches = state["epoch"], None
        self._taken = state["samples"] // self._stride()
        if state["rank"] == _rank():  # Else it is rank 0's, from a job of another size.
            self._seeds = state["seeds"]

    def _stride(self) -> int:
        """The samples that one step takes on all ranks, so that the place holds if those change."""
        replicas = max(getattr(sampler, "num_replicas", 1) for sampler in self._samplers)
        return int(replicas * self._batch_size)

    def _begin_epoch(self) -> Iterator[Any]:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)  # type: ignore[union-attr]
        # A loader draws seeds as it starts: the same ones again, and not from the model's stream.
        with torch.random.fork_rng(devices=[]):
            for generator, seed in zip(self._generators, self._seeds, strict=True):
                generator.manual_seed((seed + self.epoch * _EPOCH_STRIDE) % 2**64)
            self._indices.begin(self._taken)
            return iter(self._loader)


def _rank() -> str:
    return os.environ.get("RANK", "0")


class _Indices:
    """The rest of one epoch's batches of indices."""

    def __init__(self, batch_sampler: Iterable[Any]) -> None:
        self._batch_sampler = batch_sampler
        self._rest: Iterator[Any] = iter(())

    def begin(self, skip: int) -> None:
        rest = itertools.islice(self._batch_sampler, skip, None)
        # Taking one now makes a sampler that shuffles lazily draw its seed now.
        self._rest = itertools.chain(list(itertools.islice(rest, 1)), rest)

    def __iter__(self) -> Iterator[Any]:
        return self._rest
