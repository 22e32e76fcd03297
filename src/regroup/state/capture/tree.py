"""A part's state as plain data, with its tensors taken out. `rebuild` reads it back.

Every list in the result begins with a tag. An object that can change is written once, and later
places refer to it. One that was in the state when the loop began is marked with the place that it
had then, since the script may hold it: a restore refills that object, and replaces any other.
"""

import argparse
import dataclasses
import enum
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import msgspec
import torch

from regroup.core.errors import StateError
from regroup.state.capture import attributes, classes, leaves
from regroup.state.parts import generators
from regroup.torch_compat import sparse

Path = tuple[Any, ...]
Origins = dict[int, tuple[str, Any]]  # By id: the place that an object began at, and the object.

MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str, deque, Counter)}
IMMUTABLE: dict[str, Any] = {kind.__name__: kind for kind in (tuple, frozenset, torch.Size)}
NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
MAX_DEPTH = 64
_PLAIN = frozenset({type(None), bool, float, bytes})
_DENSE = frozenset({torch.Tensor, torch.nn.Parameter})
_TAGS = {kind: tag for tag, kind in (MAPPINGS | IMMUTABLE).items()}
_CONTAINERS = (dict, list, set, deque, bytearray, torch.Tensor)
_STRIDED = torch.strided


def key_of(path: Path) -> str:
    return ".".join(map(str, path)).encode(errors="backslashreplace").decode()


def label_of(path: Path) -> str:
    return ascii(path)


def is_config(value: Any) -> bool:
    module = sys.modules.get("omegaconf")
    return module is not None and isinstance(value, module.DictConfig | module.ListConfig)


def has_fields(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, NAMESPACES)


def fields_of(value: Any) -> dict[str, Any]:
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    slots = {f.name: getattr(value, f.name) for f in declared if hasattr(value, f.name)}
    return slots | getattr(value, "__dict__", {})


def can_be_refilled(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _CONTAINERS) or kind.__name__ == "ndarray":
        return True
    return is_config(value) or bool(generators.kind_of(value)) or has_fields(kind)


def is_data(value: Any) -> bool:
    return Encoder().can_keep(value, ())


def encode(state: Any, path: Path = ()) -> tuple[bytes, list[torch.Tensor]]:
    """With its tensors, in the order of the numbers that stand for them."""
    encoder = Encoder()
    encoded = encoder.encode(state, path)
    return encoded, [tensor for tensor, _ in encoder.found]


@dataclasses.dataclass(eq=False)
class Cached:
    """Stands for dicts that hold only tensors, so that their encoding can be used again. Its owner
    makes a new one when their keys change, and gives it their `tensors`, in order, before each use.
    """

    value: Callable[[], Any]
    tensors: Sequence[torch.Tensor] = ()
    start: tuple[int, int] | None = None  # The numbers of its first tensor and its first dict.
    node: Any = None
    paths: Sequence[Path] = ()
    dicts: int = 0


