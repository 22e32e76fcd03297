"""The signals that stop a job, or end its ranks after a failure, and what ranks may do then."""

import os
import signal
import sys

import pytest
from harness import GLOO, LOADER, REGROUP, is_gone, wait_until


def test_sigterm_lets_the_ranks_save_while_their_loaders_live(jobs):
    job = jobs.run(
        GLOO,
        LOADER,
        """
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        mark(f"up{RANK}")
        while not stop.is_set():
            next(batches)
        for _ in range(200):
            next(batches)
        dist.barrier()
        mark(f"saved{RANK}")
        """,
        restarts=3,
    )
    job.fact("up0"), job.fact("up1")
    job.signal(signal.SIGTERM)
    job.ends(143)
    assert job.has("saved0") and job.has("saved1")
    assert (job.report["outcome"], job.report["attempts"], job.incidents) == ("stopped", 1, [])


def test_a_stop_reaches_a_wrapper_and_its_python_which_may_outlive_it(jobs):
    script = jobs.script(
        """
        signal.signal(signal.SIGTERM, lambda *_: mark("told"))
        mark("up", os.getppid())
        until("told", "go")
        mark("saved")
        """
    )
    wrapper = f"trap 'touch trapped; exit' TERM; {sys.executable} {script} & wait; touch next"
    job = jobs.start(*REGROUP, "--no-python", "sh", "-c", wrapper)
    shell = job.fact("up")
    job.signal(signal.SIGTERM)
    wait_until(lambda: is_gone(shell), "the wrapper")
    job.tell("go")
    assert job.ends(143).has("saved")
    assert (jobs.folder / "trapped").exists() and not (jobs.folder / "next").exists()


def test_a_signal_to_every_process_is_a_stop_and_no_incident(jobs):
    job = jobs.run("mark(f'up{RANK}')\nforever()", restarts=3)
    job.fact("up0"), job.fact("up1")
    job.signal(signal.SIGSTOP)  # So that the ranks are sure to die before the agent has its own.
    for process in job.processes():
        process.terminate()
    job.signal(signal.SIGCONT)
    assert (job.ends(143).report["attempts"], job.incidents) == (1, [])


def test_the_grace_ends_in_sigkill_and_an_error_in_it_is_shown(jobs):
    job = jobs.run(
        """
        def save(*_):
            raise OSError("cannot save")
        signal.signal(signal.SIGTERM, save if RANK else signal.SIG_IGN)
        mark(f"up{RANK}")
        forever()
        """,
        flags=["--shutdown-timeout", "2"],
    )
    job.fact("up0"), job.fact("up1")
    job.signal(signal.SIGTERM)
    assert "killing rank 0" in job.ends(143).err and "OSError: cannot save" in job.err


def test_survivors_run_their_finally_blocks_and_sigterm_handlers(jobs):
    job = jobs.run(
        GLOO,
        """
        if RANK == 2:
            signal.signal(signal.SIGTERM, lambda *_: mark("handled"))
        try:
            mark(f"up{RANK}")
            if RANK == 0:
                until("up1", "up2", "up3")
                raise ValueError
            forever() if RANK == 1 else dist.recv(torch.ones(1), 5 - RANK)
        finally:
            mark(f"finally{RANK}")
        """,
        ranks=4,
    ).ends(1)
    assert all(map(job.has, ["handled", "finally1", "finally2", "finally3"]))
    assert job.incident["victims"] == [1, 2, 3]


def test_survivors_that_cannot_or_will_not_unwind_are_ended(jobs):
    job = jobs.run(
        """
        import ctypes
        if ATTEMPT:
            sys.exit()
        if RANK == 0:
            until("up1", "up2", "up3")
            sys.exit(3)
        if RANK == 3:
            threading.Thread(target=forever).start()
        while True:
            try:
                mark(f"up{RANK}")
                if RANK == 1:
                    ctypes.PyDLL(None).sleep(1000)  # With the GIL.
                forever()
            except BaseException:
                if RANK == 3:
                    raise
        """,
        ranks=4,
        restarts=1,
        flags=["--shutdown-timeout", "1000"],
    ).ends(0)
    assert job.incident["rank"] == 0 and "sending SIGTERM to rank 3, whose threads" in job.err


@pytest.mark.parametrize(
    ("place", "restarts"),
    [("atexit.register(upload)", 0), ("upload()", 1)],
    ids=["atexit", "finally"],
)
def test_a_victims_tracker_has_the_shutdown_timeout(jobs, place, restarts):
    job = jobs.run(
        f"""
        def upload():
            until("go")
            mark("uploaded")
        if ATTEMPT:
            sys.exit()
        if RANK == 1:
            until("up")
            sys.exit(3)
        try:
            mark("up")
            forever()
        finally:
            {place}
        """,
        restarts=restarts,
        flags=["--shutdown-timeout", "1000"],
    )
    job.said("rank 0 may take up to 1000 s to clean up")
    job.tell("go")
    assert job.ends(0 if restarts else 3).has("uploaded") and "SIGTERM" not in job.err


def test_nohup_and_early_warnings_leave_the_job_running(jobs):
    script = jobs.script(
        """
        got = []
        def note(signum, _):
            got.append(signum)
            mark(f"got{RANK}-{len(got)}")
        if RANK < 2:
            signal.signal(signal.SIGUSR1, note)
            signal.signal(signal.SIGUSR2, note)
        mark(f"up{RANK}", os.getpid())
        until("go")
        mark(f"all{RANK}", got)
        """
    )
    job = jobs.start("nohup", *REGROUP, "--nproc-per-node=3", script)
    deaf = [job.fact(f"up{rank}") for rank in range(3)][2]
    job.signal(signal.SIGHUP)
    everyone = [process for process in job.processes() if process.pid not in (deaf, job.pid)]
    for pid in [*(process.pid for process in everyone), job.pid]:  # As Slurm does.
        os.kill(pid, signal.SIGUSR1)
    job.fact("got0-1"), job.fact("got1-1")
    job.signal(signal.SIGUSR2)
    job.fact("got0-2"), job.fact("got1-2")
    job.said("no handler")
    job.tell("go")
    job.ends(0)
    assert job.fact("all0") == job.fact("all1") == [signal.SIGUSR1, signal.SIGUSR2]
