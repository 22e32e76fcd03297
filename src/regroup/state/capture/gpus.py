"""Which GPU a restored tensor goes to. A rank's own GPU can differ between attempts."""

from collections.abc import Iterable

import torch

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import TensorInfo
from regroup.torch_compat import world


def own(tensors: Iterable[torch.Tensor]) -> int | None:
    """The GPU that this rank trains on. A script need not have made it the current one."""
    if (bound := world.bound_gpu()) is not None:
        return bound
    used = (tensor.device.index for tensor in tensors if tensor.is_cuda)
    return next(used, torch.cuda.current_device() if torch.cuda.is_initialized() else None)


def counterpart(index: int, own_then: int | None, own_now: int | None) -> int | None:
    """Of a GPU that a snapshot names. None if this process has none."""
    if own_then is not None and own_now is not None:
        index += own_now - own_then
    return index if 0 <= index < torch.cuda.device_count() else None


def device_for(info: TensorInfo, own_then: int | None, own_now: int | None) -> str:
    if info.gpu is None:
        return "cpu"
    index = counterpart(info.gpu, own_then, own_now)
    if index is not None:
        return f"cuda:{index}"
    if not torch.cuda.device_count():
        return "cpu"
    raise StateError(
        f"{info.key} was on cuda:{info.gpu}, and this rank has no GPU in that place;"
        " give each rank the GPUs that it had"
    )
