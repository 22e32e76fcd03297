"""The things that State keeps, each behind the same few methods."""

import array
import random
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from regroup.comm import cuda, replicas
from regroup.core.errors import StateError
from regroup.core.manifest import TensorInfo
from regroup.state import gpus


class Part:
    """Anything with `state_dict` and `load_state_dict`."""

    portable = True  # Another number of ranks can use rank 0's.

    def __init__(self, name: str, thing: Any) -> None:
        self.name = name
        self.thing = thing

    def state(self) -> Any:
        return self.thing.state_dict()

    def replicated(self, state: Any, parameters: set[int]) -> list[torch.Tensor]:
        """Those of its tensors that follow these parameters in being equal on every rank."""
        return []

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        """Check a saved state, whose tensors are TensorInfos. Returns the tensors to fill."""
        if not any(info.shared for info, _ in _pairs(saved, saved)):
            return {}
        pairs = _pairs(saved, self.state())
        return {
            i.key: torch.empty_like(t) for i, t in pairs if _fits(i, t) and replicas.is_sharded(t)
        }

    def load(self, state: Any) -> None:
        self.thing.load_state_dict(state)

    def _misfit(self, how: str) -> StateError:
        return StateError(f"the saved {self.name!r} is of another model: {how}")


class Module(Part):
    def __init__(self, name: str, thing: Any) -> None:
        inner, self.wrapper = replicas.unwrap(thing)
        super().__init__(name, inner)

    def state(self) -> Any:
        return self.thing.state_dict(keep_vars=True)

    def replicated(self, state: Any, parameters: set[int]) -> list[torch.Tensor]:
        return [value for value in state.values() if id(value) in parameters]

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        own = self.state()
        if not isinstance(saved, dict):
            raise self._misfit("it is no module's state")
        if odd := sorted(own.keys() ^ saved.keys(), key=str):
            raise self._misfit(f"{'it lacks' if odd[0] in own else 'only it has'} {odd[0]}")
        targets = {}
        for key, info in saved.items():
            if isinstance(info, TensorInfo) and not key.endswith("_extra_state"):
                tensor = own[key]
                whole = replicas.local_of(tensor) if replicas.is_sharded(tensor) else tensor
                shape = tuple((tensor if info.shared else whole).shape)
                if (info.shape, f"torch.{info.dtype}") != (shape, str(tensor.dtype)):
                    there, here = (
                        f"{info.dtype} {list(info.shape)}",
                        f"{tensor.dtype} {list(shape)}",
                    )
                    raise self._misfit(f"{key} is {there} there, and {here} here")
                targets[info.key] = tensor
        return targets

    def load(self, state: Any) -> None:
        """Its tensors are in place already; this is for extra state and for hooks."""
        self.thing.load_state_dict(replicas.with_versions(state, self.thing))
        self.thing.zero_grad()  # A module that outlived a restart has the failed step's.


class Optimizer(Part):
    def replicated(self, state: Any, parameters: set[int]) -> list[torch.Tensor]:
        return [
            value
            for parameter, values in self.thing.state.items()
            if id(parameter) in parameters
            for value in values.values()
            if isinstance(value, torch.Tensor)
        ]

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        groups = saved.get("param_groups", ()) if isinstance(saved, dict) else ()
        sizes = [[len(group["params"]) for group in of] for of in (groups, self.thing.param_groups)]
        if sizes[0] != sizes[1]:
            raise self._misfit(f"its groups have {sizes[0]} parameters, and these {sizes[1]}")
        targets = {}
        for parameter, values in self._by_parameter(saved):
            for info in values.values():
                if isinstance(info, TensorInfo) and info.shape and replicas.is_sharded(parameter):
                    like = parameter if info.shared else replicas.local_of(parameter)
                    if info.shape == tuple(like.shape):
                        dtype = getattr(torch, info.dtype)
                        targets[info.key] = torch.empty_like(parameter, dtype=dtype).detach()
        return targets

    def load(self, state: Any) -> None:
        self.thing.load_state_dict(state)
        # torch has cast each to its parameter's dtype, which would cost float32 moments their bits.
        for parameter, values in self._by_parameter(state):
            loaded = self.thing.state[parameter]
            for name, value in values.items():
                if isinstance(value, torch.Tensor) and loaded[name].dtype != value.dtype:
                    loaded[name] = value.to(loaded[name].device)

    def _by_parameter(self, saved: Any) -> list[tuple[torch.Tensor, Any]]:
        pairs = zip(saved["param_groups"], self.thing.param_groups, strict=True)
        return [
            (parameter, saved["state"][number])
            for theirs, ours in pairs
            for number, parameter in zip(theirs["params"], ours["params"], strict=True)
            if number in saved["state"]
        ]


