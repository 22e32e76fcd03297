"""Train 1 GB of state on one rank, and take turns: no snapshot, a bare copy, and a contender's.

    overlap.py FOLDER regroup|async_save|lm-resiliency ROUNDS PEERS

The state is on a GPU if there is one, and the bare copy is then to pinned memory.
FOLDER/times gets, for each turn, the seconds that training was blocked and those of whole steps.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from stamps import tell
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import regroup

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WIDTH, DEPTH, BATCH = 2048, 20, 8192 if ON_GPU else 64
WARM_UP = 3


class Saver:
    """`begin` comes after an optimizer's step, `wait` before the next, and `rest` is not timed."""

    def __init__(self, begin: Callable[[], object] = lambda: None) -> None:
        self.begin = begin

    def wait(self) -> None:
        pass

    def rest(self) -> None:
        pass


class AsyncSave(Saver):
    def __init__(self, state: Callable[[], Any], folder: Path) -> None:
        super().__init__(self._save)
        self._state, self._folder = state, folder
        # Pinned memory and non-blocking copies need a GPU, and shared memory a second process.
        options = StagingOptions(
            ON_GPU, False, use_async_staging=True, use_non_blocking_copy=ON_GPU
        )
        self._stager = DefaultStager(options)
        self._saving: Any = None

    def _save(self) -> None:
        writer = dcp.FileSystemWriter(self._folder / "checkpoint", sync_files=False)
        self._saving = dcp.async_save(
            self._state(), storage_writer=writer, async_stager=self._stager
        )

    def wait(self) -> None:
        self._saving.staging_completion.result()

    def rest(self) -> None:
        self._saving.upload_completion.result()


class LmResiliency(Saver):
    def __init__(self, tensors: list[torch.Tensor], folder: Path) -> None:
        sys.path.append(sys.argv[4])
        from lm_resiliency.checkpointing import config, manager

        settings = config.InMemoryCkptConfig(
            interval=1, disk_flush_interval=0, disk_folder=str(folder), pin_memory=ON_GPU
        )
        self._manager, steps = manager.InMemoryCheckpointManager(settings), iter(range(1, 1000))
        super().__init__(lambda: self._manager.save_tensors(tensors, next(steps)))

    def wait(self) -> None:
        self._manager.maybe_wait()


def finish_work() -> None:
    if ON_GPU:
        torch.cuda.current_stream().synchronize()


def measure(folder: Path, contender: str, rounds: int) -> None:
    dist.init_process_group("gloo")
    layers = ((torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)) for _ in range(DEPTH))
    model = torch.nn.Sequential(*(module for layer in layers for module in layer)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    stamps: list[float] = []
    # It runs after the global hooks, in which regroup waits.
    optimizer.register_step_pre_hook(lambda *_: stamps.append(time.monotonic()))

    def step(saver: Saver) -> tuple[float, float]:
        began = time.monotonic()
        saver.begin()
        went_on = time.monotonic()
        optimizer.zero_grad(set_to_none=False)
        inputs, targets = torch.randn(2, BATCH, WIDTH, device=DEVICE)
        (model(inputs) - targets).square().mean().backward()
        finish_work()
        stopped = time.monotonic()
        saver.wait()
        optimizer.step()
        finish_work()
        ended = time.monotonic()
        saver.rest()
        return went_on - began + stamps[-1] - stopped, ended - began

    step(Saver())
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    tensors = [*model.parameters(), *moments]
    size = sum(tensor.nbytes for tensor in tensors)
    source, target = torch.ones(size // 4, device=DEVICE), torch.ones(size // 4, pin_memory=ON_GPU)
    turns = {"none": Saver(), "copy": Saver(lambda: target.copy_(source))}
    if contender == "regroup":
        steps = regroup.State(model=model, optimizer=optimizer).steps(sys.maxsize, every=1)
        turns["contender"] = Saver(lambda: next(steps))
    elif contender == "async_save":
        parts = {"model": model, "optimizer": optimizer}
        turns["contender"] = AsyncSave(
            lambda: {name: part.state_dict() for name, part in parts.items()}, folder
        )
    else:
        turns["contender"] = LmResiliency(tensors, folder)
    for _ in range(WARM_UP):
        step(turns["contender"])
    times = defaultdict(list)
    for _ in range(rounds):
        for name, saver in turns.items():
            times[name].append(step(saver))
    where = torch.cuda.get_device_name() if ON_GPU else "one thread and a spare core"
    tell(folder / "times", {"bytes": size, "device": where, **times})


if __name__ == "__main__":
    measure(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
