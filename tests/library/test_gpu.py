"""NCCL itself. One card is enough: the peer is a rank that never comes, or there is none."""

import sys

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

START = """
import torch, torch.distributed as dist, regroup
device = torch.cuda.device_count() - 1
torch.cuda.set_device(device)
def block(size):
    store = dist.HashStore()
    return regroup.process_group("nccl", store=store, rank=0, world_size=size, timeout=20)
def works():
    with block(1):
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        assert total.item() == 1
    assert device == 0 or not torch._C._cuda_hasPrimaryContext(0)
"""


def test_abort_and_rebuild(jobs):
    script = """
    for _ in range(5):
        try:
            with block(1):
                dist.all_reduce(torch.ones(1, device="cuda"), group=dist.new_group())
                raise KeyError
        except KeyError:
            works()
    """
    jobs.start(sys.executable, jobs.script(START, script)).ends(0)


def test_an_init_whose_peer_never_comes_ends_within_its_timeout(jobs):
    script = """
    try:
        with block(2):
            threading.Timer(1, regroup.abort).start()
            dist.all_reduce(torch.ones(1, device="cuda"))
    except (regroup.Aborted, RuntimeError):
        works()
        mark("freed")
    """
    assert jobs.start(sys.executable, jobs.script(START, script)).ends(0).has("freed")


def test_a_warm_worker_can_use_cuda_after_a_restart(jobs):
    job = jobs.run(START, "works()\nassert ATTEMPT", ranks=1, restarts=1).ends(0)
    assert job.incident["recovery"] == "warm"
