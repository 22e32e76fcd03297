"""Joining, leading and leaving, each in one history of the simulator."""

import signal

import pytest
from simulator.cluster import Cluster

from regroup.core import config
from regroup.core import events as e
from regroup.core.job.assigning import Member
from regroup.core.launcher import Launcher, new_parts
from regroup.core.member import leading
from regroup.core.member.state import Active
from regroup.core.spec import ClusterSpec, JobSpec
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r

FOR_EVER = 1e6


def training(low, high, nodes, **settings):
    """The first machine leads, and they have their ranks in order."""
    cluster = Cluster(
        low, high, 1, **{"steps": 1000, "timeout_s": 10.0, "last_call_s": 5.0, **settings}
    )
    for _ in range(nodes):
        cluster.wait_for(lambda: isinstance(cluster.machines[-1].launcher.membership.phase, Active))
        if len(cluster.machines) < nodes:
            cluster.add()
    cluster.wait_for(lambda: cluster.checkpoints)
    return cluster


def hosts(cluster):
    return [node.member.pid for node in cluster.runs[-1].nodes]


def test_a_verdict_waits_until_every_node_has_answered_or_expired():
    cluster = training(2, 3, 3)
    first, failing, frozen = cluster.machines
    cluster.pause_machine(frozen, FOR_EVER), cluster.raise_in_rank(failing), cluster.wait(7)
    assert cluster.backend.decisions(p.Collect) and not cluster.backend.decisions(p.EndAttempt)
    cluster.wait(5)
    [incident] = first.launcher.report.incidents
    assert (incident.rank, incident.kind, hosts(cluster)) == (1, "exception", [0, 1])


def test_a_spare_that_comes_in_the_middle_of_a_restart_waits():
    cluster = training(1, 3, 2)
    first, slow = cluster.machines
    cluster.raise_in_rank(first), cluster.pause_machine(slow, 4)
    late = cluster.add()
    cluster.wait(3.9)
    assert len(cluster.backend.decisions(p.Admitted)) == 3 and len(cluster.runs) == 1
    cluster.wait(3)
    assert hosts(cluster) == [0, 1, 2] and len(cluster.backend.decisions(p.Recovered)) == 1
    assert late.launcher.report == first.launcher.report


@pytest.mark.parametrize("moment", range(0, 60, 3))
def test_the_leader_can_die_at_any_moment_of_a_restart(moment):
    cluster = training(2, 2, 3)
    leader, second, third = cluster.machines
    events = len(cluster.history) + moment
    cluster.raise_in_rank(second)
    cluster.wait_for(lambda: len(cluster.history) > events)
    cluster.crash(leader), cluster.wait(25)
    assert sorted(hosts(cluster)) == [1, 2] and second.launcher.node.phase.training
    assert second.launcher.report == third.launcher.report and second.launcher.report.incidents


def test_a_latecomer_does_not_take_the_nodes_of_long_ago_for_the_job():
    cluster = training(1, 1, 1)
    for _ in range(3):
        cluster.add(), cluster.wait(1), cluster.crash(cluster.machines[-2]), cluster.wait(25)
    late = cluster.add()
    cluster.wait_for(lambda: late.client)
    late.send(
        (late.client, "log"),
        late.from_client,
        late.client,
        r.Connected("nonce", False, late.host),
        delay=0,
    )
    late.client.tell = (
        lambda thread, message: (  # Its checks are answered sooner than the log comes.
            late.send(
                thread,
                late.from_client,
                late.client,
                message,
                delay=0.01 + 0.5 * getattr(message, "number", 0),
            )
        )
    )
    cluster.wait_for(lambda: isinstance(late.launcher.membership.phase, Active))
    assert late.launcher.report == cluster.machines[-2].launcher.report


def test_a_latecomer_begins_with_a_summary_of_the_log():
    cluster = training(1, 1, 1, budget=1000)
    [first] = cluster.machines
    while len(cluster.backend.log) < 2.5 * leading.SUMMARY_EVERY:
        cluster.raise_in_rank(first), cluster.wait(1)
    late = cluster.add()
    cluster.wait(2)
    read = [e for _, host, e, *_ in cluster.history if host == late.host and type(e) is r.Entry]
    assert 0 < len(read) < leading.SUMMARY_EVERY and late.launcher.report == first.launcher.report
    spent = first.launcher.membership.job.restarts
    cluster.crash(first), cluster.wait(15)
    assert hosts(cluster) == [1] and late.launcher.membership.job.restarts == spent + 1


