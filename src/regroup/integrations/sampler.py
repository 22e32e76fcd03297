"""A cursor for a DataLoader that another library iterates, put in place of its batch sampler.

The library loads batches ahead of the step that trains on them. So the generators are also recorded
as each batch is loaded, and put back when that batch is loaded again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from regroup.core.errors import StateError
from regroup.state.data import samplers
from regroup.state.data.cursor import Cursor, Position
from regroup.state.parts import generators
from regroup.state.parts.kinds import Generators
from regroup.torch_compat import loader_state

GENERATORS = Generators("", None)


def obstacle(loader: Any) -> str | None:
    """Why this loader's position cannot be kept."""
    if not isinstance(loader, DataLoader):
        return f"training data in a {type(loader).__name__}, rather than one DataLoader"
    if loader.num_workers and not loader.in_order:
        return "a DataLoader with in_order=False"
    return None


def can_skip(loader: Any) -> bool:
    """Whether a ResumableSampler can keep its position. Any other needs a ResumableStream."""
    indexed = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
    return indexed and not loader_state.is_stateful_loader(loader)


def has_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def start_workers(loader: Any) -> None:
    """Persistent workers draw a seed on their first pass only, which a resumed run has had."""
    loader = getattr(loader, "base_dataloader", loader)
    if getattr(loader, "persistent_workers", False) and not has_workers(loader):
        iter(loader)


class ResumableSampler:
    """Stands in for a loader's batch sampler until `detach`."""

    def __init__(self, loader: Any) -> None:
        inner = loader.batch_sampler
        self._inner: Any = inner._inner if isinstance(inner, ResumableSampler) else inner
        self._loader = loader
        self._cursor = Cursor((), {}, Position())
        self._at_start: Any = None  # The generators when the epoch began.
        self._at_batch: dict[int, Any] = {}  # And when each batch was loaded.
        self._saved: dict[str, Any] | None = None
        self.in_epoch = False  # Any pass that begins then is the script's own, not the library's.
        vars(loader)["batch_sampler"] = self
        if has_workers(loader):  # Of an earlier run.
            vars(loader._iterator)["_index_sampler"] = self

    def detach(self) -> None:
        loader, self._loader = self._loader, None
        if loader is not None and loader.batch_sampler is self:
            vars(loader)["batch_sampler"] = self._inner

    def move_to(self, batch: int) -> None:
        """To the first batch of the step that is about to be trained."""
        self.in_epoch = True
        self._cursor.end_replay()
        position = self._cursor.position
        position.taken = batch
        position.orders = {at: order for at, order in position.orders.items() if at >= batch}
        self._at_batch = {at: states for at, states in self._at_batch.items() if at >= batch}

    def state_dict(self) -> dict[str, Any]:
        position = self._cursor.position
        return {
            "batch": position.taken,
            "of": len(self),
            "start": self._at_start,
            # Accelerate loads a step's first batch before the step ahead of it, and the rest after.
            "loads": [self._at_batch.get(position.taken + ahead) for ahead in (0, 1)],
            "noted": position.noted,
            "orders": position.orders,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The loader's next pass begins there."""
        if "of" not in state:
            raise StateError(
                "cannot resume: the saved run read its data as a stream, and this one by index."
                " Use the same data, or another directory"
            )
        if state["of"] != len(self):
            raise StateError(
                f"cannot resume: the saved epoch has {state['of']} batches, and this one"
                f" {len(self)}. Use the same data and batch size, or another directory"
            )
        self._saved = {"noted": {}, "orders": {}} | state  # Format 1 has neither.

    def skip_to(self, batch: int, other: dict[str, Any] | None = None) -> None:
        """The next pass begins there. `other` is a place that another number of ranks has saved."""
        order = {name: (other or {}).get(name) for name in ("start", "noted")}
        self._saved = order | {"batch": batch, "loads": (), "orders": {}}

    def __iter__(self) -> Iterator[Any]:
        """A generator, since a loader with workers makes one iterator that it never uses."""
        if self._loader is None or self.in_epoch:
            yield from self._inner
            return
        saved, self._saved = self._saved, None
        given = samplers.given_generators(self._loader).items()
        own = {depth: each for depth, each in given if isinstance(each, torch.Generator)}
        position, loads = Position(), {}
        if saved:
            position = Position(saved["batch"], True, saved["noted"] or {}, saved["orders"])
            loads = dict(enumerate(saved["loads"], position.taken))
        if saved and saved["start"]:
            shared, owned = saved["start"]
            GENERATORS.load(shared)
            for depth in own.keys() & owned.keys():
                own[depth].set_state(owned[depth])
        self._at_start = GENERATORS.state(), {at: each.get_state() for at, each in own.items()}
        self._at_batch = {}
        self._cursor = Cursor(self._inner, generators.reachable({"sampler": self._inner}), position)
        self._cursor.start()
        loads_here = not self._loader.num_workers
        for at, indices in enumerate(self._cursor, position.taken):
            if loads_here:
                if loads.get(at):
                    GENERATORS.load(loads[at])
                self._at_batch[at] = GENERATORS.state()
            yield indices

    def __len__(self) -> int:
        return len(self._inner)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is detached. The cursor holds a running iterator, which cannot be copied."""
        return {"_inner": self._inner, "_loader": None}

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self._inner, name)
