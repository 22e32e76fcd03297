"""From the arguments of `State` to its parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from regroup.core.errors import StateError
from regroup.state.capture import tree
from regroup.state.parts.kinds import Absent, Buckets, Container, Extras, Part, StatefulLoader
from regroup.state.parts.modules import Module
from regroup.state.parts.optimizers import Optimizer, Zero
from regroup.torch_compat import replicas


def parts_of(things: Mapping[str, Any]) -> list[Part]:
    """In the order of a restore. Modules come first, since others refer to their tensors."""
    for name in things:
        if name.startswith("_") or name == "ranks":
            raise StateError(f"the name {name!r} is kept for regroup's own use; choose another")
    modules = [_part(name, x, ()) for name, x in things.items() if isinstance(x, torch.nn.Module)]
    models = [part for part in modules if isinstance(part, Module)]
    rest = [_part(n, x, models) for n, x in things.items() if not isinstance(x, torch.nn.Module)]
    parts: list[Part] = [
        Buckets(f"_buckets_{part.name}", replicas.GradientOrder(part.wrapper))
        for part in models
        if part.wrapper
    ]
    for part in (*models, *sorted(rest, key=lambda part: not isinstance(part, Optimizer))):
        parts += [Extras(part), part] if isinstance(part, Module | Optimizer) else [part]
    return parts


def _part(name: str, thing: Any, modules: Sequence[Module]) -> Part:
    try:
        part = _kind_of(name, thing, modules)
        part.state()
    except StateError:
        raise
    except Exception as error:
        raise StateError(f"{name} cannot be kept: its state_dict fails") from error
    return part


def _kind_of(name: str, thing: Any, modules: Sequence[Module]) -> Part:
    if thing is None:
        return Absent(name, thing)
    if isinstance(thing, torch.nn.Module):
        return Module(name, thing)
    if isinstance(thing, torch.optim.Optimizer):
        zero = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(thing).__mro__)
        return (Zero if zero else Optimizer)(name, thing, modules)
    if replicas.is_stateful_loader(thing):
        return StatefulLoader(name, thing)
    if not tree.is_config(thing) and all(
        hasattr(thing, x) for x in ("state_dict", "load_state_dict")
    ):
        return Part(name, thing)
    if tree.can_be_refilled(thing):
        return Container(name, thing)
    loader = isinstance(thing, torch.utils.data.DataLoader)
    advice = "pass regroup.Batches(loader) instead" if loader else "put a plain value in a dict"
    raise StateError(
        f"{name} cannot be kept: a {type(thing).__qualname__} has no state_dict and"
        f" load_state_dict; {advice}"
    )
