"""Health checks, restarts on purpose and the budget, each in one history."""

import pytest
from msgspec.structs import replace
from simulator.cluster import Cluster
from simulator.scripted import Scripted

from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.intervention import Request
from regroup.core.job import intervening
from regroup.core.job.state import Intervening
from regroup.core.member.state import Active
from regroup.core.overview import overview
from regroup.core.snapshot.placement import Kept
from regroup.core.wire import interventions as i
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r
from regroup.core.wire.progress import Progressed
from regroup.core.wire.snapshots import Paused, SnapshotName, Whole


def training(low, high, nodes, hosts_store=False, **settings):
    cluster = Cluster(low, high, 1, **{"steps": 1000, "last_call_s": 20.0, **settings})
    member = cluster.machines[0].launcher.membership
    member = replace(member, member=replace(member.member, hosts_backend=hosts_store))
    cluster.machines[0].launcher.membership = member
    for _ in range(nodes):
        cluster.wait_for(lambda: isinstance(cluster.machines[-1].launcher.membership.phase, Active))
        if len(cluster.machines) < nodes:
            cluster.add()
    cluster.wait_for(lambda: cluster.invariants.voters and step_of(cluster) > 3)
    return cluster


def step_of(cluster):
    return max(name.step for name in cluster.invariants.voters)


def hosts(cluster):
    return [node.member.pid for node in cluster.runs[-1].nodes]


def answer(cluster, replies):
    cluster.wait_for(lambda: replies and replies[-1].status is not None)
    return replies[-1].status, replies[-1].text


def resumed_at(cluster, attempt):
    cluster.wait_for(lambda: (attempt, 0) in cluster.invariants.first_steps)
    return cluster.invariants.first_steps[attempt, 0]


def test_a_node_that_fails_before_its_first_attempt_spends_nothing():
    cluster = Cluster(2, 2, 3, budget=0, check_s=1.0)
    cluster.on_call.broken.add("host1")
    cluster.run_out()
    assert [machine.status for machine in cluster.machines] == [0, 1, 0]
    [incident] = cluster.machines[0].launcher.report.incidents
    assert (incident.kind, incident.host, len(cluster.runs)) == ("unhealthy", "host1", 1)


def test_a_node_that_fails_before_the_leader_is_checked_does_not_end_the_job():
    cluster = Cluster(1, 2, 1, check_s=10.0)
    cluster.wait(2)
    cluster.check_s = 0.0
    cluster.on_call.broken.add(cluster.add().host)
    cluster.run_out()
    assert [machine.status for machine in cluster.machines] == [0, 1]
    assert [one.kind for one in cluster.machines[0].launcher.report.incidents] == ["unhealthy"]


def test_the_only_node_says_why_it_does_not_start():
    job = Scripted(checks_itself=False)
    job.wait(30)
    assert not job.seen(a.StartWorker)
    job.feed(e.HealthChecked("ecc: GPU 1", "2 uncorrected errors"))
    [incident] = job.report.incidents
    assert (incident.kind, incident.traceback) == ("unhealthy", "2 uncorrected errors")
    assert job.finish == p.Finish("failed", 1) and not job.seen(a.StartWorker)


def test_a_check_runs_beside_the_restart_and_a_second_fault_waits_for_it():
    job = Scripted(checks_itself=False, max_restarts=9)
    job.feed(e.HealthChecked())
    job.fail()
    assert len(job.seen(a.CheckHealth)) == 2 and job.report.attempts == 2
    job.fail("ValueError: y")
    job.wait(20)
    assert job.report.attempts == 2
    job.feed(e.HealthChecked())
    assert job.report.attempts == 3 and len(job.seen(a.CheckHealth)) == 3


def test_only_the_node_at_fault_is_checked_and_a_spare_takes_its_ranks():
    cluster = training(2, 2, 3, budget=1, check_s=3.0)
    cluster.on_call.broken.add("host0")
    cluster.break_machine(cluster.machines[1])
    cluster.wait_for(lambda: hosts(cluster) == [0, 2] and not cluster.machines[1].alive)
    assert resumed_at(cluster, 2) > 3 and cluster.on_call.found == {"host1"}
    assert cluster.machines[1].status == 1
    kinds = [one.kind for one in cluster.machines[0].launcher.report.incidents]
    assert kinds == ["exception", "unhealthy"]


@pytest.mark.parametrize("nodes", [2, 3])
def test_an_unfit_host_of_the_store_stays_if_the_job_can_go_on(nodes):
    cluster = training(2, 2, nodes, hosts_store=True, steps=30)
    cluster.break_machine(cluster.machines[0])
    cluster.run_out()
    assert [one.status for one in cluster.machines] == ([1, 1] if nodes == 2 else [1, 0, 0])
    assert nodes == 2 or hosts(cluster) == [2, 1]


def test_an_unfit_node_that_is_dropped_for_its_silence_and_wakes_at_the_end_exits_with_1():
    cluster = training(1, 1, 2, steps=8)
    unfit = cluster.machines[0]
    cluster.break_machine(unfit)
    cluster.wait_for(lambda: cluster.on_call.unfit)
    cluster.pause_machine(unfit, 14.0)
    cluster.run_out()
    assert [one.is_lost for one in cluster.backend.decisions(p.Dropped)] == [True]
    assert unfit.launcher.report.outcome == "succeeded"
    assert [one.status for one in cluster.machines] == [1, 0]


