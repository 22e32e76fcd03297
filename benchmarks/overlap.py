"""How long a snapshot blocks training when its copy overlaps, and what it costs with no bytes."""

from dataclasses import replace
from statistics import median

from benchmarks import peers
from benchmarks.harness import MB, REGROUP, Listing, met, running, spread

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
BLOCKED_SHARE = 0.1
FIXED_MS = 5
SMALL_SAMPLES_PER_RUN = 6
CONTENDERS = (
    ("regroup", "regroup", {}),
    ("regroup, `REGROUP_OVERLAP=0`", "regroup", {"REGROUP_OVERLAP": "0"}),
    ("`async_save` with `DefaultStager`", "async_save", {}),
    (f"lm-resiliency {peers.LM_RESILIENCY_VERSION}, `save_tensors`", "lm-resiliency", {}),
)
SMALL_MODELS = (
    ("500 parameters and AdamW's 1,500 tensors, 250 layers of 4 by 4", "adamw", 4),
    ("the same, 32 by 32: 3.2 MB", "adamw", 32),
    ("2,000 parameters with SGD, 1,000 layers of 4 by 4", "sgd", 4),
)


def overlap(runs: int) -> Listing:
    rows, size, device = [], 0, ""
    for label, contender, variables in CONTENDERS:
        if contender == "lm-resiliency" and not peers.has_lm_resiliency():
            continue
        launcher = replace(REGROUP, environment=ONE_THREAD | variables)
        arguments = contender, str(runs), str(peers.FOLDER)
        with running(launcher, "overlap.py", *arguments, ranks=1) as job:
            times = job.result("times")
        size, device = times.pop("bytes"), times.pop("device")
        blocked = {turn: [s * 1e3 for s, _ in samples] for turn, samples in times.items()}
        step = {turn: [s * 1e3 for _, s in samples] for turn, samples in times.items()}
        share = median(blocked["contender"]) / median(blocked["copy"])
        added = [ours - none for ours, none in zip(step["contender"], step["none"], strict=True)]
        target = met(share < BLOCKED_SHARE) if label == "regroup" else ""
        cells = [spread(blocked["contender"], "ms"), spread(blocked["copy"], "ms"), f"{share:.1%}"]
        rows.append([label, *cells, target, spread(step["none"], "ms"), spread(added, "ms")])
    return Listing(
        f"overlap: a snapshot of {size / MB:.0f} MB on one rank, with {device}",
        rows,
        ["Saver", "Blocked", "A bare `copy_`", "Share", "< 10%", "A step alone", "A step gains"],
        [
            "Blocked is the time in the call that begins the snapshot, plus the wait before the "
            "optimizer's next step. The last column is what a whole step with a "
            "snapshot takes more than one without, in the same round."
        ],
    )


def many_tensors(runs: int) -> Listing:
    rows, launcher = [], replace(REGROUP, environment=ONE_THREAD)
    for label, kind, width in SMALL_MODELS:
        arguments = kind, str(width), str(SMALL_SAMPLES_PER_RUN * runs)
        with running(launcher, "many_tensors.py", *arguments, ranks=1) as job:
            times = {name: [s * 1e3 for s in each] for name, each in job.result("times").items()}
        cells = [spread(times[name], "ms") for name in ("snapshot", "snapshot, CPU", "state_dict")]
        rows.append([label, *cells, met(median(times["snapshot"]) < FIXED_MS)])
    return Listing(
        "many-tensors: a snapshot of 2,000 small tensors, with its check for NaNs",
        rows,
        ["State", "regroup", "Its CPU time", "The `state_dict` calls alone", f"< {FIXED_MS} ms"],
    )
