"""A restart in place gets every rank out of its function, wherever it is."""

import re

import pytest
from harness import OUR_SOURCE, needs_recorder
from in_place import START, restart_modes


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
