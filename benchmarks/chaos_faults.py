"""The faults. Each is done to a job that trains, and says what verdict it should get."""

import random
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.chaos_rig import Rig

NODE_TIMEOUT_S = 3
OUTAGE_S = (NODE_TIMEOUT_S + 1, 2.5 * NODE_TIMEOUT_S)  # A node gives up after three timeouts.


class Blow(NamedTuple):
    kind: str | None  # Of the incident that should follow, if one should.
    ranks: tuple[int, ...] = ()
    frozen: bool = False


class Fault(NamedTuple):
    name: str
    weight: float
    strike: Callable[[Rig, random.Random], Blow]


def kill_rank(rig: Rig, chance: random.Random) -> Blow:
    rank = chance.randrange(rig.size)
    _signal_rank(rig, rank, signal.SIGKILL)
    return Blow("signal", (rank,))


def raise_in_rank(rig: Rig, chance: random.Random) -> Blow:
    rank = chance.randrange(rig.size)
    (rig.folder / f"raise-{rig.attempt}-{rank}").touch()
    return Blow("exception", (rank,))


def freeze_rank(rig: Rig, chance: random.Random) -> Blow:
    rank = chance.randrange(rig.size)
    _signal_rank(rig, rank, signal.SIGSTOP)
    return Blow("hang", (rank,))


RANK_FAULTS = (
    Fault("A rank is killed", 39, kill_rank),
    Fault("A rank raises", 41, raise_in_rank),
    Fault("A rank freezes", 4, freeze_rank),
)


def cluster_faults(network: Any, etcd: Any, etcd_log: Path) -> tuple[Fault, ...]:
    def kill_node(rig: Rig, chance: random.Random) -> Blow:
        node, ranks = _seated_node(rig, chance)
        rig.nodes[node].process.kill()
        return Blow("node-lost", ranks)

    def freeze_node(rig: Rig, chance: random.Random) -> Blow:
        node, ranks = _seated_node(rig, chance)
        frozen: list[psutil.Process] = []
        while more := [each for each in rig.nodes[node].processes() if each not in frozen]:
            _signal(more, signal.SIGSTOP)
            frozen += more
        rig.later(chance.uniform(*OUTAGE_S), lambda: _signal(frozen, signal.SIGCONT))
        return Blow("node-lost", ranks, frozen=True)

    def split(rig: Rig, chance: random.Random) -> Blow:
        node, ranks = _seated_node(rig, chance)
        host = rig.hosts[node]
        network.cut(host)
        rig.later(chance.uniform(*OUTAGE_S), lambda: network.mend(host))
        return Blow("node-lost", ranks)

    def starts() -> int:
        return etcd_log.read_text().count("ready to serve client")

    def kill_member(rig: Rig, chance: random.Random) -> Blow:
        member = chance.randrange(len(etcd.members))
        etcd.kill(member)
        rig.pause(NODE_TIMEOUT_S)  # Long enough for it to cost a node its claim.
        before = starts()
        etcd.start(member)
        rig.wait(lambda: starts() > before, "etcd's member to come back")
        return Blow(None)

    return (
        Fault("A node is killed, and replaced", 4, kill_node),
        Fault("A node freezes, and thaws", 4, freeze_node),
        Fault("A node is cut off, and mended", 4, split),
        Fault("A member of etcd is killed, and started again", 4, kill_member),
    )


def _seated_node(rig: Rig, chance: random.Random) -> tuple[str, tuple[int, ...]]:
    node = rig.newest[chance.randrange(rig.size)].node
    return node, tuple(sorted(rank for rank, step in rig.newest.items() if step.node == node))


def _signal_rank(rig: Rig, rank: int, signum: int) -> None:
    step = rig.newest[rank]
    _signal([each for each in rig.nodes[step.node].processes() if each.pid == step.pid], signum)


def _signal(processes: Iterable[psutil.Process], signum: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signum)
