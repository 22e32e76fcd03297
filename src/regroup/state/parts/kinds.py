"""The things that State keeps, each behind the same few methods."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import TensorInfo
from regroup.state.capture import gpus
from regroup.state.capture.tree import Path, key_of
from regroup.state.parts import generators
from regroup.torch_compat import cuda, dtensors, loader_state

Flags = dict[tuple[str, str], bool]  # By the way to a parameter or a layer, and its attribute.


class Source(NamedTuple):
    """Where a snapshot comes from."""

    in_memory: bool
    same_ranks: bool


class Part:
    """Anything with `state_dict` and `load_state_dict`. Those decide what is kept."""

    portable = True  # Another number of ranks can use rank 0's.
    fixed = False  # Another number of ranks cannot resume at all.
    in_place = False  # It has no such methods, and its own objects are refilled.

    def __init__(self, name: str, thing: Any) -> None:
        self.name = name
        self.thing = thing

    def state(self) -> Any:
        return self.thing.state_dict()

    def to_encode(self) -> Any:
        """The same, or what `tree` turns into the same with less work."""
        return self.state()

    def begin(self) -> None:
        """It is now as a restore will find it."""

    def flags(self) -> Flags:
        """Those that a restore sets, by their order."""
        return {}

    def hides_gradients(self) -> bool:
        """Whether it accumulates some that a snapshot would miss. All ranks answer alike."""
        return False

    def note_form(self) -> None:
        """Its tensors have other shapes or dtypes. StateError if a restore could not follow."""

    def candidates(self, parameters: set[int]) -> list[torch.Tensor]:
        """Those of its tensors that should be equal on all ranks if these parameters are."""
        return []

    def is_trained(self, tensor: torch.Tensor, path: Path) -> bool:
        """Whether this tensor, at this place in its state, has to stay finite."""
        return isinstance(tensor, torch.nn.Parameter)

    def begins_finite(self, path: Path) -> bool:
        """Whether it is known that a tensor which appears here is not made with infinities."""
        return False

    def spell(self, path: Path) -> str:
        """A place in its state, in a user's words."""
        return key_of((self.name, *path))

    def check(self, saved: Any, source: Source) -> None:
        """StateError if it cannot load this state, whose tensors are TensorInfos."""

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        """Make ready for that state. Returns the tensors to fill; the others are made anew."""
        if not any(info.shared or info.placements for info, _ in pairs(saved, saved)):
            return {}
        sharded = ((i, t) for i, t in pairs(saved, self.state()) if dtensors.is_sharded(t))
        return {info.key: torch.empty_like(own) for info, own in sharded if fits(info, own)}

    def load(self, state: Any) -> None:
        self.thing.load_state_dict(state)

    def _mismatch(self, how: str) -> StateError:
        return StateError(f"the saved {self.name!r} is of another model: {how}")

    def _added_or_removed(self, key: str) -> StateError:
        return StateError(
            f"{self.name}.{key} cannot be kept: it was added or removed after the loop began, which"
            " a restore cannot do; build the whole model before the loop"
        )


class Container(Part):
    """A dict, a list, a dataclass, a tensor or a generator."""

    in_place = True

    def state(self) -> Any:
        return self.thing

    def check(self, saved: Any, source: Source) -> None:
        if isinstance(self.thing, torch.Tensor):
            if not (isinstance(saved, TensorInfo) and fits(saved, self.thing)):
                raise self._mismatch("it is no tensor of this shape and dtype")
        elif isinstance(self.thing, dict) != isinstance(saved, dict):
            raise self._mismatch(f"it is a {type(saved).__name__}")

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        return {saved.key: self.thing} if isinstance(saved, TensorInfo) else {}

    def load(self, state: Any) -> None:
        if state is not self.thing:
            raise self._mismatch(f"this {type(self.thing).__name__} cannot take what it holds")


class Absent(Part):
    """A part that only other ranks have. A restore checks it, and loads nothing."""

    def state(self) -> None:
        return None

    def check(self, saved: Any, source: Source) -> None:
        if saved is not None and source.same_ranks:
            raise StateError(f"{self.name} is None, and this rank has saved one")


class Extras(Part):
    """What a module's or an optimizer's `state_dict` leaves out. It is restored ahead of that."""

    def __init__(self, owner: Any) -> None:
        super().__init__(f"_form_{owner.name}", owner)

    def state(self) -> Any:
        return self.thing.extras()

    def is_trained(self, tensor: torch.Tensor, path: Path) -> bool:
        return bool(path[0] == "loose")

    def spell(self, path: Path) -> str:
        group, index = path[1].split("/")
        return key_of((self.thing.name, "param_groups", group, "params", index))

    def check(self, saved: Any, source: Source) -> None:
        self.thing.saved_extras = saved

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        return dict(self.thing.extra_targets(saved))

    def load(self, state: Any) -> None:
        self.thing.saved_extras = state


class StatefulLoader(Part):
    portable = False

    def state(self) -> Any:
        return loader_state.stateful_loaders_state(self.thing)

    def load(self, state: Any) -> None:
        loader_state.load_stateful_loader(self.thing, state)


class Generators(Part):
    """Its `thing` is the rank's own GPU, if that is known."""

    portable = False

    def state(self) -> Any:
        state = {name: generators.get(each) for name, each in generators.shared().items()}
        if devices := cuda.devices():
            state["gpu"] = self._gpu()
            state["gpus"] = {
                at: generators.to_bytes(torch.cuda.get_rng_state(at)) for at in devices
            }
        return state

    def load(self, state: Any) -> None:
        if "numpy" in state:
            import numpy.random  # noqa: F401
        for name, each in generators.shared().items():
            if name in state:
                generators.put(each, state[name])
        for index, words in state.get("gpus", {}).items():
            if (device := gpus.counterpart(index, state["gpu"], self._gpu())) is not None:
                torch.cuda.set_rng_state(generators.to_tensor(words), device)
        if "cuda" in state and torch.cuda.is_available():  # Format 1.
            torch.cuda.set_rng_state(state["cuda"])

    def _gpu(self) -> int | None:
        return gpus.own(()) if self.thing is None else int(self.thing)


class Buckets(Part):
    """Not the user's, and of no use to a model that is no longer wrapped."""


def pairs(saved: Any, own: Any) -> Iterator[tuple[TensorInfo, Any]]:
    """Each saved tensor, and what stands in its place now."""
    if isinstance(saved, TensorInfo):
        yield saved, own
    elif isinstance(saved, dict) and isinstance(own, dict):
        for key in saved.keys() & own.keys():
            yield from pairs(saved[key], own[key])
    elif isinstance(saved, list | tuple) and isinstance(own, list | tuple):
        for pair in zip(saved, own, strict=False):
            yield from pairs(*pair)


def fits(info: TensorInfo, own: Any) -> bool:
    if not isinstance(own, torch.Tensor) or torch.nn.parameter.is_lazy(own):
        return False
    whole = dtensors.local_of(own) if dtensors.is_sharded(own) and not info.shared else own
    form = (info.shape, f"torch.{info.dtype}")
    return own.layout is torch.strided and form == (tuple(whole.shape), str(own.dtype))
