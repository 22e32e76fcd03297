"""The generators in a DataLoader's workers. Each batch brings their states as they are after it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from regroup.state.data import draws
from regroup.state.parts import generators


class Kept(NamedTuple):
    states: draws.States
    kinds: dict[str, str]  # Of those that are not shared, which a worker may make late.


class Stamped(NamedTuple):
    batch: Any
    worker: int
    kept: Kept


class WorkerHooks:
    """A loader's `worker_init_fn` and `collate_fn`, around the script's own."""

    def __init__(self, init: Callable[[int], None] | None, collate: Callable[..., Any]) -> None:
        self.to_restore: dict[int, Any] = {}  # By worker.
        self._init, self._collate = init, collate
        self._own: dict[str, Any] | None = None

    def init(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        self._restore(worker)

    def collate(self, samples: Any) -> Stamped | None:
        info: Any = get_worker_info()
        if (
            isinstance(samples, list) and not samples
        ):  # It only moves the loader to the next worker.
            self._restore(info.id)
            return None
        batch = self._collate(samples)
        if self._own is None:
            self._own = generators.reachable(self._roots())
        kinds = {name: generators.kind_of(each) for name, each in self._own.items()}
        return Stamped(
            batch, info.id, Kept(draws.states_of(generators.shared() | self._own), kinds)
        )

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
                value = holder[key] = generators.new(kinds[path], draws.state_in(states[path]))
            if path in kinds and generators.kind_of(value) == kinds[path]:
                which[path] = value
        draws.set_states(which, states)
