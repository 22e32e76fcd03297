"""A node never leaves an attempt without showing what its ranks have failed with."""

import pytest
from simulator.cluster import Cluster

from regroup.core import events as e
from regroup.core.actions import Show
from regroup.core.diagnosis.evidence import Diagnostics, Raised
from regroup.core.node.state import Failed
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r

GONE = r.Severed("the store is gone")


def failing(fault=Cluster.raise_in_rank, **settings):
    """A rank has failed on the machine that does not lead, and the leader has not heard."""
    cluster = Cluster(2, 2, 1, steps=1000, timeout_s=10.0, **settings)
    cluster.wait(3), cluster.add()
    cluster.wait_for(lambda: cluster.checkpoints)
    leader, machine = cluster.machines
    cluster.pause_machine(leader, 0.5), fault(cluster, machine)
    cluster.wait_for(lambda: isinstance(machine.launcher.node.phase, Failed))
    return cluster, machine


def verdicts(cluster, machine):
    actions = (a for _, host, _, all_, *_ in cluster.history if host == machine.host for a in all_)
    decisions = (action.decision for action in actions if isinstance(action, Show))
    return [one.verdict for one in decisions if isinstance(one, p.AttemptOver)]


def test_an_error_is_the_cause_in_the_verdict_of_a_node_that_is_cut_off():
    cluster, machine = failing()
    machine.handle(GONE), cluster.wait_for(lambda: machine.status == 1)
    [incident], [verdict] = machine.launcher.report.incidents, verdicts(cluster, machine)
    assert (incident.kind, incident.rank, verdict.then) == ("exception", 1, "severed")
    assert incident.summary == verdict.incident.summary and "the store is gone" in incident.notes[0]
    assert not cluster.said("no verdict has shown")


@pytest.mark.parametrize("way", ["stop", "drop"])
def test_it_is_shown_by_a_node_that_stops_alone_or_is_dropped(way):
    cluster, machine = failing()
    cluster.cut_from_backend(machine, 15)
    if way == "stop":
        cluster.stop(machine)
    cluster.wait(20)
    [said] = cluster.said("no verdict has shown")
    assert said.startswith("rank 1 failed") and "ValueError" in said
    if way == "stop":
        assert machine.launcher.report.incidents[0].summary in said


def test_an_error_that_has_had_its_verdict_is_not_shown_again():
    cluster, machine = failing(budget=0)
    cluster.wait_for(lambda: machine.status == 1)
    assert len(verdicts(cluster, machine)) == 1 and not cluster.said("no verdict has shown")


def test_an_error_that_is_on_its_way_when_the_node_is_dropped_is_shown_once():
    cluster = Cluster(1, 2, 2, steps=1000)
    cluster.wait_for(lambda: cluster.checkpoints)
    machine = cluster.machines[1]
    node = machine.launcher.node
    cluster.pause_machine(machine, 20)
    cluster.wait_for(lambda: machine.launcher.node.evicted)
    raised = Raised("ValueError: late", "the traceback", at=cluster.clock.now)
    said = Diagnostics(own=True, raised=raised, ended_at=cluster.clock.now, status=1)
    machine.handle(e.FromWorker(node.ranks[0].worker, m.Reported(said)))
    cluster.wait_for(lambda: not machine.launcher.node.evicted)
    cluster.stop(machine), cluster.wait_for(lambda: not machine.alive)
    [line] = cluster.said("no verdict has shown")
    assert line.endswith("ValueError: late")
