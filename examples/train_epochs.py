"""A usual loop over epochs, with validation, an average of the weights and a best model.

    regroup run --nproc-per-node 2 --max-restarts 3 --inject kill:step=40 examples/train_epochs.py

The three lines that are marked are all that it takes to lose no work. Without them it trains to the
same weights. With --checkpoint-dir it also goes on in a later job, on any number of ranks.
"""

import argparse
import copy
import math
from pathlib import Path

import torch
import torch.distributed as dist
import train_gpt as gpt
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, Subset

import regroup

parser = argparse.ArgumentParser(description="Train a small GPT for some epochs.")
parser.add_argument("--epochs", type=gpt.positive_int, default=4, help="default: %(default)s")
parser.add_argument("--samples", type=gpt.positive_int, default=1024, help="default: %(default)s")
parser.add_argument("--checkpoint-dir", type=Path, metavar="DIR")
args = parser.parse_args()


def loss_of(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, targets = (tensor.to(device) for tensor in batch)
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


device = gpt.init_distributed()
text = gpt.load_dataset(None, dist.get_world_size())
held_out = DataLoader(Subset(text, range(128)), 64)
training = Subset(text, range(128, min(128 + args.samples, len(text))))
sampler = DistributedSampler(training)
loader = DataLoader(training, gpt.BATCH_SIZE, sampler=sampler)

torch.manual_seed(0)
model = DistributedDataParallel(gpt.GPT(len(text.alphabet)).to(device))
ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
best = {"loss": math.inf, "weights": None}

state = regroup.State(model=model, ema=ema, optimizer=optimizer, lr=scheduler, best=best)  # 1
for epoch in state.epochs(args.epochs, directory=args.checkpoint_dir):  # 2
    sampler.set_epoch(epoch)
    for batch in state.batches(loader):  # 3
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        ema.update_parameters(model.module)
    scheduler.step()
    with torch.no_grad():
        loss = sum(loss_of(ema, batch).item() for batch in held_out) / len(held_out)
    if loss < best["loss"]:
        best.update(loss=loss, weights=copy.deepcopy(ema.module.state_dict()))
    gpt.log(f"epoch {epoch + 1}/{args.epochs}  held-out loss {loss:.3f}")

gpt.log(f"best held-out loss {best['loss']!r}")
dist.destroy_process_group()
