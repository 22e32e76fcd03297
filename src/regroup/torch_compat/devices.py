"""Questions about devices. They run in a process of their own: asking spoils CUDA for forks.

python -m regroup.torch_compat.devices count gpu
python -m regroup.torch_compat.devices cpus node 8
"""

import json
import os
import sys

import torch

from regroup.torch_compat import private


def count(kind: str) -> int:
    if kind == "auto":
        if torch.accelerator.is_available():
            return torch.accelerator.device_count()
        return len(os.sched_getaffinity(0))
    plug_in = None if private.lacks("device-names") else torch._C._get_privateuse1_backend_name()
    if kind not in ("gpu", "xpu", plug_in):
        raise ValueError("give a number, or one of cpu, gpu, xpu and auto")
    module = torch.get_device_module("cuda" if kind == "gpu" else kind)
    if not module.is_available():
        raise ValueError(f"torch finds no {kind} here; give a number, or 'cpu'")
    return int(module.device_count())


def cpus(mode: str, ranks: int) -> list[list[int]]:
    """The cores near each rank's GPU, by torchrun's own rules."""
    if torch.cuda.device_count() < ranks:
        raise ValueError("it binds each rank to the cores near its GPU, and there are too few GPUs")
    if private.lacks("numa"):
        return []
    from torch.numa import binding

    options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
    return [
        sorted(binding._get_validated_logical_cpus_to_bind_to(gpu_index=rank, numa_options=options))
        for rank in range(ranks)
    ]


if __name__ == "__main__":
    try:
        answer = (
            count(sys.argv[2]) if sys.argv[1] == "count" else cpus(sys.argv[2], int(sys.argv[3]))
        )
    except Exception as error:
        sys.exit(str(error))
    print(json.dumps(answer))
