"""A killed rank, under regroup, NVIDIA's launcher and torchft."""

import sys
from dataclasses import replace

from benchmarks import peers
from benchmarks.harness import (
    REGROUP,
    TORCHRUN,
    BenchmarkError,
    Launcher,
    Listing,
    running,
    spread,
)

RANKS = 4
PEERS = {"PYTHONPATH": str(peers.FOLDER), "OMP_NUM_THREADS": "1"}
FT_LAUNCHER = Launcher(
    "NVIDIA's ft_launcher",
    [
        *(sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--ft-ignore-missing-cfg", "--ft-max-no-progress-cycles=0"),
    ],
    PEERS,
)
TORCHFT = replace(TORCHRUN, name="torchft", environment=PEERS)  # torchrun only starts its parent.

Samples = tuple[list[float], list[float]]


def rivals(runs: int) -> Listing:
    if not peers.are_installed():
        raise BenchmarkError("the peers are not installed: run `python -m benchmarks.peers`")
    cases = [
        ("regroup, `restartable`", RANKS, _restarted(REGROUP, "regroup", runs)),
        ("regroup, unchanged script", RANKS, _restarted(REGROUP, "plain", runs)),
        (
            f"NVIDIA's `ft_launcher` {peers.NVRX_VERSION}",
            RANKS,
            _restarted(FT_LAUNCHER, "plain", runs),
        ),
        (f"torchft {peers.TORCHFT_VERSION}, 200 ms heartbeats", RANKS - 1, _survived(runs)),
    ]
    return Listing(
        f"rivals: from SIGKILL of one of {RANKS} ranks to the next finished step",
        [
            [name, spread(ms, "ms"), str(left), spread(step, "ms")]
            for name, left, (ms, step) in cases
        ],
        ["Tool", "Time", "Ranks then", "A healthy step"],
    )


def _restarted(launcher: Launcher, wrapper: str, runs: int) -> Samples:
    flags = [f"--max-restarts={runs}"]
    with running(
        launcher, "in_place.py", wrapper, *["kill"] * runs, ranks=RANKS, flags=flags
    ) as job:
        times = [(job.first_step_at(n + 1) - job.stamp(f"fault-{n}")) * 1e3 for n in range(runs)]
        return times, [job.result(f"step-{n}") * 1e3 for n in range(runs)]


def _survived(runs: int) -> Samples:
    times, steps = [], []
    for _ in range(runs):
        with running(TORCHFT, "replicas.py", str(RANKS), ranks=1) as job:
            back_at = max(job.stamp(f"first-step-1-{number}") for number in range(RANKS - 1))
            times.append((back_at - job.stamp("fault-0")) * 1e3)
            steps.append(job.result("step-0") * 1e3)
    return times, steps
