"""The GPT of train_gpt.py, with restarts inside the process and no lost steps.

    regroup run --nproc-per-node 4 --max-restarts 9 --inject kill:every=3 \
        examples/train_gpt_resilient.py

It trains on CUDA and NCCL if there is a GPU. Its last line is a digest of the weights, which is the
same however many faults it met.
"""

import argparse
import array
import hashlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import train_gpt as gpt
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import regroup


def parallelize(model: gpt.GPT, device: torch.device, fsdp: bool) -> torch.nn.Module:
    if not fsdp:
        return DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@regroup.restartable
def train(args: argparse.Namespace) -> None:
    device = gpt.init_distributed()
    if device.type == "cuda":  # Else a GPU's sums differ in their last bits from run to run.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    dataset = gpt.load_dataset(args.text, dist.get_world_size())
    torch.manual_seed(0)
    model = parallelize(gpt.GPT(len(dataset.alphabet)).to(device), device, args.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    sampler = DistributedSampler(dataset, drop_last=True)
    batches = regroup.Batches(DataLoader(dataset, gpt.BATCH_SIZE, sampler=sampler, drop_last=True))

    state = regroup.State(model=model, optimizer=optimizer, batches=batches)
    for step in state.steps(args.steps, every=args.every, directory=args.checkpoint_dir):
        inputs, targets = next(batches)
        rate = gpt.learning_rate(step + 1, args.steps)
        loss = gpt.train_step(model, optimizer, inputs.to(device), targets.to(device), rate)
        if (step + 1) % args.log_every == 0:
            gpt.log(f"step {step + 1:4}/{args.steps}  loss {loss.item():.3f}")

    whole = [p.full_tensor() if args.fsdp else p for p in model.parameters()]
    weights = torch.nn.utils.parameters_to_vector(whole).detach().cpu()
    digest = hashlib.sha256(array.array("f", weights.tolist())).hexdigest()
    gpt.log(f"weights {digest[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT that loses no work.")
    add, count = parser.add_argument, gpt.positive_int
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's documentation)")
    add("--steps", type=count, default=400, metavar="N", help="default: %(default)s")
    add("--log-every", type=count, default=50, metavar="N", help="default: %(default)s")
    add("--every", type=count, metavar="N", help="steps between snapshots (default: automatic)")
    add("--checkpoint-dir", type=Path, metavar="DIR", help="also keep checkpoints on disk")
    add("--fsdp", action="store_true", help="shard the model with FSDP2, instead of DDP")
    try:
        train(parser.parse_args())
    except gpt.InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
