"""What regroup/abort.h costs on the host, and how fast its waits unwind after an abort."""

import os
import subprocess
import tempfile
from statistics import median

import regroup
from benchmarks.harness import WORKLOADS, BenchmarkError, Row, Table, Target, ratio_at_most

DEADLINE_S = 120


def wait_loops(runs: int) -> Table:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchmarkError("two threads that spin on each other need two cores")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        program, source = f"{folder}/wait_loops", str(WORKLOADS / "wait_loops.cpp")
        include = f"-I{regroup.get_include()}"
        _output("g++", "-std=c++17", "-O2", "-pthread", include, source, "-o", program)
        outputs = [_output(program, str(cores[0]), str(cores[1])) for _ in range(runs)]
    samples = [[float(word) for word in output.split()] for output in outputs]
    bare_trip, trip, bare_unwind, unwind = zip(*samples, strict=True)
    in_time = Target("< 10 ms", lambda row: median(row.second) < 10_000)
    return Table(
        "wait-loops: `regroup/abort.h` on the host",
        [
            Row("Round trip between two threads", "ns", bare_trip, trip, ratio_at_most(1.2)),
            Row("10,000 waits in a row after an abort", "µs", bare_unwind, unwind, in_time),
        ],
        columns=("bare spin", "`wait_until`"),
    )


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchmarkError(str(error)) from None
    if done.returncode != 0:
        raise BenchmarkError(f"{command[0]} ended with status {done.returncode}\n{done.stderr}")
    return done.stdout
