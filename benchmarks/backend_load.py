"""What a restart asks of the backend, as the job grows: simulated nodes against real backends."""

import multiprocessing
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from statistics import linear_regression, median
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.harness import MB, BenchmarkError, Listing, spread
from regroup.core.config import RENEW_EVERY
from regroup.core.spec import ClusterSpec, JobSpec

SIZES = (16, 64, 256, 512)
FAR = 2048
RANKS = 8  # On each node.
CROWDS = 3  # Processes, besides the leader's own.
NODE_TIMEOUT_S = 100
PATIENCE_S = 600
QUIET_S = 0.3  # For what trails a restart, such as etcd's deletes.
BACKENDS = {"tcpstore": "TCPStore", "etcd": "etcd"}


class Load(NamedTuple):
    operations: float
    requests: float
    megabytes: float
    leases_per_s: float
    times_s: Sequence[float]


def backend_load(runs: int, sizes: Sequence[int] = SIZES) -> Listing:
    rows = []
    for backend, name in BACKENDS.items():
        loads = [_measure(backend, size, runs) for size in sizes]
        for size, load in zip(sizes, loads, strict=True):
            rows.append([name, str(size), *_cells(size, load), spread(load.times_s, "s")])
        if len(sizes) > 1:
            rows.append([name, f"{FAR:,}, extrapolated", *_cells(FAR, _far(sizes, loads)), ""])
    head = ["Backend", "Nodes", "Operations per restart", "Per node", "HTTP requests"]
    head += ["MB of values", "Renewals and checks per second", "Restart"]
    return Listing(
        f"backend-load: one restart of simulated nodes of {RANKS} ranks",
        rows,
        head,
        [
            "An operation is a call of the backend, or one value that a node reads from the log or"
            " the leader from its box. A restart lasts from the fault until every node has read"
            f" that the job has recovered; all nodes share {CROWDS + 1} processes on this machine."
            " Imaginary ranks send no tracebacks or stacks, so real ones send more bytes.",
            "The extrapolation is linear. When nodes change, each also reads the whole list.",
            f"Renewals and checks are under `--node-timeout {NODE_TIMEOUT_S}`. Each node makes one"
            f" of each {1 / RENEW_EVERY:g} times per timeout, and the leader and its deputy check"
            " up to 10 times a second. They are extrapolated by that rule, which at the default"
            f" timeout gives {FAR * _leases_per_s(ClusterSpec().node_timeout_s):,.0f} a second.",
        ],
    )


def _cells(size: int, load: Load) -> list[str]:
    return [
        f"{load.operations:,.0f}",
        f"{load.operations / size:.1f}",
        f"{load.requests:,.0f}" if load.requests else "",
        f"{load.megabytes:,.2f}",
        f"{load.leases_per_s:.0f}",
    ]


def _far(sizes: Sequence[int], loads: Sequence[Load]) -> Load:
    def line(values: Sequence[float]) -> float:
        slope, intercept = linear_regression(sizes, values)
        return slope * FAR + intercept

    return Load(
        line([load.operations for load in loads]),
        line([load.requests for load in loads]),
        line([load.megabytes for load in loads]),
        loads[-1].leases_per_s + (FAR - sizes[-1]) * _leases_per_s(NODE_TIMEOUT_S),
        (),
    )


def _leases_per_s(timeout_s: float) -> float:
    """One more node's. A fitted line would follow the leader, whose checks thin out."""
    return 2 / (RENEW_EVERY * timeout_s)


def _measure(backend: str, size: int, runs: int) -> Load:
    with _crowds(backend, size) as crowds:
        _answers(crowds)
        _restart(crowds)  # Only a recovery shows that every node's facts have been heard.
        before, began_at = _count(crowds), time.monotonic()
        times_s, costs = zip(*(_restart(crowds) for _ in range(runs)), strict=True)
        # Nodes renew in step with each other, so only whole periods give the true rate.
        period_s = RENEW_EVERY * NODE_TIMEOUT_S
        time.sleep(period_s - (time.monotonic() - began_at) % period_s)
        leases = (_count(crowds) - before)["lease operations"] / (time.monotonic() - began_at)
    operations, requests, size_b = (
        median(cost[f"restart {what}"] for cost in costs)
        for what in ("operations", "requests", "bytes")
    )
    return Load(operations, requests, size_b / MB, leases, times_s)


def _restart(crowds: Sequence[Connection]) -> tuple[float, Counter[str]]:
    before, failed_at = _count(crowds), time.monotonic()
    crowds[-1].send("fail")
    recovered_at = max(_answers(crowds))
    time.sleep(QUIET_S)
    return recovered_at - failed_at, _count(crowds) - before


def _count(crowds: Sequence[Connection]) -> Counter[str]:
    for crowd in crowds:
        crowd.send("count")
    return sum(_answers(crowds), Counter())


def _answers(crowds: Sequence[Connection]) -> list[Any]:
    silent, answers = list(crowds), []
    while silent:
        if not (ready := wait(silent, PATIENCE_S)):
            raise BenchmarkError(f"the simulated nodes got nowhere in {PATIENCE_S} s")
        crowd = silent.pop(silent.index(ready[0]))
        try:
            answers.append(crowd.recv())
        except EOFError:
            raise BenchmarkError("a process of simulated nodes has ended") from None
    return answers


@contextmanager
def _crowds(backend: Any, size: int) -> Iterator[list[Connection]]:
    with ExitStack() as stack:
        etcd = stack.enter_context(servers.etcd()) if backend == "etcd" else None
        endpoint = "127.0.0.1", etcd.ports[0] if etcd else servers.free_port()
        cluster = ClusterSpec(
            backend, (endpoint,), "bench", size, size, node_timeout_s=NODE_TIMEOUT_S
        )
        spec = JobSpec("bench", ("train.py",), RANKS, max_restarts=1000, cluster=cluster)
        context, crowds = multiprocessing.get_context("spawn"), []
        others = (range(1 + index, size, CROWDS) for index in range(CROWDS))
        for numbers in filter(None, [range(1), *others]):
            ours, theirs = context.Pipe()
            process = context.Process(target=_simulate, args=(spec, numbers, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            crowds.append(ours)
            while etcd and etcd.count_keys() < 2 and process.is_alive():  # So that node 0 leads.
                time.sleep(0.05)
        yield crowds


def _simulate(spec: JobSpec, numbers: range, parent: Connection) -> None:
    from benchmarks.backend_nodes import simulate  # It imports torch, which this process must not.

    simulate(spec, numbers, parent)
