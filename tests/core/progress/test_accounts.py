"""How time is counted (docs/internals.md)."""

import signal

import pytest
from msgspec.structs import replace
from stepping import Job, known

from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.diagnosis.incident import Incident
from regroup.core.intervention import Intervention
from regroup.core.job.assigning import Assignment, Member
from regroup.core.progress import node_progress
from regroup.core.report import Report, record
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.progress import Account, Progress, Progressed, Spent, Stretch
from regroup.core.wire.rendezvous import Severed
from regroup.report.verdict import earned_line, news_lines


def test_each_second_has_its_entry():
    job = Job()
    job.wait(6)
    job.begin()
    job.steps(20, snapshot_s=0.25)
    job.wait(12)
    job.crash()
    job.wait(3)
    job.begin(15)
    job.steps(4)
    assert job.losses == [None]
    job.steps(11)
    job.enter("outside")
    job.wait(2)
    job.end()
    parts = {"useful": 30, "startup": 8, "stalled": 12, "recovery": 3, "redone": 5, "snapshot": 5}
    assert job.time == {"total": 63, **parts}
    assert (job.losses, job.report.incidents[0].downtime_s) == ([20], 0)
    said = [(at, say.text) for at, say in job.seen(a.Say) if "back" in say.text]
    assert said == [(51, "training is back at step 20, 20.0 s lost.")]


def test_a_healthy_job_tells_the_leader_once():
    job = Job(progress_timeout_s=5)
    job.begin()
    job.steps(2)
    entries, facts = job.entries, len(job.facts)
    job.steps(500)
    assert (job.entries, len(job.facts), len(job.told(Account))) == (entries, facts, 1)
    assert (job.launcher.progress.step, job.launcher.progress.step_s) == (502, 1)


def test_the_first_step_after_regroup_restart_is_told_at_once_and_earns_nothing_yet():
    job = Job(earn_restart_s=10)
    progress = job.launcher.progress
    attempt = replace(progress.attempt, place=replace(progress.attempt.place, reload=True))
    job.launcher.progress = replace(progress, attempt=attempt)
    job.begin(5)
    assert not job.told(Account)
    job.steps(1, step_s=21)
    assert [(one.spent.stretches[0].last, one.spent.back_s) for one in job.told(Account)] == [
        (6, None)
    ]
    job.steps(4)
    assert [one.spent.back_s for one in job.told(Account)] == [None, 20]
    assert not job.told(Progressed)


@pytest.mark.parametrize("stopped", [False, True])
def test_a_stall_shows_while_it_lasts(stopped):
    job = Job()
    job.begin()
    job.steps(10)
    job.wait(91)
    if stopped:
        job.feed(e.Signalled(signal.SIGTERM))
        job.end(-signal.SIGTERM)
    under_way = 0 if stopped else 1
    assert job.time == {"total": 101, "useful": 10 + under_way, "stalled": 91 - under_way}


@pytest.mark.parametrize(
    ("pause_s", "moves", "stalled_s"), [(9, 0, None), (60, 0, 59), (60, 29, None)]
)
def test_what_comes_between_steps_is_useful_unless_nothing_moves_for_long(
    pause_s, moves, stalled_s
):
    job = Job()
    job.begin()
    job.steps(5)
    job.collectives(*[2] * moves, phase="looping")
    job.wait(pause_s - 2 * moves)
    job.all_tell(
        Progress(job.clock, "looping", (Stretch("a", "a", 5, 6, pause_s),), None, job.clock)
    )
    job.end()
    assert (job.time["total"], job.time.get("stalled")) == (5 + pause_s, stalled_s)


def test_a_slow_first_step_is_set_up_and_part_of_the_loss():
    job = Job()
    for first in (0, 5):
        job.begin(first)
        job.steps(1, step_s=21)
        job.steps(4)
        job.end() if first else job.crash()
    assert (job.time, job.losses) == (
        {"total": 50, "useful": 10, "startup": 20, "recovery": 20},
        [20],
    )


def test_incidents_that_come_before_training_is_back_share_one_loss():
    job = Job()
    for first, count in ((0, 10), (5, 2), (5, 0), (5, 6)):
        job.begin(first)
        job.steps(count)
        job.crash()
    assert job.losses == [7, 7, 7, None]
    assert job.time == {"total": 18, "useful": 11, "redone": 7}


