"""A tiny DDP job over Gloo that notes when things happen, and fails on request.

    tiny_ddp.py FOLDER [FAULT ...] [--count-faults]

The Nth fault, `raise` or `kill`, ends attempt N. The attempt after the last fault trains until it
is stopped. Each of these files in FOLDER holds one `time.monotonic()`:

    first-step-ATTEMPT-RANK    that rank has finished its first step
    fault-ATTEMPT              a rank is about to fail

With --count-faults the attempt is the number of faults so far: torchrun's nodes each have their
own count of restarts, and these differ.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FAULT_AFTER_S = 2
LIFETIME_S = 300  # Ends a job whose benchmark was killed.


def stamp(path: Path) -> None:
    now = time.monotonic()
    partial = path.with_suffix(".partial")
    partial.write_text(repr(now))
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("faults", nargs="*", metavar="raise|kill")
    parser.add_argument("--count-faults", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.faults) - {"raise", "kill"}:
        parser.error(f"unknown fault: {', '.join(sorted(unknown))}")
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if args.count_faults:
        attempt = len(list(args.folder.glob("fault-*[0-9]")))

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DistributedDataParallel(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(16, 32)).square().mean().backward()
        optimizer.step()

    step()
    stamp(args.folder / f"first-step-{attempt}-{rank}")

    # Both the rank and the words change with the attempt: a failure that repeats is backed off.
    fails = attempt < len(args.faults) and rank == (attempt + 1) % dist.get_world_size()
    until = time.monotonic() + (FAULT_AFTER_S if fails else LIFETIME_S)
    while time.monotonic() < until:
        step()
    if not fails:
        raise SystemExit(f"nobody stopped this job in {LIFETIME_S} s")
    stamp(args.folder / f"fault-{attempt}")
    if args.faults[attempt] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise RuntimeError(f"a fault on purpose in attempt {attempt}")


if __name__ == "__main__":
    main()