@pytest.mark.parametrize("settings", [{}, {"restartable": True}, {"sharded": True, "nproc": 2}])
def test_a_restart_on_purpose_loses_no_step_and_keeps_no_process(settings):
    cluster = training(2, 2, 2, budget=0, **settings)
    status, text = answer(cluster, cluster.restart(cluster.machines[1]))
    [done] = cluster.machines[1].launcher.report.interventions
    assert status == 0 and "trains again" in text and resumed_at(cluster, 1) == done.step
    assert done.recovery == "warm" and cluster.machines[0].launcher.node.place.reload


def test_a_script_that_fails_in_its_first_step_has_not_restarted_well():
    cluster = training(1, 1, 1, step_s=3.0)
    replies = cluster.on_call.ask(cluster.machines[0], "restart", wait_s=60.0)
    cluster.wait_for(lambda: any("resuming" in reply.text for reply in replies))
    cluster.raise_in_rank(cluster.machines[0])
    status, text = answer(cluster, replies)
    assert status == 1 and "the restarted script has failed" in text


def test_a_rollback_is_remembered_through_a_fault_before_the_loop():
    cluster = training(2, 2, 2)
    cluster.wait_for(lambda: len(cluster.checkpoints) > 3)
    cluster.roll_back(cluster.machines[0])
    cluster.wait_for(lambda: cluster.machines[0].launcher.node.attempt == 1)
    cluster.wait_for(lambda: any(one.running for one in cluster.machines[0].workers.values()))
    cluster.raise_in_rank(cluster.machines[0])
    cluster.wait_for(lambda: len(cluster.runs) == 3)
    [given_up] = cluster.runs[2].start.given_up.values()
    assert given_up.back_to.step == resumed_at(cluster, 2) == cluster.checkpoints[0][1]
    assert given_up.back_to.attempt == 0


def test_a_rollback_gives_up_every_later_snapshot_of_its_directory():
    def kept(state, step, directory):
        return Kept(Whole(SnapshotName(state, 0, step), 0, directory=directory), ())

    old = {"a": kept("a", 40, b"ck"), "b": kept("b", 99, b"ck"), "c": kept("c", 50, b"other")}
    request = Request("id", "restart", None, 10, "b", b"ck")
    done = Intervening("node", request, 0.0, rolled_back=i.SetAside(0, "id"))
    assert [list(some) for some in intervening.rolled_back(done, old)] == [["c"], ["b"]]


def test_a_pause_that_is_called_off_leaves_the_job_as_it_was():
    cluster = training(2, 2, 2, step_s=3.0, steps=8)
    cluster.wait(0.2)
    status, text = answer(cluster, cluster.on_call.ask(cluster.machines[0], "restart", wait_s=0.3))
    assert status == 1 and "--now" in text
    cluster.run_out()
    assert len(cluster.runs) == 1 and step_of(cluster) == 8


def test_one_rank_that_cannot_keep_its_step_calls_the_pause_off():
    cluster = training(2, 2, 2, step_s=3.0, nproc=2)
    machine = cluster.machines[1]
    replies = cluster.on_call.ask(machine, "restart", wait_s=1e6)
    cluster.wait_for(lambda: machine.launcher.snapshots.pause.hold)
    said = m.AboutState("", Paused(machine.launcher.snapshots.pause.hold, 9, "uneven epochs"))
    machine.handle(e.FromWorker(machine.launcher.node.ranks[0].worker, said))
    status, text = answer(cluster, replies)
    assert status == 1 and "uneven epochs" in text and len(cluster.runs) == 1


def test_a_request_outlives_the_leader():
    cluster = training(2, 2, 3, step_s=3.0)
    replies = cluster.on_call.ask(cluster.machines[1], "restart", wait_s=60.0)
    cluster.wait_for(lambda: cluster.backend.decisions(i.Intervene))
    cluster.crash(cluster.machines[0])
    assert answer(cluster, replies)[0] == 0 and cluster.runs[1].start.reload


def test_a_rollback_resumes_from_its_checkpoint_and_so_does_a_later_fault():
    cluster = training(2, 2, 2)
    cluster.wait_for(lambda: len(cluster.checkpoints) > 3)
    first = cluster.checkpoints[0][1]
    assert answer(cluster, cluster.roll_back(cluster.machines[1]))[0] == 0
    cluster.raise_in_rank(cluster.machines[0])
    assert resumed_at(cluster, 1) == first <= resumed_at(cluster, 2) <= first + 3
    assert len(cluster.on_call.set_aside) >= 3


@pytest.mark.parametrize(
    ("shape", "settings", "after"),
    [((2, 2, 3), {"sharded": True}, [0, 2]), ((1, 2, 2), {}, [0])],
)
def test_a_drained_node_hands_its_step_on(shape, settings, after):
    cluster = training(*shape, budget=0, directory=b"", **settings)
    assert answer(cluster, cluster.drain(cluster.machines[1]))[0] == 0
    assert resumed_at(cluster, 1) == cluster.on_call.stopped_at[1] and hosts(cluster) == after
    assert cluster.machines[1].status == 0