@pytest.mark.parametrize(("first", "count"), [(0, 0), (5, 0), (5, 2)])
@pytest.mark.parametrize("left", [0, 3])
def test_steps_are_kept_if_one_attempt_misses_their_checkpoint_and_the_next_finds_it(
    first, count, left
):
    job = Job()
    for begin, steps in ((0, 10), (first, count)):
        job.begin(begin)
        job.steps(steps)
        job.crash()
    job.begin(10)
    job.steps(left)
    job.end()
    assert (job.report.time.useful_s, job.report.time.redone_s) == (10 + left, count)


def test_a_finished_loop_that_is_trained_again_is_redone():
    job = Job()
    for steps in (3, 10):
        job.begin(loop="a")
        job.steps(10)
        job.enter("outside")
        job.wait(4)
        job.begin(loop="b")
        job.steps(steps, step_s=2)
        job.crash() if steps == 3 else job.end()
    assert (job.time, job.losses) == ({"total": 54, "useful": 30, "startup": 8, "redone": 16}, [20])


def test_a_script_that_skips_its_finished_loop_is_back_when_the_next_begins():
    job = Job()
    job.begin(loop="a")
    job.steps(10)
    job.crash()
    job.wait(3)
    job.begin(loop="b")
    job.steps(2)
    assert job.losses == [3]


def test_many_loops_make_no_long_account():
    job = Job()
    for loop in range(200):
        job.begin(loop=str(loop))
        job.steps(1)
    job.end()
    assert len(job.report.timeline[0].spent.stretches) == 64
    assert job.time == {"total": 200, "useful": 200}


def test_without_state_training_is_collectives_at_a_steady_pace():
    job = Job()
    for last in (False, True):
        job.collectives(0.5, 0.25, 12, *[1] * 10)
        job.wait(4)
        job.end() if last else job.crash()
    assert job.time == {"total": 53.5, "startup": 16.75, "stalled": 4, "recovery": 12.75}
    assert job.report.time.useful_s is job.report.time.redone_s is None
    assert job.losses == [16.75]


def test_of_a_job_with_no_steps_and_no_collectives_only_the_total_is_known():
    job = Job(progress_timeout_s=1)
    job.wait(500)
    job.crash()
    job.wait(500)
    job.end()
    assert (job.time, job.losses, job.moments(p.Notice)) == ({"total": 1000}, [None], [])


def test_only_new_steps_earn_a_restart():
    job = Job(earn_restart_s=10)
    job.wait(100)
    job.begin()
    job.steps(16)
    job.wait(100)
    job.crash()
    job.facts.clear()
    job.begin(0)
    job.steps(19)
    assert not job.told(Progressed)
    job.steps(1)
    assert len(job.told(Progressed)) == 1


@pytest.mark.parametrize("loops", [1, 3])
def test_loops_that_are_named_anew_in_each_attempt_are_redone_and_earn_nothing(loops):
    job = Job(earn_restart_s=10)
    for attempt in range(4):
        for place in range(loops):
            job.begin(loop=f"run-{attempt}-{place}", place=str(place))
            job.steps(25)
            if place < loops - 1:
                job.finish_loop()
        job.crash()
    once_s = 25 * loops
    assert job.time == {"total": 4 * once_s, "useful": once_s, "redone": 3 * once_s}
    assert job.losses == [once_s] * 3 + [None] and not job.seen(p.Earned)


@pytest.mark.parametrize("finished", [False, True])
def test_the_next_fold_is_new_after_a_finished_or_resumed_one_in_its_place(finished):
    job = Job()
    job.begin(loop="fold 1", place="x")
    job.steps(10)
    if finished:
        job.finish_loop()
    job.crash()
    if not finished:
        job.begin(10, loop="fold 1", place="y")
    job.begin(loop="fold 2", place="x")
    job.steps(10)
    assert job.time == {"total": 20, "useful": 20}


@pytest.mark.parametrize(
    ("finished", "first", "redone_s"), [(False, 30, 8), (True, 30, 8), (False, 0, 38), (True, 0, 0)]
)
def test_steps_that_a_second_state_of_the_same_attempt_goes_back_on(finished, first, redone_s):
    job = Job()
    job.begin()
    job.steps(38)
    job.finish_loop() if finished else job.enter("outside")
    job.begin(first, state="second")
    job.steps(40 - first)
    job.end()
    kept_s = 78 - first - redone_s
    assert (job.report.time.useful_s, job.report.time.redone_s) == (kept_s, redone_s)
    assert job.report.timeline[0].spent.new_s == kept_s


