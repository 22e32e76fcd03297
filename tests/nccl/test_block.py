"""`process_group` and `abort` on NCCL."""

import sys

import pytest
from cards import CUDA, blames
from harness import TORCHRUN

from regroup.torch_compat import private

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


def test_under_torchrun_an_abort_frees_the_rank_and_voids_its_tensors(jobs, backend):
    script = """
    torch.cuda.set_device(DEVICE)
    try:
        with regroup.process_group("nccl"):
            total()
            if RANK == 1:
                until("refused")
                raise KeyError
            dist.all_reduce(x := ones())
            threading.Thread(target=regroup.abort).start()
            x.item()
    except regroup.Aborted:
        try:
            torch.save(x, "x.pt")
        except regroup.Aborted:
            mark("refused")
    except KeyError:
        pass
    with regroup.process_group("nccl"):
        torch.save(ones() * total(), f"{RANK}.pt")
    """
    command = (*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    jobs.start(*command, jobs.script(CUDA, script)).ends(0)
    assert {path.name for path in jobs.folder.glob("*.pt")} == {"0.pt", "1.pt"}


def test_under_regroup_run_unfinished_work_is_aborted_by_the_next_block(jobs, backend):
    script = """
    import contextlib
    torch.cuda.set_device(DEVICE)
    with contextlib.suppress(KeyError), regroup.process_group("nccl"):
        total()
        if RANK == 0:
            dist.all_reduce(ones())
        raise KeyError
    with regroup.process_group("nccl"):
        assert total() == 2
    """
    job = jobs.run(CUDA, script).ends(0)
    assert job.incidents == [] and job.err.count("NCCL has work that is not done") == 1


def test_abort_ends_the_attempt(jobs, backend):
    script = """
    join()
    total()
    if RANK == 1:
        regroup.abort("enough"), forever()
    mark(f"got{RANK}", total())
    """
    job = jobs.run(CUDA, script).ends(1)
    assert blames(job) == ("abort", 1) and not job.has("got0")


@pytest.mark.parametrize("feature", ["contexts", "nccl"])
def test_torch_has_each_private_name(feature):
    from torch.distributed import ProcessGroupNCCL

    assert private.missing(feature, ProcessGroupNCCL) == []


def test_a_warm_worker_can_use_cuda_after_a_restart(jobs):
    job = jobs.run(START, "works()\nassert ATTEMPT", ranks=1, restarts=1).ends(0)
    assert job.incident["recovery"] == "warm"
