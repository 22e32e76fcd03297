"""Answering `regroup status` and `regroup report`."""

import os
import time
from collections.abc import Callable, Sequence

import msgspec

from regroup.agent.event_loop import EventLoop
from regroup.core import events as e
from regroup.core import status
from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.overview import Overview
from regroup.core.report import Report
from regroup.core.spec import JobSpec, Place
from regroup.core.text import clip
from regroup.process import linux
from regroup.process.channel import Channel


class Queries:
    def __init__(
        self,
        spec: JobSpec,
        loop: EventLoop,
        report: Callable[[], Report],
        place: Callable[[], Place],
        overview: Callable[[], Overview],
    ) -> None:
        self._spec = spec
        self._loop = loop
        self._report = report
        self._place = place
        self._overview = overview
        self._started_at = time.monotonic()
        self._waiting: list[tuple[Channel, status.Query]] = []

    def take(self, channel: Channel, query: status.Query) -> None:
        if query.report:
            self._send_report(channel)
        elif query.ranks:
            self._waiting.append((channel, query))
            self._loop.post(e.Queried())
        else:
            self._answer(channel, ())

    def answer(self, ranks: Sequence[RankEvidence]) -> None:
        while self._waiting:
            channel, query = self._waiting.pop()
            self._answer(channel, status.of_ranks(ranks, query.stacks))

    def _send_report(self, channel: Channel) -> None:
        try:
            with open(linux.memfd("regroup-report"), "wb") as file:
                file.write(msgspec.json.encode(self._report()))
                file.seek(0)
                self._answer(channel, (), file.fileno())
        except OSError:  # No memory or descriptor to spare, which must not end the job.
            self._answer(channel, ())

    def _answer(self, channel: Channel, ranks: tuple[status.RankStatus, ...], *files: int) -> None:
        spec, report, place = self._spec, self._report(), self._place()
        overview = self._overview()
        answer = status.JobStatus(
            report.run_id,
            os.getpid(),
            tuple(clip(word, 1000) for word in spec.command[:100]),
            report.timeline[-1].world_size if report.timeline else spec.nproc,
            max(report.attempts - 1, 0),
            len(report.incidents),
            round(time.monotonic() - self._started_at, 1),
            ranks,
            place.node_rank if 0 <= place.attempt == report.attempts - 1 else None,
            step=overview.step,
            step_s=overview.step_s,
            idle_s=overview.idle_s,
            snapshot_step=overview.snapshot_step,
            snapshot_age_s=overview.snapshot_age_s,
            checkpoint_step=overview.checkpoint_step,
            checkpoint_age_s=overview.checkpoint_age_s,
            failed_writes=overview.failed_writes,
            restarts_left=overview.restarts_left,
            max_restarts=overview.max_restarts,
            spares=overview.spares,
            time=report.time,
            backend_trouble=overview.backend_trouble,
            backend_silent_s=overview.backend_silent_s,
            checkpoint_directories=tuple(
                directory.decode(errors="replace") for directory in overview.directories[:100]
            ),
        )
        self._loop.send(channel, answer, files)
