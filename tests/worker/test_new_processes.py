"""Which ranks of a `restartable` function get a new process after all."""

import re

from in_place import START, kept, restart_modes


def test_only_the_rank_that_cannot_stay_gets_a_new_process(jobs):
    job = jobs.run(
        START,
        """
        import ctypes
        from regroup.torch_compat import torch_reset
        def swallows():
            while True:
                try: mark("ready1"), forever()
                except: pass
        def holds_the_gil():
            try:
                mark("ready2"), ctypes.PyDLL(None).sleep(1000)
            finally:  # In case the abort comes before the first sleep does.
                ctypes.PyDLL(None).sleep(1000)
        def has_a_bad_device():
            torch.cuda.is_initialized = lambda: True
            torch.cuda.current_device, torch.cuda.set_device = lambda: 0, lambda _: None
            mark("ready3"), forever()
        def overstays_its_guard():
            with regroup.uninterrupted():
                mark("ready4"), forever()
        CASES = [
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            swallows, holds_the_gil, has_a_bad_device, overstays_its_guard, lambda: sys.exit(3),
        ]
        @regroup.restartable(abort_timeout=1.5)
        def main():
            attempt = join()
            if attempt < len(CASES):
                if RANK == 1:
                    CASES[attempt]()
                if RANK == 0:
                    until(f"ready{attempt}")
                    raise ValueError(attempt)
                forever()
        main()
        """,
        ranks=3,
        restarts=6,
    ).ends(0)
    assert restart_modes(job) == ["warm"] * 6
    assert [kept(job, attempt, 3) for attempt in range(1, 7)] == [[0, 2]] * 6
    assert [i["rank"] for i in job.incidents] == [1, 0, 0, 0, 0, 1]
    assert job.err.count("rank 1 did not leave its function within 1.5 s") == 3


def test_a_rank_whose_import_has_set_a_mode_gets_a_new_process(jobs):
    (jobs.folder / "sets.py").write_text("import torch\ntorch.device('meta').__enter__()")
    (jobs.folder / "plain.py").write_text("import torch\nwith torch.no_grad(): import colorsys")
    job = jobs.run(
        START,
        """
        @regroup.restartable
        def main():
            attempt = join()
            with torch.no_grad():
                import plain
            if RANK == 1:
                import sets
            mark(f"meta{attempt}-{RANK}", torch.ones(1).is_meta)
            if attempt == 0:
                until("meta0-1")
                forever() if RANK else 1 / 0
        main()
        """,
        restarts=1,
    ).ends(0)
    assert [job.fact(f"meta1-{rank}") for rank in range(2)] == [False, True]
    assert kept(job, 1, 2) == [0] and "rank 1 gets a new process: importing sets has" in job.err


def test_a_rank_whose_on_rank_zero_has_set_a_mode_gets_a_new_process(jobs):
    script = """
    import regroup, torch
    def sets_what_stays():
        with torch.no_grad():
            torch.set_default_dtype(torch.float64), torch.set_default_device("meta")
    @regroup.restartable
    def main():
        attempt = regroup.attempt()
        regroup.on_rank_zero(sets_what_stays)
        if attempt:
            name = "named" if attempt > 1 else None
            regroup.on_rank_zero(lambda: torch.set_grad_enabled(False), name=name)
        one = torch.ones(1)
        mark(f"seen{attempt}", [torch.is_grad_enabled(), str(one.dtype), one.is_meta])
        if attempt < 3:
            raise (KeyError, OSError, TypeError)[attempt]
    main()
    """
    job = jobs.run(script, ranks=1, restarts=3).ends(0)
    assert [job.fact(f"seen{at}") for at in (1, 2, 3)] == [[False, "torch.float64", True]] * 3
    assert [mode == "in-process" for mode in restart_modes(job)] == [True, False, False]
    assert len(re.findall(r"new process: on_rank_zero at \S*train.py:\d+ has set", job.err)) == 2


def test_a_failure_that_the_process_keeps_gets_new_ones_the_third_time(jobs):
    job = jobs.run(
        START,
        """
        @regroup.restartable
        def main():
            join()
            assert ATTEMPT or RANK, "this process is spoilt"
        main()
        """,
        restarts=5,
    ).ends(0)
    assert restart_modes(job) == ["in-process", "in-process", "warm"] and kept(job, 3, 2) == []


def test_failures_outside_the_function_and_in_a_later_call_restart_the_script(jobs):
    job = jobs.run(
        START,
        """
        @regroup.restartable
        def stage(name):
            attempt = join()
            if name == "second" and RANK == 1 and attempt in (1, 2):
                os.kill(os.getpid(), signal.SIGKILL) if attempt == 2 else 1 / 0
            dist.barrier()
            mark(f"{name}{attempt}")
        stage("first")
        assert not dist.is_initialized()
        if regroup.attempt() == 0:
            assert RANK == 0
            forever()
        stage("second")
        """,
        restarts=3,
    ).ends(0)
    assert restart_modes(job) == ["warm", "in-process", "warm"] and kept(job, 3, 2) == []
    assert job.has("first3") and job.has("second3") and not job.has("first2")


def test_a_stopped_rank_is_not_waited_for_when_another_fails(jobs):
    script = """
    import psutil
    @regroup.restartable(abort_timeout=1000)
    def main():
        if join() == 0 and RANK == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            forever()
        if regroup.attempt() == 0:
            peer = psutil.Process(json.loads((FACTS / "pid0-1").read_text()))
            while peer.status() != "stopped":
                time.sleep(0.01)
            raise KeyError
    main()
    """
    assert restart_modes(jobs.run(START, script, restarts=1).ends(0)) == ["in-process"]
