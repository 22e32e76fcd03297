"""The verdict names the cause, not a victim."""

import json
import os
import signal
import socket

import pytest
from harness import GLOO, OUR_SOURCE, REGROUP

both_ways = pytest.mark.parametrize("flags", [(), ("--cold",)], ids=["warm", "cold"])


def test_a_healthy_job_prints_nothing(jobs):
    job = jobs.run(GLOO, "dist.destroy_process_group()").ends(0)
    assert (job.out, job.err) == ("", "")
    assert (job.report["outcome"], job.report["attempts"], job.incidents) == ("succeeded", 1, [])
    assert list(job.temp.iterdir()) == []


@both_ways
def test_the_last_screen_has_the_cause_while_another_rank_prints(jobs, flags):
    job = jobs.run(
        GLOO,
        """
        def load_batch():
            until("there0")
            raise ValueError("bad batch")
        try:
            mark(f"there{RANK}")
            load_batch() if RANK == 1 else dist.barrier()
        finally:
            for line in range(500 * (RANK == 0)):
                print("chatter", line, file=sys.stderr)
        """,
        flags=flags,
    ).ends(1)
    screen = "\n".join(job.err.splitlines()[-24:])
    assert f"rank 1 ({socket.gethostname()}, pid " in screen
    assert "in load_batch" in screen and "ValueError: bad batch" in screen
    assert job.err.count("Traceback") == 1 and "chatter 499" in job.err
    assert OUR_SOURCE not in job.incident["traceback"]
    assert (job.incident["kind"], job.incident["victims"]) == ("exception", [0])
    assert (job.report["outcome"], job.incident["recovery"]) == ("failed", "none")


@pytest.mark.parametrize(
    "place", ["atexit.register(linger)", "linger()"], ids=["atexit", "finally"]
)
def test_a_rank_that_lingers_after_its_victims_have_died_is_the_cause(jobs, place):
    job = jobs.run(
        GLOO,
        f"""
        def linger():
            until("go")
            mark("lingered")
        mark(f"pid{{RANK}}", os.getpid())
        try:
            if RANK == 2:
                until("pid0", "pid1")
                raise ValueError("the true cause")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            if RANK == 2:
                {place}
        """,
        ranks=3,
    )
    victims = [job.fact("pid0"), job.fact("pid1")]
    job.wait_for(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in victims), "the victims")
    job.tell("go")
    incident = job.ends(1).incident
    assert (incident["rank"], incident["summary"]) == (2, "ValueError: the true cause")
    assert incident["victims"] == [0, 1] and job.has("lingered")


@both_ways
def test_each_attempt_keeps_its_own_cause(jobs, flags):
    job = jobs.run(
        GLOO,
        """
        import ctypes
        def crash_here():
            ctypes.string_at(0)
        if RANK == 1:
            [
                lambda: os.kill(os.getpid(), signal.SIGKILL),
                lambda: sys.exit(0),
                crash_here,
                lambda: sys.exit(42),
            ][ATTEMPT]()
        dist.barrier()
        """,
        restarts=3,
        flags=flags,
    ).ends(42)
    assert [(i["attempt"], i["kind"], i["rank"], i["status"]) for i in job.incidents] == [
        (0, "signal", 1, 137),
        (1, "exit", 1, 1),
        (2, "signal", 1, 139),
        (3, "exit", 1, 42),
    ]
    killed, early, crashed, _ = job.incidents
    assert "SIGKILL" in killed["summary"] and "memory" not in job.err
    assert "status 0" in early["summary"]
    assert "in crash_here" in crashed["traceback"] and "in crash_here" in job.err
    assert OUR_SOURCE not in crashed["traceback"]
    mode = "cold" if flags else "warm"
    assert [i["recovery"] for i in job.incidents] == [mode, mode, mode, "none"]
    assert killed["downtime_s"] > 0 and "3 of 3 restarts used" in job.err


def test_the_same_error_on_every_rank_is_shown_once(jobs):
    script = "mark(f'up{RANK}'), until('up0', 'up1', 'up2', 'up3')\nopen('missing.txt')"
    job = jobs.run(GLOO, script, ranks=4).ends(1)
    assert job.err.count("FileNotFoundError") == 1 and "ranks 0-3" in job.err
    assert (job.incident["ranks"], job.incident["victims"]) == ([0, 1, 2, 3], [])


