"""A stop signal while the back end is out of reach or full: last checkpoints, and farewells."""

import signal

import pytest
from msgspec.structs import replace
from outages import FOR_EVER, step, training, trains
from simulator.cluster import Cluster

from regroup.core import config
from regroup.core import events as e
from regroup.core.actions import TellWriter
from regroup.core.diagnosis.evidence import Death
from regroup.core.member import farewells
from regroup.core.member.state import Candidate, Retiring
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire.peers import FromRanks
from regroup.core.wire.polls import Farewell


def stop_all(cluster, within_s=100):
    for machine in cluster.machines:
        cluster.stop(machine)
    cluster.wait_for(lambda: not cluster.alive, within_s)
    assert {machine.status for machine in cluster.machines} == {128 + signal.SIGTERM}


@pytest.mark.parametrize("fault", [Cluster.backend_outage, Cluster.fill_backend])
def test_sigterm_is_obeyed_with_a_last_checkpoint(fault):
    cluster = training(2, 2, 3, save_every=10**6)
    fault(cluster, None, FOR_EVER), cluster.wait(30)
    assert sum(map(trains, cluster.machines)) == 2
    stop_all(cluster, 5)
    assert cluster.checkpoints[-1][1] == step(cluster.machines[0])


def test_nodes_that_stop_alone_write_the_same_step_while_grants_wait_for_the_disk():
    cluster = training(3, 3, 3, save_every=10, copies=0, write_s=5)
    first = cluster.machines[0]
    cluster.backend_outage(None, FOR_EVER), cluster.wait(5)
    cluster.wait_for(lambda: any(c.owed for c in first.launcher.snapshots.coordinators.values()))
    whole = step(first)
    stop_all(cluster)
    assert cluster.checkpoints[-1][1] == whole


def test_a_node_that_has_begun_its_last_checkpoint_takes_up_a_step_that_is_whole_later():
    cluster = training(2, 2, 2, save_every=10**6)
    first, second = cluster.machines
    cluster.backend_outage(None, FOR_EVER), cluster.wait(5)
    before = step(first)
    cluster.wait_for(lambda: step(first) > before)
    late = second.launcher.handle(e.Signalled(signal.SIGTERM), cluster.clock.now)
    for worker in second.workers.values():
        for word in m.Died(Death(-signal.SIGTERM)), m.Swept():
            late += second.launcher.handle(e.FromWorker(worker.number, word), cluster.clock.now)
    assert [one.write.whole.name.step for one in late if isinstance(one, TellWriter)] == [before]
    for action in late:
        second.carry_out(action)
    stop_all(cluster)
    assert cluster.checkpoints == [(b"ckpt", before + 1)]


def test_a_stop_in_a_rollback_does_not_write_the_abandoned_step():
    cluster = training(2, 2, 2, save_every=7)
    cluster.roll_back(cluster.machines[0])
    cluster.wait_for(lambda: cluster.on_call.set_aside)
    cluster.backend_outage(None, FOR_EVER), cluster.wait(5)
    stop_all(cluster)
    assert cluster.checkpoints == [(b"ckpt", 7)] and cluster.said("a rollback was under way")


def test_a_stop_between_attempts_does_not_wait_long_for_a_dead_disk():
    cluster = training(2, 2, 2, save_every=10**6)
    cluster.raise_in_rank(cluster.machines[1])
    cluster.wait_for(lambda: all(one.launcher.snapshots.cleared for one in cluster.machines))
    cluster.backend_outage(None, FOR_EVER), cluster.wait(10), cluster.freeze_disk(None, FOR_EVER)
    stop_all(cluster, config.DISK_AFTER_STOP_S + 1)


@pytest.mark.parametrize("fault", [Cluster.backend_outage, Cluster.fill_backend])
@pytest.mark.parametrize("moment", range(12))
def test_a_stop_ends_whenever_in_it_the_back_end_fails(fault, moment):
    cluster = training(2, 2, 2, seed=moment)
    for machine in cluster.machines:
        cluster.stop(machine)
    cluster.wait(0.0002 * 2**moment), fault(cluster, None, FOR_EVER)
    cluster.wait_for(lambda: not cluster.alive, 35)
    assert {machine.status for machine in cluster.machines} == {128 + signal.SIGTERM}
    assert cluster.checkpoints[-1][1] == step(cluster.machines[0])


def test_all_nodes_write_the_last_checkpoint_when_only_the_leaders_write_has_been_refused():
    cluster = training(3, 3, 3, save_every=10**6)
    for machine in cluster.machines:
        cluster.stop(machine)
    cluster.wait_for(lambda: all(one.launcher.snapshots.cleared for one in cluster.machines[1:]))
    cluster.wait_for(lambda: len(cluster.machines[0].launcher.membership.role.facts.cleared) >= 2)
    cluster.fill_backend(None, FOR_EVER)
    cluster.wait_for(lambda: cluster.said("stopping without"), 35)
    cluster.wait(0.3)  # The others ask by themselves, and do not wait to find the leader gone.
    assert len(cluster.said("stopping without")) == 3
    cluster.wait_for(lambda: not cluster.alive, 5)
    assert cluster.checkpoints == [(b"ckpt", step(cluster.machines[0]))]


