"""A part's state as plain data, with its tensors taken out. Reading it back runs no code."""

import functools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from regroup.core.errors import StateError

Path = tuple[Any, ...]

_PLAIN = frozenset({type(None), bool, float, str, bytes})
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)
}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _SEQUENCES).items()}
_MAPPINGS |= {
    f"defaultdict of {kind.__name__}": functools.partial(defaultdict, kind)
    for kind in (int, float, list, dict, set)
}
_MAX_DEPTH = 64


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def encode(state: Any, path: Path, number: Callable[[torch.Tensor, Path], int]) -> bytes:
    """`number` takes each tensor and returns what stands for it."""
    return msgspec.msgpack.encode(_lower(state, path, number))


def decode(encoded: bytes, tensor: Callable[[int], Any]) -> Any:
    return _raise(msgspec.msgpack.decode(encoded), tensor)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise StateError(f"this torch has no dtype {name!r}; use the torch that wrote the state")
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _lower(value: Any, path: Path, number: Callable[[torch.Tensor, Path], int]) -> Any:
    """Every list in the result begins with a tag."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**64 else ["int", hex(value)]
    if isinstance(value, torch.Tensor):
        return ["tensor", number(value, path)]
    if len(path) > _MAX_DEPTH:
        raise StateError(f"{key_of(path[:4])} cannot be kept: it holds itself, or nests too deep")
    if isinstance(value, dict):
        items = [_TAGS.get(kind) or _tag_of_other_dict(value, path)]
        for key, item in value.items():
            items += _lower(key, path, number), _lower(item, (*path, key), number)
        return items
    if kind in _TAGS:
        return [_TAGS[kind], *(_lower(item, (*path, at), number) for at, item in enumerate(value))]
    if isinstance(value, torch.dtype):
        return ["dtype", name_of(value)]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if kind.__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "biufcSU":
        tag = "ndarray" if kind.__name__ == "ndarray" else "number"
        return [tag, value.dtype.str, list(value.shape), value.tobytes()]
    raise StateError(
        f"{key_of(path)} cannot be kept: it is a {kind.__qualname__}, and state may hold only"
        " tensors, numpy arrays, numbers, strings, bytes, None, and containers of those"
    )


def _tag_of_other_dict(value: dict[Any, Any], path: Path) -> str:
    """A part itself is refilled, and so keeps its class whatever that is."""
    factory = getattr(value, "default_factory", None)
    tag = f"defaultdict of {getattr(factory, '__name__', '')}"
    if factory and tag not in _MAPPINGS and len(path) > 1:
        raise StateError(f"{key_of(path)} cannot be kept: its default_factory is no builtin type")
    return tag if tag in _MAPPINGS else "dict"


def _raise(value: Any, tensor: Callable[[int], Any]) -> Any:
    if not isinstance(value, list):
        return value
    tag, *rest = value
    if tag == "tensor":
        return tensor(rest[0])
    if tag in _MAPPINGS:
        items = [_raise(item, tensor) for item in rest]
        return _MAPPINGS[tag](dict(zip(items[::2], items[1::2], strict=True)))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([_raise(item, tensor) for item in rest])
    if tag in ("ndarray", "number"):
        import numpy

        array = numpy.frombuffer(rest[2], rest[0]).reshape(rest[1]).copy()
        return array if tag == "ndarray" else array[()]
    if tag == "int":
        return int(rest[0], 16)
    return dtype_named(rest[0]) if tag == "dtype" else torch.device(rest[0])
