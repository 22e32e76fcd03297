"""How much of its speed a job keeps when a rank is killed again and again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.harness import REGROUP, TORCHRUN, Job, Launcher, Listing, met, running, spread

RANKS = 4
PERIOD_S = 15
DEFAULT = 0
REGROUP_INTERVALS = (DEFAULT, 1, 32)
TORCHRUN_INTERVALS = (1, 8, 32)
SLOW_STEPS = 2  # What the first steps of an attempt take beyond their time counts as downtime.
PLOT = Path(__file__).parents[1] / "docs" / "goodput.svg"


class Step(NamedTuple):
    number: float
    ended_at: float
    pause_s: float
    kept: float  # 1 if the state was kept in the pause before it.


@dataclass(frozen=True)
class Cycle:
    """From one kill to the next."""

    interval: float  # In steps.
    step_s: float  # With its part of the pauses.
    share: float  # Of the time, in `next()`.
    downtime_s: float

    @property
    def goodput(self) -> float:
        """Over the same with no faults. On average a fault undoes half an interval."""
        return max(1 - (self.downtime_s + self.interval * self.step_s / 2) / PERIOD_S, 0)

    @property
    def net(self) -> float:
        """Over a job with neither faults nor pauses."""
        return self.goodput * (1 - self.share)


Points = Mapping[int, Sequence[Cycle]]


def goodput(runs: int) -> Listing:
    ours = _measure(REGROUP, REGROUP_INTERVALS, runs)
    theirs = _measure(TORCHRUN, TORCHRUN_INTERVALS, runs)
    PLOT.write_text(_plot({REGROUP.name: ours, TORCHRUN.name: theirs}))

    rows = []
    for every, cycles in ours.items():
        target = ["", ""]
        is_met = _median(cycles, "goodput") >= 0.95
        if every == DEFAULT:
            is_met = is_met and _median(cycles, "share") < 0.02
            target = ["goodput ≥ 95%, pauses < 2%", met(is_met)]
        elif every == 1:
            target = ["goodput ≥ 95%", met(is_met)]
        rows.append([*_cells("regroup", every, cycles), *target])
    rows += [[*_cells("torchrun", every, cycles), "", ""] for every, cycles in theirs.items()]
    return Listing(
        f"goodput: a small GPT on {RANKS} ranks, worked out for a SIGKILL every {PERIOD_S} s",
        rows,
        [
            *("Job", "Interval in steps", "Step", "Pauses", "Downtime"),
            *("Goodput", "Net", "Target", "Met"),
        ],
        [
            f"A sample is a SIGKILL, the restart, and {PERIOD_S} s of training. Pauses are the"
            " share of time inside `next()`, on the rank with the most. Goodput is not measured"
            " but worked out, over the same job with no faults:"
            f" 1 - (downtime + half an interval) / {PERIOD_S} s. Net is goodput less the pauses,"
            " and is plotted in docs/goodput.svg.",
            "Under regroup the job is `restartable`. Under torchrun rank 0 saves as"
            " examples/train_gpt.py does.",
        ],
    )


def _median(cycles: Sequence[Cycle], figure: str) -> float:
    return median(getattr(cycle, figure) for cycle in cycles)


def _cells(label: str, every: int, cycles: Sequence[Cycle]) -> list[str]:
    interval = f"default ({_median(cycles, 'interval'):.0f})" if every == DEFAULT else str(every)
    figures = [("step_s", 1e3, "ms"), ("share", 100, "%"), ("downtime_s", 1, "s")]
    figures += [("goodput", 100, "%"), ("net", 100, "%")]
    cells = [
        spread([getattr(cycle, name) * scale for cycle in cycles], unit)
        for name, scale, unit in figures
    ]
    return [label, interval, *cells]


def _measure(launcher: Launcher, intervals: Sequence[int], runs: int) -> Points:
    plan = [*intervals] * runs
    arguments = [launcher.name, str(PERIOD_S), *map(str, plan)]
    flags = [f"--max-restarts={len(plan) + 1}"]
    with running(launcher, "fault_cycles.py", *arguments, ranks=RANKS, flags=flags) as job:
        faults = [job.stamp(f"fault-{attempt}") for attempt in range(len(plan) + 1)]
        last = job.result("resumed-0")
        starts = [*(_steps(job, n + 1, 0)[0].number for n in range(len(plan))), last]
        points: dict[int, list[Cycle]] = {every: [] for every in intervals}
        for n, every in enumerate(plan):
            points[every].append(_cycle(job, n + 1, every, faults[n], starts[n + 1]))
        return points


def _steps(job: Job, attempt: int, rank: int) -> list[Step]:
    lines = (job.folder / f"steps-{attempt}-{rank}").read_text().splitlines()
    return [Step(*map(float, line.split())) for line in lines]


def _cycle(job: Job, attempt: int, every: int, began: float, next_start: float) -> Cycle:
    ranks = [_steps(job, attempt, rank) for rank in range(job.ranks)]
    steps = ranks[0][: min(map(len, ranks))]
    # Whole intervals only, so that the pauses have their true share.
    marks = [n for n, step in enumerate(steps) if step.kept and n >= SLOW_STEPS - 1]
    if len(marks) < 2:
        raise job.error(f"kept its state fewer than two times in attempt {attempt}")
    # The formula counts on a resume from the state that was kept last, unless the kill tore that.
    if next_start < steps[marks[-2]].number:
        raise job.error(f"went back to step {next_start:.0f} after attempt {attempt}")
    first, last = marks[0], marks[-1]
    window_s = steps[last].ended_at - steps[first].ended_at
    step_s = window_s / (last - first)
    paused_s = max(sum(step.pause_s for step in rank[first + 1 : last + 1]) for rank in ranks)
    running_at = mean(rank[SLOW_STEPS - 1].ended_at for rank in ranks)
    return Cycle(
        interval=every or (last - first) / (len(marks) - 1),
        step_s=step_s,
        share=paused_s / window_s,
        downtime_s=running_at - began - SLOW_STEPS * step_s,
    )


def _plot(series: Mapping[str, Points]) -> str:
    """Net goodput against the interval, on a scale of powers of two."""
    left, right, top, bottom = 60, 540, 50, 300
    everything = [cycles for points in series.values() for cycles in points.values()]
    powers = max(math.ceil(math.log2(max(_median(each, "interval") for each in everything))), 1)

    def x(interval: float) -> float:
        return round(left + (right - left) * math.log2(interval) / powers, 1)

    def y(share: float) -> float:
        return round(bottom - (bottom - top) * share, 1)

    def text(
        at_x: float, at_y: float, words: str, anchor: str = "middle", fill: str = "#222"
    ) -> str:
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}" fill="{fill}">{words}</text>'

    shapes = [
        '<rect width="640" height="350" fill="white"/>',
        text(320, 24, f"Useful steps with a kill every {PERIOD_S} s, over no faults and no pauses"),
        text((left + right) / 2, bottom + 40, "Steps between snapshots or checkpoints"),
    ]
    for percent in range(0, 101, 20):
        shapes.append(f'<path d="M{left} {y(percent / 100)}H{right}" stroke="#ddd"/>')
        shapes.append(text(left - 8, y(percent / 100) + 4, f"{percent}%", "end"))
    shapes += [text(x(2**power), bottom + 18, str(2**power)) for power in range(powers + 1)]
    for (name, points), colour in zip(series.items(), ("#0072b2", "#d55e00"), strict=True):
        dots = sorted(
            (x(_median(cycles, "interval")), y(_median(cycles, "net")), every)
            for every, cycles in points.items()
        )
        line = " ".join(f"{at_x},{at_y}" for at_x, at_y, _ in dots)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for at_x, at_y, every in dots:
            shapes.append(f'<circle cx="{at_x}" cy="{at_y}" r="4" fill="{colour}"/>')
            if every == DEFAULT:
                shapes.append(text(at_x, at_y + 18, "default", fill=colour))
        shapes.append(text(dots[-1][0] + 10, dots[-1][1] + 4, name, "start", colour))
    head = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 350" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *shapes, "</svg>\n"])