def test_an_error_in_a_victims_clean_up_is_shown_too(jobs):
    job = jobs.run(
        GLOO,
        """
        if RANK == 0:
            until("there")
            raise ValueError("first")
        try:
            mark("there")
            dist.barrier()
        finally:
            raise OSError("the emergency save failed")
        """,
    ).ends(1)
    assert (job.incident["rank"], job.incident["summary"]) == (0, "ValueError: first")
    assert "Another error, on rank 1" in job.err and "OSError: the emergency save" in job.err


def test_a_victim_that_renames_its_error_is_still_a_victim(jobs):
    job = jobs.run(
        GLOO,
        """
        if RANK == 1:
            dist.destroy_process_group()
            forever()
        try:
            dist.barrier()
        except RuntimeError:
            sys.exit(7)
        """,
    ).ends(1)
    assert (job.incident["rank"], job.incident["kind"]) == (1, "exit")


def test_a_huge_traceback_with_escape_codes_is_cut_and_shown_as_text(jobs):
    script = r'raise ValueError("\x1b[2J\x1b]0;title\x07\udcff" + "x" * 100_000_000 + " the end")'
    job = jobs.run(script, ranks=1).ends(1)
    assert len(job.err) < 10_000 and len(json.dumps(job.report)) < 50_000
    assert "\x1b" not in job.err and r"\x1b[2J" in job.err and "the end" in job.err


def test_a_python_under_a_wrapper_script_has_its_traceback_in_the_report(jobs):
    script = jobs.script("assert RANK == 0, 'inside'\nforever()")
    wrapper = f"{REGROUP[0]} {script}; code=$?; [ $code = 1 ] && exit 1; sleep 1000"
    job = jobs.start(*REGROUP, "--nproc-per-node=2", "--no-python", "sh", "-c", wrapper).ends(1)
    assert (job.incident["rank"], job.incident["summary"]) == (1, "AssertionError: inside")


def test_record_writes_its_error_file_and_the_launcher_passes_it_up(jobs):
    ours = jobs.folder / "launcher-error.json"
    job = jobs.run(
        """
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            os.chdir("/")
            raise KeyError("recorded")
        main()
        """,
        ranks=1,
        flags=["--log-dir", "logs"],
        env={"TORCHELASTIC_ERROR_FILE": str(ours)},
    ).ends(1)
    [theirs] = jobs.folder.glob("logs/*/attempt_0/0/error.json")
    assert json.loads(theirs.read_text())["message"]["message"] == "KeyError: 'recorded'"
    passed_up = json.loads(ours.read_text())["message"]
    assert (passed_up["message"], passed_up["errorCode"]) == (job.incident["summary"], 1)


@pytest.mark.parametrize(
    ("content", "summary"),
    [
        ('{"message": "told by file"}', "told by file"),
        ('{"message": {"mess', "exited with status 3"),
    ],
)
def test_a_programs_error_file_is_read_if_it_is_whole(jobs, content, summary):
    program = f"echo '{content}' > $TORCHELASTIC_ERROR_FILE; exit 3"
    assert (
        jobs.start(*REGROUP, "--no-python", "sh", "-c", program).ends(3).incident["summary"]
        == summary
    )


def test_inject_raises_and_kills_once_the_ranks_train(jobs):
    job = jobs.run(
        GLOO,
        """
        while ATTEMPT < 2:
            dist.all_reduce(torch.ones(1))
        """,
        restarts=2,
        flags=["--inject", "raise:rank=0,after=0.1", "--inject", "kill:rank=1,after=3"],
    ).ends(0)
    raised, killed = job.incidents
    assert (raised["kind"], raised["rank"], raised["injected"]) == ("exception", 0, True)
    assert (killed["status"], killed["rank"]) == (128 + signal.SIGKILL, 1)
    assert "train.py" in raised["traceback"] and OUR_SOURCE not in raised["traceback"]


def test_a_deliberate_exit_shows_the_scripts_line_and_no_library_traceback(jobs):
    script = "import argparse\nargparse.ArgumentParser().error('--lr is required')"
    job = jobs.run(script, ranks=1).ends(2)
    assert "train.py" in job.incident["traceback"] and "argparse.py" not in job.err


@pytest.mark.parametrize(
    "words", ["Socket Timeout", "remote process exited", "ncclRemoteError: as our log says"]
)
def test_the_scripts_own_error_is_the_cause_whatever_its_words(jobs, words):
    job = jobs.run(GLOO, f"if RANK: raise RuntimeError('bucket: {words}')\ndist.barrier()").ends(1)
    assert (job.incident["rank"], job.incident["victims"]) == (1, [0])
