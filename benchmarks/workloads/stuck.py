"""A job that gets stuck, in another way in each attempt.

    stuck.py FOLDER CASE:CULPRIT[:GROUP_TIMEOUT_S] ...

FOLDER/stuck-ATTEMPT-RANK gets the `time.monotonic()` at which that rank goes into its case.
"""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from stamps import stamp

LIFETIME_S = 300  # Ends a job whose benchmark was killed.


def play(case: str, role: str, partner: int, pair: dist.ProcessGroup | None) -> None:
    """Every rank's next call should be an all_reduce of four floats."""
    tensor = torch.ones(4)
    match case, role:
        case "operation", "culprit":
            dist.broadcast(tensor, 0)
        case "size", "culprit":
            dist.all_reduce(torch.ones(4000))
        case "sleep" | "subgroup", "culprit":
            time.sleep(LIFETIME_S)
        case "gil", "culprit":
            ctypes.PyDLL(None).sleep(LIFETIME_S)
        case "stop", "culprit":
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(LIFETIME_S)
        case "subgroup", "neighbour":
            dist.all_reduce(tensor, group=pair)
        case "cycle", "culprit" | "neighbour":
            dist.recv(tensor, partner)
        case "exit", "culprit":
            sys.exit(0)
        case "exit", _:
            dist.barrier()
        case "finally", _:
            try:
                if role == "culprit":
                    raise ValueError("a fault on purpose")
                dist.all_reduce(tensor)
            finally:
                dist.barrier()
        case _:
            dist.all_reduce(tensor)
    dist.barrier()


def main() -> None:
    folder, attempt = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    case, position, *seconds = sys.argv[2 + attempt].split(":")
    timeout = timedelta(seconds=float(seconds[0]) if seconds else LIFETIME_S)
    culprit = int(position)
    neighbour = (culprit + 1) % size
    role = {culprit: "culprit", neighbour: "neighbour"}.get(rank, "other")

    # Ranks start seconds apart, which a short timeout would take for the case.
    (folder / f"up-{attempt}-{rank}").touch()
    for other in range(size):
        while not (folder / f"up-{attempt}-{other}").exists():
            time.sleep(0.02)

    if case == "init":
        stamp(folder / f"stuck-{attempt}-{rank}")
        if role == "culprit":
            time.sleep(LIFETIME_S)
    dist.init_process_group("gloo", timeout=timeout)
    pair = dist.new_group([culprit, neighbour], timeout=timeout) if case == "subgroup" else None
    dist.barrier()
    stamp(folder / f"stuck-{attempt}-{rank}")
    play(case, role, neighbour if role == "culprit" else culprit, pair)
    raise SystemExit(f"{case} did not get stuck")


if __name__ == "__main__":
    main()
