"""A DDP job that notes each stage of its start, after a fault and with no launcher in the way.

    mode.py FOLDER restartable|plain|loop|fork RESTARTS WIDTH [RANKS]

`loop` builds all anew in processes that go on, and `fork` in RANKS bare forks of this one.
FOLDER gets `stages-ATTEMPT-RANK`, four moments, and `fault-ATTEMPT`, where the next begins.
"""

import gc
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from stamps import stamp, tell
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FOLDER, MODE, RESTARTS, WIDTH = Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:5])
REST_S = 1.2  # And a share for each rank, for the launcher to make its standbys ready.
REST_PER_RANK_S = 0.1


def start(attempt: int, port: int = 0, rank: int = 0, size: int = 0) -> None:
    stages = [time.monotonic()]
    if port:
        store = dist.PrefixStore(str(attempt), dist.TCPStore("127.0.0.1", port))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    else:
        dist.init_process_group("gloo")
    stages.append(time.monotonic())
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stages.append(time.monotonic())
    model(torch.randn(16, WIDTH)).square().mean().backward()
    optimizer.step()
    stages.append(time.monotonic())
    dist.barrier()
    tell(FOLDER / f"stages-{attempt}-{dist.get_rank()}", stages)
    time.sleep(REST_S + REST_PER_RANK_S * dist.get_world_size())
    dist.barrier()


def with_faults() -> None:
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    start(attempt)
    if attempt < RESTARTS and dist.get_rank() == attempt % dist.get_world_size():
        time.sleep(0.05)  # The others are in the barrier by then.
        stamp(FOLDER / f"fault-{attempt}")
        raise RuntimeError(f"a fault on purpose in attempt {attempt}")
    dist.barrier()


def loop() -> None:
    port, rank, size = (int(os.environ[name]) for name in ("MASTER_PORT", "RANK", "WORLD_SIZE"))
    for attempt in range(RESTARTS + 1):
        start(attempt, port, rank, size)
        at = torch.tensor(time.monotonic() + REST_S + 0.02 * size, dtype=torch.float64)
        dist.broadcast(at, 0)
        dist.destroy_process_group()
        if rank == 0:
            tell(FOLDER / f"fault-{attempt}", at.item())
        time.sleep(max(at.item() - time.monotonic(), 0))


def fork() -> None:
    size = int(sys.argv[5])
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).zero_grad()  # For its lazy imports.
    gc.freeze()
    for attempt in range(RESTARTS + 1):
        stamp(FOLDER / f"fault-{attempt - 1}")
        for rank in range(size):
            if os.fork() == 0:
                start(attempt, int(os.environ["MASTER_PORT"]), rank, size)
                os._exit(0)
        for _ in range(size):
            os.wait()


if MODE == "restartable":
    import regroup

    regroup.restartable(with_faults)()
else:
    {"plain": with_faults, "loop": loop, "fork": fork}[MODE]()