def test_facts_that_reach_a_new_leader_before_its_own_lead_are_not_lost():
    cluster = Cluster(2, 2, 1)
    [first] = cluster.machines
    cluster.wait_for(lambda: first.launcher.membership.role)
    first.send((first.client, "log"), lambda: None, delay=2)  # The log waits behind this.
    cluster.add(), cluster.wait(1.5)
    assert first.launcher.membership.role.early
    cluster.wait(2)
    assert sorted(hosts(cluster)) == [0, 1]


def test_a_bid_through_a_client_that_has_died_gives_no_lead():
    """The new client does not collect that term's facts, so such a leader would hear nothing."""
    cluster = training(1, 2, 2)
    leader, second = cluster.machines
    cluster.crash(leader)
    cluster.wait_for(lambda: second.launcher.membership.role)
    bid = second.launcher.membership.role
    now = cluster.clock.now
    for event in (e.ClientDied(), r.Connected("nonce", False, "here"), r.Checked(("n0",), now)):
        second.launcher.handle(event, now)
    assert second.launcher.membership.role.after == bid.after
    actions = second.launcher.handle(r.Entry(bid.after, (bid.lead,)), now)
    [again] = [action for action in actions if isinstance(action, r.Publish)]
    assert (again.term, again.after) == (bid.lead.term + 1, bid.after + 1)


def test_a_second_ctrl_c_is_final_also_when_no_leader_answers():
    cluster = training(2, 2, 2)
    leader, second = cluster.machines
    cluster.pause_machine(leader, FOR_EVER)
    for _ in range(2):
        cluster.stop(second, signal.SIGINT)
    cluster.wait(1)
    assert second.status == 130


def test_a_leader_that_leaves_once_its_ranks_are_done_is_not_taken_for_lost():
    cluster = training(1, 2, 2, steps=4)
    leader, second = cluster.machines
    [slow] = [worker for worker in second.workers.values() if worker.running]
    cluster.wait_for(lambda: not slow.process.alive)
    slow.keeper.freeze()
    cluster.wait(1), cluster.stop(leader), cluster.wait(15)
    slow.keeper.thaw(), cluster.wait(2)
    assert (leader.status, second.status, second.launcher.report.attempts) == (143, 0, 1)


def test_a_node_that_leaves_while_diagnostics_are_collected_still_answers():
    cluster = training(1, 2, 2)
    first, leaving = cluster.machines
    [silent] = [worker for worker in leaving.workers.values() if worker.running]
    silent.process.freeze()
    cluster.raise_in_rank(first)
    cluster.wait_for(lambda: leaving.launcher.node.collection)
    cluster.stop(leaving), cluster.wait(10)
    assert leaving.status == 143 and hosts(cluster) == [0]


def test_a_spare_that_breaks_goes_alone():
    cluster = training(2, 2, 3)
    spare = cluster.machines[2]
    spare.handle(m.LoadFailed("no torch", 1)), cluster.wait(5)
    assert [machine.status for machine in cluster.machines] == [None, None, 1]
    assert len(cluster.runs) == 1


def test_too_few_nodes_for_too_long_end_the_job():
    cluster = training(2, 2, 2)
    cluster.crash(cluster.machines[1]), cluster.wait(80)
    [given_up] = cluster.backend.decisions(p.GiveUp)
    assert cluster.machines[0].status == 1 and "1 of 2 nodes" in given_up.reason


@pytest.mark.parametrize("stuck", ["nothing", "launcher", "keeper"])
def test_a_cut_off_nodes_ranks_are_dead_before_its_lease_is(stuck):
    cluster = training(1, 2, 2)
    lost = cluster.machines[1]
    [worker] = [worker for worker in lost.workers.values() if worker.running]
    cluster.cut_from_backend(lost, FOR_EVER)
    if stuck != "nothing":
        (lost if stuck == "launcher" else worker.keeper).freeze()
    cluster.wait_for(lambda: not worker.process.alive)
    assert 0 < cluster.backend.leases[lost.name] - cluster.clock.now < 3


def test_a_renewal_that_is_read_late_gives_keepers_no_more_time():
    cluster = training(1, 2, 2)
    stalled = cluster.machines[1]
    [worker] = [worker for worker in stalled.workers.values() if worker.running]
    cluster.wait_for(lambda: r.Renew(stalled.name) in cluster.history[-1][3])
    cluster.freeze_launcher(stalled, 6), cluster.wait(1), cluster.cut_from_backend(stalled, 100)
    cluster.wait_for(lambda: not worker.running)
    assert cluster.clock.now < cluster.backend.leases[stalled.name]


