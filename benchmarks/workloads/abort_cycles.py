"""Build two groups, block in a receive, abort at a random moment; again and again.

    abort_cycles.py FOLDER CYCLES

Each rank writes FOLDER/cycles-RANK: its descriptors, threads and memory after a tenth of the
cycles and after all of them.
"""

import gc
import json
import os
import random
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import regroup

LATEST_ABORT_S = 0.02  # About as long as building both groups takes.
SETTLE_S = 2


def main() -> None:
    folder, cycles = Path(sys.argv[1]), int(sys.argv[2])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    chance, me = random.Random(rank), psutil.Process()
    meetings = dist.FileStore(str(folder / "meetings"), size)

    def meet(name: object) -> None:
        meetings.add(str(name), 1)
        while meetings.add(str(name), 0) < size:
            time.sleep(0.001)

    def keep_aborting(over: threading.Event, delay_s: float) -> None:
        while not over.wait(delay_s):
            regroup.abort()

    def cycle() -> None:
        over = threading.Event()
        delay_s = chance.uniform(0, LATEST_ABORT_S)
        aborter = threading.Thread(target=keep_aborting, args=(over, delay_s))
        aborter.start()
        try:
            with regroup.process_group("gloo"):
                dist.recv(torch.ones(1), (rank + 1) % size, group=dist.new_group())
        except (regroup.Aborted, RuntimeError):
            pass
        over.set()
        aborter.join()

    def measure() -> dict[str, float]:
        with regroup.process_group("gloo", timeout=timedelta(seconds=60)):
            dist.barrier()
        gc.collect()
        time.sleep(SETTLE_S)
        rss = me.memory_info().rss
        return {"descriptors": me.num_fds(), "threads": me.num_threads(), "MB": rss / 1e6}

    figures = []
    for number in range(1, cycles + 1):
        meet(number)
        cycle()
        if number in (cycles // 10, cycles):
            meet(f"measure {number}")
            figures.append(measure())
    meet("end")
    (folder / f"draft-{rank}").write_text(json.dumps(figures))
    (folder / f"draft-{rank}").rename(folder / f"cycles-{rank}")


if __name__ == "__main__":
    main()
