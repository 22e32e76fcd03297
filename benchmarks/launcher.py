"""The launcher's benchmarks: restarts, launch time, cost while training, and growth with ranks."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import psutil

from benchmarks.harness import (
    MB,
    REGROUP,
    TORCHRUN,
    BenchmarkError,
    Job,
    Launcher,
    Row,
    Table,
    cpu_s,
    ratio_at_least,
    ratio_at_most,
    running,
    threads_of,
    under,
)

WORKLOAD = "tiny_ddp.py"
RANKS = 4
MANY_RANKS = 40
SETTLE_S = 2  # For work that follows a start, such as forking the next attempt's store.
WINDOW_S = 5
HELPER_NAMES = frozenset({"template", "keeper", "store", "standby"})

Case = TypeVar("Case")
Sample = TypeVar("Sample")


def restart(runs: int) -> Table:
    faults = ["raise", "kill"] * runs
    ours, peers = _restart_times_s(REGROUP, faults), _restart_times_s(TORCHRUN, faults)
    return Table(
        f"restart: from a fault to the first finished step on all {RANKS} ranks",
        [
            Row("Exception", "s", ours[0::2], peers[0::2], ratio_at_least(40)),
            Row("SIGKILL", "s", ours[1::2], peers[1::2], ratio_at_least(40)),
        ],
    )


def _restart_times_s(launcher: Launcher, faults: list[str]) -> list[float]:
    flags = [f"--max-restarts={len(faults)}"]
    with running(launcher, WORKLOAD, *faults, ranks=RANKS, flags=flags) as job:
        return [
            job.first_step_at(attempt + 1) - job.stamp(f"fault-{attempt}")
            for attempt in range(len(faults))
        ]


def launch(runs: int) -> Table:
    # First, so that no launch pays for reading torch from a cold disk.
    helps = _in_turns(_help_time_s, REGROUP, TORCHRUN, runs)
    launches = _in_turns(_launch_time_s, REGROUP, TORCHRUN, runs)
    return Table(
        f"launch: {RANKS} ranks",
        [
            Row("Launch to the first step on all ranks", "s", *launches, ratio_at_least(1.8)),
            Row("`--help`", "s", *helps, under(0.2, "s")),
        ],
    )


def _launch_time_s(launcher: Launcher) -> float:
    with running(launcher, WORKLOAD, ranks=RANKS) as job:
        return job.first_step_at() - job.launched_at


def _help_time_s(launcher: Launcher) -> float:
    module = "regroup" if launcher is REGROUP else "torch.distributed.run"
    started_at = time.monotonic()
    try:
        subprocess.run(
            [sys.executable, "-m", module, "--help"], capture_output=True, check=True, timeout=60
        )
    except subprocess.SubprocessError as error:
        raise BenchmarkError(str(error)) from None
    return time.monotonic() - started_at


class Overhead(NamedTuple):
    cpu_percent: float
    agent_rss_mb: float
    job_pss_mb: float


def overhead(runs: int) -> Table:
    cpu, rss, pss = _by_figure(*_in_turns(_overhead, REGROUP, TORCHRUN, runs))
    return Table(
        f"overhead: while {RANKS} ranks train",
        [
            Row("Share of a core: the launcher's processes and probes", "%", *cpu, under(1, "%")),
            Row("The agent's RSS", "MB", *rss, under(60, "MB")),
            Row("The whole job's PSS", "MB", *pss, ratio_at_least(1)),
        ],
    )


def _overhead(launcher: Launcher) -> Overhead:
    with running(launcher, WORKLOAD, ranks=RANKS) as job:
        job.first_step_at()
        time.sleep(SETTLE_S)
        probes = job.probes() if launcher is REGROUP else set()
        threads = probes | threads_of(_own_processes(job))
        cpu_before_s, started_at = cpu_s(threads), time.monotonic()
        time.sleep(WINDOW_S)
        share = (cpu_s(threads) - cpu_before_s) / (time.monotonic() - started_at)
        return Overhead(100 * share, job.process.memory_info().rss / MB, _pss_mb(job.processes()))


class Footprint(NamedTuple):
    launch_s: float
    cpu_s: float
    pss_mb: float


def scale(runs: int) -> Table:
    launches, cpu, pss = _by_figure(*_in_turns(_footprint, RANKS, MANY_RANKS, runs))
    linear = ratio_at_most(MANY_RANKS / RANKS)
    return Table(
        "scale: regroup alone",
        [
            Row("Launch to the first step on all ranks", "s", *launches, linear),
            Row("CPU time of the launcher's processes until then", "s", *cpu, linear),
            Row("PSS of the launcher's processes", "MB", *pss, linear),
        ],
        columns=(f"{RANKS} ranks", f"{MANY_RANKS} ranks"),
    )


def _footprint(ranks: int) -> Footprint:
    with running(REGROUP, WORKLOAD, ranks=ranks) as job:
        launch_s = job.first_step_at() - job.launched_at
        own = _own_processes(job)
        if len(own) <= ranks:
            raise job.error(f"has only {len(own)} processes of its own for {ranks} ranks")
        return Footprint(launch_s, cpu_s(threads_of(own)), _pss_mb(own))


def _in_turns(
    measure: Callable[[Case], Sample], first: Case, second: Case, runs: int
) -> tuple[list[Sample], list[Sample]]:
    """Sample two cases alternately, so that a change in the machine's load touches both."""
    pairs = [(measure(first), measure(second)) for _ in range(runs)]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _by_figure(
    first: Iterable[tuple[float, ...]], second: Iterable[tuple[float, ...]]
) -> list[tuple[tuple[float, ...], tuple[float, ...]]]:
    """Turn two cases' runs, each of several figures, into a pair of samples for each figure."""
    return list(zip(zip(*first, strict=True), zip(*second, strict=True), strict=True))


def _own_processes(job: Job) -> list[psutil.Process]:
    """The agent and its helpers: everything but the workers. torchrun has only the agent."""
    helpers = [process for process in job.processes()[1:] if process.name() in HELPER_NAMES]
    return [job.process, *helpers]


def _pss_mb(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / MB
