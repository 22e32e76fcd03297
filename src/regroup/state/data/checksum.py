"""A checksum of a batch, to tell whether a loader gives the same one again."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

_PLAIN = (str, bytes, int, float, type(None))


def checksum_of(batch: Any, most: int | None = None) -> str:
    """Of its tensors, arrays, numbers and text. Objects of other kinds do not count.

    With `most`, only so many evenly spaced elements of each tensor or array are read.
    """
    digest = xxhash.xxh3_64()
    for piece in _pieces(batch, most):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, most: int | None) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not (value.is_nested or value.is_quantized):
            some = _thinned(value.detach(), most)
            copy = bytearray(some.nbytes)
            if copy:
                torch.frombuffer(copy, dtype=value.dtype).copy_(some)
            yield bytes(copy)
    elif isinstance(value, _PLAIN):
        yield ascii(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _pieces(item, most)
    elif type(value).__module__ == "numpy" and not value.dtype.hasobject:
        yield (_thinned(value, most) if most else value).tobytes()


def _thinned(array: Any, most: int | None) -> Any:
    flat = array.reshape(-1)
    return flat[:: len(flat) // most + 1] if most else flat
