"""The default group: this rank's place in it, its store, and bytes from every rank."""

import os
from typing import Any

import torch
import torch.distributed as dist


def place() -> tuple[int, int] | None:
    """This rank and the world's size."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None


def bound_gpu() -> int | None:
    """The `device_id` of the default group."""
    bound = getattr(dist.group.WORLD, "bound_device_id", None) if dist.is_initialized() else None
    return gpu_of(bound) if bound else None


def gpu_of(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


def default_store() -> Any:
    """Before 2.9, torch has no public way to it."""
    public = getattr(dist.group.WORLD, "get_group_store", None)
    return public() if public else dist.distributed_c10d._get_default_store()


def can_gather() -> bool:
    backends = dist.get_backend_config() if dist.is_initialized() else ""
    return "gloo" in backends or "nccl" in backends


def gather_bytes(data: bytes, gpu: int | None) -> list[bytes]:
    """Every rank's, over the default group. torch's own way would unpickle them."""
    backend = dist.get_backend_config()
    gpu = int(os.getenv("LOCAL_RANK", 0)) if gpu is None else gpu
    device = f"cuda:{gpu}" if "nccl" in backend and "gloo" not in backend else "cpu"

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        every = [torch.empty_like(own, device=device) for _ in range(dist.get_world_size())]
        dist.all_gather(every, own.to(device))
        return every

    sizes = [int(size) for size in gather(torch.tensor([len(data)]))]
    padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
    return [bytes(each[:size].tolist()) for each, size in zip(gather(padded), sizes, strict=True)]
