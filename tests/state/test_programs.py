"""Random training programs end alike with no State, and after a restore from memory or disk.

`make soak` tries more of them, by PROGRAMS and SEED.
"""

import json
import os
import sys
from pathlib import Path

import pytest
from harness import REGROUP

SCRIPT = Path(__file__).with_name("programs.py")
BATCH = 40  # For one job: a State's memory lasts as long as its job.
FIRST = 1_000_000 * int(os.environ.get("SEED", 0))
BATCHES = pytest.mark.parametrize("first", range(0, int(os.environ.get("PROGRAMS", BATCH)), BATCH))


def outcomes(job):
    return [json.loads(line) for line in job.ends(0).out.splitlines()]


@BATCHES
def test_from_disk(jobs, first):
    job = jobs.start(
        sys.executable, SCRIPT, "disk", FIRST + first, BATCH, env={"OMP_NUM_THREADS": "1"}
    )
    assert outcomes(job) == [{"programs": BATCH, "wrong": {}}]


@BATCHES
def test_from_memory_on_two_ranks(jobs, first):
    flags = "--nproc-per-node=2", f"--max-restarts={BATCH}"
    arguments = SCRIPT, "memory", FIRST + 500_000 + first, BATCH
    job = jobs.start(*REGROUP, *flags, *arguments, env={"PET_PRELOAD": None})
    assert outcomes(job) == [{"programs": BATCH, "wrong": {}}] * 2
