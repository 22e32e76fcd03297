"""From the flat shards that FSDP1 or ZeRO-3 left on each rank to the module's `state_dict`."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
import torch

from regroup.core.errors import StateError
from regroup.state.parts.shards import LAYOUT, Layout


def is_flat(state: Any) -> bool:
    return isinstance(state, dict) and isinstance(state.get(LAYOUT), bytes)


def state_dict_of(states: Iterable[Any], name: str) -> dict[str, Any]:
    """`states` are the ranks'. What is not sharded is the first one's."""
    shards: dict[str, dict[int, Any]] = {}
    layout: Layout = {}
    rest: dict[str, Any] = {}
    for state in states:
        its = msgspec.msgpack.decode(state[LAYOUT], type=Layout)
        if not layout:
            layout, rest = its, state["buffers"] | state["extra"]
        if _outline(its) != _outline(layout):
            raise StateError(f"the ranks have different layers in {name}")
        for key, (number, _, _) in its.items():
            shard = state["shards"][key]
            if not isinstance(shard, torch.Tensor):
                raise StateError(
                    f'{key} in {name} was left out by frozen="omit", so its shards cannot be put'
                    " together; resume the job, and have it save the model"
                )
            # As under HYBRID_SHARD. Tensor parallelism would give shards that differ.
            first = shards.setdefault(key, {}).setdefault(number, shard)
            if not torch.equal(*(t.view(-1).view(torch.uint8) for t in (first, shard))):
                raise StateError(f"ranks that should have the same shard of {key} in {name} differ")
    whole: dict[str, Any] = {}
    for key, (_, count, members) in layout.items():
        each = shards.pop(key)
        flat = torch.cat([each[number].view(-1) for number in range(count)])
        for names, offset, shape in members:
            weight = flat[offset : offset + math.prod(shape)].view(shape).clone()
            whole |= dict.fromkeys(names, weight)
    return whole | {key: value for key, value in rest.items() if value is not None}


def _outline(layout: Layout) -> dict[str, object]:
    return {key: place[1:] for key, place in layout.items()}
