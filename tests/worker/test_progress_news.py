"""With which of the probe's samples a rank tells of its progress."""

from types import SimpleNamespace

import pytest

from regroup.core import config
from regroup.torch_compat import flag
from regroup.worker.monitor import progress


class Rank:
    """On a virtual clock."""

    def __init__(self):
        self.now = 100.0

    def sample(self, moves=True, after_s=config.SAMPLE_S):
        self.now += after_s
        if moves:
            progress.collectives_moved(self.now)
        return progress.news()

    def until_it_holds_back(self):
        assert not all(self.sample() for _ in range(progress.STEADY_SAMPLES + 2))
        return self.now


@pytest.fixture
def rank(monkeypatch):
    rank = Rank()
    monkeypatch.setattr(progress, "_rank", progress._Rank())
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: rank.now))
    monkeypatch.setattr(flag, "attempt_ended", lambda: False)
    return rank


def test_a_rank_that_moves_steadily_tells_with_every_second_sample(rank):
    assert all([rank.sample() for _ in range(progress.STEADY_SAMPLES + 1)])
    assert [len(rank.sample()) for _ in range(6)] == [0, 1] * 3


def test_the_first_sample_that_finds_it_still_tells_when_it_last_moved(rank):
    moved_at = rank.until_it_holds_back()
    assert [news.collective_at for news in rank.sample(moves=False)] == [moved_at]
    assert all([rank.sample() for _ in range(progress.STEADY_SAMPLES)])


def test_diagnostics_come_with_what_was_held_back(rank):
    moved_at = rank.until_it_holds_back()
    assert [news.collective_at for news in progress.last_news()] == [moved_at]


def test_samples_that_are_far_apart_all_tell(rank):
    samples = range(3 * progress.STEADY_SAMPLES)
    assert all([rank.sample(after_s=config.MAX_SAMPLE_GAP_S) for _ in samples])


def test_no_step_goes_untold(rank):
    steps, told = progress.begin_loop("state", b"", "train.py:1", 0), []
    for step in range(1, 31):
        rank.now += config.SAMPLE_S
        steps.step_done(step)
        told += rank.sample(moves=False, after_s=0.0)
    told += rank.sample(moves=False)
    stretches = [one for news in told for one in news.stretches]
    assert len(told) < 25 and sum(one.last - one.first for one in stretches) == 30
    assert sum(one.seconds for one in stretches) == pytest.approx(30 * config.SAMPLE_S)
