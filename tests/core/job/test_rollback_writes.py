"""No step that a rollback gives up is committed once checkpoints are set aside."""

import pytest
from simulator.cluster import Cluster

from regroup.core import config
from regroup.core.intervention import Request
from regroup.core.job import starting
from regroup.core.job.assigning import Assignment, Member
from regroup.core.job.leader_state import new_leader
from regroup.core.job.state import Attempt, Intervening, Job, Waiting
from regroup.core.snapshot.placement import Kept
from regroup.core.spec import JobSpec
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.peers import PeerMessage
from regroup.core.wire.snapshots import SnapshotName, Whole


def at_step(step, nodes, **settings):
    """With a checkpoint of every fourth step. Gives the machines in the order of their ranks."""
    cluster = Cluster(2, 2, nodes, steps=1000, save_every=4, write_s=0.02, **settings)
    cluster.wait_for(lambda: cluster.checkpoints)
    machines = [cluster.by_host[node.member.host] for node in cluster.runs[0].nodes]
    cluster.wait_for(lambda: all(one.launcher.snapshots.latest[0] == step for one in machines))
    return cluster, machines + [one for one in cluster.machines if one not in machines]


def first_step(cluster, attempt):
    cluster.wait_for(lambda: (attempt, 0) in cluster.invariants.first_steps)
    return cluster.invariants.first_steps[attempt, 0]


@pytest.mark.parametrize("late", ["vote", "warning"])
def test_a_message_that_comes_after_the_nodes_have_settled_starts_no_write(late):
    cluster, (first, second) = at_step(7 if late == "vote" else 6, 2)
    held, handle = [], first.handle
    first.handle = lambda event: (held.append if isinstance(event, PeerMessage) else handle)(event)
    if late == "warning":
        cluster.warn(second)
    cluster.wait(1)
    cluster.freeze_disk(None, 1)
    cluster.roll_back(second)
    cluster.wait_for(lambda: cluster.backend.decisions(i.RollBack))
    first.handle = handle
    assert held
    for message in held:
        handle(message)
    cluster.wait(0.5)
    assert not (first.launcher.snapshots.writers or second.launcher.snapshots.writers)
    assert first_step(cluster, 1) == 4


def test_a_rollback_waits_for_a_write_that_began_after_a_node_had_settled():
    cluster, (first, second, _) = at_step(5, 3)
    cluster.stop(second)
    cluster.wait_for(lambda: cluster.backend.decisions(p.Settle))
    cluster.cut_from_backend(second, 1)  # The leader still waits for its answer.
    cluster.wait(0.5)
    cluster.freeze_disk(None, 2)
    cluster.warn(first)
    cluster.wait_for(lambda: first.launcher.snapshots.is_writing)
    cluster.roll_back(first)
    cluster.wait_for(lambda: cluster.backend.decisions(i.RollBack))
    assert not first.launcher.snapshots.is_writing
    assert first_step(cluster, 1) == 4 and cluster.on_call.set_aside == [(b"ckpt", 5)]


@pytest.mark.parametrize("why", ["overdue", "dropped"])
def test_a_write_that_a_rollback_does_not_wait_for_is_not_committed(why, monkeypatch):
    monkeypatch.setattr(config, "SETTLE_S", 5.0)
    cluster, (first, second) = at_step(7, 2)
    [writer] = first.writers.values()
    cluster.wait_for(lambda: any(order.commit for order in writer.orders))
    writer.freeze()
    if why == "dropped":
        cluster.freeze_launcher(first, 1e6)
    cluster.roll_back(second)
    cluster.wait_for(lambda: cluster.on_call.rolled_back)
    writer.thaw()
    assert not writer.orders and cluster.checkpoints == [(b"ckpt", 4)]
    if why == "dropped":
        cluster.add()
    assert first_step(cluster, 1) == 4
    cluster.wait_for(lambda: (b"ckpt", 8) in cluster.checkpoints)


@pytest.mark.parametrize(("error", "saves"), [("", False), ("Permission denied", True)])
def test_a_node_that_leaves_after_a_rollback_has_nothing_written(error, saves):
    leaver, spare = Member("a"), Member("b")
    nodes = (Assignment(leaver, 0),)
    kept = {
        state: Kept(Whole(SnapshotName(state, 0, 9), 0, directory=directory), nodes)
        for state, directory in [("rolled back", b"ckpt"), ("other", b"")]
    }
    request = Request("id", "restart", None, 4, "rolled back", b"ckpt")
    outcome = i.SetAside(1, "id", error=error)
    job = Job(
        Waiting(settle=p.Settle(1, False, rollback=True)),
        Attempt(1, nodes, frozenset("a"), kept=kept),
        roster={"a": leaver, "b": spare},
        leaving={"a": p.Dropped(leaver, 15)},
        intervening=Intervening("a", request, 0.0, True, True, True, outcome),
    )
    leader = new_leader(JobSpec("id", ("train.py",)), job).knowing(
        cleared={"a": p.Cleared(1, ())}, settled={"a": p.answer_to(job.phase.settle)}
    )
    _, decisions = starting.advance(leader, job.phase, 0.0)
    assert decisions == [p.Settle(1, True) if saves else job.leaving["a"]]
