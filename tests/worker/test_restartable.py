"""Restarts inside the running process, and the ladder below them."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from harness import OUR_SOURCE, REGROUP, needs_recorder
from in_place import START, kept, restart_modes

import regroup


@pytest.mark.parametrize("flags", [(), ("--cold",)], ids=["warm", "cold"])
def test_the_function_is_interrupted_wherever_it_is(jobs, flags):
    job = jobs.run(
        START,
        """
        class Slow:
            def __len__(self): return 9
            def __getitem__(self, index):
                mark("loader", os.getpid())
                forever()
        def spin():
            while True: pass
        def swallow_errors():
            while True:
                try: dist.barrier()
                except Exception: pass
        PLACES = [
            dist.barrier, dist.new_group, spin, forever, swallow_errors,
            lambda: next(iter(torch.utils.data.DataLoader(Slow(), num_workers=1))),
            lambda: "returns",
        ]
        bystander = subprocess.Popen(["sleep", "1000"])
        @regroup.restartable
        def main(argument):
            attempt = join()
            assert str(attempt) == os.environ["TORCHELASTIC_RESTART_COUNT"]
            print("attempt", attempt)
            if attempt == len(PLACES):
                assert not os.path.exists(f"/proc/{json.loads((FACTS / 'loader').read_text())}")
                assert bystander.poll() is None and sys.excepthook.__closure__
                return argument, attempt
            if RANK == 0:
                until(f"there{attempt}", *["loader"] * (attempt == 5))
                raise ValueError(f"fault {attempt}")
            try:
                mark(f"there{attempt}")
                return PLACES[attempt]()
            finally:
                if attempt < 6:
                    time.sleep(0.05)  # Long enough for several more knocks.
                    mark(f"finally{attempt}")
        mark(f"result{RANK}", main("given"))
        """,
        restarts=7,
        flags=[*flags, "--log-dir=logs", "-r1"],
    ).ends(0)
    assert restart_modes(job) == ["in-process"] * 7 and job.fact("pid0-1") == job.fact("pid7-1")
    assert [i["summary"] for i in job.incidents] == [f"ValueError: fault {n}" for n in range(7)]
    assert all(job.has(f"finally{attempt}") for attempt in range(6))
    assert job.fact("result0") == job.fact("result1") == ["given", 7]
    [log] = jobs.folder.glob("logs/*/attempt_3/1/stdout.log")
    assert re.findall("attempt.*", log.read_text()) == ["attempt 3"]
    assert OUR_SOURCE not in job.incidents[0]["traceback"]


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


def test_an_interruption_that_python_ignores_is_raised_again(jobs):
    job = jobs.run(
        START,
        """
        import gc, weakref
        class Thing: pass
        def stay(*_):
            if not (FACTS / f"there{regroup.attempt()}").exists():
                mark(f"there{regroup.attempt()}"), forever()
        class Aliased:
            __del__ = stay
        class Failing:
            def __del__(self): raise KeyError("the script's own")
        def in_collection():
            gc.callbacks.append(stay), gc.collect(0), gc.callbacks.remove(stay)
        PLACES = [lambda: weakref.finalize(Thing(), stay), Aliased, in_collection]
        @regroup.restartable(abort_timeout=10)
        def main():
            attempt = join()
            if attempt == len(PLACES):
                Failing()
                return
            if RANK == 0:
                until(f"there{attempt}")
                raise ValueError(attempt)
            PLACES[attempt]()
            forever()
        main()
        """,
        restarts=3,
    ).ends(0)
    assert restart_modes(job) == ["in-process"] * 3
    assert job.err.count("Exception ignored") == job.err.count("KeyError: ") == 2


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


def test_a_block_of_torchs_that_an_interruption_has_left_open_is_closed(jobs):
    script = """
    import regroup, torch
    @regroup.restartable
    def main():
        if regroup.attempt() == 0:
            torch.no_grad().__enter__(), torch.autocast("cpu", torch.float16).__enter__()
            raise KeyError
        layer, one = torch.nn.Linear(1, 1), torch.ones(1, 1)
        assert layer(one).requires_grad and layer(one).dtype == torch.float32
        for value in (1, 2):
            torch.nn.init.constant_(layer.weight, value), torch.nn.init.zeros_(layer.bias)
            with torch.autocast("cpu"):
                assert layer(one).dtype == torch.bfloat16 and layer(one).item() == value
    main()
    """
    assert restart_modes(jobs.run(script, ranks=1, restarts=1).ends(0)) == ["in-process"]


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


@needs_recorder
def test_faults_during_a_recovery_and_of_every_kind(jobs):
    job = jobs.run(
        START,
        """
        @regroup.restartable
        def main():
            attempt = regroup.attempt()
            mark(f"inside{attempt}-{RANK}")
            if (attempt, RANK) == (1, 0):
                until("inside1-1")
                raise OSError("before the group is built")
            join()
            try:
                mark(f"there{attempt}-{RANK}")
                if (attempt, RANK) == (0, 0):
                    until("there0-1")
                    raise ValueError
                if (attempt, RANK) == (2, 1):
                    regroup.abort("why")
                if (attempt, RANK) == (3, 1):
                    return
                if (attempt, RANK) == (4, 1):
                    forever()
                dist.barrier()
            finally:
                if (attempt, RANK) == (0, 1):
                    os.kill(os.getpid(), signal.SIGKILL)
        main()
        """,
        restarts=5,
        flags=["--hang-timeout=3"],
    ).ends(0)
    assert [(i["kind"], i["rank"], i["recovery"]) for i in job.incidents] == [
        ("exception", 0, "warm"),
        ("exception", 0, "in-process"),
        ("abort", 1, "in-process"),
        ("exit", 1, "in-process"),
        ("hang", 1, "in-process"),
    ]


@needs_recorder
def test_aborts_in_the_midst_of_collectives_never_wait_for_the_deadline(jobs):
    job = jobs.run(
        START,
        """
        @regroup.restartable(abort_timeout=1000)
        def main():
            attempt = join()
            if RANK == attempt % 3 and attempt < 40:
                threading.Timer(attempt / 4000, regroup.abort, [str(attempt)]).start()
            while attempt < 40:
                dist.all_reduce(torch.ones(1000))
        main()
        """,
        ranks=3,
        restarts=40,
    ).ends(0)
    assert [incident["kind"] for incident in job.incidents] == ["abort"] * 40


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


def test_the_guard_holds_the_interruption_until_it_is_left(jobs):
    job = jobs.run(
        START,
        """
        @regroup.restartable
        def main():
            if join():
                return
            if RANK == 0:
                until("writing")
                raise ValueError
            with regroup.uninterrupted():
                mark("writing")
                while not regroup.abort_flag().is_set():
                    time.sleep(0.01)
                time.sleep(0.1)  # Long enough for several knocks.
                mark("written")
            mark("went on")
        main()
        """,
        restarts=1,
    ).ends(0)
    assert restart_modes(job) == ["in-process"] and job.has("written") and not job.has("went on")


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
