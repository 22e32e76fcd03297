"""Whole simulated jobs: divergence, failed writes and the memory of finished loops."""

import pytest
from simulator.cluster import Cluster

from regroup.core import events as e
from regroup.core.wire.peers import PeerMessage


def ended(cluster):
    cluster.run_out()
    return next(m.launcher.report for m in cluster.machines if m.status != "crashed")


def at_step(step, *shape, **settings):
    cluster = Cluster(*shape, **settings)
    workers = cluster.machines[-1].workers
    cluster.wait_for(lambda: any(w.running and w.script.step == step for w in workers.values()))
    cluster.wait(0.2)
    return cluster, cluster.machines[-1]


def test_a_divergence_that_does_not_come_back_is_put_down_to_its_machine():
    cluster, machine = at_step(3, 2, 2, 2)
    [worker] = (one for one in machine.workers.values() if one.running)
    worker.script.finite = False
    [incident] = ended(cluster).incidents
    assert (incident.kind, incident.host, incident.divergence.repeats) == (
        "diverged",
        "host1",
        False,
    )
    assert "in step 3" in incident.summary and "suspect the machine of rank" in incident.notes[-1]


@pytest.mark.parametrize(("on_nan", "outcome"), [("restart", "failed"), ("skip", "succeeded")])
def test_one_that_comes_back_ends_the_job_or_is_skipped(on_nan, outcome):
    report = ended(Cluster(nproc=2, bad_batch=(0, 3), on_nan=on_nan))
    assert report.outcome == outcome and report.incidents[0].rank is None
    assert [one.divergence.repeats for one in report.incidents] == [None, True]
    assert report.last_checkpoints[0].step == (6 if on_nan == "skip" else 3)


def test_a_loop_that_goes_back_to_before_a_skipped_batch_meets_it_anew():
    cluster = Cluster(folds=2, steps=4, bad_batch=(0, 3), on_nan="skip")
    cluster.wait_for(lambda: (b"ckpt/1", 2) in cluster.checkpoints)
    cluster.checkpoints.remove((b"ckpt/0", 4))  # The first loop's memory has been given back.
    cluster.kill_rank(cluster.machines[0])
    report = ended(cluster)
    repeats = [one.divergence.repeats for one in report.incidents if one.divergence]
    assert report.outcome == "succeeded" and repeats == [None, True, None, True]


def test_a_write_is_tried_again():
    cluster, machine = at_step(5, budget=0, save_every=9)
    cluster.fill_disk(machine, 2)
    assert ended(cluster).outcome == "succeeded" and cluster.said("trying again")


@pytest.mark.parametrize("stops", [False, True])
def test_a_last_checkpoint_that_cannot_be_written_is_no_success(stops):
    cluster, machine = at_step(3, budget=0, save_every=9)
    cluster.fill_disk(machine, 1e6)
    stops and cluster.stop(machine)
    report = ended(cluster)
    assert report.outcome == ("stopped" if stops else "failed")
    assert report.last_checkpoints[0].error == "No space left on device"


@pytest.mark.parametrize("lost", range(3))
def test_the_nodes_that_are_left_write_the_last_checkpoint(lost):
    cluster, _ = at_step(3, 3, 3, 3, budget=0, save_every=9, nproc=2)
    cluster.crash(cluster.machines[lost])
    assert ended(cluster).last_checkpoints[0].error is None and cluster.checkpoints


@pytest.mark.parametrize(
    ("directory", "size", "buffers"), [(b"ckpt", 0, 2), (b"", 1 << 30, 3), (b"", 0, 9)]
)
def test_finished_loops_give_their_memory_back(directory, size, buffers):
    cluster = Cluster(folds=8, steps=2, named=True, directory=directory, size=size)
    assert ended(cluster).outcome == "succeeded" and len(cluster.machines[0].buffers) == buffers


def test_a_warning_is_answered_with_the_step_that_was_written():
    cluster, machine = at_step(3, save_every=9, steps=9)
    for times in (1, 2):
        cluster.warn(machine), cluster.wait(0.7)
        assert len(cluster.said("is written, in ckpt")) == times


def test_a_late_vote_starts_no_write_that_a_node_may_never_hear_of():
    cluster = Cluster(2, 2, 2, steps=1000, save_every=4, write_s=0.02)
    cluster.wait_for(lambda: cluster.checkpoints)
    first = cluster.by_host[cluster.runs[0].nodes[0].member.host]
    cluster.wait_for(lambda: all(m.launcher.snapshots.latest[0] == 7 for m in cluster.machines))
    held, handle = [], first.handle
    first.handle = lambda event: (held.append if isinstance(event, PeerMessage) else handle)(event)
    cluster.wait(1)
    first.handle = handle
    handle(e.PeerLost(0))
    for message in held:
        handle(message)
    assert first.launcher.snapshots.latest[0] == 8 and not first.launcher.snapshots.is_writing
    cluster.wait_for(lambda: (b"ckpt", 8) in cluster.checkpoints)
    assert len(cluster.runs) == 2
