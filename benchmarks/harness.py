"""What every benchmark needs: a job that is sure to end, its timestamps, and tables."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import psutil

WORKLOADS = Path(__file__).parent / "workloads"
STAMP_DEADLINE_S = 180
STOP_GRACE_S = 10
PROBE_NAME = "regroup-probe"
REPORT = "report.json"
MB = 1e6
# torch looks up the name of a store's address, and a query that is lost stalls a rank for 5 s.
NO_NAME_SERVER = {"RES_OPTIONS": "attempts:0"}


class BenchmarkError(Exception):
    """A figure could not be measured."""


@dataclass(frozen=True)
class Launcher:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


REGROUP = Launcher("regroup", [sys.executable, "-m", "regroup", "run"])
# With its default flags torchrun reuses the failed attempt's store, and the restart fails.
TORCHRUN = Launcher(
    "torchrun",
    [
        *(sys.executable, "-m", "torch.distributed.run"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ],
    {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
)


@dataclass(frozen=True)
class Job:
    """A running launcher. Times are `time.monotonic()`, one clock for all processes on Linux."""

    launcher: Launcher
    ranks: int
    process: psutil.Popen
    folder: Path
    launched_at: float
    log: str = "output"

    def stamp(self, name: str) -> float:
        """Wait until the workload has written this timestamp, and return it."""
        return float(self.result(name))

    def result(self, name: str) -> Any:
        """The same for any JSON value."""
        path = self.folder / name
        deadline = time.monotonic() + STAMP_DEADLINE_S
        while not path.exists():
            if (status := self.process.poll()) is not None and not path.exists():
                raise self.error(f"ended with status {status} before {name}")
            if time.monotonic() > deadline:
                raise self.error(f"did not reach {name} in {STAMP_DEADLINE_S} s")
            time.sleep(0.05)
        return json.loads(path.read_text())

    def incident(self, attempt: int) -> dict[str, Any]:
        """Wait until the report holds this attempt's incident, and return it within 10 ms."""
        deadline = time.monotonic() + STAMP_DEADLINE_S
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            for incident in self.result(REPORT)["incidents"]:
                if incident["attempt"] == attempt:
                    return incident
            if over:
                raise self.error(f"reported no incident in attempt {attempt}")
            time.sleep(0.01)

    def first_step_at(self, attempt: int = 0) -> float:
        """When the slowest rank finished its first step of this attempt."""
        return max(self.stamp(f"first-step-{attempt}-{rank}") for rank in range(self.ranks))

    def restart_s(self, attempt: int) -> float:
        """From this attempt's fault to the next one's first step."""
        return self.first_step_at(attempt + 1) - self.stamp(f"fault-{attempt}")

    def processes(self) -> list[psutil.Process]:
        """The launched process, then all of its descendants."""
        try:
            return [self.process, *self.process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def probes(self) -> set[Path]:
        """regroup's thread in each rank, as folders under /proc."""
        threads = threads_of(self.processes())
        probes = {each for each in threads if (each / "comm").read_text().strip() == PROBE_NAME}
        if len(probes) < self.ranks:
            raise self.error(f"has {len(probes)} threads named {PROBE_NAME} for {self.ranks} ranks")
        return probes

    def status(self, within_s: float = STAMP_DEADLINE_S) -> int | None:
        """The launcher's exit status, or None if it is still running after this long."""
        with suppress(psutil.TimeoutExpired):
            self.process.wait(max(within_s, 0))
        return self.process.poll()

    def output(self) -> str:
        return (self.folder / self.log).read_text(errors="replace")

    def said(self, words: str) -> None:
        """Wait until the output holds these words."""
        deadline = time.monotonic() + STAMP_DEADLINE_S
        while words not in self.output():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.error(f"did not say {words!r}")
            time.sleep(0.05)

    def error(self, what: str) -> BenchmarkError:
        lines = self.output().splitlines()
        return BenchmarkError("\n    ".join([f"{self.launcher.name} {what}", *lines[-30:]]))

    def end(self) -> None:
        """Ask the launcher to stop, then kill whatever is left of its tree."""
        # Listed first: once the launcher has gone, its orphans cannot be told from strangers.
        tree = self.processes()
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self.process.terminate()
            self.process.wait(STOP_GRACE_S)
        tree += self.processes()
        for process in tree:
            with suppress(psutil.NoSuchProcess):  # psutil also raises this for a reused pid.
                process.kill()
        psutil.wait_procs(tree, timeout=STOP_GRACE_S)


def start(
    launcher: Launcher,
    folder: Path,
    workload: str,
    *arguments: str,
    ranks: int,
    flags: Sequence[str] = (),
    log: str = "output",
) -> Job:
    """Start a workload, whose first argument is the folder for its stamps. The caller ends it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    environment = {
        **inherited,
        "GLOO_SOCKET_IFNAME": "lo",
        **NO_NAME_SERVER,
        **launcher.environment,
    }
    command = [*launcher.command, f"--nproc-per-node={ranks}", *flags]
    with (folder / log).open("wb") as output:
        launched_at = time.monotonic()
        process = psutil.Popen(
            [*command, str(WORKLOADS / workload), str(folder), *arguments],
            env={**environment, "TMPDIR": str(folder)},  # torchrun leaves a folder there.
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    return Job(launcher, ranks, process, folder, launched_at, log)


@contextmanager
def running(
    launcher: Launcher,
    workload: str,
    *arguments: str,
    ranks: int,
    flags: Sequence[str] = (),
    report: bool = False,
) -> Iterator[Job]:
    """Run a workload in a folder of its own until the block ends."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        if report:
            flags = [*flags, f"--report={Path(folder, REPORT)}"]
        job = start(launcher, Path(folder), workload, *arguments, ranks=ranks, flags=flags)
        try:
            yield job
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError) as error:
            raise job.error(f"lost a process while it was measured: {error}") from None
        finally:
            job.end()