@pytest.mark.parametrize(("stall_s", "after"), [(35, 40), (100, 40), (35, 1)])
def test_a_slow_first_step_does_not_excuse_a_stall_in_the_second(stall_s, after):
    job = Job()
    job.begin()
    job.steps(1, step_s=4.125)
    job.steps(1, step_s=stall_s + 0.125)
    job.steps(after, step_s=0.125)
    job.end()
    parts = {"useful": (after + 2) / 8, "startup": 4, "stalled": stall_s}
    assert job.time == {"total": sum(parts.values()), **parts}
    assert job.moments(p.Notice)[0] == 34.125
    assert "usually" not in "".join(news_lines(job.seen(p.Notice)[0][1]))


def test_a_long_second_step_in_which_collectives_move_is_useful():
    job = Job()
    job.begin()
    job.steps(1, step_s=5)
    job.collectives(*[2] * 17, phase="looping")
    job.wait(1)
    job.all_tell(Progress(job.clock, "looping", (Stretch("a", "a", 1, 2, 35),), None, job.clock))
    job.step = 2
    job.steps(5)
    assert job.time == {"total": 45, "useful": 41, "startup": 4}


@pytest.mark.parametrize(("left", "took_s"), [(4, 0.25), (1, 3), (0, 0)])
def test_a_loss_is_known_at_once_however_few_steps_were_left(left, took_s):
    job = Job()
    job.begin()
    job.steps(10)
    job.crash()
    job.wait(2)
    job.begin(10)
    job.wait(took_s)
    rest = Stretch("a", "a", 10, 10 + left, took_s, finished=left < 4)
    job.all_tell(
        Progress(job.clock, "outside" if left < 4 else "looping", (rest,), None, job.clock)
    )
    assert job.losses == [2]


def test_unseen_collectives_do_not_pass_for_start_up():
    job = Job()
    job.all_tell(Progress(job.clock, collective_at=job.clock, grouping=True, blind=True))
    job.wait(1000)
    job.end()
    assert job.time == {"total": 1000} and not job.seen(p.Notice)
    assert not [say for _, say in job.seen(a.Say) if "cannot be held" in say.text]


def test_a_restart_that_is_earned_back_is_said():
    lines = [earned_line(p.Earned(spent), 5) for spent in (1, 4)]
    assert lines[0] == "progress has earned a restart back; 4 of 5 are left."
    assert lines[1].endswith("1 of 5 is left.")


def test_a_suspension_is_no_hang_and_is_not_useful():
    job = Job(progress_timeout_s=2)
    job.begin()
    job.steps(5)
    job.steps(1, suspended_s=4)
    job.steps(4)
    job.end()
    assert job.time == {"total": 14, "useful": 10, "stalled": 4} and not job.report.incidents


def test_many_steps_in_one_message_are_no_pause():
    job = Job()
    job.begin()
    job.steps(5, step_s=0.125)
    job.wait(8)
    job.all_tell(Progress(job.clock, "looping", (Stretch("a", "a", 5, 69, 8),), None, job.clock))
    assert job.time == {"total": 8.625, "useful": 8.625}


def test_a_node_that_ends_without_the_job_keeps_its_own_account():
    job = Job()
    job.begin()
    job.steps(50)
    job.feed(Severed("the store has gone"))
    assert (job.report.outcome, known(job.report)) == ("failed", {"total": 50, "useful": 50})


def folded(*log):
    report = Report(run_id="id")
    for at, *decisions in log:
        for decision in decisions:
            report = record(report, decision, at)
    return report


def start(attempt):
    return p.StartAttempt(attempt, (Assignment(Member("a"), 0),))


def account(attempt, first, last, ended_s=None, final=True):
    """Of steps that take a second, from the attempt's start."""
    took_s, stretch = last - first, Stretch("a", "a", first, last, last - first)
    spent = Spent(0, 0, 0, took_s, ended_s or took_s, (stretch,), training=True, final=final)
    return p.Accounted("a", Account(attempt, spent))


def test_a_rollback_takes_its_steps_out_of_the_useful_time():
    rollback = i.Intervened(Intervention(attempt=0, kind="restart", step=100, from_step=40))
    report = folded(
        (0, start(0)),
        (107, rollback, p.EndAttempt(0, None), account(0, 0, 100, 107), p.AttemptOver(0, None)),
        (108, start(1)),
        (108, p.Recovered(0, "cold", 1.0)),
        (118, account(1, 40, 50), account(1, 40, 42, final=False), p.Finish("succeeded", 0)),
    )
    assert known(report) == {"total": 118, "useful": 50, "recovery": 8, "redone": 60}
    assert [(one.recovery, one.downtime_s) for one in report.interventions] == [("cold", 1.0)]


