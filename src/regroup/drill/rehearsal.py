"""One run of a drill: start the job, follow it, stop it, and see what it leaves."""

import contextlib
import functools
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from regroup.core import config
from regroup.core.drill import runs, trail
from regroup.core.drill.faults import Fault, spell_fault
from regroup.core.drill.trail import Orders, Trail
from regroup.core.report import Report
from regroup.core.spec import JobSpec
from regroup.core.status import Query
from regroup.drill.scratch import Scratch, scratch
from regroup.drill.text import name_fault, name_moment, name_verdict
from regroup.process import channel, jobs, linux, tree
from regroup.process.signals import SignalPipe
from regroup.report import console
from regroup.report.reading import Unreadable, read_report
from regroup.report.words import duration

_RUN = (sys.executable, "-m", "regroup", "run")
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

# Whether a run has shown enough, by its trail and the seconds since its restart or its first step.
Enough = Callable[[Trail, float], bool]
Launcher = subprocess.Popen[bytes]


class Interrupted(Exception):
    def __init__(self, signum: int) -> None:
        self.signum = signum


def say(*lines: str) -> None:
    with contextlib.suppress(OSError):
        console.write(2, console.render(lines))


def run_name(number: int, fault: Fault) -> str:
    return f"{number}-{fault.kind}"


class Stage:
    """This process is a subreaper, so whatever outlives a launcher becomes its child."""

    def __init__(self, spec: JobSpec, flags: Sequence[str], folder: Path) -> None:
        self._folder = folder
        self._spec = spec
        self._flags = flags
        self.patience_s = runs.patience_s(spec.hang_timeout_s or config.DRILL_HANG_TIMEOUT_S)
        ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set()
        self._signals = SignalPipe(set(_STOPS) - ignored)
        self._inherited = set(tree.descendants())  # As from a shell's `exec ... > >(tee log)`.
        linux.become_subreaper()

    def log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def strike(
        self, fault: Fault, number: int, of: int, orders: Orders, enough: Enough
    ) -> runs.Run:
        turn = f"[{number}/{of}]"
        say(f"{turn} {name_fault(fault)}, {name_moment(fault)}")
        follow = functools.partial(self._follow, fault=fault, turn=turn, enough=enough)
        return self._run(run_name(number, fault), [fault], orders, follow)

    def unbroken(self, name: str, enough: Enough) -> runs.Run:
        follow = functools.partial(self._follow_unbroken, enough=enough)
        return self._run(name, [], Orders(compare=True), follow)

    def _run(
        self,
        name: str,
        faults: Sequence[Fault],
        orders: Orders,
        follow: Callable[[Launcher, Path, Scratch], runs.Run],
    ) -> runs.Run:
        path, parent = self._folder / f"{name}.json", os.getpid()
        path.unlink(missing_ok=True)  # Of a run that is being done again.
        own = [*(f"--inject={spell_fault(fault)}" for fault in faults), f"--report={path}"]
        variables = {key: value for key, value in os.environ.items() if key != "PET_INJECT"}
        with self.log(name).open("ab") as output, scratch(self._folder / name, orders) as notes:
            launcher = subprocess.Popen(
                [*_RUN, *self._flags, *own, "--", *self._spec.command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**variables, trail.FOLDER_VARIABLE: str(notes.folder)},
                start_new_session=True,
                preexec_fn=lambda: linux.die_with_parent(parent),
            )
            try:
                run = follow(launcher, path, notes)
            finally:
                try:
                    stopped = self._stop(launcher)
                finally:
                    left = self._sweep(launcher)
            return run._replace(left=left, stopped=stopped)

    def _follow(
        self,
        launcher: Launcher,
        path: Path,
        notes: Scratch,
        fault: Fault,
        turn: str,
        enough: Enough,
    ) -> runs.Run:
        """Until the job has ended, has shown enough, or has taken too long."""
        run = runs.Run(Report(run_id=""))
        deadline = time.monotonic() + (fault.after_s or 0) + self.patience_s
        up_at = asked_at = 0.0
        noted = 0
        while True:
            self._pause()
            ended, now = launcher.poll() is not None, time.monotonic()
            before, report = run.report, _read(path) or run.report
            if report.incidents and not before.incidents:
                say(f"{turn} verdict: {name_verdict(report.incidents[0])}")
                deadline = now + self._spec.grace_s + self.patience_s
            if runs.is_up_again(report) and not up_at:
                up_at, downtime = now, duration(report.incidents[0].downtime_s)
                say(f"{turn} up again after {downtime}; watching it")
                deadline = now + self.patience_s
            run = run._replace(report=report, trail=notes.read(), watched_s=up_at and now - up_at)
            if trail.length(run.trail) > noted and (
                up_at or (fault.step and not report.injections)
            ):
                noted, deadline = trail.length(run.trail), max(deadline, now + self.patience_s)
            if ended or runs.has_gone_wrong(report) or now > deadline:
                return run
            if up_at and enough(run.trail, run.watched_s):
                return run
            if up_at and not run.trail and now >= asked_at + config.DRILL_ASK_S:
                asked_at = now
                run = run._replace(collectives=_collectives(launcher.pid) or run.collectives)

    def _follow_unbroken(
        self, launcher: Launcher, path: Path, notes: Scratch, enough: Enough
    ) -> runs.Run:
        report, noted, stepped_at = Report(run_id=""), 0, 0.0
        deadline = time.monotonic() + self.patience_s
        while True:
            self._pause()
            ended, now = launcher.poll() is not None, time.monotonic()
            report, seen = _read(path) or report, notes.read()
            if trail.length(seen) > noted:
                noted, deadline = trail.length(seen), now + self.patience_s
            if not stepped_at and trail.steps_of(seen, 0, 0):
                stepped_at = now
            done = stepped_at and enough(seen, now - stepped_at)
            if done or ended or report.incidents or now > deadline:
                return runs.Run(report, trail=seen)

    def _stop(self, launcher: Launcher) -> bool:
        launcher.send_signal(next(iter(self._spec.stop_signals), signal.SIGTERM))
        deadline = time.monotonic() + self._spec.grace_s + self.patience_s
        while launcher.poll() is None and time.monotonic() < deadline:
            self._pause()
        return launcher.poll() is not None

    def _sweep(self, launcher: Launcher) -> tuple[str, ...]:
        launcher.kill()
        launcher.wait()
        left = tree.describe(self._strays())
        deadline = time.monotonic() + self._spec.unkillable_s
        while (strays := self._strays()) and time.monotonic() < deadline:
            tree.send(strays, signal.SIGKILL)
            time.sleep(config.POLL_S)
        tree.reap()
        return left

    def _strays(self) -> list[psutil.Process]:
        return [p for p in tree.descendants() if tree.running(p) and p not in self._inherited]

    def _pause(self) -> None:
        select.select([self._signals], [], [], config.SLOW_POLL_S)
        for signum in self._signals.take():
            raise Interrupted(signum)


def _read(path: Path) -> Report | None:
    try:
        with path.open("rb") as file:
            return read_report(file)
    except (OSError, Unreadable):
        return None


def _collectives(pid: int) -> int | None:
    """How many the slowest rank has finished, if the job says."""
    address = channel.jobs_of_this_user().get(pid)
    job = jobs.ask(address, Query(ranks=True)) if address else None
    return min(rank.collectives for rank in job.ranks) if job and job.ranks else None
