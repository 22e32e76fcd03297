"""Random generators of Python, numpy and torch: their states as plain data, and where they are."""

import array
import contextlib
import ctypes
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from regroup.state.capture import attributes

_MAX_OBJECTS = 5000
_MAX_ITEMS = 100  # Of a list or dict. A longer one is data.
_NUMPY = ("Generator", "RandomState")
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_NOT_THE_SCRIPTS = {"torch", "numpy", "regroup", *sys.stdlib_module_names} - {"__main__"}
_PLAIN = (str, bytes, int, float, torch.Tensor, types.ModuleType)


def kind_of(value: Any) -> str:
    """Empty if it is no generator."""
    if issubclass(type(value), torch.Generator):
        return "torch"
    if value is random or type(value) is random.Random:
        return "python"
    numpy = sys.modules.get("numpy.random")
    if numpy and value is numpy:
        return "RandomState"
    return next((name for name in _NUMPY if numpy and type(value) is getattr(numpy, name)), "")


def shared() -> dict[str, Any]:
    """Those that a draw uses when it names none."""
    found = {"python": random, "torch": torch.default_generator}
    return found | ({"numpy": numpy} if (numpy := sys.modules.get("numpy.random")) else {})


def get(generator: Any) -> Any:
    match kind_of(generator):
        case "torch":
            return to_bytes(generator.get_state())
        case "python":
            version, words, gauss = generator.getstate()
            return version, array.array("I", words).tobytes(), gauss
        case "RandomState":
            return generator.get_state(legacy=False)
    seeds = _seeds_of(generator)
    spawned = {"seeds": seeds.state} if seeds and seeds.n_children_spawned else {}
    return generator.bit_generator.state | spawned


def put(generator: Any, state: Any) -> None:
    match kind_of(generator):
        case "torch":
            generator.set_state(to_tensor(state))
        case "python":
            generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
        case "RandomState":
            generator.set_state(state)
        case _:
            generator.bit_generator.state = state
            seeds = _seeds_of(generator)
            if seeds and (seeds.n_children_spawned or "seeds" in state):
                # Its fields are read-only, and the script may hold it.
                seeds.__init__(**state.get("seeds", seeds.state | {"n_children_spawned": 0}))


def _seeds_of(generator: Any) -> Any:
    """What a numpy Generator's `spawn` goes by, which its state leaves out."""
    seeds = getattr(generator.bit_generator, "seed_seq", None)
    return seeds if hasattr(seeds, "n_children_spawned") else None


def new(kind: str, state: Any, device: str = "cpu") -> Any:
    if kind in _NUMPY:
        import numpy.random

        name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
        return getattr(numpy.random, kind)(getattr(numpy.random, name)())
    return torch.Generator(device) if kind == "torch" else random.Random()


def to_bytes(words: torch.Tensor) -> bytes:
    return ctypes.string_at(words.data_ptr(), words.numel())


def to_tensor(words: bytes | torch.Tensor) -> torch.Tensor:
    """Format 1 has a tensor."""
    if isinstance(words, torch.Tensor):
        return words
    return torch.frombuffer(bytearray(words), dtype=torch.uint8)


def reachable(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The generators that these objects can draw from, each by the way to it."""
    return {path: value for path, _, _, value in places(roots) if kind_of(value)}


def places(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each path with its holder, its key there and its value; nearest first.

    It follows attributes, short containers, closures, and the globals that code names. The ways of
    `_beyond` come last: they may lead into large libraries, and checkpoints know the other paths.
    """
    queue = deque((name, roots, name, value) for name, value in roots.items())
    last: deque[tuple[str, Any, Any, Any]] = deque()
    seen = {id(generator) for generator in shared().values()}
    while (queue or last) and len(seen) < _MAX_OBJECTS:
        path, _, _, value = place = (queue or last).popleft()
        if value is None:
            yield place
        elif id(value) not in seen and not issubclass(type(value), _PLAIN):
            seen.add(id(value))
            yield place
            with contextlib.suppress(Exception):  # Any object of any library may be met here.
                queue += [(f"{path}.{key}", at, key, at[key]) for at, key in _inside(value)]
                last += [(f"{path}.{way}", at, key, at[key]) for way, at, key in _beyond(value)]


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    holders: list[Any] = []
    if _is_closed(value):
        return
    if isinstance(value, dict | list | tuple):
        holders = [value] if len(value) <= _MAX_ITEMS else []
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        holders = [{name: cell.cell_contents for name, cell in cells}, value.__defaults__ or ()]
        named = (name for name in _names_in(value.__code__) if name in value.__globals__)
        yield from ((value.__globals__, name) for name in named)
    elif isinstance(value, types.MethodType):
        holders = [{"self": value.__self__, "function": value.__func__}]
    elif isinstance(value, functools.partial):
        holders = [{"function": value.func}, value.args, value.keywords]
    elif isinstance(value, type):
        holders = [dict(vars(value)), value.__bases__]
    else:
        holders = [getattr(value, "__dict__", {}), {"class": type(value)}]
        holders = [] if type(value).__module__.startswith("regroup.") else holders
    for holder in holders:
        keys = range(len(holder)) if isinstance(holder, list | tuple) else holder
        yield from ((holder, key) for key in list(keys) if isinstance(key, str | int))


def _beyond(value: Any) -> Iterator[tuple[str, Any, Any]]:
    """What a function names in other modules, and what no `__dict__` shows. Each with its way."""
    if _is_closed(value) or type(value).__module__.startswith("regroup."):
        return
    if isinstance(value, types.FunctionType):
        yield from _in_modules(value.__globals__, dict.fromkeys(_names_in(value.__code__)))
        held = value.__kwdefaults__ or {}
    elif isinstance(value, staticmethod | classmethod):
        held = {"function": value.__func__}
    elif isinstance(value, property):
        held = {"function": value.fget}
    else:
        held = attributes.in_slots(value)
    yield from ((name, held, name) for name in held)


def _in_modules(space: Mapping[str, Any], names: Collection[str]) -> Iterator[tuple[str, Any, Any]]:
    spaces, seen = [space], {id(space)}
    for space in spaces:
        modules = (space[name] for name in names if type(space.get(name)) is types.ModuleType)
        for module in modules:
            if id(own := vars(module)) not in seen and _may_be_the_scripts(module.__name__):
                seen.add(id(own))
                spaces.append(own)
                yield from ((f"{module.__name__}.{n}", own, n) for n in names if n in own)


def _is_closed(value: Any) -> bool:
    code = isinstance(value, type | types.FunctionType)
    return bool(kind_of(value)) or (code and not _may_be_the_scripts(value.__module__))


def _may_be_the_scripts(module: str) -> bool:
    return module.partition(".")[0] not in _NOT_THE_SCRIPTS


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