@pytest.mark.parametrize("wait_s", [5.0, None])
@pytest.mark.parametrize(
    ("shape", "settings", "words"),
    [
        ((2, 2, 2), {}, "there is no spare"),
        ((1, 2, 2), {"fixed": True}, "would not suit another number"),
    ],
)
def test_a_drain_that_the_job_would_not_survive_is_refused(shape, settings, words, wait_s):
    cluster = training(*shape, steps=12, **settings)
    status, text = answer(cluster, cluster.on_call.ask(cluster.machines[1], "drain", wait_s))
    assert status == 1 and words in text
    cluster.run_out()
    assert len(cluster.runs) == 1


@pytest.mark.parametrize("directory", [b"", b"ckpt"])
def test_a_node_that_alone_holds_the_state_leaves_only_with_a_checkpoint(directory):
    cluster = training(1, 1, 2, directory=directory)
    status, text = answer(cluster, cluster.drain(cluster.machines[0]))
    assert resumed_at(cluster, 1) == cluster.on_call.stopped_at[1]
    assert (status, hosts(cluster)) == ((0, [1]) if directory else (1, [0]))
    assert directory or "give the loop a directory" in text


@pytest.mark.parametrize("save_every", [1, 1000])
def test_a_drained_nodes_checkpoint_is_found_before_any_listing_shows_it(save_every):
    cluster = training(1, 1, 2, save_every=save_every)
    listing = cluster.listing
    cluster.listing = lambda directory: listing(directory)[:-1]
    assert answer(cluster, cluster.drain(cluster.machines[0]))[0] == 0
    assert resumed_at(cluster, 1) == cluster.on_call.stopped_at[1]


def test_a_straggler_is_swapped_once_and_only_on_request():
    def straggle(cluster):
        for _ in range(14):
            for node in cluster.runs[-1].nodes:
                machine = cluster.by_host[node.member.host]
                pace = Pace(20, 0 if node.first == 1 else 15, 5.0, moves=20)
                machine.handle(e.FromWorker(machine.launcher.node.ranks[0].worker, pace))
            cluster.wait(0.1)
        cluster.wait(5)

    cluster = training(2, 2, 4)
    straggle(cluster)
    assert cluster.backend.decisions(p.Straggling) and hosts(cluster) == [0, 1]
    cluster = training(2, 2, 4, swap_stragglers=True, budget=0)
    straggle(cluster)
    assert hosts(cluster) == [0, 2] and resumed_at(cluster, 1) == cluster.on_call.stopped_at[1]
    straggle(cluster)
    assert hosts(cluster) == [0, 2] and cluster.alive == 4


def test_progress_earns_back_what_was_spent_and_no_more():
    job = Scripted(max_restarts=1, earn_restart_s=60.0)

    def progress():
        job.feed(r.Heard(1, "a", Progressed(job.report.attempts - 1)))

    progress(), progress()
    job.fail()
    job.train()
    job.wait(1)
    assert overview(job.launcher.parts, job.now).restarts_left == 0 and not job.node.standbys
    progress()
    assert overview(job.launcher.parts, job.now).restarts_left == 1 and job.node.standbys
    job.fail()
    job.fail()
    assert job.finish == p.Finish("failed", 1) and job.report.attempts == 3


@pytest.mark.parametrize(
    ("reached", "waits"),
    [
        (lambda attempt: {}, True),
        (lambda attempt: {"collectives": 300}, True),
        (lambda attempt: {"collectives": 300 + attempt, "step": 7}, True),
        (lambda attempt: {"collectives": 300 + attempt}, False),
        (lambda attempt: {"collectives": 3, "step": attempt}, False),
    ],
)
def test_a_slow_crash_loop_backs_off(reached, waits):
    job = Scripted(max_restarts=9)
    for attempt in range(3):
        job.all_tell(m.Joining())
        job.wait(45)
        job.fail(**reached(attempt))
    assert (job.seen(p.AttemptOver)[-1][1].verdict.delay_s > 0) == waits


def test_every_node_knows_how_the_checkpoints_stand():
    cluster = training(2, 2, 3)
    cluster.wait_for(lambda: cluster.checkpoints)
    cluster.fill_disk(None, 1e6)
    cluster.wait(20)
    for machine in cluster.machines[:2]:
        seen = overview(machine.launcher.parts, cluster.clock.now)
        assert (seen.checkpoint_step, seen.spares) == (cluster.checkpoints[-1][1], 1)
        assert 19 < seen.checkpoint_age_s < 22 and seen.failed_writes > 3
    cluster.crash(cluster.machines[0])
    resumed_at(cluster, 1), cluster.wait(2)
    for machine in cluster.machines[1:]:
        later = overview(machine.launcher.parts, cluster.clock.now)
        assert later.checkpoint_age_s > 21 and later.failed_writes >= seen.failed_writes
