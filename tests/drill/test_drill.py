"""`regroup drill`: its judging by table, and real drills."""

import re
import signal
import sys

import pytest
from harness import GLOO, ROOT, needs_recorder
from msgspec.structs import replace

from regroup.cli import main
from regroup.core.diagnosis.incident import Incident
from regroup.core.drill import runs
from regroup.core.drill.faults import Fault
from regroup.core.drill.runs import Run
from regroup.core.drill.trail import Note
from regroup.core.report import Injection, Report
from regroup.drill.text import caveat, explanation

KILLED = Incident(kind="signal", rank=1, summary="", injected=True, downtime_s=0.1)
OWN = Incident(kind="exception", rank=0, summary="KeyError: 'x'", downtime_s=0.1)
DOWN = replace(KILLED, downtime_s=None)


def report(*incidents, fired=True, attempts=2, outcome="running"):
    injections = (Injection(0, "kill", 1, fired),)
    return Report(
        run_id="", incidents=incidents, attempts=attempts, outcome=outcome, injections=injections
    )


@pytest.mark.parametrize(
    ("result", "run"),
    [
        ("recovered", Run(report(KILLED))),
        ("recovered", Run(report(DOWN, outcome="succeeded"))),
        ("wrong-verdict", Run(report(replace(OWN, kind="signal")))),
        ("wrong-verdict", Run(report(replace(KILLED, kind="exit")))),
        ("own-failure", Run(report(OWN, fired=False))),
        ("own-failure", Run(report(OWN, KILLED))),
        ("failed-again", Run(report(KILLED, OWN))),
        ("not-restarted", Run(report(DOWN, attempts=1, outcome="failed"))),
        ("not-up", Run(report(DOWN))),
        ("not-stopped", Run(report(KILLED), stopped=False)),
        ("leftovers", Run(report(KILLED), left=("pid 7",))),
        ("unnoticed", Run(report())),
        ("ended-early", Run(report(outcome="succeeded", fired=False))),
        ("not-injected", Run(report(fired=False))),
        ("not-started", Run(report(attempts=0))),
    ],
)
def test_judging(result, run):
    finding = runs.judge(Fault("kill", 1, 2.0), run)
    assert finding.result == result
    assert finding.failed == bool(explanation(finding)) == (result != "recovered")


def test_a_script_may_catch_the_injected_exception_and_exit():
    def judge(**changes):
        return runs.judge(Fault("raise", 1, 2.0), Run(report(replace(KILLED, **changes)))).result

    assert judge(kind="exception") == judge(kind="exit") == "recovered"
    assert judge(kind="exit", rank=0) == judge(kind="signal") == "wrong-verdict"


def test_the_plan_and_when_a_run_has_shown_enough():
    turns = [(fault.kind, fault.rank) for fault in runs.plan([], 2)]
    assert turns == [
        ("raise", 1),
        ("kill", 0),
        ("hang", 1),
        ("freeze", 0),
        ("diverged", 1),
        ("unhealthy", 0),
    ]

    def enough(trail, up_s):
        return runs.has_shown_enough(trail, up_s, Fault("kill", 1, 2.0), 2, hang_timeout_s=60)

    assert enough({}, 90) and not enough({}, 89)
    assert enough(trail(8, 8), 1) and not enough(trail(8, 8), 0.5)
    assert not enough(trail(8, 7), 999) and not enough(trail(7, 8), 999)


def trail(*reached):
    """Rank 1 was struck after step 7, and the ranks have come so far since."""
    return {(0, 1): [Note("0", 7)]} | {(1, r): [Note("0", step)] for r, step in enumerate(reached)}


