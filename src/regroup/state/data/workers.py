"""Iterating a DataLoader from a cursor, and keeping the generators in its workers.

The script's loader is left as it is: a copy gets a batch sampler and hooks of ours. Each batch from
a worker brings the states of that worker's generators as they are after it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from regroup.state.capture import rebuild
from regroup.state.data.cursor import Cursor, Position, States, preserving, set_states, states_of
from regroup.state.parts import generators
from regroup.torch_compat import loader_state


class WorkerBatch(NamedTuple):
    batch: Any
    worker: int
    states: States
    kinds: dict[str, str]  # Of the generators that are not global, which a worker may make late.


class LoaderCopy:
    """It lasts as long as its workers do."""

    def __init__(self, loader: Any) -> None:
        self.sampler = _BatchSampler()
        self.workers: dict[int, Any] = {}  # Their generators, after the last batch of each.
        self.has_workers = False
        self._hooks = _WorkerHooks(loader.worker_init_fn, loader.collate_fn)
        changes: dict[str, Any] = {"batch_sampler": self.sampler, "in_order": True}
        if loader.num_workers:
            changes |= {"collate_fn": self._hooks.collate, "worker_init_fn": self._hooks.init}
        self._loader = loader_state.loader_with(loader, changes)

    def start_workers(self, own: Mapping[str, Any]) -> None:
        """Persistent workers that an earlier epoch had started, with the seed that they had."""
        empty = Cursor((), own, Position(begun=True))
        with preserving(empty.generators()):
            self._start(empty, fillers=0)

    def batches(self, cursor: Cursor) -> Iterator[Any]:
        """Batch N is made by worker N modulo their number, so empty ones stand for the skipped."""
        workers = self._loader.num_workers
        fillers = cursor.position.taken % workers if workers else 0
        batches = self._start(cursor, fillers)
        cursor.skip_taken()
        for _ in range(fillers):
            with contextlib.suppress(Exception):  # A dataset may not take an empty batch.
                next(batches)
        return map(self._unwrap, batches) if workers else batches

    def _start(self, cursor: Cursor, fillers: int) -> Iterator[Any]:
        self.sampler.cursor, self.sampler.fillers = cursor, fillers
        self.sampler.seeds_workers = bool(self._loader.num_workers) and not self.has_workers
        self._hooks.to_restore = dict(self.workers)
        batches: Iterator[Any] = iter(self._loader)
        self.has_workers = self._loader.persistent_workers
        return batches

    def _unwrap(self, made: WorkerBatch) -> Any:
        self.workers[made.worker] = made.states, made.kinds
        return made.batch


class _BatchSampler:
    def __init__(self) -> None:
        self.cursor: Cursor
        self.fillers = 0
        self.seeds_workers = False
        self.seeding: States = {}  # The generators from which the loader draws its workers' seed.

    def __iter__(self) -> Iterator[Any]:
        """A loader with workers asks twice, and draws their seed in between."""
        cursor = self.cursor
        cursor.start()
        if cursor.starts == 1 and self.seeds_workers:
            if cursor.replaying:
                set_states(cursor.generators(), self.seeding)
            self.seeding = states_of(cursor.generators())
        return itertools.chain([[]] * self.fillers, cursor)


class _WorkerHooks:
    """A loader's `worker_init_fn` and `collate_fn`, around the script's own."""

    def __init__(self, init: Callable[[int], None] | None, collate: Callable[..., Any]) -> None:
        self.to_restore: dict[int, Any] = {}  # By worker.
        self._init, self._collate = init, collate
        self._own: dict[str, Any] | None = None

    def init(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        self._restore(worker)

    def collate(self, samples: Any) -> WorkerBatch | None:
        info: Any = get_worker_info()
        # An empty batch only moves the loader to the next worker.
        if isinstance(samples, list) and not samples:
            self._restore(info.id)
            return None
        batch = self._collate(samples)
        if self._own is None:
            self._own = generators.reachable(self._roots())
        kinds = {name: generators.kind_of(each) for name, each in self._own.items()}
        return WorkerBatch(batch, info.id, states_of(generators.shared() | self._own), kinds)

    def _roots(self) -> dict[str, Any]:
        info: Any = get_worker_info()
        return {"dataset": info.dataset, "collate": self._collate, "init": self._init}

    def _restore(self, worker: int) -> None:
        if worker not in self.to_restore:
            return
        states, kinds = self.to_restore[worker]
        which = generators.shared()
        for path, holder, key, value in list(generators.places(self._roots())):
            if path in kinds and value is None:
                value = holder[key] = generators.new(kinds[path], rebuild.decode(states[path]))
            if path in kinds and generators.kind_of(value) == kinds[path]:
                which[path] = value
        set_states(which, states)
