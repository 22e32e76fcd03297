"""A job whose back end is out of reach or full, each case in one history of the simulator."""

import math

import pytest
from msgspec.structs import replace
from outages import FOR_EVER, step, training, trains
from simulator.cluster import Cluster

from regroup.core import events as e
from regroup.core.actions import Exit, SendToMember
from regroup.core.member import membership
from regroup.core.member.state import Active, Candidate, Offline, Retiring, recorded
from regroup.core.overview import overview
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r
from regroup.core.wire.polls import Poll
from regroup.core.wire.snapshots import Checkpoint


@pytest.mark.parametrize("shape", [(1, 2, 1), (3, 3, 3), (2, 2, 4)])
def test_a_healthy_job_trains_through_a_minute_without_etcd(shape):
    cluster, unbroken = training(*shape), training(*shape)
    cluster.backend_outage(None, 60), cluster.wait(60), unbroken.wait(60)
    assert step(cluster.machines[0]) == pytest.approx(step(unbroken.machines[0]), rel=0.1)
    assert cluster.invariants.steps_without_lease
    cluster.wait(60)
    assert len(cluster.runs) == 1 and not cluster.backend.decisions(p.Dropped)
    assert len(cluster.said("training goes on without it for up to 120 s")) == shape[2]
    assert len(cluster.said("is in reach again")) == shape[2]
    seen = len(cluster.history)
    cluster.wait(30)
    assert not [event for _, _, event, *_ in cluster.history[seen:] if "Poll" in repr(event)]


def test_nodes_that_find_etcd_again_first_wait_for_the_others():
    cluster = training(2, 3, 3)
    for machine, for_s in zip(cluster.machines, (30, 35, 42), strict=True):
        cluster.cut_from_backend(machine, for_s)
    cluster.wait(90)
    assert len(cluster.runs) == 1 and not cluster.backend.decisions(p.Dropped)


@pytest.mark.parametrize("apart", range(3))
def test_a_split_in_an_outage_ends_the_ranks_on_both_sides(apart):
    """The third is a spare. It could lead, and start an attempt with new nodes."""
    cluster = training(1, 2, 3)
    cluster.backend_outage(None, 40), cluster.wait(20)
    cluster.partition(cluster.machines[apart], 20), cluster.wait(10)
    assert not any(map(trains, cluster.machines))
    cluster.wait_for(lambda: len(cluster.runs) > 1 and sum(map(trains, cluster.machines)) == 2)


@pytest.mark.parametrize("reaches", range(2))
def test_a_node_that_has_etcd_goes_on_without_those_that_have_not(reaches):
    cluster = training(1, 2, 2)
    cut_off = cluster.machines[1 - reaches]
    cluster.cut_from_backend(cut_off, FOR_EVER), cluster.wait(9.5)
    assert not trains(cut_off)
    cluster.wait_for(lambda: len(cluster.runs) == 2, 10)


@pytest.mark.parametrize("frozen_s", [0, 4])
def test_a_spare_that_finds_etcd_again_keeps_its_promise(frozen_s):
    """The first node leads and trains alone. The invariant is that it is not dropped meanwhile."""
    cluster = training(1, 1, 2, step_s=0.05)
    first, spare = cluster.machines
    cluster.cut_from_backend(first, FOR_EVER), cluster.cut_from_backend(spare, 20)
    cluster.wait_for(lambda: not spare.cut)
    cluster.wait(12)
    assert trains(first) and not cluster.backend.decisions(p.Dropped)
    cluster.freeze_launcher(first, frozen_s)
    cluster.wait_for(lambda: trains(spare))
    cluster.wait(10)
    assert not trains(first)


def test_a_promise_from_before_a_suspension_moves_no_fence():
    cluster = training(2, 2, 2)
    member, now = cluster.machines[1].launcher.membership, cluster.clock.now + 5
    poll = Poll("n0", 1, 3, since=now - 1)
    assert e.Extended(now - 1) in membership.decide(member, poll, now)[1]
    woken = membership.decide(member, e.Suspended(), now)[0]
    assert e.Extended(now - 1) not in membership.decide(woken, poll, now)[1]


def test_only_the_leader_that_a_node_knows_of_gets_its_promise():
    cluster = training(2, 2, 2)
    member, now = cluster.machines[1].launcher.membership, cluster.clock.now + 5

    def promises(member, poll):
        return any(isinstance(one, SendToMember) for one in membership.decide(member, poll, now)[1])

    assert promises(member, Poll("n0", 1, 1)) and not promises(member, Poll("n0", 0, 1))
    bidding = replace(member, role=Candidate(p.Lead("n1", 2, "id"), member.log.read))
    assert not promises(bidding, Poll("n0", 1, 1))
    entry = r.Entry(member.log.read, (p.Remark("the leader was first"),), now)
    assert promises(membership.decide(bidding, entry, now)[0], Poll("n0", 1, 1))


def test_a_node_that_has_just_been_admitted_takes_nobody_for_lost():
    cluster = training(1, 1, 1)
    first, late = cluster.machines[0], cluster.add()
    cluster.wait_for(lambda: isinstance(late.launcher.membership.phase, Active))
    cluster.partition(first, FOR_EVER)
    cluster.backend.leases[first.name] = 0.0  # As when the others' promises had stood in for it.
    cluster.wait_for(lambda: trains(late))
    assert not trains(first)


def test_a_fault_in_an_outage_is_judged_when_it_is_over():
    cluster = training(2, 2, 2)
    first, second = cluster.machines
    cluster.backend_outage(None, 60), cluster.wait(20), cluster.raise_in_rank(second)
    reached = step(first)
    cluster.wait(45)
    [incident] = first.launcher.report.incidents
    assert (incident.kind, incident.rank) == ("exception", 1)
    assert cluster.invariants.resumes[0][1] >= reached


