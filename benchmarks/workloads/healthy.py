"""A healthy job that looks as hung as it can: uneven steps, long pauses, pipelines and subgroups.

    healthy.py FOLDER SECONDS

FOLDER/steps gets the number of steps at the end.
"""

import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def pause(seconds: float, way: int) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        if way == 0:
            time.sleep(0.05)
        else:
            sum(range(10**4 if way == 1 else 3 * 10**7))  # The long sum holds the GIL throughout.


def main() -> None:
    folder, until = Path(sys.argv[1]), time.monotonic() + float(sys.argv[2])
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    pair, _ = dist.new_subgroups(2)
    model = DistributedDataParallel(torch.nn.Linear(64, 64))
    chance = random.Random(0)  # The same on every rank.

    def dawdle() -> None:
        who, way = chance.randrange(size), chance.randrange(3)
        seconds = chance.choices([0.02, 1.0, 3.0, 12.0, 70.0], [400, 60, 20, 4, 0.5])[0]
        if rank == who:
            pause(seconds, way)

    steps, go_on = 0, torch.ones(1)
    while go_on:
        dawdle()
        model(torch.randn(8, 64)).sum().backward()
        dawdle()
        dist.all_reduce(torch.ones(1 + rank // 2), group=pair)
        if rank > 0:
            dist.recv(torch.ones(4), rank - 1)
        dawdle()
        if rank < size - 1:
            dist.send(torch.ones(4), rank + 1)
        shares = list(range(1, size + 1))
        received, sent = torch.ones(size * (rank + 1)), torch.ones(sum(shares))
        dist.all_to_all_single(received, sent, [rank + 1] * size, shares)
        go_on = torch.tensor([float(time.monotonic() < until)])
        work = dist.all_reduce(go_on, dist.ReduceOp.MIN, async_op=True)
        dawdle()
        work.wait()
        steps += 1
    dist.destroy_process_group()
    if rank == 0:
        (folder / "draft").write_text(str(steps))
        (folder / "draft").rename(folder / "steps")


if __name__ == "__main__":
    main()
