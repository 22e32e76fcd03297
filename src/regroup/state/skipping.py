"""`on_nan="skip"`: going on past the data of steps that have diverged twice.

Only the script knows how a step takes its data. So those steps are run, with no snapshot, and what
they have done to the model is then undone. Loaders, schedules and counters stay where they are.
"""

import math
from typing import Any

import msgspec
import torch

from regroup.core.diagnosis.incident import Divergence
from regroup.core.drill.trail import TRAINER
from regroup.state.capture.layout import local
from regroup.state.capture.parts import Parts
from regroup.state.capture.placing import Snapshot
from regroup.state.capture.restore import copy_of, restore
from regroup.state.parts.kinds import Extras, Part
from regroup.state.parts.modules import Module
from regroup.state.parts.optimizers import Optimizer
from regroup.state.parts.shards import Shards
from regroup.state.ranks import rank_and_size

_UNDONE = (Module, Shards, Optimizer, Extras)


class Skipping:
    def __init__(self, parts: Parts, divergence: Divergence) -> None:
        self._parts = parts
        self._first, self._end = divergence.finite_step, divergence.step
        self._before: Snapshot | None = None

    @property
    def is_under_way(self) -> bool:
        return self._before is not None

    def at(self, step: int) -> None:
        """So many steps are done."""
        if step == self._first:
            self._before = copy_of(self._parts, step, *rank_and_size())
        elif step == self._end and self._before:
            self._undo(self._before)
            self._before = None

    def _undo(self, before: Snapshot) -> None:
        parts, encoded = self._parts, self._parts.encode()[0]
        theirs = [part for part in parts.all if part.name[0] != "_" and part.name != TRAINER]
        spoiled = [part for part in theirs if self._is_spoiled(part, encoded[part.name])]
        back = {part.name for part in parts.all if isinstance(part, _UNDONE)}
        back |= {part.name for part in spoiled}
        if any(part.in_place for part in spoiled):  # Containers may share objects.
            back |= {part.name for part in theirs if part.in_place}
        optimizers = [part for part in theirs if isinstance(part, Optimizer)]
        schedules = [list(map(dict, part.thing.param_groups)) for part in optimizers]
        settings = (value for groups in schedules for group in groups for value in group.values())
        tensors = [(x.detach(), x.detach().clone()) for x in settings if torch.is_tensor(x)]
        restore(parts, before, *rank_and_size(), only=back)
        for tensor, value in tensors:  # The restore has filled them in place.
            if not _has_nan(value):
                tensor.copy_(value)
        for part, groups in zip(optimizers, schedules, strict=True):
            for group, was in zip(part.thing.param_groups, groups, strict=False):
                group.update({k: v for k, v in was.items() if k != "params" and not _has_nan(v)})

    def _is_spoiled(self, part: Part, encoded: bytes) -> bool:
        if isinstance(part, _UNDONE):
            return False
        tensors = [local(tensor) for tensor, _ in self._parts.tensors_of(part)]
        return _has_nan(tensors) or _has_nan(msgspec.msgpack.decode(encoded))


def _has_nan(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_nan, value))
    if isinstance(value, torch.Tensor):
        return bool(value.isnan().any())
    return isinstance(value, float) and math.isnan(value)
