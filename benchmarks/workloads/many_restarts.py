"""A tiny DDP job under `restartable`, in which every attempt meets a fault at a random moment.

    many_restarts.py FOLDER RESTARTS

Rank 0 is never killed. After a tenth of the restarts and after all of them, the job trains
undisturbed until FOLDER/go-ATTEMPT exists. In FOLDER:

    processes         a line for each worker that was started
    faults            a line for each fault: its attempt and its kind
    reached-ATTEMPT   rank 0's pid, at every tenth of the way
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from stamps import tell
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import regroup

KINDS = ("raise", "raise", "abort", "abort", "kill")
EARLY_SHARE = 0.25  # Of faults that are timed from the function's start, not from its first step.
LATEST_S = 0.03  # About as long as building the group and the model takes.


def append(path: Path, line: str) -> None:
    with path.open("a") as file:
        file.write(f"{line}\n")


def plan(restarts: int, size: int) -> list[tuple[str, int, bool, float]]:
    """Each attempt's fault: its kind, its rank, whether it is early, and its delay."""
    chance, faults, culprit = random.Random(0), [], 0
    for _ in range(restarts):
        kind = chance.choice(KINDS)
        # Never the same rank twice running: a failure that repeats gets new processes.
        culprit = chance.choice([r for r in range(size) if r != culprit and (r or kind != "kill")])
        faults.append((kind, culprit, chance.random() < EARLY_SHARE, chance.uniform(0, LATEST_S)))
    return faults


@regroup.restartable
def train(folder: Path, faults: list[tuple[str, int, bool, float]]) -> None:
    attempt, rank, tenth = regroup.attempt(), int(os.environ["RANK"]), len(faults) // 10
    kind, culprit, early, delay_s = faults[attempt] if attempt < len(faults) else ("", -1, False, 0)
    words, due = f"a fault on purpose in attempt {attempt}", threading.Event()
    resting = attempt in (tenth, len(faults))

    def strike() -> None:
        append(folder / "faults", f"{attempt} {kind}")
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "abort":
            regroup.abort(words)
        else:
            due.set()

    def raise_if_due() -> None:
        if due.is_set():
            raise RuntimeError(words)

    def step() -> None:
        raise_if_due()
        optimizer.zero_grad()
        loss = model(torch.randn(16, 32)).square().mean()
        raise_if_due()
        loss.backward()
        raise_if_due()
        optimizer.step()

    timer = threading.Timer(delay_s, strike)
    early = early and attempt % tenth > 0
    try:
        if rank == culprit and early:
            timer.start()
        dist.init_process_group("gloo")
        raise_if_due()
        layers = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
        model = DistributedDataParallel(layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        step()
        if attempt % tenth == 0:
            if rank == 0:
                tell(folder / f"reached-{attempt}", os.getpid())
            step()  # Holds the fault back until rank 0 has told.
        while rank == culprit and resting and not (folder / f"go-{attempt}").exists():
            step()
        if rank == culprit and not early:
            timer.start()
        while True:
            step()
    finally:
        timer.cancel()


def main() -> None:
    folder = Path(sys.argv[1])
    append(folder / "processes", os.environ["RANK"])
    train(folder, plan(int(sys.argv[2]), int(os.environ["WORLD_SIZE"])))


if __name__ == "__main__":
    main()
