"""What a thousand restarts inside the running process leave behind."""

import time
from collections import Counter

import psutil

from benchmarks.harness import MB, REGROUP, Listing, met, running

RANKS = 4
RESTARTS = 1000
SETTLE_S = 2
FLAT = 1.05


def many_restarts(runs: int) -> Listing:
    tenth, flags = RESTARTS // 10, [f"--max-restarts={RESTARTS}"]
    pids, holdings = set(), []
    with running(REGROUP, "many_restarts.py", str(RESTARTS), ranks=RANKS, flags=flags) as job:
        for attempt in range(tenth, RESTARTS + 1, tenth):
            pid = job.result(f"reached-{attempt}")
            pids.add(pid)
            if attempt in (tenth, RESTARTS):
                time.sleep(SETTLE_S)
                owners = {"The launcher": job.process, "Rank 0": psutil.Process(pid)}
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
        f"many-restarts: {RESTARTS:,} faults at random moments under `restartable`; {RANKS} ranks",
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