def test_a_loss_that_has_been_said_stays_as_it_was_said():
    verdict = p.Verdict(Incident(kind="exit", summary=""), "restart", 1)
    last = account(1, 10, 20).account
    report = folded(
        (0, start(0)),
        (10, account(0, 0, 10), p.AttemptOver(0, verdict)),
        (13, start(1), account(1, 10, 12, final=False)),
        (23, p.Accounted("b", replace(last, spent=replace(last.spent, back_s=0.25)))),
    )
    assert report.incidents[0].lost_s == 3


def test_the_steps_of_an_attempt_that_lost_all_its_nodes_count_as_far_as_they_were_kept():
    verdict = p.Verdict(Incident(kind="node-lost", summary=""), "restart", 1)
    report = folded(
        (0, start(0)),
        (2, account(0, 0, 2, final=False)),
        (100, p.EndAttempt(0, verdict), p.AttemptOver(0, verdict)),
        (105, start(1)),
        (125, account(1, 70, 90), p.Finish("succeeded", 0)),
    )
    assert known(report) == {"total": 125, "useful": 90, "stalled": 30, "recovery": 5}
    assert report.incidents[0].lost_s == 35


def test_a_spare_that_is_unfit_or_drained_has_no_part_in_the_attempts_recovery():
    fault = p.Verdict(Incident(kind="exit", summary=""), "restart", 1)
    unfit = p.Unfit("b", Incident(kind="unhealthy", summary=""))
    drained = i.Intervened(Intervention(attempt=0, kind="drain"), spare=True)
    report = folded(
        (0, start(0), unfit, drained),
        (10, p.EndAttempt(0, fault), unfit, account(0, 0, 10), p.AttemptOver(0, fault)),
        (12, start(1), p.Recovered(0, "warm", 2.0), account(1, 10, 10, final=False)),
    )
    costs = [(one.kind, one.downtime_s, one.lost_s) for one in report.incidents]
    assert costs == [("unhealthy", None, None), ("exit", 2, 2), ("unhealthy", None, None)]
    assert [(one.recovery, one.downtime_s) for one in report.interventions] == [("none", 0)]


def test_the_total_keeps_the_longest_wait_for_nodes():
    def told(launch_s, *steps, **more):
        own = account(0, *steps, **more).account
        return p.Accounted("a", replace(own, spent=replace(own.spent, launch_s=launch_s)))

    report = folded(
        (0, start(0)),
        (2, told(40, 0, 2, final=False)),
        (10, told(1, 0, 10), p.Finish("succeeded", 0)),
    )
    assert known(report) == {"total": 50, "useful": 10, "startup": 40}


def test_a_node_without_ranks_does_not_know_a_running_jobs_time():
    report = folded((0, start(0)), (2, account(0, 0, 2, final=False)))
    spare = node_progress.NodeProgress(Job().spec, 0.0)
    assert node_progress.up_to(report, spare, 100).time is None
    left = record(report, p.Finish("stopped", 0), 100)
    assert node_progress.with_own(left, spare, 100).time is None
    over = record(record(report, account(0, 0, 100), 100), p.Finish("succeeded", 0), 100)
    assert known(node_progress.up_to(over, spare, 100)) == {"total": 100, "useful": 100}


def test_a_node_shows_no_loss_of_its_own_that_the_first_nodes_could_lessen():
    job = Job()
    job.begin()
    job.steps(10)
    job.crash()
    progress = job.launcher.progress
    attempt = replace(progress.attempt, place=replace(progress.attempt.place, node_rank=1))
    job.launcher.progress = replace(progress, attempt=attempt)
    job.begin(8)
    job.steps(5)
    assert (
        node_progress.up_to(job.report, job.launcher.progress, job.now).incidents[0].lost_s is None
    )


def test_a_loss_does_not_shrink_when_untold_steps_are_valued_anew():
    verdict = p.Verdict(Incident(kind="node-lost", summary=""), "restart", 1)
    slower = account(1, 70, 90).account
    slower = replace(slower.spent, stretches=(Stretch("a", "a", 70, 90, 25),), progress_s=25)
    report = folded(
        (0, start(0)),
        (2, account(0, 0, 2, final=False)),
        (100, p.EndAttempt(0, verdict), p.AttemptOver(0, verdict)),
        (105, start(1), account(1, 70, 71, final=False)),
        (130, p.Accounted("a", Account(1, slower))),
    )
    assert report.incidents[0].lost_s == 35
