"""Random faults in random clusters. HISTORIES and SEED ask for other ones than CI's."""

import os

import pytest
from simulator.histories import history

BATCH = 100
FIRST = int(os.environ.get("SEED", 0)) * 10**9
SEEDS = range(FIRST, FIRST + int(os.environ.get("HISTORIES", 2000)), BATCH)


@pytest.mark.parametrize("first", SEEDS)
def test_the_invariants_hold(first):
    clusters = [history(seed) for seed in range(first, first + BATCH)]
    # Or faults that end every job at once would pass too.
    succeeded = [c for c in clusters if len(c.runs) > 1 and any(m.status == 0 for m in c.machines)]
    assert len(succeeded) > BATCH / 4


def test_a_seed_is_one_history():
    assert history(7).describe() == history(7).describe() != history(8).describe()
