"""What torch needs before and after a fork."""

import torch


def cuda_is_spoilt() -> bool:
    """In a forked child: whether the parent had touched CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def reseed() -> None:
    """Not `torch.seed`, which would also queue a seeding of every device."""
    torch.default_generator.seed()
