"""What a launcher costs: at the launch, while ranks train, and as there are more of them."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import median

import psutil

from benchmarks.harness import (
    MB,
    REGROUP,
    TORCHRUN,
    BenchmarkError,
    Job,
    Launcher,
    Listing,
    Row,
    cpu_s,
    met,
    ratio_at_least,
    running,
    spread,
    threads_of,
    under,
)

RANKS = 4
MANY_RANKS = 40
SETTLE_S = 2  # For work that follows a start, such as forking the next attempt's store.
WINDOW_S = 5
HELPER_NAMES = frozenset({"template", "keeper", "store", "standby"})
# Each with its label, its unit, and its target beside torchrun.
FIGURES = {
    "help": ("`--help`", "s", under(0.2, "s")),
    "launch": ("Launch to the first step on all ranks", "s", ratio_at_least(1.8)),
    "own_cpu": ("CPU time of the launcher's processes until then", "s", None),
    "own_pss": ("PSS of the launcher's processes then", "MB", None),
    "share": (
        "Training: share of a core for those and regroup's thread in each rank",
        "%",
        under(1, "%"),
    ),
    "rss": ("Training: the RSS of the launcher's main process", "MB", under(60, "MB")),
    "pss": ("Training: the whole job's PSS", "MB", ratio_at_least(1)),
}


def launch(runs: int) -> Listing:
    ours, peers, many = (defaultdict[str, list[float]](list) for _ in range(3))
    cases = (ours, REGROUP, RANKS), (peers, TORCHRUN, RANKS), (many, REGROUP, MANY_RANKS)
    # In turns, so that a change in the machine's load touches all.
    for samples, launcher, ranks in cases * runs:
        if ranks == RANKS:
            samples["help"].append(_help_time_s(launcher))
        for name, value in _measure(launcher, ranks).items():
            samples[name].append(value)
    rows, linear = [], MANY_RANKS / RANKS
    for name, (label, unit, target) in FIGURES.items():
        targets = {}
        if target:
            targets[target.words] = target.is_met(Row(label, unit, ours[name], peers[name], target))
        if name in many:
            targets["linear"] = median(many[name]) <= linear * median(ours[name])
        cells = [spread(case[name], unit) if name in case else "" for case in (ours, peers, many)]
        rows.append([label, *cells, "; ".join(targets), met(all(targets.values()))])
    return Listing(
        "launch: what the launcher costs, with the job of `restart`",
        rows,
        ["Figure", *(f"{one.name}, {ranks} ranks" for _, one, ranks in cases), "Target", "Met"],
        [
            f"A ratio is torchrun's over regroup's. Linear means that {MANY_RANKS} ranks cost at"
            f" most {linear:g} times what {RANKS} do. regroup imports torch in its own processes,"
            " and torchrun in each rank, which is not counted as the launcher's."
        ],
    )


def _measure(launcher: Launcher, ranks: int) -> dict[str, float]:
    with running(launcher, "tiny_ddp.py", "plain", ranks=ranks) as job:
        figures = {"launch": job.first_step_at() - job.launched_at}
        own = _own_processes(job)
        if launcher is REGROUP and len(own) <= ranks:
            raise job.error(f"has only {len(own)} processes of its own for {ranks} ranks")
        figures |= {"own_cpu": cpu_s(threads_of(own)), "own_pss": _pss_mb(own)}
        return figures | (_while_training(job) if ranks == RANKS else {})


def _while_training(job: Job) -> dict[str, float]:
    time.sleep(SETTLE_S)
    probes = job.probes() if job.launcher is REGROUP else set()
    threads = probes | threads_of(_own_processes(job))
    cpu_before_s, started_at = cpu_s(threads), time.monotonic()
    time.sleep(WINDOW_S)
    return {
        "share": 100 * (cpu_s(threads) - cpu_before_s) / (time.monotonic() - started_at),
        "rss": job.process.memory_info().rss / MB,
        "pss": _pss_mb(job.processes()),
    }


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


def _own_processes(job: Job) -> list[psutil.Process]:
    """The agent and its helpers: everything but the workers. torchrun has only the agent."""
    helpers = [process for process in job.processes()[1:] if process.name() in HELPER_NAMES]
    return [job.process, *helpers]


def _pss_mb(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / MB
