"""Restarts inside the running process: how fast they are, and what a thousand leave behind."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import psutil

from benchmarks import peers
from benchmarks.harness import (
    MB,
    REGROUP,
    TORCHRUN,
    Job,
    Listing,
    Row,
    bounded,
    met,
    ratio_at_least,
    running,
    spread,
)

WORKLOAD = "in_place.py"
RANKS = 4
SAMPLES_PER_RUN = 2  # A restart costs far less than a launch.
RESTARTS = 1000
SETTLE_S = 2
FLAT = 1.05
# torchrun only starts these ranks; it never sees them fail.
NVIDIA = replace(
    TORCHRUN,
    name="NVIDIA's wrapper",
    environment={**TORCHRUN.environment, "PYTHONPATH": str(peers.FOLDER)},
)


def in_process(runs: int) -> Listing:
    count = SAMPLES_PER_RUN * runs
    ours, our_steps = _under_regroup("regroup", ["raise", "kill"] * count)
    warm, plain_steps = _under_regroup("plain", ["kill"] * count)
    raised, killed = ours[0::2], ours[1::2]

    label, figure, target, is_met = bounded("Exception", "ms", raised, 60)
    rows = [[label, figure, "", "", target, is_met]]
    label = f"Exception, beside NVIDIA's `inprocess.Wrapper` {peers.NVRX_VERSION} at its best"
    if peers.are_installed():
        rows.append(Row(label, "ms", raised, _under_nvidia(count), ratio_at_least(4)).cells())
    else:
        absent = "not installed: run `python -m benchmarks.peers`"
        rows.append([label, spread(raised, "ms"), absent, "", ratio_at_least(4).words, "unknown"])
    label = f"SIGKILL of one rank, beside a warm restart of all {RANKS}"
    rows.append(Row(label, "ms", killed, warm, ratio_at_least(1)).cells())
    label = "One step, beside the same without `restartable`"
    rows.append(Row(label, "ms", our_steps, plain_steps, ratio_at_least(0.95)).cells())
    return Listing(
        f"in-process: from a fault to the first finished step on all {RANKS} ranks; "
        f"{count} faults of each kind",
        rows,
        ["Figure", "`restartable`", "The other", "Ratio (other / `restartable`)", "Target", "Met"],
    )


def _under_regroup(wrapper: str, faults: list[str]) -> tuple[list[float], list[float]]:
    """Milliseconds for each restart and for each attempt's steps."""
    flags = [f"--max-restarts={len(faults)}"]
    with running(REGROUP, WORKLOAD, wrapper, *faults, ranks=RANKS, flags=flags) as job:
        steps_ms = [job.result(f"step-{attempt}") * 1e3 for attempt in range(len(faults))]
        return _restart_times_ms(job, len(faults)), steps_ms


def _under_nvidia(count: int) -> list[float]:
    monitors = []  # They leave the launcher's tree.
    try:
        with running(NVIDIA, WORKLOAD, "nvidia", *["raise"] * count, ranks=RANKS) as job:
            job.first_step_at()
            monitors = [psutil.Process(job.result(f"monitor-{rank}")) for rank in range(RANKS)]
            return _restart_times_ms(job, count)
    finally:
        for monitor in monitors:
            with suppress(psutil.NoSuchProcess):
                monitor.kill()


def _restart_times_ms(job: Job, count: int) -> list[float]:
    return [(job.first_step_at(n + 1) - job.stamp(f"fault-{n}")) * 1e3 for n in range(count)]


def restarts(runs: int) -> Listing:
    tenth, flags = RESTARTS // 10, [f"--max-restarts={RESTARTS}"]
    pids, holdings = set(), []
    with running(REGROUP, "many_restarts.py", str(RESTARTS), ranks=RANKS, flags=flags) as job:
        for attempt in range(tenth, RESTARTS + 1, tenth):
            pid = job.result(f"reached-{attempt}")
            pids.add(pid)
            if attempt in (tenth, RESTARTS):
                time.sleep(SETTLE_S)
                owners = {"The agent": job.process, "Rank 0": psutil.Process(pid)}
                holdings.append(_holdings(owners))
                (job.folder / f"go-{attempt}").touch()
        faults = [line.split() for line in (job.folder / "faults").read_text().splitlines()]
        new_workers = len((job.folder / "processes").read_text().split()) - RANKS

    # A fault is recovered from if the next attempt lives to meet its own, or trains to the end.
    kinds = Counter(kind for _, kind in faults)
    lived = {int(attempt) for attempt, _ in faults} | {RESTARTS}
    recovered = sum(int(attempt) + 1 in lived for attempt, _ in faults)
    kills = kinds["kill"]
    rows = [
        ["Faults recovered from", "", f"{recovered:,}", "all", met(recovered == RESTARTS)],
        ["New workers", "", str(new_workers), f"{kills}, one a kill", met(new_workers == kills)],
    ]
    early, late = holdings
    for label in early:
        is_flat = len(pids) == 1 and late[label] <= FLAT * early[label]
        target = f"at most {FLAT - 1:.0%} more"
        rows.append([label, f"{early[label]:.4g}", f"{late[label]:.4g}", target, met(is_flat)])
    notes = [f"Faults: {', '.join(f'{count} {kind}' for kind, count in sorted(kinds.items()))}."]
    if len(pids) > 1:
        notes.append("Rank 0 was replaced on the way, so its figures are of different processes.")
    return Listing(
        f"restarts: {RESTARTS:,} faults at random moments under `restartable`; {RANKS} ranks",
        rows,
        ["Figure", f"after {tenth:,}", f"after {RESTARTS:,}", "Target", "Met"],
        notes,
    )


def _holdings(owners: dict[str, psutil.Process]) -> dict[str, float]:
    figures = {}
    for name, process in owners.items():
        figures[f"{name}: descriptors"] = process.num_fds()
        figures[f"{name}: threads"] = process.num_threads()
        figures[f"{name}: RSS in MB"] = process.memory_info().rss / MB
    return figures
