"""A simulated job that trains, for the tests in which it loses its back end."""

from simulator.cluster import Cluster

from regroup.core.member.state import Active

FOR_EVER = 1e6


def training(low, high, nodes, **settings):
    """The first machine leads."""
    defaults = {"steps": 1000, "timeout_s": 10.0, "last_call_s": 5.0, "join_timeout_s": 120.0}
    cluster = Cluster(low, high, 1, **defaults | settings)
    for _ in range(nodes):
        cluster.wait_for(lambda: isinstance(cluster.machines[-1].launcher.membership.phase, Active))
        if len(cluster.machines) < nodes:
            cluster.add()
    cluster.wait(15)
    return cluster


def step(machine):
    return machine.launcher.snapshots.latest[0]


def trains(machine):
    return any(worker.running for worker in machine.workers.values())
