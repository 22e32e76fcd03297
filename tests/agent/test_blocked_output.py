"""A console or a disk that takes no more of what the agent writes."""

import resource
import subprocess

import pytest


@pytest.mark.parametrize("tee", [False, True])
def test_a_closed_output_pipe_is_said(jobs, tee):
    job = jobs.run(
        "print('one')\nuntil('go')\nprint('two')",
        ranks=1,
        flags=["--tee=1", "--log-dir=logs"] if tee else [],
        stdout=subprocess.PIPE,
    )
    assert job.process.stdout.readline().endswith(b"one\n")
    job.process.stdout.close()
    job.tell("go")
    assert "Broken pipe" in job.ends(0 if tee else 1).err


def test_a_console_that_nobody_reads_does_not_stop_the_supervision(jobs):
    job = jobs.run(
        "print('x' * 99 * 10_000)\nmark(f'attempt{ATTEMPT}')\nsys.exit(ATTEMPT < 1)",
        ranks=1,
        restarts=1,
        flags=["--tee=1", "--log-dir=logs"],
        stdout=subprocess.PIPE,
    )
    job.fact("attempt1")
    assert job.process.stdout.read().count(b"x") == 2 * 990_000
    job.ends(0)


def test_a_full_disk_is_said_and_the_job_goes_on(jobs):
    job = jobs.run(
        "mark('up')\nuntil('go')\nsys.exit(ATTEMPT < 1)",
        ranks=1,
        restarts=1,
        stderr=subprocess.PIPE,
    )
    job.fact("up")
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (10, 10))  # Its writes fail from here on.
    job.tell("go")
    assert b"cannot write the report" in job.process.stderr.read()
    assert job.ends(0).report["outcome"] == "running" and list(job.facts.glob("*.tmp")) == []