@contextmanager
def busy_loops() -> Iterator[None]:
    """One for each core. They also end if this process is killed."""
    spin = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"
    command = [sys.executable, "-c", spin, str(os.getpid())]
    loops = [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def threads_of(processes: Iterable[psutil.Process]) -> set[Path]:
    return {thread for each in processes for thread in Path(f"/proc/{each.pid}/task").iterdir()}


def cpu_s(threads: Iterable[Path]) -> float:
    # schedstat counts nanoseconds; stat counts ticks of 10 ms, too coarse for a share under 1%.
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


@dataclass(frozen=True)
class Target:
    words: str
    is_met: Callable[["Row"], bool]


def ratio_at_least(bound: float) -> Target:
    return Target(f"ratio ≥ {bound:g}", lambda row: row.ratio >= bound)


def ratio_at_most(bound: float) -> Target:
    return Target(f"ratio ≤ {bound:g}", lambda row: row.ratio <= bound)


def under(bound: float, unit: str) -> Target:
    return Target(f"< {bound:g} {unit}", lambda row: median(row.first) < bound)


@dataclass(frozen=True)
class Row:
    """One figure, sampled for each of its table's two columns. Targets judge the medians."""

    label: str
    unit: str
    first: Sequence[float]
    second: Sequence[float]
    target: Target

    @property
    def ratio(self) -> float:
        first = median(self.first)
        return median(self.second) / first if first else float("inf")

    def cells(self) -> list[str]:
        return [
            self.label,
            spread(self.first, self.unit),
            spread(self.second, self.unit),
            _number(self.ratio),
            self.target.words,
            met(self.target.is_met(self)),
        ]


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Row]
    columns: tuple[str, str] = (REGROUP.name, TORCHRUN.name)

    def markdown(self) -> str:
        first, second = self.columns
        head = ["Figure", first, second, f"Ratio ({second} / {first})", "Target", "Met"]
        return Listing(self.title, [row.cells() for row in self.rows], head).markdown()


@dataclass(frozen=True)
class Listing:
    """A table of ready-made cells, for figures that are not one pair of samples."""

    title: str
    rows: Sequence[Sequence[str]]
    head: Sequence[str] = ("Figure", REGROUP.name, "Target", "Met")
    notes: Sequence[str] = ()

    def markdown(self) -> str:
        lines = [self.head, ["---"] * len(self.head), *self.rows]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([f"### {self.title}", table, *self.notes])


def bounded(label: str, unit: str, samples: Sequence[float], bound: float) -> list[str]:
    """A listing's row for a figure whose median has to stay under a bound."""
    return [label, spread(samples, unit), f"< {bound:g} {unit}", met(median(samples) < bound)]


def met(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(samples: Sequence[float], unit: str) -> str:
    low, high = _number(min(samples)), _number(max(samples))
    return f"{_number(median(samples))} {unit} ({low}{' to ' if min(samples) < 0 else '-'}{high})"


def describe_machine() -> str:
    cpu = platform.machine()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            cpu = line.partition(":")[2].strip()
    return (
        f"{cpu}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; Linux {platform.release()}, "
        f"Python {platform.python_version()}, torch {_version('torch')}, "
        f"regroup {_version('torch-regroup')}."
    )


def _version(distribution: str) -> str:
    # Not by importing it: pages of torch shared with this process would lower a job's PSS.
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
