"""What State has to know of DDP: what it wraps, what it replicates, and its buckets."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from regroup.torch_compat import private
from regroup.torch_compat.dtensors import is_sharded


def unwrap(module: torch.nn.Module) -> tuple[torch.nn.Module, DistributedDataParallel | None]:
    """The module under torch.compile and DDP, whose names a checkpoint should have."""
    wrapper = None
    while True:
        if isinstance(module, DistributedDataParallel):
            wrapper, module = module, module.module
        elif type(module).__name__ == "OptimizedModule":
            module = module.get_submodule("_orig_mod")
        else:
            return module, wrapper


def replicated(wrapper: DistributedDataParallel) -> list[torch.nn.Parameter]:
    """The parameters that are sure to be equal on every rank. A hook may let them drift apart."""
    if private.lacks("ddp", wrapper) or wrapper._comm_hooks:
        return []
    if wrapper.process_group.size() != dist.get_world_size():
        return []
    ignored = wrapper.parameters_to_ignore
    return [
        p
        for name, p in wrapper.module.named_parameters()
        if name not in ignored and not is_sharded(p)
    ]


class GradientOrder:
    """DDP regroups its buckets by the order of its first backward, and on more than two ranks the
    buckets decide how sums are rounded. A new wrapper is given that order before it trains.
    """

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        self._parameters = [p for p in wrapper.module.parameters() if p.requires_grad]
        self._order: dict[int, None] = {}
        self._replayed = False
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._noting(index))
            for index, parameter in enumerate(self._parameters)
            if not is_sharded(parameter)
        ]

    def state_dict(self) -> list[int]:
        if self._order:
            self._stop_noting()
        return list(self._order)

    def load_state_dict(self, order: Sequence[int]) -> None:
        if not order:
            return
        self._stop_noting()
        self._order = dict.fromkeys(order)
        wrapper = self._wrapper
        if private.lacks("ddp", wrapper):
            return
        special = wrapper.find_unused_parameters or wrapper.static_graph or wrapper._comm_hooks
        whole = sorted(order) == list(range(len(self._parameters)))
        if special or not whole or wrapper._has_rebuilt_buckets or wrapper.process_group.size() < 3:
            return
        if self._replayed:
            return
        self._replayed = True
        gradients = [parameter.grad for parameter in self._parameters]
        with torch.enable_grad():  # A backward of zeros. Autograd runs the latest term first.
            wrapper.reducer.prepare_for_forward()
            terms = [
                self._parameters[index].flatten()[:0].sum().float() for index in reversed(order)
            ]
            wrapper.reducer.prepare_for_backward([])
            torch.stack(terms).sum().backward()
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _noting(self, index: int) -> Any:
        order = self._order
        return lambda _: order.setdefault(index)

    def _stop_noting(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