def test_a_launcher_that_wakes_starts_no_rank_until_its_lease_is_renewed():
    cluster = training(1, 2, 2)
    first, frozen = cluster.machines
    cluster.raise_in_rank(first)
    cluster.wait_for(lambda: len(cluster.runs) == 2)
    cluster.freeze_launcher(frozen, 15), cluster.wait(5), cluster.cut_from_backend(frozen, 20)
    cluster.wait(12)
    assert hosts(cluster) == [0] and not any(worker.running for worker in frozen.workers.values())
    cluster.wait(12)
    assert hosts(cluster) == [0, 1]


def renewals_take(machine, seconds):
    """Its log still comes at once, as just after a link is mended."""
    client, take = machine.client, machine.client.take

    def slowly(order):
        if isinstance(order, r.Renew):
            client.send("leases", client.obey, order, delay=seconds)
        else:
            take(order)

    client.take = slowly


@pytest.mark.parametrize("slow", [0, 1], ids=["leader", "member"])
@pytest.mark.parametrize("raises_at", [4.0, 8.5, None], ids=["early", "late", "fenced"])
def test_ranks_do_not_start_on_an_old_renewal(slow, raises_at):
    """The next comes after the fence, and before the lease has run out."""
    cluster = training(2, 2, 2)
    machine, other = cluster.machines[slow], cluster.machines[1 - slow]
    cluster.wait_for(lambda: machine.renewed_at == cluster.clock.now)
    renewals_take(machine, 7.5)
    if raises_at:
        cluster.wait(raises_at), cluster.raise_in_rank(other)
    cluster.wait_for(lambda: len(cluster.runs) == 2)
    del machine.client.take
    cluster.wait(30)
    assert len(cluster.runs) == 2 and not cluster.backend.decisions(p.Dropped)
    assert any(worker.running for worker in machine.workers.values())


def test_ranks_start_though_every_renewal_is_answered_late():
    cluster = training(2, 2, 2)
    first, slow = cluster.machines
    tell = slow.client.tell

    def late(thread, message):
        delay_s = 3.1 * isinstance(message, r.Renewed)
        slow.client.after(delay_s, tell, thread, message)

    slow.client.tell = late
    cluster.wait(10), cluster.raise_in_rank(first), cluster.wait(10)
    assert [one.place.attempt for one in slow.workers.values() if one.running] == [1]


@pytest.mark.parametrize("killed", [0, 1], ids=["leader", "member"])
def test_a_new_client_renews_at_once(killed):
    cluster = training(2, 2, 2, timeout_s=3.0)
    machine = cluster.machines[killed]
    cluster.wait_for(lambda: r.Renew(machine.name) in cluster.history[-1][3])
    cluster.kill_client(machine)
    cluster.wait_for(lambda: isinstance(cluster.history[-1][2], r.Connected))
    asked = [one for one in cluster.history[-1][3] if isinstance(one, r.Renew | r.Check)]
    assert asked[0] == r.Renew(machine.name)
    cluster.wait(10)
    assert len(cluster.runs) == 1


@pytest.mark.parametrize(
    ("imported_at", "ends_at", "words"),
    [(50, 60, "check the endpoint"), (None, config.IMPORT_S, "torch is still not imported")],
)
def test_a_slow_import_is_not_held_against_the_endpoint(imported_at, ends_at, words):
    cluster = ClusterSpec("tcpstore", (("127.0.0.1", 1),), "id", 2, 2, join_timeout_s=10)
    launcher = Launcher(new_parts(JobSpec("id", ("train.py",), cluster=cluster), Member("a"), 0))
    launcher.handle(e.Tick(), 49)
    if imported_at:
        launcher.handle(e.HealthChecked(), imported_at)
        launcher.handle(m.Loaded(), imported_at)
    while (now := launcher.deadline) < ends_at:
        launcher.handle(e.Tick(), now)
    said, *_, ended = launcher.handle(e.Tick(), now)
    assert now == ends_at and words in said.text and ended.status == 1


@pytest.mark.parametrize("lost", [0, 1], ids=["leader", "member"])
def test_a_closed_port_is_believed_at_once_and_silence_after_the_lease(lost):
    for fault, least_s, most_s in (Cluster.crash, 0, 1), (Cluster.cut_power, 6, 11):
        cluster = training(2, 2, 3)
        began = cluster.clock.now
        fault(cluster, cluster.machines[lost])
        cluster.wait_for(lambda: len(cluster.runs) == 2)  # noqa: B023
        assert least_s < cluster.clock.now - began < most_s and lost not in hosts(cluster)


def test_a_firewall_costs_one_early_drop_and_its_node_comes_back():
    cluster = training(2, 2, 3)
    for _ in range(3):
        cluster.reject(cluster.machines[1], 2), cluster.wait(30)
    assert len(cluster.backend.decisions(p.Dropped)) == 1 and cluster.said("look for a firewall")
    assert len(cluster.machines[0].launcher.membership.job.roster) == 3
