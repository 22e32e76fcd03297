"""How long a report of very many incidents takes to become a page, and to show in a browser."""

import importlib.util
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness import MB, BenchmarkError, Listing, bounded

INCIDENTS = 10_000
TARGET_S = 2.0
_QUIET = ["--disable-gpu", "--disable-quic"]  # Playwright turns background networking off itself.
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
_CAUSES = (
    ("exception", "OutOfMemoryError: CUDA out of memory. Tried to allocate {} MiB", "in-process"),
    ("exception", "ValueError: sample {} has no label", "in-process"),
    ("signal", "killed by SIGKILL, which regroup did not send", "warm"),
    ("hang", "has not come to all_reduce on the default group", "warm"),
    ("abort", "loss is NaN at step {}", "in-process"),
    ("exit", "exited with status 3", "cold"),
)


def report(runs: int) -> Listing:
    if reason := no_browser():
        raise BenchmarkError(reason)
    written, shown = [], []
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, chromium() as browser:
        source, page = Path(folder, "report.json"), Path(folder, "report.html")
        source.write_text(json.dumps(long_report(INCIDENTS), indent=2))
        command = [sys.executable, "-m", "regroup", "report", source, "--html", page]
        for _ in range(runs):
            tab = browser.new_page()
            began = time.monotonic()
            if subprocess.run(command, capture_output=True).returncode:
                raise BenchmarkError("regroup report failed")
            written.append(time.monotonic() - began)
            tab.goto(page.as_uri())
            tab.evaluate(_PAINTED)
            shown.append(time.monotonic() - began - written[-1])
            tab.close()
        sizes = [path.stat().st_size / MB for path in (source, page)]
    both = [first + second for first, second in zip(written, shown, strict=True)]
    return Listing(
        f"report: {INCIDENTS:,} incidents",
        [
            bounded("`regroup report --html`, from launch to exit", "s", written, TARGET_S),
            bounded("Chromium, until the page is loaded and painted", "s", shown, TARGET_S),
            bounded("both", "s", both, TARGET_S),
        ],
        notes=[
            "A generated report: 64 ranks on 8 hosts, and in each incident a stack of 12 frames,"
            f" no two alike. The report has {sizes[0]:.0f} MB and the page {sizes[1]:.1f} MB."
        ],
    )


def long_report(count: int) -> dict[str, Any]:
    """Weeks of faults, with a bad host and a bad stretch."""
    draw, at = random.Random(0), 1.79e9
    incidents, timeline = [], []
    for attempt in range(count + 1):
        started_at = at
        at += 5 + draw.expovariate(1 / (20 if 0.6 < attempt / count < 0.8 else 200))
        timeline.append(
            dict(attempt=attempt, started_at=started_at, ended_at=at, world_size=64, nodes=8)
        )
        [(kind, words, mode)] = draw.choices(_CAUSES, (8, 3, 5, 2, 1, 1))
        rank = draw.randrange(40, 44) if draw.random() < 0.2 else draw.randrange(64)
        summary = words.format(draw.randrange(10_000))
        stack = "".join(
            f'  File "/home/me/model/layers.py", line {draw.randrange(900)}, in forward\n'
            "    hidden = self.block(hidden, mask)\n"
            for _ in range(12)
        )
        incident = dict(attempt=attempt, kind=kind, rank=rank, host=f"node-{rank // 8}", at=at)
        incident |= dict(summary=summary, traceback=f"Traceback:\n{stack}{summary}\n")
        incident |= dict(recovery=mode, downtime_s=draw.uniform(0.1, 5))
        incidents.append(incident | dict(victims=[r for r in range(64) if r != rank]))
        at += 0.05
    report = dict(format=1, run_id="long-run", outcome="succeeded", attempts=count + 1)
    return report | dict(incidents=incidents[:-1], timeline=timeline)


def no_browser() -> str:
    """Why not, or nothing."""
    if not shutil.which("chromium"):
        return "there is no chromium on PATH"
    return "" if importlib.util.find_spec("playwright") else "playwright is not installed"


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
