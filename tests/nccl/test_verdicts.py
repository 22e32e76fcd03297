"""Whose fault an error of NCCL or of a device is, and what the verdict says of it."""

import pytest
from cards import CUDA, RESTARTABLE, blames, either_way

FAULT = """
def main():
    join()
    mark(f"pid{{RANK}}-{{regroup.attempt()}}", os.getpid())
    for step in range(4):
        if first_try(1) and step == 2:
            {}
        total()
"""


def kept_process(job, rank):
    return job.fact(f"pid{rank}-0") == job.fact(f"pid{rank}-1")


@either_way
def test_a_device_assert(jobs, backend, call):
    job = jobs.run(CUDA, FAULT.format("assert_on_device()"), call, restarts=1).ends(0)
    assert blames(job) == ("exception", 1) and job.incident["device_fault"] == "assert"
    assert "index out of range" in job.err and "in place is not safe" in job.err
    assert not kept_process(job, 1) and job.incident["other_errors"] == []


def test_out_of_memory(jobs):
    job = jobs.run(CUDA, FAULT.format("ones(1 << 40)"), RESTARTABLE, restarts=1).ends(0)
    assert blames(job) == ("exception", 1) and job.incident["device_fault"] == "out-of-memory"
    assert "in place is safe" in job.err and job.incident["recovery"] == "in-process"


@pytest.mark.standin
def test_a_lost_card(jobs, backend):
    lose = "__import__('ctypes').CDLL(None).fakegpu_fail(214)"
    job = jobs.run(CUDA, FAULT.format(lose), RESTARTABLE, restarts=1).ends(0)
    assert blames(job) == ("exception", 1) and job.incident["device_fault"] == "lost"
    assert "take the machine out" in job.err
    assert kept_process(job, 0) and not kept_process(job, 1)


@pytest.mark.standin
@either_way
def test_remote_errors_on_the_victims_are_not_the_cause(jobs, backend, call):
    env = {"FAKEGPU_REMOTE_ERRORS": "1"}
    job = jobs.run(CUDA, FAULT.format("die()"), call, ranks=3, restarts=1, env=env).ends(0)
    assert blames(job) == ("signal", 1)
    assert job.incident["victims"] == [0, 2] and job.incident["other_errors"] == []


def test_a_victim_whose_store_has_gone_is_a_victim(jobs, backend):
    script = """
    def main():
        join()
        if first_try(0):
            until("calling")
            raise KeyError
        mark("calling")
        total()
    """
    job = jobs.run(CUDA, script, RESTARTABLE, restarts=1).ends(0)
    assert blames(job) == ("exception", 0)
    assert job.incident["victims"] == [1] and job.incident["other_errors"] == []


@pytest.mark.standin
def test_a_misuse_of_nccl_is_the_ranks_own_error(jobs):
    script = """
    DEVICE = torch.device("cuda", 0)
    join()
    total()
    """
    job = jobs.run(CUDA, script).ends(1)
    assert job.incident["rank"] is not None and "invalid usage" in job.incident["traceback"]
