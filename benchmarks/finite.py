"""What the check for NaNs adds to a snapshot."""

from statistics import median

from benchmarks.harness import REGROUP, Listing, Row, ratio_at_most, running, spread

LEAST_SAMPLES = 15
ITEM_SIZES = {"float32": 4, "bfloat16": 2}
# How many tensors, and the bytes of each.
SHAPES = {
    "1 GB in 40 tensors": (40, 25_000_000),
    "2,000 tensors of 4 kB": (2000, 4000),
    "250 kB in 20 tensors": (20, 12_500),
}


def finite(runs: int) -> Listing:
    rows = []
    for shape, (tensors, size) in SHAPES.items():
        for dtype, item_size in ITEM_SIZES.items():
            for ranks in (1, 2):
                ms = _measure(ranks, tensors, size // item_size, dtype, max(runs, LEAST_SAMPLES))
                label = f"{shape}, {dtype}, {'1 rank' if ranks == 1 else f'{ranks} DDP ranks'}"
                row = Row(label, "ms", ms["without CPU"], ms["with CPU"], ratio_at_most(1.33))
                wall = median(ms["with wall"]) / median(ms["without wall"])
                rows.append([*row.cells(), f"{wall:.2f}", spread(ms["noting CPU"], "ms")])
    return Listing(
        "finite: a snapshot's CPU time without and with the check for NaNs; the slowest rank's",
        rows,
        ["State", "Without", "With", "Ratio", "Target", "Met", "Wall ratio", "At a loop's start"],
        [
            f"One thread a rank, and at least {LEAST_SAMPLES} samples of each, taken in turns. All "
            "tensors are parameters. Only the copy and check are timed. At a loop's "
            "start each rank reads all of its tensors once."
        ],
    )


def _measure(ranks: int, *arguments: object) -> dict[str, list[float]]:
    with running(REGROUP, "finite.py", *map(str, arguments), ranks=ranks) as job:
        each = [job.result(f"finite-{rank}") for rank in range(ranks)]
    return {
        name: [max(sample) * 1e3 for sample in zip(*(rank[name] for rank in each), strict=True)]
        for name in each[0]
    }
