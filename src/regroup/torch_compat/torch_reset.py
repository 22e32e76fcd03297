"""Making torch forget a failed attempt, in a process that goes on."""

import contextlib
import gc
import itertools
import operator
import sys
from typing import Any

import torch

from regroup.torch_compat import cuda, private
from regroup.torch_compat.threads import Call

_HAS_CACHE_IN_CPP = torch.__version__ >= "2.10"
_TENSOR = "torch.distributed.tensor"
# A DeviceMesh equals any other of its shape and finds its groups by name, so a cache that holds an
# old one would hand it to the new attempt. Each entry: a module, and what to call in it.
CACHES = (
    (
        f"{_TENSOR}._api",
        "DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear",
    ),
    ("torch", "_C._clear_DTensor_sharding_propagator_cache"),
    (f"{_TENSOR}._redistribute", "_gen_transform_infos.cache_clear"),
    (f"{_TENSOR}._redistribute", "clear_redistribute_planner_cache"),
    (f"{_TENSOR}._collective_utils", "MeshTopoInfo.build_from_mesh.cache_clear"),
    ("torch.distributed.device_mesh", "_mesh_resources.mesh_stack.clear"),
    ("torch.distributed._symmetric_memory", "_group_name_to_store.clear"),
    ("torch.distributed._symmetric_memory", "_group_name_to_workspace_tensor.clear"),
)


def can_clear_caches() -> bool:
    return not _HAS_CACHE_IN_CPP or not private.lacks("caches")


def end_loaders() -> None:
    """Kill the workers of the attempt's DataLoaders, which would wait 5 s for each busy one.

    What is from before the restartable function is frozen, and so is not among these objects. A
    persistent iterator stays if its loader is from before; any other loader makes a new one.
    """
    if private.lacks("loaders"):
        return
    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    objects = gc.get_objects()
    # Not by `in`, which would run the `__eq__` of a script's metaclass.
    if not any(map(operator.is_, map(type, objects), itertools.repeat(kind))):
        return
    loaders = (found for found in objects if issubclass(type(found), torch.utils.data.DataLoader))
    owners = {id(vars(loader).get("_iterator")): loader for loader in loaders}
    for found in (found for found in objects if type(found) is kind):
        if id(found) in owners or not getattr(found, "_persistent_workers", True):
            with contextlib.suppress(AttributeError, ValueError):  # It may be half built.
                if found._worker_pids_set:  # Else torch's SIGCHLD handler raises for each.
                    torch._C._remove_worker_pids(id(found))
                    found._worker_pids_set = False
            for worker in getattr(found, "_workers", ()):
                worker.kill()
            if id(found) in owners:
                owners[id(found)]._iterator = None


def forget_attempt(retired: list[Any]) -> None:
    """`retired` holds the attempt's groups, so that their slow destructors can run aside."""
    for module, path in CACHES:
        if module in sys.modules:
            with contextlib.suppress(AttributeError):  # Not every torch has each of them.
                operator.attrgetter(path)(sys.modules[module])()
    if random := sys.modules.get(f"{_TENSOR}._random"):
        random._rng_tracker = None
    gc.collect()
    Call(retired.clear)


def reset_devices() -> None:
    """Raises if an error has stuck to a CUDA context, which only a new process can mend."""
    for device in cuda.devices():
        torch.cuda.synchronize(device)
        torch.ones(1, device=f"cuda:{device}").add_(1).item()
    # The allocator caches by stream, and the next attempt has new streams. NCCL needs room too.
    torch.cuda.empty_cache()
