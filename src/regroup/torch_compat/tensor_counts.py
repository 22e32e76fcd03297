"""What torch counts for a tensor: the writes to it, and the holders of its memory."""

from collections.abc import Sequence

import torch

from regroup.torch_compat import private


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """How often each has been written to in place."""
    return [tensor._version for tensor in tensors]


def owns_memory(tensor: torch.Tensor) -> bool:
    """Whether it is all of a storage that nothing else in torch holds."""
    if private.lacks("leftovers") or tensor.requires_grad or not tensor.is_contiguous():
        return False
    storage = tensor.untyped_storage()
    alone = tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2
    return alone and storage.nbytes() == tensor.nbytes and storage.resizable()
