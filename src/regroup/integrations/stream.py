"""The position in a DataLoader that another library iterates, and that has no indices to skip.

It is reached by the `state_dict` of the loader or its dataset, and else by loading the epoch again
and dropping what was trained on. A checksum of the next batch shows whether that was the place.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from regroup.core.errors import StateError
from regroup.state.capture import tree
from regroup.state.data.checksum import checksum_of
from regroup.state.data.cursor import Cursor, Position, States, set_states, states_of
from regroup.state.parts import generators
from regroup.state.ranks import say
from regroup.torch_compat import loader_state

_END = object()
_OURS = "_regroup_stream"


class _Load(NamedTuple):
    """A batch, and how things stood before it was loaded."""

    generators: States
    state: Any
    batch: Any


class _Source:
    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


class ResumableStream:
    """Stands in for a loader's `__iter__` until `detach`. It is used as ResumableSampler is."""

    def __init__(self, loader: Any, stride: int = 1) -> None:
        """The library makes each of its batches from `stride` of the loader's."""
        if earlier := vars(loader).get(_OURS):
            earlier.detach()
        self._loader, self._stride = loader, stride
        self._kind: Any = type(loader)
        self._cursor = Cursor((), {}, Position())
        self._loads: dict[int, _Load] = {}
        self._saved: dict[str, Any] | None = None
        self.in_epoch = False  # Any pass that begins then is the script's own, not the library's.
        vars(loader)[_OURS] = self
        loader.__class__ = _hooked(cast(Any, self._kind))

    def detach(self) -> None:
        loader, self._loader = self._loader, None
        if loader is not None and vars(loader).pop(_OURS, None):
            loader.__class__ = self._kind
        self._loads = {}

    def move_to(self, batch: int) -> None:
        """To the first batch of the step that is about to be trained."""
        self.in_epoch = True
        self._cursor.end_replay()
        taken = self._cursor.position.taken = batch * self._stride
        self._cursor.position.orders.clear()
        self._loads = {at: load for at, load in self._loads.items() if at >= taken}

    def state_dict(self) -> dict[str, Any]:
        position = self._cursor.position
        place = {"batch": position.taken // self._stride, "stream": True, "noted": position.noted}
        if load := self._loads.get(position.taken):
            place |= {"generators": load.generators, "checksum": checksum_of(load.batch)}
            with contextlib.suppress(StateError):  # No plain data; the batches can be skipped.
                tree.encode(load.state)
                place["state"] = load.state
        return place | {"taken": position.taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The loader's next pass begins there."""
        if not state.get("stream"):
            raise StateError(
                "cannot resume: the saved run read its data by index, and this one as a stream."
                " Use the same data, or another directory"
            )
        self._saved = state

    def skip_to(self, batch: int, other: dict[str, Any] | None = None) -> None:
        """The next pass begins there. `other` is a place that another number of ranks has saved."""
        taken = batch * self._stride
        # Where one rank loads for all, its loader does not depend on their number.
        same = other and other.get("taken") == taken and other["batch"] != batch
        self._saved = other if same else {"taken": taken, "noted": (other or {}).get("noted", {})}

    def begin_pass(self) -> Iterator[Any]:
        if self.in_epoch:
            return iter(self._source())
        saved, self._saved, self._loads = self._saved or {}, None, {}
        if self._holder() is None:
            saved = {name: value for name, value in saved.items() if name != "state"}
        self._start(saved, by_state=saved.get("state") is not None)
        return self._batches(saved)

    def _source(self) -> _Source:
        return _Source(functools.partial(self._kind.__iter__, self._loader))

    def _start(self, saved: dict[str, Any], by_state: bool) -> None:
        loader = self._loader
        roots = {name: vars(loader)[name] for name in ("generator", "dataset", "collate_fn")}
        own = generators.reachable(roots | {"batch_sampler": loader.batch_sampler})
        position = Position(saved.get("taken", 0), bool(saved), dict(saved.get("noted", {})))
        self._cursor = Cursor(self._source(), own, position)
        if by_state:
            self._holder().load_state_dict(copy.deepcopy(saved["state"]))
        self._cursor.start()
        if by_state:
            self._cursor.jump()
            set_states(self._cursor.generators(), saved["generators"])

    def _batches(self, saved: dict[str, Any]) -> Iterator[Any]:
        at = saved.get("taken", 0)
        batch = self._find(saved, at) if saved else self._load(at)
        while batch is not _END:
            yield batch
            at += 1
            batch = self._load(at)

    def _find(self, saved: dict[str, Any], at: int) -> Any:
        def differs(batch: Any) -> bool:
            expected = saved.get("checksum")
            return expected is not None and (batch is _END or checksum_of(batch) != expected)

        dataset, state = self._loader.dataset, saved.get("state")
        self._cursor.skip_taken()
        batch = self._load(at, state)
        if state is not None and _is_of_hub(dataset):
            dataset.load_state_dict(None)  # Else each later pass would begin there too.
        can_begin_anew = _is_of_hub(dataset) or not _has_state(dataset)
        # The state of a Hugging Face dataset leaves out what is in its shuffle buffer.
        if state is not None and can_begin_anew and differs(batch):
            if loader_state.is_stateful_loader(self._loader):
                self._loader.load_state_dict({})
            self._start(saved, by_state=False)
            self._cursor.skip_taken()
            batch = self._load(at)
        if differs(batch):
            say(
                f"batch {at} of this epoch is not the one that the stream gave before, so samples"
                " may repeat or be missed. Has the data changed, or is it shuffled with no seed?",
                on_any_rank=True,
            )
        return batch

    def _load(self, at: int, state: Any = None) -> Any:
        holder = self._holder()
        # Before its first sample, a Hugging Face dataset still has the last pass's state.
        if state is None and holder is not None and (at or not _is_of_hub(holder)):
            state = copy.deepcopy(holder.state_dict())
        before = {} if state is None else states_of(self._cursor.generators())
        batch = next(self._cursor, _END)
        if batch is not _END:
            self._loads[at] = _Load(before, state, batch)
        return batch

    def _holder(self) -> Any:
        """What has the position as its state. A dataset's is in the workers, if there are any."""
        loader = self._loader
        if loader_state.is_stateful_loader(loader):
            return loader
        return loader.dataset if _has_state(loader.dataset) and not loader.num_workers else None


def _has_state(dataset: Any) -> bool:
    kind: Any = type(dataset)
    return _gives_state(kind)


@functools.cache
def _gives_state(kind: Any) -> bool:
    """Some have a `state_dict` that has to be told the position, by a loader of their own."""
    try:
        inspect.signature(kind.state_dict).bind("self")
    except (AttributeError, TypeError):
        return False
    return hasattr(kind, "load_state_dict")


def _is_of_hub(dataset: Any) -> bool:
    module = sys.modules.get("datasets")
    return isinstance(dataset, getattr(module, "IterableDataset", ()))


@functools.cache
def _hooked(kind: Any) -> type[Any]:
    """Python looks for `__iter__` in the class alone."""

    def begin(loader: Any) -> Any:
        stream = vars(loader).get(_OURS)
        return stream.begin_pass() if stream else kind.__iter__(loader)

    def reduce(loader: Any, _: int) -> tuple[Any, ...]:
        """A copy is a plain loader."""
        return object.__new__, (kind,), {k: v for k, v in vars(loader).items() if k != _OURS}

    methods = {"__iter__": begin, "__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), methods)
