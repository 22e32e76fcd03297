"""One run of a drill: start the job, follow it, stop it, and see what it leaves."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from regroup.cli import jobs
from regroup.core import drill
from regroup.core.faults import Fault
from regroup.core.spec import JobSpec
from regroup.core.status import Query
from regroup.core.story import Story
from regroup.process import channel, linux, tree
from regroup.process.signals import SignalPipe
from regroup.report import console
from regroup.report.drill import name_verdict
from regroup.report.reading import Unreadable, read_report
from regroup.report.words import duration

_RUN = (sys.executable, "-m", "regroup", "run")
_POLL_S = 0.05
_ASK_EVERY_S = 0.5
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Interrupted(Exception):
    def __init__(self, signum: int) -> None:
        self.signum = signum


def say(*lines: str) -> None:
    with contextlib.suppress(OSError):
        console.write(2, console.render(lines))


class Stage:
    """This process is a subreaper, so whatever outlives a launcher becomes its child."""

    def __init__(self, spec: JobSpec, flags: Sequence[str]) -> None:
        self._spec = spec
        self._flags = flags
        self._hang_timeout_s = spec.hang_timeout_s or drill.HANG_TIMEOUT_S
        self._patience_s = drill.patience_s(self._hang_timeout_s)
        ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set()
        self._signals = SignalPipe(set(_STOPS) - ignored)
        self._inherited = set(tree.descendants())  # As from a shell's `exec ... > >(tee log)`.
        linux.become_subreaper()

    def run(self, fault: Fault, stem: Path, turn: str) -> drill.Run:
        report, log, parent = stem.with_suffix(".json"), stem.with_suffix(".log"), os.getpid()
        own = f"--inject={fault.kind}:rank={fault.rank},after={fault.after_s}", f"--report={report}"
        with log.open("ab") as output:
            launcher = subprocess.Popen(
                [*_RUN, *self._flags, *own, "--", *self._spec.command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: linux.die_with_parent(parent),
            )
            try:
                story = self._follow(launcher, fault, report, turn)
            finally:
                try:
                    stopped = self._stop(launcher)
                finally:
                    left = self._sweep(launcher)
            return drill.Run(story, left, stopped)

    def _follow(
        self,
        launcher: "subprocess.Popen[bytes]",
        fault: Fault,
        report: Path,
        turn: str,
    ) -> Story:
        """The story so far, once the job has ended, has shown enough, or has taken too long."""
        story = Story(run_id="")
        deadline = time.monotonic() + (fault.after_s or 0) + self._patience_s
        up_at = asked_at = 0.0
        counts: list[int] = []
        while True:
            self._pause()
            ended, now = launcher.poll() is not None, time.monotonic()
            before, story = story, _read(report) or story
            if story.incidents and not before.incidents:
                say(f"{turn} verdict: {name_verdict(story.incidents[0])}")
                deadline = now + self._spec.grace_s + self._patience_s
            if drill.is_up_again(story) and not up_at:
                up_at, downtime = now, duration(story.incidents[0].downtime_s)
                say(f"{turn} up again after {downtime}; watching it train")
            if ended or drill.has_gone_wrong(story):
                return story
            if not up_at and now > deadline:
                return story
            gained = counts[-1] - counts[0] if counts else 0
            if up_at and drill.has_trained_on(now - up_at, gained, self._hang_timeout_s):
                return story
            if up_at and now >= asked_at + _ASK_EVERY_S:
                asked_at = now
                counts += _collectives(launcher.pid)

    def _stop(self, launcher: "subprocess.Popen[bytes]") -> bool:
        launcher.send_signal(next(iter(self._spec.stop_signals), signal.SIGTERM))
        deadline = time.monotonic() + self._spec.grace_s + self._patience_s
        while launcher.poll() is None and time.monotonic() < deadline:
            self._pause()
        return launcher.poll() is not None

    def _sweep(self, launcher: "subprocess.Popen[bytes]") -> tuple[str, ...]:
        launcher.kill()
        launcher.wait()
        left = tree.describe(self._strays())
        deadline = time.monotonic() + self._spec.unkillable_s
        while (strays := self._strays()) and time.monotonic() < deadline:
            tree.send(strays, signal.SIGKILL)
            time.sleep(0.005)
        tree.reap()
        return left

    def _strays(self) -> list[psutil.Process]:
        return [p for p in tree.descendants() if tree.running(p) and p not in self._inherited]

    def _pause(self) -> None:
        select.select([self._signals], [], [], _POLL_S)
        for signum in self._signals.take():
            raise Interrupted(signum)


def _read(report: Path) -> Story | None:
    try:
        with report.open("rb") as file:
            return read_report(file)
    except (OSError, Unreadable):
        return None


def _collectives(pid: int) -> list[int]:
    """How many the slowest rank has finished, if the job says."""
    address = channel.jobs_of_this_user().get(pid)
    job = jobs.ask(address, Query(ranks=True)) if address else None
    return [min(rank.collectives for rank in job.ranks)] if job and job.ranks else []
