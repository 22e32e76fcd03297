"""The transformers Trainer: restarts of an unchanged script, and the callback on distilgpt2."""

import time
from typing import Any

from benchmarks.harness import (
    REGROUP,
    TORCHRUN,
    Job,
    Launcher,
    Listing,
    Row,
    Table,
    bounded,
    met,
    ratio_at_least,
    running,
    spread,
)

RANKS = 2
CYCLE_DEADLINE_S = 900  # A cycle is dozens of steps, of a model that is slow on a CPU.


def trainer_restart(runs: int) -> Table:
    ours, peers = _restart_times_s(REGROUP, runs), _restart_times_s(TORCHRUN, runs)
    return Table(
        f"trainer-restart: an unchanged Trainer script on {RANKS} ranks, failing after 10 s",
        [Row("Fault to the first finished step", "s", ours, peers, ratio_at_least(8))],
    )


def _restart_times_s(launcher: Launcher, faults: int) -> list[float]:
    flags = [f"--max-restarts={faults}"]
    with running(launcher, "tiny_trainer.py", str(faults), ranks=RANKS, flags=flags) as job:
        return [
            job.first_step_at(attempt + 1) - job.stamp(f"fault-{attempt}")
            for attempt in range(faults)
        ]


def trainer_callback(runs: int) -> Listing:
    flags = [f"--max-restarts={runs}"]
    with running(REGROUP, "distilgpt2.py", str(runs), ranks=RANKS, flags=flags) as job:
        cycles = [_cycle(job, attempt) for attempt in range(runs)]
    lost, intervals = ([cycle[key] for cycle in cycles] for key in ("lost", "interval"))
    within = all(cycle["lost"] <= cycle["interval"] for cycle in cycles)
    return Listing(
        f"trainer-callback: fine-tuning distilgpt2 on {RANKS} ranks",
        [
            ["Snapshot interval, by default", spread(intervals, "steps"), "", ""],
            ["Lost to a kill just before a snapshot", spread(lost, "steps"), "≤ that", met(within)],
            bounded("The callback's share of the time", "%", [100 * c["share"] for c in cycles], 2),
        ],
    )


def _cycle(job: Job, attempt: int) -> dict[str, Any]:
    deadline = time.monotonic() + CYCLE_DEADLINE_S
    while not (job.folder / f"cycle-{attempt}").exists() and time.monotonic() < deadline:
        if job.status(within_s=1) is not None:
            break
    cycle = job.result(f"cycle-{attempt}")
    # The step that was under way counts as lost.
    return {**cycle, "lost": cycle["killed"] + 1 - job.result(f"resumed-{attempt + 1}")}
