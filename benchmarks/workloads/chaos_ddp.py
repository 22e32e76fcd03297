"""A tiny DDP job that keeps its state and logs every step, for faults that come from outside.

    chaos_ddp.py FOLDER PAUSE_S

In FOLDER:

    steps                a line for each finished step: attempt, rank, pid, step, when it began and
                         when it finished, and the node's name, which is $CHAOS_NODE
    raise-ATTEMPT-RANK   makes that rank raise
    stop                 holds the number of steps after which the job ends
    weights-RANK         gets a digest of the final weights
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from stamps import tell
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import regroup

ABORT_TIMEOUT_S = 2
MOST_STEPS = 1_000_000  # Ends a job whose benchmark was killed.


@regroup.restartable(abort_timeout=ABORT_TIMEOUT_S)
def train(folder: Path, pause_s: float) -> None:
    dist.init_process_group("gloo")
    attempt, rank, node = regroup.attempt(), dist.get_rank(), os.environ["CHAOS_NODE"]
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    torch.manual_seed(1 + rank)  # The data too is only right if each rank's generator is restored.

    def raise_if_due() -> None:
        if (folder / f"raise-{attempt}-{rank}").exists():
            raise RuntimeError(f"a fault on purpose in attempt {attempt}")

    stop = folder / "stop"
    for step in regroup.State(model=model, optimizer=optimizer).steps(MOST_STEPS, every=1):
        if stop.exists() and step >= int(stop.read_text()):
            break
        began_at = time.monotonic()
        raise_if_due()
        optimizer.zero_grad()
        loss = (model(torch.randn(16, 32)) - torch.randn(16, 1)).square().mean()
        loss.backward()
        raise_if_due()
        optimizer.step()
        raise_if_due()
        with (folder / "steps").open("a") as log:
            log.write(
                f"{attempt} {rank} {os.getpid()} {step} {began_at} {time.monotonic()} {node}\n"
            )
        time.sleep(pause_s)

    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    tell(folder / f"weights-{rank}", hashlib.sha256(repr(weights).encode()).hexdigest()[:16])


if __name__ == "__main__":
    train(Path(sys.argv[1]), float(sys.argv[2]))