class Encoder:
    """For one snapshot. Parts that it encodes in turn may share objects."""

    def __init__(
        self,
        found: list[tuple[torch.Tensor, Path]] | None = None,
        origins: Origins | None = None,
        modules: Collection[str] | None = None,
    ) -> None:
        """With `origins` of None, it collects them. `modules` are those that a restore has."""
        self.met: Origins = {}
        self.found: list[tuple[torch.Tensor, Path]] = [] if found is None else found
        self._origins = origins
        self._modules = modules
        self._numbers: dict[int, int] = {}
        self._alive: list[Any] = []  # Or a later object could have the id of an earlier one.
        self._in_place = False

    def encode(self, state: Any, path: Path, in_place: bool = False) -> bytes:
        self._in_place = in_place
        return msgspec.msgpack.encode(self._pack(state, path))

    def _pack(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if (
            kind in _PLAIN
            or (kind is int and -(2**63) <= value < 2**64)
            or (kind is str and (value.isascii() or _is_unicode(value)))
        ):
            return value
        if kind is Cached:
            return self._cached(value, path)
        if len(path) > MAX_DEPTH:
            raise StateError(f"{key_of(path[:4])} cannot be kept: it nests too deep")
        if kind not in _TAGS and not can_be_refilled(value):
            return self._immutable(value, path)
        if kind in (tuple, frozenset, torch.Size):
            return [_TAGS[kind], *self._items(value, path)]
        is_tensor = kind is not dict and isinstance(value, torch.Tensor)
        if not is_tensor:
            if id(value) in self._numbers:
                return ["same", self._numbers[id(value)]]
            self._numbers[id(value)] = len(self._numbers)
            self._alive.append(value)
        origin = self._origin(value, path) if self._in_place else None
        node = self._tensor(value, path) if is_tensor else self._mutable(value, path, bool(origin))
        return ["began at", origin, node] if origin else node

    def _cached(self, cached: Cached, path: Path) -> Any:
        tensors, dicts = start = len(self.found), len(self._numbers)
        if cached.start == start:
            self.found += zip(cached.tensors, cached.paths, strict=True)
            cached.tensors = ()  # It keeps none alive.
            self._numbers |= {-1 - number: number for number in range(dicts, dicts + cached.dicts)}
            return cached.node
        node = self._pack(cached.value(), path)
        if [id(tensor) for tensor, _ in self.found[tensors:]] == list(map(id, cached.tensors)):
            cached.start, cached.node = start, msgspec.Raw(msgspec.msgpack.encode(node))
            cached.paths = [its_path for _, its_path in self.found[tensors:]]
            cached.dicts = len(self._numbers) - dicts
        cached.tensors = ()
        return node

    def _origin(self, value: Any, path: Path) -> str | None:
        if self._origins is None:
            return self.met.setdefault(id(value), (label_of(path), value))[0]
        if found := self._origins.get(id(value)):
            self.met[id(value)] = found
        return found and found[0]

    def _items(self, values: Any, path: Path) -> list[Any]:
        kinds = set(map(type, values))
        if kinds <= _PLAIN or (kinds == {int} and min(values) >= 0 and max(values) < 2**64):
            return list(values)
        return [self._pack(item, (*path, at)) for at, item in enumerate(values)]

    def _pairs(self, mapping: Any, path: Path) -> list[Any]:
        """Most of a snapshot's Python is spent here, so the usual cases make no further call."""
        items, pack, found = list[Any](), self._pack, self.found
        dense, numbers = () if self._in_place else _DENSE, self._numbers
        for key, item in mapping.items():
            kind = type(item)
            plain = key.isascii() if type(key) is str else type(key) is int and 0 <= key < 2**64
            items.append(key if plain else pack(key, (*path, "key")))
            if kind in dense and item.layout is _STRIDED and not item.is_quantized:
                items.append(("tensor", len(found)))
                found.append((item, (*path, key)))
            elif kind is dict and dense and id(item) not in numbers and len(path) < MAX_DEPTH:
                numbers[id(item)] = len(numbers)
                self._alive.append(item)
                items.append(["dict", *self._pairs(item, (*path, key))])
            else:
                items.append(item if kind in _PLAIN else pack(item, (*path, key)))
        return items

    def _tensor(self, value: torch.Tensor, path: Path) -> Any:
        if torch.nn.parameter.is_lazy(value):
            return ["lazy"]
        if value.layout is _STRIDED and not value.is_quantized and not value.is_nested:
            self.found.append((value, path))
            return ["tensor", len(self.found) - 1]
        taken = sparse.take_apart(value)
        return ["sparse", *self._pairs(taken, path)] if taken else self._refuse(value, path)

    def _immutable(self, value: Any, path: Path) -> Any:
        if isinstance(value, enum.Enum):
            key = value.value if isinstance(value, enum.Flag) else value.name
            return ["enum", self._class_of(value, path), key]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", self._class_of(value, path), *self._items(value, path)]
        return leaves.pack(value) or self._refuse(value, path)

    def _mutable(self, value: Any, path: Path, original: bool) -> Any:
        kind = type(value)
        if kind in _TAGS:
            return [_TAGS[kind], *self._pairs(value, path)]
        if kind in (list, set):
            return [kind.__name__, *self._items(value, path)]
        if kind.__name__ == "ndarray" and (parts := leaves.of_array(value)):
            return ["ndarray", *parts]
        if kind is deque:
            return ["deque", value.maxlen, *self._items(value, path)]
        if kind is bytearray:
            return ["bytearray", bytes(value)]
        if isinstance(value, defaultdict):
            name = getattr(value.default_factory, "__name__", "None")
            if not original and FACTORIES.get(name) is not value.default_factory:
                raise StateError(
                    f"{key_of(path)} cannot be kept: it was made after the loop began, and its"
                    " default_factory is no builtin type"
                )
            node = [f"defaultdict of {name}", *self._pairs(value, path)]
            return node if kind is defaultdict else self._with_attributes(node, value, path)
        if isinstance(value, dict):
            aliased = getattr(value, "__dict__", None) is value
            node = ["mapping", self._class_of(value, path), aliased, *self._pairs(value, path)]
            return self._with_attributes(node, value, path)
        if is_config(value):
            return ["config", self._pack(plain_config(value), path)]
        if name := generators.kind_of(value):
            device = str(getattr(value, "device", "cpu"))
            return ["generator", name, device, self._pack(generators.get(value), path)]
        if has_fields(kind):
            return ["object", self._class_of(value, path), *self._pairs(fields_of(value), path)]
        self._refuse(value, path)

    def _with_attributes(self, node: Any, mapping: dict[Any, Any], path: Path) -> Any:
        """Those that a subclass of dict has beside its items, as far as they are data. Before them
        come the names of the others, and of those that are also its items. That it has none is
        written too: a restore removes those that have come since.
        """
        path, own = (*path, "__dict__"), attributes.of(mapping)
        kept = {name: value for name, value in own.items() if self.can_keep(value, path)}
        others = tuple(name for name in own if name not in kept)
        items = tuple(name for name in kept if dict.get(mapping, name, own) is kept[name])
        return [
            "with attributes",
            node,
            self._pack((others, items), path),
            *self._pairs(kept, path),
        ]

    def can_keep(self, value: Any, path: Path) -> bool:
        if id(value) in self._numbers:
            return True
        trial = _Trial(origins=self._origins, modules=self._modules)
        try:
            trial.encode(value, path, self._in_place)
        except StateError:
            return False
        return True

    def _class_of(self, value: Any, path: Path) -> str:
        kind = type(value)
        if self._modules is not None and kind.__module__ not in self._modules:
            raise StateError(
                f"{key_of(path)} cannot be kept: it is a {kind.__qualname__}, and a restore would"
                f" not know that; import {kind.__module__} before the loop"
            )
        return classes.name_of(kind)

    def _refuse(self, value: Any, path: Path) -> NoReturn:
        raise StateError(
            f"{key_of(path)} cannot be kept: it is a {type(value).__qualname__}; keep its contents"
            " as tensors, numbers, strings, containers or a dataclass"
        )


class _Trial(Encoder):
    """Finds out whether an attribute can be kept. Those inside it, which may lead back, wait."""

    def can_keep(self, value: Any, path: Path) -> bool:
        return False


def _is_unicode(text: str) -> bool:
    """A file's name can hold half of a surrogate pair, which UTF-8 cannot."""
    return len(text.encode(errors="ignore").decode()) == len(text)


def plain_config(config: Any) -> Any:
    """Its values as they are now: what a `${...}` refers to may not be in the state."""
    omegaconf = sys.modules["omegaconf"]
    try:
        return omegaconf.OmegaConf.to_container(config, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:
        return omegaconf.OmegaConf.to_container(config)
