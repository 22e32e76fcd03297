"""What a subclass of the Trainer keeps in its own attributes, such as TRL's running metrics."""

import dis
import functools
from collections import defaultdict, deque
from types import CodeType
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from regroup.core.errors import StateError
from regroup.integrations.transformers.unkept import checksum_of_some, few_parameters
from regroup.state.capture import tree
from regroup.state.ranks import say
from regroup.torch_compat import tensor_counts

_MAX_BYTES = 1 << 20  # What is larger as training begins is taken for data, which does not change.
_MAX_ITEMS = 10_000
_TRAINING = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
# Of TRL. It says which weights vLLM has, and a restart gives vLLM the first ones.
_OF_PROCESS = ("_last_loaded_step",)


class Subclass:
    """Plain data is kept once training has changed it, so that the script's settings stay its own.

    So are other optimizers, their schedulers and modules whose weights change.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        own = self._attributes().items()
        self._first = {name: _mark(_without_factories(value)) for name, value in own}
        self._containers = {name for name, value in own if isinstance(value, dict)}
        # Alive, so that no later tensor has the id of one.
        self._alive = [mark[2] for mark in self._first.values() if mark]
        self._changed: set[str] = set()
        self._said: set[str] = set()
        self._holders = _holders(trainer, self._attributes())
        # A shard's values change as it is gathered.
        sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        watched = {
            name: few_parameters(each, trainer.model)
            for name, each in self._attributes().items()
            if isinstance(each, torch.nn.Module) and not (sharded or name in self._holders)
        }
        self._still = {name: (few, checksum_of_some(few)) for name, few in watched.items()}

    def state_dict(self) -> dict[str, Any]:
        for name, (few, checksum) in list(self._still.items()):
            if checksum_of_some(few) != checksum:  # As a teacher's that follows the model.
                self._hold(name)
        values = {}
        for name, value in self._attributes().items():
            first = self._first.get(name, ())
            if first is None:
                continue
            is_new = name not in self._containers
            mark = _mark(value if is_new else _without_factories(value), limited=False)
            if mark is None and tree.can_be_refilled(value) and name not in self._said:
                self._said.add(name)
                kind = type(self._trainer).__name__
                say(f"{kind}.{name} is no plain data, so a restart does not bring it back")
            if mark and (name in self._changed or mark[:2] != first[:2]):
                self._changed.add(name)
                values[name] = value if is_new else _without_factories(value)
        return {"values": values, "holders": {n: x.state_dict() for n, x in self._holders.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = vars(self._trainer)
        for name, value in state["values"].items():
            own[name] = _refilled(own.get(name), value)
        self._changed = set(state["values"])
        for name in self._still.keys() & state["holders"].keys():
            self._hold(name)
        for name, holder in self._holders.items():
            if name in state["holders"]:
                holder.load_state_dict(state["holders"][name])

    def unkept_attributes(self, parts: set[int]) -> dict[str, Any]:
        """An object, such as a controller of a coefficient, stands here as its attributes."""
        found = {}
        for name, value in self._attributes().items():
            is_kept = name in self._changed or id(value) in parts
            if is_kept or isinstance(value, (torch.nn.Module, *_TRAINING)):
                continue
            label = f"{type(self._trainer).__name__}.{name}"
            found[label] = value
            if not (callable(value) or isinstance(value, TrainerCallback | Trainer)):
                inner = getattr(value, "__dict__", {}).items()
                found |= {
                    f"{label}.{key}": each for key, each in inner if type(each) in (int, float)
                }
        return found

    def _hold(self, name: str) -> None:
        del self._still[name]
        self._holders[name] = vars(self._trainer)[name]

    def _attributes(self) -> dict[str, Any]:
        own = vars(self._trainer).items()
        return {
            name: value
            for name, value in own
            if not _is_of_trainer(name) and name not in _OF_PROCESS
        }


def _mark(value: Any, limited: bool = True) -> tuple[bytes, object, object] | None:
    """Its first two items change when the value does. None for what is no plain data."""
    if limited and isinstance(value, list | tuple | dict | set) and len(value) > _MAX_ITEMS:
        return None
    try:
        encoded, tensors = tree.encode(value)
    except StateError:
        return None
    is_weight = any(isinstance(tensor, torch.nn.Parameter) for tensor in tensors)
    if is_weight or (limited and len(encoded) > _MAX_BYTES):
        return None
    # A write through `.data` leaves no trace, so a small tensor counts as changed.
    small = any(tensor.nbytes <= _MAX_BYTES for tensor in tensors)
    counted = [each for each in tensors if not each.is_inference()]
    versions = list(map(id, tensors)), tensor_counts.versions(counted)
    return encoded, object() if small else versions, tensors


def _has_own_factory(value: Any) -> bool:
    builtin = (None, *tree.FACTORIES.values())
    return isinstance(value, defaultdict) and value.default_factory not in builtin


def _without_factories(value: Any, depth: int = 3) -> Any:
    """The lambda of a defaultdict cannot be kept, but the restarted script has made it again."""
    is_mapping = type(value) is dict or _has_own_factory(value)
    if not (depth and is_mapping) or len(value) > _MAX_ITEMS:
        return value
    return {key: _without_factories(each, depth - 1) for key, each in value.items()}


def _refilled(own: Any, value: Any) -> Any:
    """A callback may hold the same container."""
    if type(value) is dict and (type(own) is dict or _has_own_factory(own)):
        has = _has_own_factory(own)
        inner = (key for key in value if type(value[key]) is dict and (has or key in own))
        items = value | {key: _refilled(own[key], value[key]) for key in inner}
        own.clear()
        own.update(items)
        return own
    if type(own) is not type(value) or not isinstance(own, dict | list | set | deque):
        return value
    if own is not value:
        own.clear()
        own.update(value) if isinstance(own, dict | set) else own.extend(value)
    return own


def _holders(trainer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    main = (trainer.optimizer, getattr(trainer.optimizer, "optimizer", None), trainer.lr_scheduler)
    training = {
        name: each
        for name, each in attributes.items()
        if isinstance(each, _TRAINING) and all(each is not other for other in main)
    }
    groups = (group for each in training.values() for group in getattr(each, "param_groups", ()))
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    trained -= set(map(id, trainer.model.parameters()))
    moving = {"ref_model"} if getattr(trainer.args, "sync_ref_model", False) else set()
    modules = {
        name: each
        for name, each in attributes.items()
        if isinstance(each, torch.nn.Module)
        and (name in moving or not trained.isdisjoint(map(id, each.parameters())))
    }
    return modules | training


@functools.cache
def _is_of_trainer(name: str) -> bool:
    """Whether the Trainer itself has a method of that name, or sets it."""
    methods = (getattr(each, "__wrapped__", each) for each in vars(Trainer).values())
    codes = (each.__code__ for each in methods if hasattr(each, "__code__"))
    return hasattr(Trainer, name) or any(name in _set_by(c) for c in codes if name in c.co_names)


@functools.cache
def _set_by(code: CodeType) -> frozenset[str]:
    stores = (one for one in dis.get_instructions(code) if one.opname == "STORE_ATTR")
    return frozenset(one.argval for one in stores)
