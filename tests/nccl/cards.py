"""What the scripts of these tests begin with."""

import pytest
import torch

SHARED_CARDS = """\
import torch
SIZE = int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
if torch.cuda.device_count() < SIZE:  # NCCL lets ranks share a card if their hosts seem to differ.
    os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_NET="Socket")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0", NCCL_MNNVL_ENABLE="0")
"""
CUDA = f"""\
{SHARED_CARDS}
from datetime import timedelta
import torch.distributed as dist, regroup
from torch.nn.parallel import DistributedDataParallel as DDP
def join(eager=False, timeout_s=100, set_device=True):
    if set_device:
        torch.cuda.set_device(DEVICE)
    bound = DEVICE if eager else None
    dist.init_process_group("nccl", timeout=timedelta(seconds=timeout_s), device_id=bound)
def ones(size=1):
    return torch.ones(size, device=DEVICE)
def total(group=None):
    dist.all_reduce(x := ones(), group=group)
    return x.item()
def first_try(rank):
    return (RANK, regroup.attempt()) == (rank, 0)
def die():
    os.kill(os.getpid(), signal.SIGKILL)
def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
def batch(step):
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(100 * step + RANK)).to(DEVICE)
def weights(model):
    return [parameter.sum().item() for parameter in model.parameters()]
def assert_on_device():
    ones(2).index_select(0, torch.tensor([9], device=DEVICE))
"""
PLAIN = "main()\n"
RESTARTABLE = "regroup.restartable(abort_timeout=100)(main)()\n"
either_way = pytest.mark.parametrize("call", [PLAIN, RESTARTABLE], ids=["plain", "restartable"])
needs_two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def blames(job):
    return job.incident["kind"], job.incident["rank"]
