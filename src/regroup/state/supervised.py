"""A loop's snapshots under `regroup run`: in the agent's memory, by its ledger's Grants."""

import contextlib
import mmap
import os
import queue
import statistics
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from regroup.comm import cuda, flag
from regroup.core import ledger
from regroup.core import messages as m
from regroup.core.errors import StateError, WaitTimeout
from regroup.core.manifest import Manifest
from regroup.process import memory, signals
from regroup.state.capture import Capture, tensor_in
from regroup.state.parts import Part
from regroup.state.restore import Snapshot
from regroup.worker.probe import Probe

_LOOK_S = 0.05
_PEERS_S = 3600.0


class Supervised:
    """One State's, for one attempt."""

    def __init__(self, probe: Probe, parts: Sequence[Part], gpu: int | None) -> None:
        self._probe = probe
        self._gpu = gpu
        self._parts = parts
        self._capture: Capture
        self._series, self._answers = probe.new_series()
        self._loops = 0
        self._grant: ledger.Grant | None = ledger.Grant(None, None)  # None: one is on its way.
        self._opened: m.Opened
        self._slots: list[cuda.Pinned] = []
        self._every: int | None = None
        self._save_every: int | None = None
        self._voted_step, self._voted_at = 0, 0.0
        self._growing_s = 0.0
        self._pauses_s: deque[float] = deque(maxlen=16)

    def open(
        self, every: int | None, directory: Path | None, save_every: int | None, keep: int
    ) -> Snapshot | None:
        """The newest whole snapshot in memory."""
        self._await_grant()
        self._every, self._save_every = every, save_every
        self._loops += 1
        if directory:
            signals.survive_warnings()  # The agent answers them with a checkpoint.
        folder = os.fsencode(directory or "")
        self._tell(ledger.Open(self._loops, folder, keep, timed_saves=save_every is None))
        whole = self._await_grant().whole
        if self._loops > 1:
            return None
        self._capture = Capture(self._parts, self._opened.sharing, self._gpu)
        if whole is None:
            return None
        self._voted_step, self._voted_at = whole.step, time.monotonic()
        shares = self._opened.shares
        buffers = {share.rank: memory.view(share.path) for share in shares}
        return Snapshot(
            self._opened.world_size,
            {share.rank: _usable(buffers[share.rank], share.full) for share in shares},
            lambda rank, piece, dtype: tensor_in(buffers[rank], piece, dtype),
        )

    def begin(self, step: int, in_memory: bool) -> None:
        """Keep a state that came from elsewhere, so that no restart has to look further."""
        whole = self._await_grant().whole
        if whole is None or whole.foreign:
            self._vote(step, saved=not in_memory)

    def step_done(self, step: int, last: bool) -> None:
        save = self._save_every is not None and step % self._save_every == 0
        if self._every is not None:
            due = step % self._every == 0
        else:
            due = step - self._voted_step >= self._await_grant().interval
        if due or save or last:
            self._vote(step, save=save, last=last)
        if last:
            self._await_grant()

    def close(self) -> None:
        # An abandoned loop may be collected only in a later attempt, where its name is another's.
        if self._probe.is_current(self._answers):
            self._probe.send(m.AboutState(self._series, ledger.Close()))

    def _vote(self, step: int, **marks: bool) -> None:
        slot = self._await_grant().slot
        if slot is None:
            return
        began, steps = time.monotonic(), step - self._voted_step
        self._growing_s, unable, bound = 0.0, "", False
        try:
            bound = self._capture.take(
                step, lambda needed, wanted: self._slot(slot, needed, wanted)
            )
        except OSError as error:
            unable = f"there is too little memory for two copies of the state ({error.strerror})"
        # Only now: the copy has waited for the device, and an abort sets the flag before all else.
        flag.check()
        now = time.monotonic()
        step_s = (began - self._voted_at) / steps if self._voted_at and steps else 0.0
        self._pauses_s.append(now - began - self._growing_s)
        pause_s = statistics.fmean(self._pauses_s)
        self._tell(ledger.Vote(step, pause_s, step_s, unable=unable, bound=bound, **marks))
        self._voted_step, self._voted_at = step, now

    def _slot(self, slot: int, needed: int, wanted: int) -> mmap.mmap:
        if not self._slots or len(self._slots[slot].buffer) < needed:
            began = time.monotonic()
            self._slots = [cuda.Pinned(memory.reserve(path, wanted)) for path in self._opened.slots]
            self._growing_s = time.monotonic() - began
        return self._slots[slot].buffer

    def _tell(self, message: ledger.Open | ledger.Vote) -> None:
        self._grant = None
        self._probe.send(m.AboutState(self._series, message))

    def _await_grant(self) -> ledger.Grant:
        waited_s = 0.0  # Counted, since a clock would run on while the job is suspended.
        while self._grant is None:
            flag.check()
            waited_s += _LOOK_S
            if waited_s > _PEERS_S:
                raise WaitTimeout(
                    "the other ranks, or the disk, did not finish a snapshot in an hour"
                )
            with contextlib.suppress(queue.Empty):
                answer = self._answers.get(timeout=_LOOK_S)
                if answer.refusal:
                    self._grant = ledger.Grant(None, None)
                    raise StateError(answer.refusal)
                self._grant, self._opened = answer.grant, answer.opened or self._opened
        return self._grant


def _usable(buffer: mmap.mmap, full: bool) -> Manifest:
    manifest = memory.get_manifest(buffer)
    if full:
        return replace(manifest, pieces=manifest.pieces + manifest.copies)
    shared = {info.key for info in manifest.tensors if info.shared}
    return replace(manifest, pieces=tuple(p for p in manifest.pieces if p.key not in shared))
