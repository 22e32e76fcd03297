"""The gradients that one step leaves for a later one, as when a script accumulates them."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from regroup.core.snapshot.manifest import TensorInfo
from regroup.state.parts.kinds import fits
from regroup.torch_compat import dtensors, tensor_counts

Parameters = Mapping[str, torch.Tensor]
Version = tuple[weakref.ref[torch.Tensor], list[int]] | None

_loops: list[None] = []  # One for each that is under way.
# For each optimizer that has stepped: its groups, one parameter, and that one's gradient then.
_stepped: dict[int, tuple[list[dict[str, Any]], Any, Version]] = {}


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Around a loop. Afterwards nothing here keeps a model alive."""
    _watch_optimizers()
    _loops.append(None)
    try:
        yield
    finally:
        _loops.pop()
        _stepped.clear()


def begin_step() -> None:
    _stepped.clear()


@functools.cache
def _watch_optimizers() -> None:
    def note(optimizer: Any, *_: object) -> None:
        if _loops and not torch.compiler.is_compiling():
            groups = optimizer.param_groups
            first = next((p for g in groups for p in g["params"] if p.grad is not None), None)
            version = None if first is None else _version_of(first.grad)
            _stepped[id(optimizer)] = groups, first, version

    register_optimizer_step_post_hook(note)


class Gradients:
    """Those that an optimizer has just used are not kept: the next step clears them."""

    def __init__(self, parameters: Parameters) -> None:
        self._old = {name: _version_of(parameter.grad) for name, parameter in parameters.items()}
        self._first: weakref.ref[torch.Tensor] | None = None

    def state(self, parameters: Parameters) -> dict[str, Any]:
        lists = (group["params"] for groups in _used_groups() for group in groups)
        used = set(map(id, chain.from_iterable(lists)))
        some = {} if used.issuperset(map(id, parameters.values())) else parameters
        unused = ((name, p.grad) for name, p in some.items() if id(p) not in used)
        kept = {
            name: g
            for name, g in unused
            if g is not None and not _is_unchanged(g, self._old.get(name))
        }
        present = ((name, p) for name, p in parameters.items() if p.grad is not None)
        first = next(present, None)
        zeroed = (
            [first[0], *(name for name, _ in present)] if first and self._is_zeroed(*first) else ()
        )
        return {"kept": kept, "zeroed": "\n".join(zeroed)}

    def targets(self, saved: Any, parameters: Parameters) -> Iterator[tuple[str, torch.Tensor]]:
        for name, info in saved.get("kept", {}).items():
            if isinstance(info, TensorInfo) and fits(info, parameters.get(name)):
                yield info.key, torch.empty_like(parameters[name]).detach()

    def load(self, state: Any, parameters: Parameters) -> None:
        """A parameter that has outlived a restart has the failed step's."""
        kept, zeroed = state.get("kept", {}), set(state.get("zeroed", "").split("\n"))
        for name, parameter in parameters.items():
            zeros = name in zeroed and name not in kept
            parameter.grad = torch.zeros_like(parameter).detach() if zeros else kept.get(name)
        self._old = {}

    def _is_zeroed(self, name: str, parameter: torch.Tensor) -> bool:
        """Rather than dropped, as far as this one shows. An optimizer then updates a parameter that
        a step has not used, while it would skip one with no gradient.
        """
        gradient, before = parameter.grad, self._first
        if gradient is None or gradient.is_sparse or _is_unchanged(gradient, self._old.get(name)):
            return False
        self._first = weakref.ref(gradient)
        return before is None or before() is gradient


def _used_groups() -> Iterator[list[dict[str, Any]]]:
    """The groups that have had no backward pass since their optimizer's step."""
    for groups, first, version in _stepped.values():
        now = None if first is None else first.grad
        dense = now is not None and not dtensors.is_sharded(now) and not now.is_sparse
        if first is not None and (
            now is None or _is_unchanged(now, version) or (dense and not now.any())
        ):
            yield groups


def _version_of(gradient: torch.Tensor | None) -> Version:
    """Not by its id, which the next gradient often gets."""
    return None if gradient is None else (weakref.ref(gradient), tensor_counts.versions([gradient]))


def _is_unchanged(gradient: torch.Tensor, version: Version) -> bool:
    return (
        version is not None
        and version[0]() is gradient
        and version[1] == tensor_counts.versions([gradient])
    )
