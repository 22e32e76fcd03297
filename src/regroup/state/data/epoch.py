"""One pass over a loader, which changes nothing of it and can go on from a saved place."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from regroup.state.data import draws
from regroup.state.data.draws import Draws, States
from regroup.state.data.loader_workers import Stamped, WorkerHooks


@dataclasses.dataclass
class Place:
    taken: int = 0
    begun: bool = False
    noted: dict[int, States] = dataclasses.field(default_factory=dict)
    orders: dict[int, int] = dataclasses.field(default_factory=dict)  # Hashes, by batches drawn.
    seen: int | None = None  # If the rest was dealt anew: the samples that were had before that.
    seeds: list[int] | None = None  # If it was begun under format 1.


class Indices:
    """Stands in for a loader's batch sampler."""

    def __init__(self) -> None:
        self.source: Any = ()
        self.place = Place()
        self.draws: Draws | None = None
        self.seeding: States = {}  # The generators from which the loader draws its workers' seed.
        self.keeps_seed = self.differs = False
        self.skip = self.fillers = self.iterations = self.drawn = self.order = 0
        self._rest: Iterator[Any] = iter(())

    def begin(self, source: Any, place: Place, noting: Draws, skip: int, fillers: int) -> None:
        self.source, self.place, self.draws = source, place, noting
        self.skip, self.fillers, self.differs = skip, fillers, False
        self.iterations = self.drawn = self.order = 0

    def __iter__(self) -> "Indices":
        """A loader with workers asks twice, and draws their seed in between."""
        assert self.draws
        self.iterations += 1
        self._rest = self.draws.run(-self.iterations, lambda: iter(self.source))
        if self.iterations == 1 and self.keeps_seed:
            if self.draws.replaying:
                draws.set_states(self.draws.generators(), self.seeding)
            self.seeding = draws.states_of(self.draws.generators())
        return self

    def __next__(self) -> Any:
        self.catch_up()
        if self.fillers:
            self.fillers -= 1
            return []
        return self._draw()

    def catch_up(self) -> None:
        with contextlib.suppress(StopIteration):
            while self.skip:
                self.skip -= 1
                self._draw()
        self.skip = 0

    def _draw(self) -> Any:
        assert self.draws
        indices = self.draws.run(self.drawn, self._rest.__next__)
        self.drawn += 1
        if isinstance(indices, list | tuple) and all(type(index) is int for index in indices):
            self.order = hash((self.order, *indices))
        if not self.draws.replaying:
            if self.drawn >= self.place.taken:
                self.place.orders[self.drawn] = self.order
        elif self.place.orders.get(self.drawn, self.order) != self.order:
            self.differs = True
        return indices


class Indexed:
    """A DataLoader's copy, with our stand-ins. It lasts as long as its workers do."""

    def __init__(self, loader: Any, copy: Any, indices: Indices, hooks: WorkerHooks) -> None:
        self.loader, self.copy, self.indices, self.hooks = loader, copy, indices, hooks
        self.workers: dict[int, Any] = {}  # Their generators, after the last batch of each.
        self.has_workers = False

    def start_workers(self, noting: Draws) -> None:
        """Persistent workers that an earlier epoch had started, with the seed that they had."""
        now = draws.states_of(noting.generators())
        noting.replaying = True
        self.indices.begin((), Place(), noting, 0, 0)
        self._start()
        draws.set_states(noting.generators(), now)

    def batches(self, source: Any, place: Place, noting: Draws, skip: int) -> Iterator[Any]:
        """Batch N is made by worker N modulo their number, so empty ones stand for the skipped."""
        fillers = place.taken % self.loader.num_workers if self.loader.num_workers else 0
        self.indices.begin(source, place, noting, skip, fillers)
        batches = self._start()
        self.indices.catch_up()
        for _ in range(fillers):
            with contextlib.suppress(Exception):  # A dataset may not take an empty batch.
                next(batches)
        return map(self._unstamp, batches) if self.loader.num_workers else batches

    def _start(self) -> Iterator[Any]:
        self.indices.keeps_seed = bool(self.loader.num_workers) and not self.has_workers
        self.hooks.to_restore = dict(self.workers)
        batches: Iterator[Any] = iter(self.copy)
        self.has_workers = self.loader.persistent_workers
        return batches

    def _unstamp(self, stamped: Stamped) -> Any:
        batch, worker, kept = stamped
        self.workers[worker] = tuple(kept)
        return batch


def streamed(source: Any, noting: Draws, skip: int) -> Iterator[Any]:
    """Of any other iterable. What it has given before is made again, and dropped."""
    rest, numbers = noting.run(-1, lambda: iter(source)), itertools.count()
    batches = map(lambda number: noting.run(number, rest.__next__), numbers)
    for _ in itertools.islice(batches, skip):
        pass
    return batches
