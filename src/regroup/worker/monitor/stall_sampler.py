"""Samples the rank often and cheaply to find stalls, and takes a full wait snapshot on demand."""

import contextlib
import os
import random
import sys
import time
import traceback
import zlib
from types import FrameType

from msgspec.structs import replace

from regroup import torch_compat
from regroup.core import config
from regroup.core.diagnosis import stacks
from regroup.core.diagnosis.wait_snapshot import Wait, WaitSnapshot
from regroup.core.wire import messages as m
from regroup.process import linux, other_threads
from regroup.process.signals import DUMP_OWN_STACK
from regroup.torch_compat import loaders, private
from regroup.torch_compat.notes import notes
from regroup.torch_compat.sight import Sight
from regroup.worker.monitor import progress
from regroup.worker.monitor.pacing import Pacer
from regroup.worker.monitor.spots import spot_of

_DEBUGGERS = {"interaction", "do_wait_suspend", "_do_wait_suspend"}  # pdb and its kin; debugpy.
_C10D = "/torch/distributed/distributed_c10d.py"


class StallSampler:
    def __init__(self, main_thread: int, dumps: int) -> None:
        self._main = main_thread
        self._dumps = dumps
        self._jitter = random.Random()  # Samples at a fixed rate could beat with the steps.
        self._sampled_at = self.due = time.monotonic()
        self._cpu_s = time.process_time()
        self._cpu_share = 0.0
        self._mark: object = 0
        self._still_s = 0.0  # For how long the rank has waited with nothing moving.
        self.is_stalled = False  # As the agent was last told.
        self._pacer, self._transfers = Pacer(), 0
        self._sight = Sight()

    def sample(self) -> list[m.FromProbe]:
        now, cpu_s, own_s = time.monotonic(), time.process_time(), time.thread_time()
        passed_s = max(now - self._sampled_at, 1e-6)
        if passed_s > config.SAMPLE_S / 2:
            self._cpu_share, self._cpu_s = (cpu_s - self._cpu_s) / passed_s, cpu_s
        if now > self.due + config.SUSPENDED_S:
            passed_s = 0.0
        self._sampled_at, self.due = now, now + config.MAX_SAMPLE_GAP_S
        news = self._note(passed_s) if notes.began_group else []
        # The recorder's counters grow with every group that was ever built.
        gap_s = max(
            config.SAMPLE_S * self._jitter.uniform(0.7, 1.3), 400 * (time.thread_time() - own_s)
        )
        self.due = now + min(gap_s, config.MAX_SAMPLE_GAP_S)
        return news

    def is_waiting(self) -> bool:
        return notes.began_group and torch_compat.waits.activity().waiting

    def is_lost_in_gloo(self) -> bool:
        """For a rank whose connections are cut: a collective is still under way on the host."""
        return (
            self.is_waiting()
            and not notes.building
            and not sys.modules["torch"].cuda.is_initialized()
        )

    def wait_snapshot(self) -> WaitSnapshot:
        frames = other_threads.frames()
        main = frames.get(self._main)
        stack = _stack(main)
        snapshot, still = WaitSnapshot(), False
        if notes.began_group:
            snapshot = torch_compat.waits.wait_snapshot(self._main, main)
            still = self._still_s > 0 and torch_compat.waits.activity().mark == self._mark
        waits = snapshot.waits
        if not waits and still and self._is_opaque(main):
            timeout_s = torch_compat.waits.shortest_timeout_s()
            waits = (Wait("opaque", stack[-1].function, timeout_s=timeout_s, self_ending=True),)
        others = [_stack(frame) for thread, frame in frames.items() if thread != self._main]
        # torch also waits inside its own C++, as DDP does; only the plain waits are certain.
        plainly = bool(stack) and (_is_in_wait(stack[-1]) or stack[-1].file.endswith("/graph.py"))
        blocked = plainly or (bool(stack) and "/torch/" in stack[-1].file)
        on_collective = any(wait.kind == "collective" for wait in waits)
        alone = len(waits) == 1 and not any(map(_may_communicate, others))
        sure = alone and (plainly or not on_collective)
        waited_s = self._still_s + time.monotonic() - self._sampled_at
        waits = tuple(_complete(wait, waited_s, blocked, sure) for wait in waits)
        return replace(
            snapshot,
            waits=waits if still else (),
            stack=stack,
            loader_stack=self._loader_stack(stack),
            cpu_share=self._cpu_share,
            debugging=any(f.function in _DEBUGGERS for s in (stack, *others) for f in s),
        )

    def _note(self, passed_s: float) -> list[m.FromProbe]:
        torch_compat.waits.sample_devices()
        mark, waiting, kept_waiting = torch_compat.waits.activity()
        moved, self._mark = mark != self._mark, mark
        if moved:
            progress.collectives_moved(self._sampled_at)
        if self._sight.is_blind():
            progress.collectives_unseen()
        frame = other_threads.frame_of(self._main)
        main = None if moved else frame
        opaque = self._is_opaque(main)
        waiting = waiting or opaque or torch_compat.waits.may_be_in_nccl(main)
        kept_waiting = kept_waiting or opaque
        self._still_s = self._still_s + passed_s if waiting and not moved else 0.0
        news: list[m.FromProbe] = []
        if self.is_stalled != (self._still_s >= config.STALL_S):
            self.is_stalled = not self.is_stalled
            timeout_s = torch_compat.waits.shortest_timeout_s()
            news.append(
                m.Stall(self._still_s, timeout_s, _place(main)) if self.is_stalled else m.Moving()
            )
        spot = None if kept_waiting else spot_of(frame) if frame else ("", "")
        if pace := self._pacer.note(passed_s, moved, spot, progress.step() or 0, loaders.busy()):
            on_devices = sum(group.transfers for group in torch_compat.device_groups.live())
            before, self._transfers = self._transfers, torch_compat.transfers.finished + on_devices
            news.append(replace(pace, transfers=self._transfers != before))
        return news

    def _is_opaque(self, main: FrameType | None) -> bool:
        """Whether the main thread rests in one of torch's collectives, recorded or not."""
        if main is None or not main.f_code.co_filename.endswith(_C10D):
            return False
        return _is_in_wait(stacks.from_summaries(traceback.extract_stack(main, limit=1))[0])

    def _loader_stack(self, stack: stacks.Stack) -> stacks.Stack:
        """Of a loader worker that is in the user's code. Forks have inherited our dump handler."""
        if not any(frame.function == private.LOADER_WAIT for frame in stack):
            return ()
        for child in list(sys.modules["multiprocessing.process"]._children)[:16]:
            if linux.catches(child.pid, DUMP_OWN_STACK):
                found = stacks.read_dump(self._dump_of(child.pid), current=True)
                starts = [at for at, f in enumerate(found) if f.function == private.LOADER_LOOP]
                if starts and stacks.has_users(found[starts[0] :]):
                    return found[starts[0] :]
        return ()

    def _dump_of(self, pid: int) -> str:
        start = size = os.fstat(self._dumps).st_size
        with contextlib.suppress(OSError):
            linux.signal_thread(pid, pid, DUMP_OWN_STACK)
        for _ in range(10):
            time.sleep(config.FLAG_POLL_S)
            size, before = os.fstat(self._dumps).st_size, size
            if size == before > start:
                break
        return os.pread(self._dumps, size - start, start).decode(errors="replace")


def _stack(frame: FrameType | None) -> stacks.Stack:
    if frame is None:
        return ()
    return stacks.from_summaries(traceback.extract_stack(frame, limit=2 * stacks.MAX_FRAMES))


def _is_in_wait(frame: stacks.Frame) -> bool:
    return ".wait(" in frame.source or frame.function == "monitored_barrier"


def _may_communicate(stack: stacks.Stack) -> bool:
    return stacks.has_users(stack) or any("/torch/distributed/" in frame.file for frame in stack)


def _complete(wait: Wait, waited_s: float, blocked: bool, sure: bool) -> Wait:
    if wait.kind == "collective" and wait.self_ending:  # A device's are waited for anywhere.
        wait = replace(wait, blocked=blocked)
    on_host = (wait.self_ending and wait.kind != "device") or wait.kind == "init"
    return replace(wait, waited_s=waited_s, sure=sure and wait.blocked and on_host)


def _place(frame: FrameType | None) -> int:
    """The same number on every rank that stands at the same lines."""
    lines = [(f.f_code.co_name, line) for f, line in traceback.walk_stack(frame)] if frame else []
    return zlib.crc32(ascii(lines).encode())
