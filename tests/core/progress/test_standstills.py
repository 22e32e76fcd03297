"""A job in which nothing moves: its notices, and `--progress-timeout` (docs/failures.md)."""

import math

import pytest
from stepping import IN_LOADER, Job

from regroup.core import actions as a
from regroup.core.diagnosis.wait_snapshot import History, Wait, WaitSnapshot, pack
from regroup.core.job import hang_detector
from regroup.core.wire import protocol as p
from regroup.core.wire.progress import Idle, Progress
from regroup.report.verdict import news_lines


@pytest.mark.parametrize("last_step", [False, True])
def test_stalls_that_ended_in_a_crash_are_not_the_scripts_own_pauses(last_step):
    job = Job()
    for first in (0, 10, 20):
        job.begin(first)
        job.steps(10)
        if first < 20:
            job.steps(1, step_s=25) if last_step else job.collectives(25, phase="looping")
            job.enter("done")
            job.crash()
    stalled_at = job.now
    job.wait(60)
    assert job.moments(p.Notice) == [stalled_at + 30]


def test_a_rank_that_cannot_see_its_collectives_is_held_to_the_timeout_only_in_a_loop():
    job = Job(progress_timeout_s=8, max_restarts=0)
    job.all_tell(Progress(job.clock, collective_at=job.clock, grouping=True, blind=True))
    job.wait(1000)
    assert not job.seen(p.Notice) and not job.report.incidents
    assert sum("cannot be held" in say.text for _, say in job.seen(a.Say)) == 1
    job.begin()
    job.steps(10)
    job.all_tell(Progress(job.clock, "looping", blind=True))
    job.wait(100)
    assert [(one.kind, one.at) for one in job.report.incidents] == [("hang", 1018)]


def test_a_job_that_stands_still_gets_ever_rarer_notices_and_is_not_killed():
    job = Job()
    job.begin()
    job.steps(10)
    job.wait(1000)
    assert job.moments(p.Notice) == [40, 85, 197.5, 478.75] and not job.seen(p.EndAttempt)
    text = "\n".join(news_lines(job.seen(p.Notice)[0][1]))
    assert "a step or a collective for 30 s" in text and "next(batches)" in text
    assert "at step 10, and a step usually takes 1 s" in text and "--progress-timeout" in text
    assert job.report.time.stalled_s > 400


def test_slow_steps_and_a_pause_that_has_come_twice_are_usual():
    job = Job()
    job.begin()
    job.steps(5, step_s=100)
    assert not job.seen(p.Notice)
    job = Job()
    job.begin()
    for _ in range(5):
        job.steps(50, step_s=0.1)
        job.steps(1, step_s=50)
    assert len(job.seen(p.Notice)) == 2


@pytest.mark.parametrize(
    ("phase", "after_s"), [("looping", 8), ("outside", 20), ("saving", None), ("done", None)]
)
def test_the_progress_timeout_by_where_the_script_is(phase, after_s):
    job = Job(progress_timeout_s=8, max_restarts=0)
    job.wait(1000)
    job.begin()
    job.steps(10)
    job.enter(phase)
    job.wait(10_000)
    hangs = [(one.kind, one.rank, one.at, one.status) for one in job.report.incidents]
    assert hangs == ([("hang", None, 1010 + after_s, 124)] if after_s else [])


def test_a_restart_that_never_gets_going_is_a_hang_too():
    job = Job(progress_timeout_s=60)
    job.begin()
    job.steps(10)
    job.crash()
    job.wait(61)
    assert [(one.kind, one.at) for one in job.report.incidents[1:]] == [("hang", 70)]


def test_a_restart_that_is_stuck_in_its_first_step_is_not_back():
    job = Job()
    job.begin()
    job.steps(10)
    job.crash()
    job.begin(10)
    job.wait(301)
    assert job.moments(p.Notice) == [310] and job.losses == [None]


def test_under_the_progress_timeout_a_rank_that_is_waited_for_is_blamed():
    job = Job(progress_timeout_s=8)
    wait = Wait("collective", "barrier", "0", "the group", pack([0, 1]), 5, 8.0, 1800.0)
    waiting = WaitSnapshot((wait,), histories={"0": History("the group", 5, 4, ())})
    job.found = waiting, IN_LOADER
    job.begin()
    job.steps(10)
    job.wait(8)
    assert [(one.kind, one.rank) for one in job.report.incidents] == [("hang", 1)]


def test_time_in_a_debugger_does_not_count_towards_a_hang():
    job = Job(progress_timeout_s=8)
    job.found = WaitSnapshot(debugging=True), IN_LOADER
    job.begin()
    job.steps(10)
    job.wait(101)
    job.found = IN_LOADER, IN_LOADER
    job.wait(8)
    assert job.moments(p.EndAttempt) == [118]


def test_a_job_stands_still_only_when_all_of_its_nodes_do():
    idle, detector = Idle(0, 30.0, 30.0), hang_detector.HangDetector(None)
    detector = hang_detector.idle(detector, "a", idle, "ab", 100)
    assert detector.deadline == math.inf
    detector = hang_detector.idle(detector, "b", idle, "ab", 110)
    assert detector.deadline == 110
    assert hang_detector.idle(detector, "a", Idle(0), "ab", 111).deadline == math.inf
