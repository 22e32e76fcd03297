"""`regroup drill`: its judging by table, and real drills."""

import re
import signal
import sys

import pytest
from harness import GLOO, needs_recorder
from msgspec.structs import replace

from regroup.cli import main
from regroup.core import drill
from regroup.core.drill import Run
from regroup.core.faults import Fault
from regroup.core.incident import Incident
from regroup.core.story import Injection, Story
from regroup.report.drill import explanation

KILLED = Incident(kind="signal", rank=1, summary="", injected=True, downtime_s=0.1)
OWN = Incident(kind="exception", rank=0, summary="KeyError: 'x'", downtime_s=0.1)
DOWN = replace(KILLED, downtime_s=None)


def story(*incidents, fired=True, attempts=2, outcome="running"):
    injections = (Injection(0, "kill", 1, fired),)
    return Story(
        run_id="", incidents=incidents, attempts=attempts, outcome=outcome, injections=injections
    )


@pytest.mark.parametrize(
    ("result", "run"),
    [
        ("recovered", Run(story(KILLED))),
        ("recovered", Run(story(DOWN, outcome="succeeded"))),
        ("wrong-verdict", Run(story(replace(OWN, kind="signal")))),
        ("wrong-verdict", Run(story(replace(KILLED, kind="exit")))),
        ("own-failure", Run(story(OWN, fired=False))),
        ("own-failure", Run(story(OWN, KILLED))),
        ("failed-again", Run(story(KILLED, OWN))),
        ("not-restarted", Run(story(DOWN, attempts=1, outcome="failed"))),
        ("not-up", Run(story(DOWN))),
        ("not-stopped", Run(story(KILLED), stopped=False)),
        ("leftovers", Run(story(KILLED), left=("pid 7",))),
        ("unnoticed", Run(story())),
        ("ended-early", Run(story(outcome="succeeded", fired=False))),
        ("not-injected", Run(story(fired=False))),
        ("not-started", Run(story(attempts=0))),
    ],
)
def test_judging(result, run):
    finding = drill.judge(Fault("kill", 1, 2.0), run)
    assert finding.result == result
    assert finding.failed == bool(explanation(finding)) == (result != "recovered")


def test_the_plan_and_when_a_run_has_shown_enough():
    turns = [(fault.kind, fault.rank) for fault in drill.plan([], 2)]
    assert turns == [("raise", 1), ("kill", 0), ("hang", 1), ("freeze", 0)]
    assert drill.has_trained_on(1, 8, 60) and not drill.has_trained_on(0.5, 99, 60)
    assert drill.has_trained_on(90, 0, 60) and not drill.has_trained_on(61, 7, 60)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nnodes 2", "one node"),
        ("--max-restarts 0", "no recovery"),
        ("--inject kill:every=1", "not every="),
        ("--inject hang:after=1", "another rank"),
        ("", "no script"),
    ],
)
def test_refusals(capfd, flags, words):
    assert main(["drill", *flags.split(), "missing.py"]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert words in line


def start(jobs, flags, *parts):
    command = (sys.executable, "-m", "regroup", "drill", *flags.split(), jobs.script(*parts))
    return jobs.start(*command, "--inject", "mine", env={"PET_REPORT": None})


def rows(job):
    return [re.split("  +", line) for line in job.out.splitlines()[1:]]


@pytest.mark.slow
@needs_recorder
def test_a_script_that_never_ends_recovers_from_each_fault(jobs):
    faults = " ".join(f"--inject {kind}:after=0.2" for kind in ("raise", "kill", "hang", "freeze"))
    job = start(
        jobs,
        f"--nproc-per-node 2 --hang-timeout 2 {faults}",
        GLOO,
        "assert sys.argv[1:] == ['--inject', 'mine']\n",
        "while True:\n    dist.barrier()\n    time.sleep(0.01)",
    ).ends(0)
    verdicts = ["exception, rank 1", "signal, rank 0", "hang, rank 1", "hang, rank 0"]
    assert [row[1] for row in rows(job)] == verdicts
    assert {(*row[2:4], *row[5:]) for row in rows(job)} == {("yes", "warm", "0", "recovered")}
    assert "[4/4] up again" in job.err and list(job.temp.iterdir()) == []


def test_a_script_that_cannot_resume_fails_the_drill(jobs):
    job = start(jobs, "--inject kill:after=0", GLOO, "assert not ATTEMPT, 'no resume'\nforever()")
    assert rows(job.ends(1))[0][-1] == "FAILED"
    log = re.search(r"failed again after the restart: .*no resume. Output: (.*)", job.err)[1]
    with open(log) as output:
        assert "This fault was injected" in output.read()


def test_a_script_that_fails_by_itself_is_run_once(jobs):
    job = start(jobs, "--cold", "raise KeyError('mine')").ends(1)
    assert [row[-1] for row in rows(job)] == ["NOT DRILLED", "not run", "not run", "not run"]
    assert "fails by itself" in job.err and "KeyError: 'mine'" in job.err


def test_a_script_that_ends_before_the_fault(jobs):
    job = start(jobs, "--cold --inject kill:after=60 --inject hang:after=1", "").ends(1)
    assert [row[-1] for row in rows(job)] == ["NOT DRILLED", "skipped"]
    assert "ended before the fault" in job.err


def test_ctrl_c_leaves_nothing(jobs):
    job = start(
        jobs, "--cold", "subprocess.Popen(['setsid', 'sleep', '999'])\nmark('up')\nforever()"
    )
    job.fact("up")
    job.signal(signal.SIGINT)
    assert job.ends(130).out == "" and list(job.temp.iterdir()) == []


def test_what_outlives_a_launcher_is_counted_and_killed(jobs):
    job = start(jobs, "--cold --inject kill:after=60", "mark('up')\nforever()")
    job.fact("up")
    [launcher] = [process for process in job.processes() if process.ppid() == job.pid]
    for process in launcher.children(recursive=True):
        process.suspend()  # So that no keeper can clean up.
    launcher.kill()
    assert int(rows(job.ends(1))[0][5]) > 0
