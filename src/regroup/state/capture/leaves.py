"""Immutable values that hold no tensor, as tagged lists of plain data."""

import datetime
import decimal
import enum
import fractions
import pathlib
from collections.abc import Callable
from typing import Any

import torch

from regroup.core.errors import StateError

_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_TIMES = (datetime.datetime, datetime.date, datetime.time)
# By class: how it becomes arguments. Its tag is its name.
_PACK: dict[type, Callable[[Any], list[Any]]] = {
    int: lambda value: [hex(value)],
    str: lambda value: [value.encode(errors="surrogatepass")],
    complex: lambda value: [value.real, value.imag],
    range: lambda value: [hex(value.start), hex(value.stop), hex(value.step)],
    torch.dtype: lambda value: [name_of(value)],
    torch.device: lambda value: [str(value)],
    datetime.timedelta: lambda value: [value.days, value.seconds, value.microseconds],
    decimal.Decimal: lambda value: [str(value)],
    fractions.Fraction: lambda value: [str(value)],
    **dict.fromkeys(_PATHS, lambda value: [str(value).encode(errors="surrogatepass")]),
    **dict.fromkeys(_TIMES, lambda value: [value.isoformat()]),
}
UNPACK: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "str": lambda raw: raw.decode(errors="surrogatepass"),
    "complex": complex,
    "range": lambda *numbers: range(*(int(number, 16) for number in numbers)),
    "dtype": lambda name: dtype_named(name),
    "device": torch.device,
    "timedelta": datetime.timedelta,
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
    "number": lambda *parts: to_array(*parts)[()],
    **{
        kind.__name__: lambda raw, kind=kind: kind(raw.decode(errors="surrogatepass"))
        for kind in _PATHS
    },
    **{kind.__name__: kind.fromisoformat for kind in _TIMES},
}


def pack(value: Any) -> list[Any] | None:
    """None if it is not such a value."""
    kind = type(value)
    if kind in _PACK:
        return [kind.__name__, *_PACK[kind](value)]
    scalar = kind.__module__ == "numpy" and kind.__name__ != "ndarray"
    return ["number", *parts] if scalar and (parts := of_array(value)) else None


def of_array(value: Any) -> list[Any] | None:
    """None for an array of objects or of records."""
    if not hasattr(value, "dtype") or value.dtype.kind not in "biufcSUmM":
        return None
    return [value.dtype.str, list(value.shape), value.tobytes()]


def to_array(dtype: str, shape: list[int], raw: bytes) -> Any:
    import numpy

    if not numpy.dtype(dtype).itemsize:  # That of an empty string.
        return numpy.zeros((), dtype)
    return numpy.frombuffer(raw, dtype).reshape(shape).copy()


def member(kind: Any, key: str | int) -> Any:
    """Of an enum. Flags go by number, since a union of them has no name."""
    return kind(key) if issubclass(kind, enum.Flag) else kind[key]


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise StateError(f"this torch has no dtype {name!r}; use the torch that wrote the state")
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
