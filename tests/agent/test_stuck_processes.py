"""regroup's own processes, stopped for real. `tests/core/node/test_liveness.py` has more cases."""

import os
import signal

import psutil
import pytest
from harness import GLOO

pytestmark = pytest.mark.slow


def test_a_stuck_keeper_is_named_and_the_job_restarts(jobs):
    script = """
    if ATTEMPT == 0:
        mark(f"pid{RANK}", os.getpid())
        forever() if RANK else dist.barrier()
    """
    job = jobs.run(GLOO, script, restarts=1)
    job.fact("pid0")
    rank = psutil.Process(job.fact("pid1"))
    rank.parent().suspend()
    rank.kill()
    incident = job.ends(0).incident
    assert incident["rank"] == 1 and "did not answer" in incident["notes"][0]
    assert "keeps rank 1 does not answer" in job.err and "network" not in job.err


def test_a_stuck_template_is_replaced(jobs):
    script = """
    if ATTEMPT == 0:
        mark(f"pid{RANK}", os.getpid())
        forever()
    """
    job = jobs.run(GLOO, script, restarts=1)
    job.fact("pid0")
    rank = job.fact("pid1")
    [template] = job.named("template")
    template.suspend()
    for standby in job.named("standby"):
        standby.kill()
    os.kill(rank, signal.SIGKILL)
    assert job.ends(0).incident["rank"] == 1 and "imports torch has not answered" in job.err


def test_a_stuck_writer_does_not_make_the_launcher_deaf(jobs):
    script = """
    import regroup
    state = regroup.State(model=torch.nn.Linear(1, 1))
    for step in state.steps(10, every=1, directory="ckpt", save_every=2):
        if step == 3:
            until("stopped")
        if step == 5:
            mark("later")
            forever()
    """
    job = jobs.run(GLOO, script, ranks=1)
    job.wait_for((jobs.folder / "ckpt/step-00000002").exists, "a checkpoint")
    [writer] = job.named("writer")
    writer.suspend()
    job.tell("stopped"), job.fact("later"), job.signal(signal.SIGTERM)
    assert "cannot write the checkpoint of step" in job.ends(143).err
    assert "ckpt has not answered" in job.err
    assert (jobs.folder / "ckpt/step-00000002/regroup.json").exists()
