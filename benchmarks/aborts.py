"""The library's benchmarks: how soon an abort frees a rank, and what it costs and leaves."""

from benchmarks.harness import REGROUP, TORCHRUN, Row, Table, Target, ratio_at_least, running, under

CYCLES = 1000
BATCHES = 4


def latency(runs: int) -> Table:
    # Under torchrun, where an abort is the rank's own affair and does not end the attempt.
    with running(TORCHRUN, "abort_latency.py", str(runs), ranks=2) as job:
        ms = {case: [s * 1e3 for s in times] for case, times in job.result("latencies").items()}
    return Table(
        "abort: from the call to the rank's being free, with a group timeout of 3 s",
        [
            Row(label, "ms", ms[f"{wait} regroup"], ms[f"{wait} torch"], under(bound, "ms"))
            for label, wait, bound in (
                ("Blocked in `all_reduce`", "collective", 25),
                ("Building a group whose peer never comes", "init", 100),
            )
        ],
        ("regroup.abort", "torch's abort"),
    )


def collective(runs: int) -> Table:
    samples: dict[str, list[float]] = {REGROUP.name: [], TORCHRUN.name: []}
    for launcher in [REGROUP, TORCHRUN] * runs:
        with running(launcher, "collectives.py", ranks=2) as job:
            samples[launcher.name] += [job.result(f"batch-{n + 1}") * 1e6 for n in range(BATCHES)]
    row = Row("One `all_reduce`", "µs", *samples.values(), ratio_at_least(0.95))
    return Table("collective: 2 ranks, one float", [row])


def cycles(runs: int) -> Table:
    with running(TORCHRUN, "abort_cycles.py", str(CYCLES), ranks=3) as job:
        ranks = [job.result(f"cycles-{rank}") for rank in range(job.ranks)]
    flat = Target("at most 5% more", lambda row: max(row.second) <= 1.05 * max(row.first))
    return Table(
        f"cycles: {CYCLES:,} times build, block and abort at a random moment; over 3 ranks",
        [
            Row(label, unit, [r[0][key] for r in ranks], [r[1][key] for r in ranks], flat)
            for label, unit, key in (
                ("Descriptors", "", "descriptors"),
                ("Threads", "", "threads"),
                ("RSS", "MB", "MB"),
            )
        ],
        (f"after {CYCLES // 10}", f"after {CYCLES:,}"),
    )
