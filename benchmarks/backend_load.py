"""What forming a job and restarting it ask of a real back end, beside torchrun's rendezvous."""

import importlib
import multiprocessing
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.harness import MB, NO_NAME_SERVER, BenchmarkError, Listing, spread
from regroup.core.config import RENEW_EVERY
from regroup.core.spec import ClusterSpec, JobSpec

SIZES = (64, 512, 4096)
RANKS = 8  # On each node.
CROWD = 512  # Nodes in a process, at most. The leader has its own.
NODE_TIMEOUT_S = 600  # So that leases, which are measured apart, leave the cores to the rest.
PATIENCE_S = 240
TORCHRUN_PATIENCE_S = 40
QUIET_S = 0.2  # For what trails a step, such as the last nodes' facts.
TORCHRUN = "torchrun, c10d"
SUBJECTS = {"regroup, TCPStore": "tcpstore", "regroup, etcd": "etcd", TORCHRUN: "tcpstore"}
_MODULES = ["benchmarks.backend_nodes", "benchmarks.backend_torchrun"]


class Stuck(BenchmarkError):
    pass


class Cost(NamedTuple):
    wall_s: float
    server_s: float  # CPU time.
    operations: int
    size_b: int


class Sample(NamedTuple):
    forming: Cost
    restart: Cost
    leases_s: float = 0  # The server's CPU time for one renewal and one check by every node.
    check_s: float = 0  # The leader's wait for a check of all leases.


def backend_load(runs: int, sizes: Sequence[int] = SIZES) -> Listing:
    rows = []
    for subject in SUBJECTS:
        for size in sizes:
            try:
                samples = _samples(subject, size, runs)
            except Stuck as why:
                rows.append([subject, f"{size:,}", str(why), *[""] * 9])
                break
            rows.append([subject, f"{size:,}", *_cells(size, samples)])
            print(*rows[-1], sep=" | ", file=sys.stderr)  # The largest sizes take minutes.
    costs = ["Operations a node", "MB", "Server's CPU"]
    head = ["Rendezvous", "Nodes", "Forming", *costs, "Restart", *costs]
    return Listing(
        f"backend-load: simulated nodes of {RANKS} ranks, against the real back ends",
        rows,
        [*head, "Leases, of a server's core", "Leader's check"],
        [
            "All nodes share this machine's cores with the server, so the times are mostly theirs."
            " An operation is a call of the back end, or one value that a node reads from the log"
            " or the leader from its box; MB are those of the values. regroup's restart lasts from"
            " the fault until every node has read that the job has recovered. Imaginary ranks send"
            " no tracebacks or stacks. The nodes of a process share the work of decoding and"
            " applying an entry that each has fetched, and connect 32 at a time.",
            "torchrun's nodes are its DynamicRendezvousHandler, each on a thread. For a restart all"
            " ask for the next round at once. They retry and poll, so their counts depend on this"
            " machine's speed.",
            "Leases are the server's CPU time for one renewal and one check by every node, scaled"
            " to the default node timeout.",
        ],
    )


def _cells(size: int, samples: Sequence[Sample]) -> list[str]:
    cells = []
    for costs in ([one.forming for one in samples], [one.restart for one in samples]):
        cells += [
            spread([cost.wall_s for cost in costs], "s"),
            f"{median(cost.operations for cost in costs) / size:,.1f}",
            f"{median(cost.size_b for cost in costs) / MB:,.2f}",
            spread([cost.server_s for cost in costs], "s"),
        ]
    period_s = RENEW_EVERY * ClusterSpec().node_timeout_s
    shares = [100 * one.leases_s / period_s for one in samples]
    checks_ms = [1000 * one.check_s for one in samples]
    return [
        *cells,
        *([spread(shares, "%"), spread(checks_ms, "ms")] if any(checks_ms) else ["", ""]),
    ]


def _samples(subject: str, size: int, runs: int) -> list[Sample]:
    samples: list[Sample] = []
    for _ in range(runs):
        with _started(subject, size) as job:
            sample = Sample(job.measure("form"), job.measure("restart"))
            if subject != TORCHRUN:
                leases_s = job.measure("leases").server_s
                sample = sample._replace(leases_s=leases_s, check_s=job.ask("check")[0])
        samples.append(sample)
    return samples


class Job(NamedTuple):
    crowds: Sequence[Connection]
    server_pid: int
    patience_s: float
    comes_to_rest: bool  # torchrun's heartbeats never do.

    def measure(self, step: str) -> Cost:
        before, used_s, began_at = self._count(), self._server_s(), time.monotonic()
        wall_s = max(self.ask(step)) - began_at
        after, last = self._count(), None
        while after != last and self.comes_to_rest:
            time.sleep(QUIET_S)
            after, last = self._count(), after
        spent = after - before
        return Cost(wall_s, self._server_s() - used_s, spent["operations"], spent["bytes"])

    def ask(self, order: str) -> list[Any]:
        for crowd in self.crowds:
            crowd.send(order)
        end_at = time.monotonic() + self.patience_s
        for crowd in self.crowds:
            if not crowd.poll(max(0, end_at - time.monotonic())):
                raise Stuck(f"{order!r} not done in {self.patience_s} s")
        return [_answer(crowd) for crowd in self.crowds]

    def _count(self) -> Counter[str]:
        return sum(self.ask("count"), Counter())

    def _server_s(self) -> float:
        return time.clock_gettime(~self.server_pid << 3 | 2)  # As clock_getcpuclockid makes it.


def _answer(pipe: Connection) -> Any:
    if not pipe.poll(PATIENCE_S):
        raise BenchmarkError(f"a process of simulated nodes did not start in {PATIENCE_S} s")
    try:
        return pipe.recv()
    except EOFError:
        raise BenchmarkError("a process of simulated nodes has ended") from None


@contextmanager
def _started(subject: str, size: int) -> Iterator[Job]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_MODULES)  # They import torch, which this process must not.
    with ExitStack() as stack:

        def start(module: str, name: str, *arguments: Any) -> tuple[Connection, Any, Any]:
            """Once it has said that it is ready."""
            ours, theirs = context.Pipe()
            process = context.Process(target=_call, args=(module, name, *arguments, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            stack.enter_context(ours)
            return ours, process.pid, _answer(ours)

        backend: Any = SUBJECTS[subject]
        if backend == "etcd":
            etcd = stack.enter_context(servers.etcd())
            pid, port = etcd.members[0].pid, etcd.ports[0]
        else:
            _, pid, port = start(_MODULES[0], "host")
        place = (("127.0.0.1", port),)
        cluster = ClusterSpec(backend, place, "bench", size, size, node_timeout_s=NODE_TIMEOUT_S)
        spec = JobSpec("bench", ("train.py",), RANKS, max_restarts=1000, cluster=cluster)
        count = min(max(2, -(-size // CROWD)), size - 1)
        groups = [range(1), *(range(1 + index, size, count) for index in range(count))]
        module = _MODULES[subject == TORCHRUN]
        crowds = [start(module, "simulate", spec, numbers)[0] for numbers in groups]
        is_ours = subject != TORCHRUN
        yield Job(crowds, pid, PATIENCE_S if is_ours else TORCHRUN_PATIENCE_S, is_ours)


def _call(module: str, name: str, *arguments: Any) -> None:
    os.environ.update(NO_NAME_SERVER)
    getattr(importlib.import_module(module), name)(*arguments)