@pytest.mark.parametrize("outcome", ["running", "succeeded"])
def test_a_job_whose_steps_are_known_has_to_get_beyond_its_fault(outcome):
    def judge(*reached):
        run = Run(report(KILLED, outcome=outcome), trail=trail(*reached))
        return runs.judge(Fault("kill", 1, step=7), run, ranks=2)

    assert judge(8, 8).result == "recovered" and not caveat([judge(8, 8)])
    assert judge(8, 7).failed and "not get beyond step 7" in explanation(judge(8, 7))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nnodes 2", "one node"),
        ("--max-restarts 0", "no recovery"),
        ("--inject kill:every=1", "not every="),
        ("--inject hang:after=1", "another rank"),
        ("--inject kill", "say when"),
        ("--compare --inject kill:step=0", "1 or more"),
        ("--compare --inject kill:rank=0", "no script"),
        ("", "no script"),
    ],
)
def test_refusals(capfd, flags, words):
    assert main(["drill", *flags.split(), "missing.py"]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert words in line


def start(jobs, flags, *parts):
    command = (sys.executable, "-m", "regroup", "drill", *flags.split(), jobs.script(*parts))
    return jobs.start(*command, "--compare", "--inject", "mine", env={"PET_REPORT": None})


def rows(job):
    return [re.split("  +", line) for line in job.out.splitlines()[1:]]


@pytest.mark.slow
@needs_recorder
def test_a_script_that_never_ends_recovers_from_each_fault(jobs):
    """Under the guide's command. As Hydra does, the script turns an exception into an exit."""
    guide = (ROOT / "docs/drills.md").read_text()
    flags = re.search(r"```sh\nregroup drill (.*) train.py\n", guide)[1]
    faults = " ".join(f"--inject {kind}:after=0.2" for kind in ("raise", "kill", "hang", "freeze"))
    job = start(
        jobs,
        f"{flags} --hang-timeout 2 {faults}",
        GLOO,
        "assert sys.argv[1:] == ['--compare', '--inject', 'mine']\n",
        """
        import regroup
        try:
            for _ in regroup.State().steps(10**9):
                dist.barrier()
        except Exception:
            sys.exit(1)
        """,
    ).ends(0)
    verdicts = ["exception, rank 1", "signal, rank 0", "hang, rank 1", "hang, rank 0"]
    assert [row[1] for row in rows(job)] == verdicts
    assert {(*row[2:4], *row[5:]) for row in rows(job)} == {("yes", "warm", "0", "recovered")}
    assert "[4/4] up again" in job.err and list(job.temp.iterdir()) == []
    assert "Not shown" not in job.err


def test_collectives_in_the_set_up_are_not_taken_for_training(jobs):
    script = """
    for _ in range(20):
        dist.barrier()
        time.sleep(0.05)
    time.sleep(3)  # The model is loaded.
    assert not ATTEMPT, "resume is broken"
    forever()
    """
    job = start(jobs, "--nproc-per-node 2 --inject kill:after=0.1", GLOO, script).ends(1)
    assert rows(job)[0][-1] == "FAILED" and "resume is broken" in job.err


def test_with_no_steps_it_says_what_was_not_shown(jobs):
    job = start(jobs, "--inject kill:after=0", GLOO, "ATTEMPT or forever()").ends(0)
    head = job.out.splitlines()[0].split()
    assert head == ["FAULT", "VERDICT", "RIGHT", "RUNG", "DOWNTIME", "LEFT", "RESULT"]
    assert rows(job)[0][-1] == "recovered"
    assert "came up again and ran to its end" in job.err and "Not shown: that it trains" in job.err


def test_a_state_that_comes_after_a_long_set_up_is_struck_after_a_step(jobs):
    script = """
    import regroup
    if not (FACTS / "slow").exists():  # As long as it takes for the first fault to come.
        mark("slow")
        forever()
    first = None
    for step in regroup.State().steps(10**9):
        first = step if first is None else first
        assert not first, "it cannot resume"
    """
    job = start(jobs, "--inject kill:after=1 --inject raise:after=1", GLOO, script).ends(1)
    assert "once more" in job.err and "[2/2] raise on rank 0, after step 1" in job.err
    assert [row[-1] for row in rows(job)] == ["FAILED", "FAILED"] and "cannot resume" in job.err


def test_a_script_that_cannot_resume_fails_the_drill(jobs):
    job = start(jobs, "--inject kill:after=0", GLOO, "assert not ATTEMPT, 'no resume'\nforever()")
    assert rows(job.ends(1))[0][-1] == "FAILED"
    log = re.search(r"failed again after the restart: .*no resume. Output: (.*)", job.err)[1]
    with open(log) as output:
        assert "This fault was injected" in output.read()


def test_a_script_that_fails_by_itself_is_run_once(jobs):
    job = start(jobs, "--cold", "raise KeyError('mine')").ends(1)
    assert [row[-1] for row in rows(job)] == ["NOT DRILLED", *["not run"] * 5]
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