def test_an_outage_that_never_ends_leaves_a_last_checkpoint():
    cluster = training(2, 2, 2, save_every=10**6)
    cluster.backend_outage(None, FOR_EVER), cluster.wait(115)
    assert all(map(trains, cluster.machines))
    cluster.wait_for(lambda: not cluster.alive, 20)
    assert [machine.status for machine in cluster.machines] == [1, 1]
    assert cluster.checkpoints[-1][1] == step(cluster.machines[0])


@pytest.mark.parametrize(("error", "status"), [(None, 0), ("No space left on device", 1)])
def test_a_job_whose_last_checkpoint_fails_without_the_back_end_has_not_succeeded(error, status):
    cluster = training(2, 2, 2)
    saving = Retiring(p.Finish("succeeded", 0), math.inf, saving=True)
    member = replace(cluster.machines[0].launcher.membership, phase=saving, client=Offline())
    member = recorded(member, saving.end, cluster.clock.now)
    salvaged = e.Salvaged((Checkpoint(3, "ckpt", error),))
    member, outputs = membership.decide(member, salvaged, cluster.clock.now)
    assert outputs[-1] == Exit(status) and member.report.status == status


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize(("left", "status"), [("end", 0), ("break", 1)])
def test_a_spare_that_is_left_alone_after_a_success_says_what_it_knows(restarted, left, status):
    """A loop that is left by `break` has its last checkpoint written only after the attempt."""
    cluster = training(2, 2, 3, steps=60, save_every=10**6, leaves_by=left)
    *working, spare = cluster.machines
    if restarted:
        cluster.raise_in_rank(working[1])
    cluster.wait_for(lambda: any(o.succeeded for o in cluster.backend.decisions(p.AttemptOver)))
    cluster.fill_backend(None, 40)
    for machine in working:
        cluster.wait_for(lambda: machine.launcher.membership.job.result)  # noqa: B023
        cluster.cut_from_backend(machine, FOR_EVER)
    cluster.wait_for(lambda: not cluster.alive)
    assert [machine.status for machine in working] == [0, 0] and len(cluster.runs) == 1 + restarted
    assert spare.status == spare.launcher.report.status == status
    assert not spare.launcher.report.last_checkpoints
    remarks = [one.text for one in cluster.backend.decisions(p.Remark)]
    assert sum("the ranks have succeeded, but" in text for text in remarks) == status


def test_a_restart_waits_for_room_in_a_full_back_end():
    cluster = training(2, 2, 2)
    cluster.fill_backend(None, 50), cluster.raise_in_rank(cluster.machines[1]), cluster.wait(49)
    assert len(cluster.runs) == 1 and cluster.said("it is full")
    cluster.wait_for(lambda: len(cluster.runs) == 2, 5)
    assert cluster.said("has room again")


@pytest.mark.parametrize(("lost", "after_s"), [(0, 12), (1, 12), (2, 12), (1, 0)])
def test_nodes_whose_ranks_are_fenced_say_why_and_wait_for_etcd(lost, after_s):
    cluster = training(2, 2, 3)
    cluster.backend_outage(None, 100), cluster.wait(after_s)
    cluster.cut_power(cluster.machines[lost]), cluster.wait(12)
    said = cluster.said("does not confirm the outage")
    assert not any(map(trains, cluster.machines)) and said
    assert not lost or any(f"host{lost}" in text for text in said)
    cluster.wait(70)
    assert cluster.alive == 2
    cluster.wait_for(lambda: sum(map(trains, cluster.machines)) == 2)


@pytest.mark.parametrize("fault", [Cluster.backend_outage, Cluster.fill_backend])
@pytest.mark.parametrize("budget", [0, 1])
def test_a_fault_in_an_outage_is_told_at_once_and_counted_from_then(fault, budget):
    cluster = training(2, 2, 2, budget=budget, gloo=True)
    fault(cluster, None, 60), cluster.wait(10), cluster.raise_in_rank(cluster.machines[1])
    failed_at = cluster.clock.now
    cluster.wait(2)
    assert len(cluster.said("rank 1 has failed: ValueError")) == 1
    assert len(cluster.said("rank 0 lost contact")) == 1
    assert len(cluster.said("the verdict and the restart wait for etcd")) == 2
    cluster.wait_for(lambda: cluster.backend.decisions(p.Recovered) or not cluster.alive)
    down_s = cluster.clock.now - failed_at
    cluster.wait(1)
    [incident] = cluster.machines[0].launcher.report.incidents
    assert incident.at == pytest.approx(failed_at, abs=0.5)
    assert incident.downtime_s == (pytest.approx(down_s, abs=0.5) if budget else None)
    assert down_s >= 50


@pytest.mark.parametrize(
    ("fault", "trouble"), [(Cluster.backend_outage, "out-of-reach"), (Cluster.fill_backend, "full")]
)
def test_the_status_tells_of_the_back_end(fault, trouble):
    cluster = training(2, 2, 2)
    first = cluster.machines[0]
    fault(cluster, None, 30), cluster.raise_in_rank(first), cluster.wait(20)
    seen = overview(first.launcher.parts, cluster.clock.now)
    assert seen.backend_trouble == trouble
    assert seen.backend_silent_s == (None if trouble == "full" else pytest.approx(21, abs=1.1))
    cluster.wait(20)
    assert overview(first.launcher.parts, cluster.clock.now).backend_trouble is None