class Dict(Part):
    def state(self) -> Any:
        return self.thing

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        """A tensor that still fits is filled, so that other references to it hold."""
        if not isinstance(saved, dict):
            raise self._misfit("it is no dict")
        pairs = [(info, own) for info, own in _pairs(saved, self.thing) if _fits(info, own)]
        # One tensor at two places, as in `[zeros] * 2`, cannot take two values.
        uses = Counter(id(own) for info, own in pairs if not info.same_as)
        return {info.key: own for info, own in pairs if uses[id(own)] < 2}

    def load(self, state: Any) -> None:
        _refill(self.thing, state, set())


class StatefulLoader(Part):
    portable = False

    def state(self) -> Any:
        return replicas.stateful_loaders_state(self.thing)

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        return {}

    def load(self, state: Any) -> None:
        replicas.load_stateful_loader(self.thing, state)


class Generators(Part):
    """Its `thing` is the rank's own GPU."""

    portable = False

    def state(self) -> Any:
        version, words, gauss = random.getstate()
        state: dict[str, Any] = {"python": (version, array.array("I", words).tobytes(), gauss)}
        state["torch"] = torch.get_rng_state()
        if numpy_random := sys.modules.get("numpy.random"):
            state["numpy"] = numpy_random.get_state(legacy=False)
        if devices := cuda.devices():
            state["gpu"] = self.thing
            state["gpus"] = {device: torch.cuda.get_rng_state(device) for device in devices}
        return state

    def load(self, state: Any) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(array.array("I", words)), gauss))
        torch.set_rng_state(state["torch"])
        if "numpy" in state:
            import numpy

            numpy.random.set_state(state["numpy"])
        for index, words in state.get("gpus", {}).items():
            if (device := gpus.counterpart(index, state["gpu"], self.thing)) is not None:
                torch.cuda.set_rng_state(words, device)
        if "cuda" in state and torch.cuda.is_available():  # As the first release wrote it.
            torch.cuda.set_rng_state(state["cuda"])


class Buckets(Part):
    """Not the user's, and of no use to a model that is no longer wrapped."""


def parts_of(things: Mapping[str, Any]) -> list[Part]:
    """In the order of their restoring."""
    parts = [_part(name, thing) for name, thing in things.items()]
    buckets = [
        Buckets(f"_buckets_{part.name}", replicas.GradientOrder(part.wrapper))
        for part in parts
        if isinstance(part, Module) and part.wrapper
    ]
    return [*buckets, *parts]


def _part(name: str, thing: Any) -> Part:
    if name.startswith("_") or name == "ranks":
        raise StateError(f"the name {name!r} is kept for regroup's own use; choose another")
    if isinstance(thing, torch.nn.Module):
        return Module(name, thing)
    if isinstance(thing, torch.optim.Optimizer):
        return Optimizer(name, thing)
    if replicas.is_stateful_loader(thing):
        return StatefulLoader(name, thing)
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return Part(name, thing)
    if isinstance(thing, dict):
        return Dict(name, thing)
    loader = isinstance(thing, torch.utils.data.DataLoader)
    mend = "pass regroup.Batches(loader) instead" if loader else "put a plain value in a dict"
    raise StateError(
        f"{name} cannot be kept: a {type(thing).__qualname__} has no state_dict and"
        f" load_state_dict; {mend}"
    )


def _pairs(saved: Any, own: Any) -> Iterator[tuple[TensorInfo, Any]]:
    """Each saved tensor, and what stands in its place now."""
    if isinstance(saved, TensorInfo):
        yield saved, own
    elif isinstance(saved, dict) and isinstance(own, dict):
        for key in saved.keys() & own.keys():
            yield from _pairs(saved[key], own[key])
    elif isinstance(saved, list | tuple) and isinstance(own, list | tuple):
        for pair in zip(saved, own, strict=False):
            yield from _pairs(*pair)


def _fits(info: TensorInfo, own: Any) -> bool:
    form = (info.shape, f"torch.{info.dtype}")
    return isinstance(own, torch.Tensor) and form == (tuple(own.shape), str(own.dtype))


def _refill(own: Any, saved: Any, filled: set[int]) -> Any:
    """The saved value, in the script's own dicts and lists where it has them."""
    if id(own) in filled:
        return saved
    filled.add(id(own))
    if isinstance(own, dict) and isinstance(saved, dict):
        items = {key: _refill(own.get(key), value, filled) for key, value in saved.items()}
        own.clear()
        for key, value in items.items():
            own[key] = value
        return own
    if isinstance(own, list) and isinstance(saved, list):
        own[:] = [*map(_refill, own, saved, [filled] * len(own)), *saved[len(own) :]]
        return own
    return saved
