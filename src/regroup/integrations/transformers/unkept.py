"""Noticing what training changes and no snapshot holds, so that a resume can say so."""

import io
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from regroup.state.capture.layout import local
from regroup.state.data.checksum import checksum_of

_FEW = 8  # Of a container's items, or a module's parameters.
_SAMPLES = 64  # Of a tensor's elements.


class Unkept:
    """It looks at numbers, lengths and samples of tensors, and so may miss a change."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.names: set[str] = set()
        self._model = model
        self._first: dict[str, object] | None = None

    def look(self, values: Mapping[str, Any]) -> None:
        """The first look is what later ones are compared with."""
        now = {name: self._mark(value) for name, value in values.items() if name not in self.names}
        first = self._first = now if self._first is None else self._first
        self.names |= {name for name, mark in now.items() if mark != first.get(name)}
        iterators = (name for name, value in values.items() if isinstance(value, Iterator))
        self.names |= {name for name in iterators if not isinstance(values[name], io.IOBase)}

    def _mark(self, value: Any, depth: int = 2) -> object:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return ascii(value)
        if isinstance(value, torch.nn.Module):
            return checksum_of_some(few_parameters(value, self._model))
        if isinstance(value, torch.Tensor):
            return None if isinstance(value, torch.nn.Parameter) else checksum_of_some([value])
        if depth and isinstance(value, dict | list | set | deque):
            items = list(
                itertools.islice(value.values() if isinstance(value, dict) else value, _FEW)
            )
            return len(value), [self._mark(item, depth - 1) for item in items]
        return None


def few_parameters(module: torch.nn.Module, model: torch.nn.Module) -> list[torch.Tensor]:
    """Of those that `module` does not share with `model`."""
    shared = set(map(id, model.parameters()))
    own: list[torch.Tensor] = [each for each in module.parameters() if id(each) not in shared]
    return own[:: max(1, len(own) // _FEW)]


def checksum_of_some(tensors: Iterable[Any]) -> str:
    """Of some of each one's elements."""
    own = (local(each).data for each in tensors)
    dense = (each for each in own if type(each) is torch.Tensor and each.layout is torch.strided)
    flat = (each.flatten() for each in dense if not (each.is_meta or each.is_quantized))
    return checksum_of([each[:: len(each) // _SAMPLES + 1] for each in flat])
