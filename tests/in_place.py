"""What the tests of `restartable` share."""

START = """
import torch, torch.distributed as dist, regroup
def join():
    dist.init_process_group("gloo")
    mark(f"pid{regroup.attempt()}-{RANK}", os.getpid())
    dist.barrier()
    return regroup.attempt()
"""


def restart_modes(job):
    return [incident["recovery"] for incident in job.incidents]


def kept(job, attempt, ranks):
    """The ranks that have the process which they had in the attempt before."""
    pids = [[job.fact(f"pid{a}-{rank}") for a in (attempt - 1, attempt)] for rank in range(ranks)]
    return [rank for rank, (before, after) in enumerate(pids) if before == after]
