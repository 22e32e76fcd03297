"""Hosts in network namespaces, with a network that fails."""

import pytest
from nodes import MEETING, TIMEOUT, await_death

LAN = {"GLOO_SOCKET_IFNAME": "lan"}


def test_only_the_side_with_the_engine_trains_and_the_other_comes_back(nodes, etcd, network):
    lan = network(2)
    flags = ["--node-timeout=5"]
    job = nodes(MEETING, nnodes="1:2", restarts=1, etcd=etcd(network=lan), flags=flags, env=LAN)
    hosts = {job.start(inside=lan.enter(host)): host for host in range(2)}
    cut_off, other = job.seats(0, 2)
    lan.cut(hosts[cut_off])
    assert job.seats(1, 1) == [other]
    assert job.fact("up0-0")["pid"] not in {process.pid for process in cut_off.processes()}
    lan.mend(hosts[cut_off])
    assert job.seats(2, 2) == [other, cut_off]
    assert [incident["kind"] for incident in job.end(other, cut_off)] == ["node-lost"]


@pytest.mark.slow
def test_lost_packets_are_no_incident_and_a_node_out_of_reach_exits(nodes, jobs, network):
    lan = network(2)
    job = nodes(MEETING, nnodes="1:2", restarts=1, flags=[TIMEOUT], env=LAN)
    job.flags.append(f"--rdzv-endpoint={lan.address(0)}:29400")
    lan.cut(1, "numgen inc mod 50 == 7")
    other, host = (job.start(inside=lan.enter(host)) for host in (1, 0))
    assert job.seats(0, 2) == [host, other]
    lan.mend(1), lan.cut(1)
    await_death(job.fact("up0-1")["pid"])
    assert "has been out of reach for" in other.ends(1).err
    assert job.seats(1, 1) == [host] and len(job.end(host)) == 1
