"""Nothing outlives its attempt or the job, whichever process is killed."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import GLOO, LOADER, is_gone, wait_until

STRAYS = """
DEAF = "trap '' TERM; echo $$; exec sleep 1000"
def strays():
    commands = [
        ["sh", "-c", DEAF],
        ["sh", "-c", f'sh -c "$0" & wait', DEAF],
        ["setsid", "sh", "-c", DEAF],
        ["sh", "-c", f'(setsid sh -c "$0" &)', DEAF],
    ]
    return [int(subprocess.Popen(c, stdout=subprocess.PIPE).stdout.readline()) for c in commands]
"""


def test_sigkill_of_the_launcher_takes_the_whole_tree_along(jobs):
    job = jobs.run(
        GLOO, LOADER, STRAYS, "mark(f'up{RANK}', strays())\nfor _ in batches: pass", restarts=1
    )
    job.fact("up0"), job.fact("up1")
    job.signal(signal.SIGKILL)
    wait_until(lambda: not job.processes(), "the tree to go")
    assert list(job.temp.glob("regroup_*")) == []


def test_sigkill_of_the_launcher_while_torch_is_imported(jobs):
    job = jobs.run("mark('ran')")
    job.wait_for(lambda: len(job.processes()) > 1, "the template")
    job.signal(signal.SIGKILL)
    wait_until(lambda: not job.processes(), "the template to go")
    assert not job.has("ran")


def test_descendants_are_gone_before_the_next_attempt_and_a_bystander_lives(jobs):
    with subprocess.Popen(["sleep", "1000"]) as bystander:
        try:
            job = jobs.run(
                STRAYS,
                """
                if ATTEMPT == 0:
                    mark("strays", strays())
                    os.kill(os.getpid(), signal.SIGKILL)
                old = json.loads((FACTS / "strays").read_text())
                mark("left", [pid for pid in old if os.path.exists(f"/proc/{pid}")])
                strays()
                """,
                ranks=1,
                restarts=1,
            ).ends(0)
            assert len(job.fact("strays")) == 4 and job.fact("left") == []
            assert bystander.poll() is None
        finally:
            bystander.kill()


@pytest.mark.parametrize("name", ["keeper", "template", "store", "standby"])
def test_the_job_outlives_each_of_regroups_own_processes(jobs, name):
    job = jobs.run(
        STRAYS,
        """
        if ATTEMPT == 0:
            mark("strays", strays())
            until("go")
            sys.exit(1)
        old = json.loads((FACTS / "strays").read_text())
        mark("left", [pid for pid in old if os.path.exists(f"/proc/{pid}/exe")])
        """,
        ranks=1,
        restarts=1,
    )
    job.fact("strays")
    job.wait_for(lambda: job.named("standby") and len(job.named("store")) == 2, "the standbys")
    doomed = job.named(name)
    job.signal(signal.SIGSTOP)  # Else the restart could begin between two of these kills.
    for process in doomed:
        process.kill()
    wait_until(lambda: all(is_gone(process.pid) for process in doomed), "their deaths")
    job.signal(signal.SIGCONT)
    job.tell("go")
    assert job.ends(0).fact("left") == [] and job.report["attempts"] == 2


def test_a_process_that_cannot_be_killed_is_named_and_not_waited_for(jobs):
    cgroup = Path(f"/sys/fs/cgroup/freezer/regroup-test-{os.getpid()}")
    try:
        cgroup.mkdir()
    except OSError:
        pytest.skip("needs the cgroup v1 freezer, which holds a process against SIGKILL")
    try:
        job = jobs.run(
            "mark('child', subprocess.Popen(['sleep', '1000']).pid)\nuntil('go')",
            ranks=1,
            env={"TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "0.5"},
        )
        child = job.fact("child")
        (cgroup / "cgroup.procs").write_text(str(child))
        (cgroup / "freezer.state").write_text("FROZEN")
        wait_until(lambda: (cgroup / "freezer.state").read_text() == "FROZEN\n", "the freeze")
        job.tell("go")
        assert job.process.wait() == 0 and f"SIGKILL did not end pid {child} (sleep" in job.err
    finally:
        (cgroup / "freezer.state").write_text("THAWED")
        wait_until(lambda: not (cgroup / "cgroup.procs").read_text(), "the thaw")
        cgroup.rmdir()
