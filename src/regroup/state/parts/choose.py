"""From the arguments of `State` to its parts."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from regroup.core.errors import StateError
from regroup.state.capture import tree
from regroup.state.data.batches import Batches
from regroup.state.parts import accelerators
from regroup.state.parts import engines as engine_parts
from regroup.state.parts.kinds import Absent, Buckets, Container, Extras, Part, StatefulLoader
from regroup.state.parts.modules import Module
from regroup.state.parts.optimizers import Optimizer, OtherOptimizer, Zero
from regroup.state.parts.shards import FullyShardedModule, Shards
from regroup.torch_compat import ddp, engines, flat_shards, loader_state


def parts_of(things: Mapping[str, Any]) -> list[Part]:
    """In the order of a restore. Modules come first, since others refer to their tensors."""
    for name in things:
        if name.startswith("_") or name == "ranks":
            raise StateError(f"the name {name!r} is kept for regroup's own use; choose another")
    modules = {name: x for name, x in things.items() if isinstance(x, torch.nn.Module)}
    bare = {name: ddp.unwrap(x)[0] for name, x in modules.items()}
    held = {name: engines.Engine(name, x) for name, x in bare.items() if engines.is_engine(x)}
    own: list[Part] = []
    for name, thing in modules.items():
        if name in held:
            with _keeping(name):
                own += map(_tried, engine_parts.parts_of(name, bare[name], held[name]))
        else:
            own.append(_part(name, thing, ()))
    models = [part for part in own if isinstance(part, Module | Shards)]
    rest = [
        # An engine's own optimizer or scheduler is kept with it.
        _part(name, None if any(engine.holds(x) for engine in held.values()) else x, models)
        for name, x in things.items()
        if name not in modules
    ]
    if taken := sorted({part.name for part in own} & (things.keys() - modules.keys())):
        raise StateError(f"the name {taken[0]!r} is kept for regroup's own use; choose another")
    for name, thing in things.items():
        if isinstance(thing, Batches) and accelerators.is_missing(thing.loader, rest):
            raise StateError(
                f"{name} has a loader that Accelerate has prepared, whose end moves the steps at"
                f" which gradients are used; {accelerators.MEND}"
            )
    parts: list[Part] = [
        Buckets(f"_buckets_{part.name}", ddp.GradientOrder(part.wrapper))
        for part in models
        if isinstance(part, Module) and part.wrapper
    ]
    for part in (*own, *sorted(rest, key=lambda part: not isinstance(part, Optimizer))):
        parts += [Extras(part), part] if isinstance(part, Module | Optimizer) else [part]
    return parts


def _part(name: str, thing: Any, modules: Sequence[Module | Shards]) -> Part:
    with _keeping(name):
        return _tried(_kind_of(name, thing, modules))


def _tried(part: Part) -> Part:
    with _keeping(part.name):
        part.state()
    return part


@contextlib.contextmanager
def _keeping(name: str) -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except Exception as error:
        raise StateError(f"{name} cannot be kept: its state_dict fails") from error


def _kind_of(name: str, thing: Any, modules: Sequence[Module | Shards]) -> Part:
    if thing is None:
        return Absent(name, thing)
    is_module = isinstance(thing, torch.nn.Module)
    if engines.is_inside_an_engine(thing) if is_module else engines.is_optimizer(thing):
        raise StateError(
            f"{name} cannot be kept apart from its DeepSpeed engine; give State the engine itself"
        )
    if is_module and flat_shards.has_fsdp1(thing):
        return FullyShardedModule(name, ddp.unwrap(thing)[0])
    if is_module:
        return Module(name, thing)
    if isinstance(thing, torch.optim.Optimizer):
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(thing).__mro__):
            return Zero(name, thing, modules)
        if "param_groups" not in thing.state_dict():
            return OtherOptimizer(name, thing)
        return Optimizer(name, thing, modules)
    if accelerators.is_accelerator(thing):
        return accelerators.Accelerator(name, thing)
    if loader_state.is_stateful_loader(thing):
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
