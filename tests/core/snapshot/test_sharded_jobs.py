"""Whole simulated jobs whose state is sharded."""

import pytest
from simulator.cluster import Cluster

from regroup.core.wire.peers import Replicated


def sharded(*shape, **settings):
    """At step 3, with no directory."""
    cluster = Cluster(*shape, **{"sharded": True, "directory": b"", "steps": 9, **settings})
    cluster.wait_for(lambda: (cluster.machines[0].launcher.snapshots.latest or [0])[0] >= 3)
    return cluster


def resumed(cluster):
    """The source and the step of each resume."""
    cluster.run_out()
    report = next(one.launcher.report for one in cluster.machines if one.status == 0)
    return [(resume.source, resume.step) for resume in report.resumes]


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize("shape", [(3, 3, 4), (2, 3, 3)], ids=["spare", "shrinks"])
def test_any_one_node_can_be_lost(shape, lost):
    cluster = sharded(*shape, copy_s=0.05)
    cluster.crash(cluster.machines[lost])
    [(source, step)] = resumed(cluster)
    assert source == "memory" and step >= 2


@pytest.mark.parametrize("directory", [b"", b"ckpt"])
@pytest.mark.parametrize("trait", ["sharded", "rigid", "fixed"])
def test_a_job_grows_only_if_more_ranks_could_resume(trait, directory):
    cluster = sharded(2, 3, 2, steps=99, directory=directory, **{trait: True})
    cluster.add()
    cluster.run_out()
    stays = trait == "fixed" or (trait == "rigid" and not directory)
    assert len(cluster.runs[-1].nodes) == (2 if stays else 3)
    assert ("the nodes stay as they are" in cluster.describe()) == stays


def test_a_slow_network_replicates_fewer_snapshots_and_holds_up_no_step():
    quick, slow = (Cluster(2, 2, 2, sharded=True, steps=40, copy_s=took_s) for took_s in (0.01, 9))
    quick.run_out(), slow.run_out()
    assert len(slow.invariants.copies) < 10 < 35 < len(quick.invariants.copies)
    assert slow.clock.now < quick.clock.now + 2


def test_a_node_that_leaves_politely_waits_for_its_replicas():
    cluster = sharded(1, 2, 2, copy_s=9)
    assert (cluster.machines[0].launcher.snapshots.safe_step or 0) < 3
    cluster.stop(cluster.machines[1])
    [(source, step)] = resumed(cluster)
    assert source == "memory" and step >= 3


@pytest.mark.parametrize("crashes", [False, True], ids=["leaves", "crashes"])
@pytest.mark.parametrize("heard", range(3))
def test_replicas_for_a_node_that_leaves_spare_those_that_the_job_knows_of(heard, crashes):
    """The first node hears of so many replicated snapshots. One more is copied, unknown to all."""
    cluster = Cluster(1, 2, 2, sharded=True, directory=b"", steps=20, copy_s=0.05)
    first, second = cluster.machines
    handle, answers = first.handle, []

    def handle_all_but_late_answers(event):
        if isinstance(getattr(event, "body", None), Replicated):
            answers.append(event)
            if len(answers) > heard:
                return
        handle(event)

    first.handle = handle_all_but_late_answers
    cluster.wait_for(lambda: (first.launcher.snapshots.latest or [0])[0] >= 9)
    known = first.launcher.snapshots.safe_step
    *before, unknown = (name.step for _, name in cluster.invariants.copies)
    assert len(before) == heard and known == max(before, default=None)
    assert [name.step for name in cluster.invariants.safe.values()] == [unknown]
    cluster.copy_s = 2.0
    cluster.stop(second)
    cluster.wait_for(lambda: first.buffers.transfers and "half copied" in first.buffers.values())
    if crashes:
        cluster.crash(second)
        assert resumed(cluster) == ([("memory", known)] if heard else [])
        assert cluster.invariants.first_steps[1, 0] == (known or 0)
    else:
        [(source, step)] = resumed(cluster)
        assert source == "memory" and step >= 9


def test_no_step_would_survive_a_second_loss_until_it_is_replicated_again():
    cluster = sharded(2, 2, 3, copy_s=9, steps=999)
    cluster.wait_for(lambda: cluster.machines[0].launcher.snapshots.safe_step)
    cluster.crash(cluster.machines[1])
    cluster.wait_for(lambda: cluster.machines[0].launcher.snapshots.place.attempt)
    assert cluster.machines[0].launcher.snapshots.safe_step is None
    cluster.wait_for(lambda: cluster.machines[0].launcher.snapshots.safe_step)


def test_with_too_little_memory_it_says_so_and_goes_back_to_the_disk():
    cluster = Cluster(2, 2, 3, sharded=True, steps=9)
    cluster.use_memory(cluster.machines[0])
    cluster.wait_for(lambda: len(cluster.checkpoints) > 1)
    assert cluster.said("snapshots are not replicated") and not cluster.invariants.copies
    cluster.crash(cluster.machines[1])
    assert [source for source, _ in resumed(cluster)] == ["disk"]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_copy_that_is_made_again_counts_only_once_every_node_has_made_it_again(crashes):
    cluster = sharded(2, 2, 3, copy_s=0.05, step_s=10, steps=4)
    first, second, _ = cluster.machines
    cluster.spoil_copy(first)
    cluster.wait_for(lambda: cluster.said("step 3 is not replicated"))
    cluster.freeze_launcher(second, 1.5)  # It has a good copy, and is late to overwrite it.
    cluster.wait_for(lambda: "half copied" in second.buffers.values())
    assert "half copied" not in first.buffers.values()
    assert first.launcher.snapshots.safe_step == 2
    crashes and cluster.crash(first)
    assert resumed(cluster) == [("memory", 2)] * crashes
    assert bool(cluster.said("step 3 is replicated again")) != crashes


def test_a_copy_that_fails_is_said_once_and_made_again():
    cluster = sharded(2, 2, 2, copy_s=0.05, steps=30)
    cluster.spoil_copy(cluster.machines[1]), cluster.spoil_copy(cluster.machines[1])
    assert resumed(cluster) == []
    assert len(cluster.said("is not replicated")) == len(cluster.said("is replicated again")) == 1
