"""Rank 0 blocks, aborts from another thread, and times how soon it is free. Rank 1 never comes.

    abort_latency.py FOLDER RUNS

FOLDER/latencies gets the seconds for each kind of wait and each way to abort.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import regroup

TIMEOUT = timedelta(seconds=3)
BLOCKED_AFTER_S = 0.2


def time_to_free(wait: Callable[[], object], abort: Callable[[], object]) -> float:
    aborted_at = []
    timer = threading.Timer(BLOCKED_AFTER_S, lambda: (aborted_at.append(time.monotonic()), abort()))
    timer.start()
    try:
        wait()
    except (regroup.Aborted, RuntimeError):
        return time.monotonic() - aborted_at[0]
    finally:
        timer.join()
    raise AssertionError("the wait ended well")


def main() -> None:
    folder, runs = Path(sys.argv[1]), int(sys.argv[2])
    meetings = dist.FileStore(str(folder / "meetings"), 2)
    waits = {
        "collective": lambda: dist.all_reduce(torch.ones(1)),
        "init": lambda: dist.new_group(timeout=TIMEOUT),
    }
    aborts = {"regroup": regroup.abort, "torch": lambda: dist.group.WORLD.abort()}
    seconds: dict[str, list[float]] = {}
    for run in range(runs):
        for case in (f"{wait} {abort}" for wait in waits for abort in aborts):
            wait, abort = case.split()
            try:
                with regroup.process_group("gloo", timeout=TIMEOUT):
                    dist.barrier()
                    if dist.get_rank() == 0:
                        seconds.setdefault(case, []).append(
                            time_to_free(waits[wait], aborts[abort])
                        )
                        meetings.set(f"{run} {case}", "done")
                    meetings.wait([f"{run} {case}"])
            except regroup.Aborted:
                pass
    if os.environ["RANK"] == "0":
        (folder / "draft").write_text(json.dumps(seconds))
        (folder / "draft").rename(folder / "latencies")


if __name__ == "__main__":
    main()
