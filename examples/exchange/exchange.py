"""A custom exchange between the ranks of one machine, which survives the loss of a peer.

    regroup run --nproc-per-node 3 --max-restarts 1 examples/exchange/exchange.py [--cuda]

In the first attempt the last rank dies while the others spin on it in exchange.cu. The abort flag
lets them out. The second attempt builds new buffers, and every sum is checked.
"""

import argparse
import ctypes
import mmap
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import regroup

STEPS = 4
FATAL_STEP = 3
WIDTH = 256
TIMEOUT_NS = 60 * 10**9


class Exchange(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("mail", "tokens", "sums", "outcome", "flag")),
        ("timeout_ns", ctypes.c_uint64),
        *((name, ctypes.c_int32) for name in ("rank", "ranks", "width", "step")),
    )


def build(cuda: bool) -> ctypes.CDLL:
    compiler = ["nvcc", "-arch=native", "-Xcompiler=-fPIC"] if cuda else ["g++", "-fPIC", "-xc++"]
    flags = ["-std=c++17", "-O2", "-shared", f"-I{regroup.get_include()}"]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/exchange.so"
        subprocess.run(
            [*compiler, *flags, Path(__file__).with_suffix(".cu"), "-o", path], check=True
        )
        library = ctypes.CDLL(path)
    library.exchange.argtypes, library.exchange.restype = [Exchange], ctypes.c_char_p
    return library


def share_mail(ranks: int) -> torch.Tensor:
    """Zeroed memory that every rank maps. It has no name, so even SIGKILL leaves no file."""
    shape = torch.Size([2, ranks, ranks, 1 + WIDTH])
    with open(ctypes.CDLL(None).memfd_create(b"mail", 0), "r+b") as own:
        own.truncate(4 * shape.numel())
        paths = [f"/proc/{os.getpid()}/fd/{own.fileno()}"]
        dist.broadcast_object_list(paths, src=0)
        with open(paths[0], "r+b") as rank_zeros:
            memory = mmap.mmap(rank_zeros.fileno(), 0)
        dist.barrier()  # Rank 0 keeps its descriptor until all have opened it.
    return torch.frombuffer(memory, dtype=torch.int32).view(shape)


def die_once_awaited(mail: torch.Tensor, rank: int, step: int) -> None:
    """The fault: die when the other ranks have dispatched, and so are inside the exchange."""
    regroup.wait(lambda: bool((mail[0, rank, :rank, 0] == step).all()))
    os.kill(os.getpid(), signal.SIGKILL)


def main(cuda: bool) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device, flag = torch.device("cpu"), regroup.abort_flag().address
    if cuda:
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        flag = regroup.abort_flag().device_address(device)
    library, mail = build(cuda), share_mail(ranks)
    outcome = torch.zeros(1, dtype=torch.int32, device=device)
    doomed = rank == ranks - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    for step in range(1, STEPS + 1):
        if doomed and step == FATAL_STEP:
            die_once_awaited(mail, rank, step)
        tokens = torch.arange(WIDTH, dtype=torch.int32, device=device) + 1000 * rank + step
        sums = torch.zeros_like(tokens)
        pointers = [tensor.data_ptr() for tensor in (mail, tokens, sums, outcome)]
        arguments = Exchange(*pointers, flag, TIMEOUT_NS, rank, ranks, WIDTH, step)
        try:
            if error := library.exchange(arguments):
                raise RuntimeError(f"CUDA error: {error.decode()}")
            regroup.raise_for(outcome)  # Before `sums` is used: after a failure it is partial.
        except regroup.Aborted:
            print(f"rank {rank}: step {step} was aborted (outcome {outcome.item()})", flush=True)
            raise
        assert torch.equal(sums, tokens * sum(range(1, ranks + 1)))
    print(f"rank {rank}: the sums of all {STEPS} steps are right", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A dispatch-and-combine exchange.")
    parser.add_argument("--cuda", action="store_true", help="build with nvcc and run on GPUs")
    cuda = parser.parse_args().cuda
    with regroup.process_group("gloo"):
        main(cuda)