def with_spare_as_leader():
    """Two nodes train, and two wait. The first of these leads."""
    cluster = training(2, 2, 4, save_every=10**6)
    first = cluster.machines[0]
    leader = first.launcher.membership.role
    cluster.clock.at(cluster.clock.now, None, cluster.restart, first)
    first.launcher.membership = replace(
        first.launcher.membership,
        role=replace(leader, job=replace(leader.job, slow=frozenset({first.name}))),
    )
    cluster.wait_for(lambda: len(cluster.runs) == 2), cluster.wait(5)
    assert not trains(first) and first.launcher.membership.role
    return cluster


@pytest.mark.parametrize("leaving", [[2], [0], [0, 2], [2, 0]])
def test_a_job_trains_on_when_spares_stop_in_an_outage(leaving):
    cluster = with_spare_as_leader()
    spares = [machine for machine in cluster.machines if not trains(machine)]
    cluster.backend_outage(None, 90), cluster.wait(12)
    for index in leaving:
        cluster.stop(spares[bool(index)]), cluster.wait(20)
        assert spares[bool(index)].status == 128 + signal.SIGTERM
    cluster.wait(120)
    assert sum(map(trains, cluster.machines)) == 2 and len(cluster.runs) == 2
    drops = cluster.backend.decisions(p.Dropped)
    assert [one.signum for one in drops] == [signal.SIGTERM] * len(leaving)


@pytest.mark.parametrize("fault", [Cluster.backend_outage, Cluster.fill_backend])
@pytest.mark.parametrize("gloo", [False, True])
@pytest.mark.parametrize("leaving", range(2))
@pytest.mark.parametrize("after_s", [0, 12])
def test_a_node_that_stops_in_an_outage_costs_no_step_and_no_restart(fault, gloo, leaving, after_s):
    cluster = training(2, 2, 3, save_every=10**6, gloo=gloo)
    leaver, other = cluster.machines[leaving], cluster.machines[1 - leaving]
    fault(cluster, None, 100), cluster.wait(after_s), cluster.stop(leaver), cluster.wait(80)
    assert leaver.status == 128 + signal.SIGTERM and cluster.alive == 2 and not trains(other)
    assert cluster.checkpoints == [(b"ckpt", step(other))]
    assert len(cluster.said("has left on SIGTERM, so training stops until etcd")) == 2
    cluster.wait(25 - after_s)
    assert sum(map(trains, cluster.machines)) == 2
    assert [one[:2] for one in cluster.invariants.resumes] == [(1, cluster.checkpoints[0][1])]
    assert not other.launcher.report.incidents and not other.launcher.membership.job.restarts


def test_nodes_that_a_farewell_does_not_reach_hear_of_it_from_the_poll(monkeypatch):
    monkeypatch.setattr(farewells, "HEARERS", 1)
    cluster = training(3, 3, 4, save_every=10**6)
    cluster.backend_outage(None, FOR_EVER), cluster.wait(12)
    cluster.stop(cluster.machines[1]), cluster.wait(5)
    assert cluster.checkpoints == [(b"ckpt", step(cluster.machines[0]))]
    cluster.wait_for(lambda: not cluster.alive, 110)
    assert len(cluster.checkpoints) == 1
    assert not any(c.error for m in cluster.machines for c in m.launcher.report.last_checkpoints)


def test_a_job_that_cannot_go_on_without_the_node_stops_when_etcd_is_back():
    """The first node is still waiting for a part of the checkpoint that cannot come."""
    cluster = training(3, 3, 3, save_every=10**6)
    cluster.backend_outage(None, 16), cluster.wait(12)
    cluster.fail_write(None), cluster.stop(cluster.machines[2])
    cluster.wait_for(lambda: not cluster.alive, 30)
    assert {machine.status for machine in cluster.machines} == {128 + signal.SIGTERM}
    assert cluster.checkpoints == [(b"ckpt", step(cluster.machines[0]))]


def test_votes_that_reach_the_first_node_after_it_has_stopped_are_granted_nothing():
    cluster = training(2, 2, 3, directory=b"")
    first = cluster.machines[0]
    heard = (event for _, host, event, *_ in cluster.history if host == first.host)
    ups = [one for one in heard if isinstance(getattr(one, "body", None), FromRanks)]
    cluster.backend_outage(None, FOR_EVER), cluster.wait(12), cluster.stop(first)
    cluster.wait_for(lambda: isinstance(first.launcher.membership.phase, Retiring))
    assert ups and not [
        act for one in ups[-2:] for act in first.launcher.handle(one, cluster.clock.now)
    ]
    assert not first.launcher.snapshots.coordinators


def test_a_farewell_is_no_promise_for_what_its_sender_has_decided_unseen():
    member = training(2, 2, 3).machines[1].launcher.membership

    def counts(name, term, read):
        farewell = Farewell(name, signal.SIGTERM, term, member.log.read + read, False)
        return farewells.has_promised(farewells.hear(member, farewell, 0.0)[0], name)

    assert counts("n0", 1, 0) and counts("n2", 1, 1)
    assert not counts("n0", 1, 1) and not counts("n2", 2, 0)


def test_a_launcher_with_a_bid_or_a_change_of_nodes_on_its_way_says_no_farewell():
    leader, other, _ = (one.launcher.membership for one in training(2, 2, 3).machines)

    def says(member):
        return bool(farewells.say(member, signal.SIGTERM, False, 0.0)[1])

    job = replace(leader.job, roster={**leader.job.roster, "new": other.member})
    assert says(leader) and not says(replace(leader, role=replace(leader.role, job=job)))
    bid = Candidate(p.Lead("n1", 2, "id"), other.log.read)
    assert says(other) and not says(replace(other, role=bid))
