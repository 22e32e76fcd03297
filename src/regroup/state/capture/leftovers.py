"""Memory of a failed attempt's optimizers, for a restore in the same process to fill again.

New memory would do, but on a CPU its page faults are most of a restore's time.
"""

import sys
import weakref
from collections import defaultdict

import torch

from regroup.torch_compat import tensor_counts
from regroup.torch_compat.notes import notes

_optimizers: "weakref.WeakValueDictionary[int, torch.optim.Optimizer]" = (
    weakref.WeakValueDictionary()
)
_tensors: defaultdict[tuple[tuple[int, ...], torch.dtype], list[torch.Tensor]] = defaultdict(list)


def watch(optimizer: torch.optim.Optimizer) -> None:
    _optimizers[id(optimizer)] = optimizer
    notes.on_restarting = _keep


def _keep() -> None:
    drop()
    for optimizer in list(_optimizers.values()):
        states = (values for values in optimizer.state.values() if isinstance(values, dict))
        for value in (value for values in states for value in values.values()):
            if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
                _tensors[tuple(value.shape), value.dtype].append(value)


def take(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
    """One that nothing else has, if there is any."""
    alike, unshared = _tensors.get((shape, dtype)), object()
    while alike:
        tensor = alike.pop()
        if sys.getrefcount(tensor) == sys.getrefcount(unshared) and tensor_counts.owns_memory(
            tensor
        ):
            return tensor
    return None


def drop() -> None:
    _tensors.clear()
