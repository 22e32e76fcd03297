"""After an abort, freeing a main thread that may be waiting for NCCL."""

import linecache
import re
import time
from types import FrameType

from regroup import torch_compat
from regroup.core import config
from regroup.core.node import freeing
from regroup.process import other_threads
from regroup.worker.monitor.interrupt import Interrupter

_GPU_WAIT = re.compile(
    r"\.(item|cpu|cuda|to|tolist|numpy|synchronize)\(|\b(float|int|bool)\(|torch\."
)


class Freeing:
    def __init__(self, interrupter: Interrupter, main_thread: int, in_place: bool) -> None:
        self._interrupter = interrupter
        self._main = main_thread
        self._in_place = in_place
        self._mark: object = None
        self._answers = interrupter.answers
        self._since = time.monotonic()

    def look(self) -> freeing.AbortWork | freeing.Kill | None:
        """An abort is carried out here. A kill is left to the agent."""
        device_groups, waits = torch_compat.device_groups, torch_compat.device_waits
        interrupter = self._interrupter
        sample, now = torch_compat.cuda.sampler.take(), time.monotonic()
        mark = self._mark_of(sample.progress)
        if mark != self._mark:
            self._mark, self._since = mark, now
        if now - self._since < config.NCCL_QUIET_S:
            return None
        frames = other_threads.frames()
        blocked = freeing.Blocked(
            now - self._since,
            self._in_place,
            device_stuck=sample.stuck or waits.has_pending(),
            in_call=waits.is_calling(waits.read_entries()),
            runs_on=not interrupter.would_raise(frames.get(self._main)),
            may_call=any(map(waits.may_call, frames.values())),
            groups=sum(bool(g.collectives + g.transfers) for g in device_groups.live()),
            busy_otherwise=interrupter.answers > self._answers
            and not _may_wait_for_gpu(frames.get(self._main)),
            locked=all(group.is_classic for group in device_groups.live()),
        )
        decision = freeing.decide(blocked)
        if mark[0] != self._main_has_run():
            return None
        if isinstance(decision, freeing.AbortWork):
            if obstacle := torch_compat.groups.obstacle():
                return freeing.Kill(obstacle)
            # All that took time. A peer's abort may have freed a thread, which then goes on to
            # its next NCCL call without running any Python.
            if mark != self._mark_of(torch_compat.cuda.sampler.take().progress):
                return None
            torch_compat.groups.abort_all(nccl=True)
        return decision

    def _mark_of(self, device_progress: int) -> tuple[object, int, int]:
        return self._main_has_run(), torch_compat.device_groups.count_calls(), device_progress

    def _main_has_run(self) -> object:
        """It changes whenever the main thread runs Python, even with our signal blocked."""
        frame = other_threads.frame_of(self._main)
        return self._interrupter.answers, frame and (frame.f_code, frame.f_lasti)


def _may_wait_for_gpu(frame: FrameType | None) -> bool:
    """Where this is wrong, the rank only has its whole grace."""
    file = frame.f_code.co_filename if frame else ""
    line = linecache.getline(file, frame.f_lineno or 0) if frame else ""
    return "/torch/" in file or bool(_GPU_WAIT.search(line))
