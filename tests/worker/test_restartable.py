"""How `restartable` is called: under each kind of launch, and with bad input."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from harness import REGROUP
from in_place import START, restart_modes

import regroup


def test_ctrl_c_is_not_retried(jobs):
    script = (
        "@regroup.restartable\ndef main(): join(), mark(f'up{RANK}'), RANK and forever()\nmain()"
    )
    job = jobs.run(START, script, restarts=3)
    job.fact("up0"), job.fact("up1")
    job.signal(signal.SIGINT)
    assert (job.ends(130).report["attempts"], job.incidents) == (1, [])


def test_with_no_budget_the_verdict_says_how_to_allow_the_restart(jobs):
    script = "@regroup.restartable\ndef main(): join(), RANK and 1 / 0, dist.barrier()\nmain()"
    job = jobs.run(START, "log = open(f'log{RANK}', 'w'); log.write('kept')\n", script).ends(1)
    assert "restart in place was possible: give --max-restarts" in job.err
    assert job.err.count("Traceback") == 1 and job.incident["rank"] == 1
    assert (jobs.folder / "log0").read_text() == (jobs.folder / "log1").read_text() == "kept"


def test_it_works_under_a_wrapper_script(jobs):
    script = jobs.script(START, "@regroup.restartable\ndef main(): assert join() or RANK\nmain()")
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--no-python"]
    job = jobs.start(*REGROUP, *flags, "sh", "-c", f"{sys.executable} {script}; exit $?").ends(0)
    assert restart_modes(job) == ["in-process"]


def test_with_no_launcher_it_runs_once_with_the_safe_teardown():
    calls = []

    @regroup.restartable(abort_timeout=1)
    def main(error):
        calls.append(regroup.attempt())
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if error:
            raise error
        return "result"

    with pytest.raises(KeyError):
        main(KeyError())
    assert main(None) == "result" and calls == [0, 0] and not dist.is_initialized()
    assert regroup.run_id() == regroup.run_id()


def test_bad_input():
    def generator():
        yield

    async def coroutine():
        pass

    for function in (generator, coroutine):
        with pytest.raises(TypeError, match="generator or coroutine"):
            regroup.restartable(function)
    with pytest.raises(ValueError, match="negative"):
        regroup.restartable(abort_timeout=-1)
    inner = regroup.restartable(print)
    with pytest.raises(RuntimeError, match="nested"):
        regroup.restartable(inner)()
    with pytest.raises(RuntimeError, match="main thread"), ThreadPoolExecutor(1) as pool:
        pool.submit(inner).result()


def test_the_templates_heap_stays_frozen_unless_a_loader_is_from_before(jobs):
    script = """
    import gc, torch, regroup
    regroup.restartable(lambda: None)()
    assert gc.get_freeze_count() > 100_000
    loader = torch.utils.data.DataLoader([1])
    def is_walked():
        return any(found is loader for found in gc.get_objects())
    assert not regroup.restartable(is_walked)() and is_walked()
    """
    jobs.run(script, ranks=1).ends(0)
