"""A loop's snapshots under any other launcher: each rank writes its own share to the directory.

Ranks that have a process group agree through it. Those that have none can only each speak for
themselves.
"""

import contextlib
import os
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from regroup.core import config
from regroup.core.errors import StateError
from regroup.core.snapshot import agreement, checksums, divergence, resume, saving
from regroup.core.snapshot.coordinator import A_RANK_HAS_LEFT, left_out
from regroup.core.snapshot.manifest import Sharing
from regroup.core.spec import attempt_in
from regroup.core.text import error_line
from regroup.core.wire import snapshots as w
from regroup.process import allocation, linux, lock
from regroup.state.capture import frozen_buffer
from regroup.state.capture.parts import Parts
from regroup.state.capture.taking import Capture
from regroup.state.checkpoint import writing
from regroup.state.checkpoint.choosing import Agree
from regroup.state.meeting import Meeting
from regroup.state.ranks import say
from regroup.state.settings import Settings
from regroup.torch_compat import flag, world

DEFAULT_SAVE_EVERY = 100  # Steps, since ranks with no agent have no clock in common.


class _Written(NamedTuple):
    error: str = ""
    committed: bool = False


class _Writing(NamedTuple):
    step: int
    draft: Path
    result: Future[_Written]


class Alone:
    divergence = reached = back_to = handed_on = None  # Nothing outlives this process to tell.
    rolled_back = False

    def __init__(self, parts: Parts, rank: int, ranks: int) -> None:
        self._parts = parts
        fd = linux.memfd("regroup-frozen")
        weakref.finalize(self, os.close, fd)
        self._frozen = frozen_buffer.FrozenBuffer(f"/proc/self/fd/{fd}")
        self._capture = Capture(parts, Sharing(rank, ranks), self._frozen)
        self._rank, self._ranks = rank, ranks
        self._buffer = bytearray()
        self._settings = Settings()
        self._lock: int | None = None
        self.length: int | None = None
        self._due_after = self._finite_step = 0
        self._kept: int | None = None
        self._said = ""
        self._thread = ThreadPoolExecutor(1)
        self._writing: _Writing | None = None
        self._meeting: Meeting | None = None

    @property
    def agree(self) -> Agree | None:
        gone = [w.Finding(refusal=A_RANK_HAS_LEFT)]
        if not self._has_group:
            return None
        return lambda finding: agreement.combine(self._gather(finding, w.Finding) or gone)

    @property
    def _has_group(self) -> bool:
        return self._meeting is not None and world.place() == (self._rank, self._ranks)

    def open(self, settings: Settings) -> None:
        self._settings, self._meeting = settings, None
        if settings.directory and self._ranks > 1 and world.place() == (self._rank, self._ranks):
            self._meeting = Meeting(self._ranks, self._parts.gpu)
        if settings.directory and self._rank == 0:
            self._lock = lock.acquire(str(settings.directory))
            writing.discard_drafts(settings.directory)

    def resumed(self, resumed: w.Resumed) -> None:
        say(resume.line(resumed.where))

    def begin(self, step: int, epoch: int, saved: bool) -> None:
        self._due_after = self._finite_step = step
        self._kept = step if saved and step else None

    def is_due(self, step: int) -> bool:
        return False

    def note_step(self, step: int) -> None:
        pass

    def step_done(self, step: int, epoch: int, last: bool = False, wanted: bool = False) -> None:
        every = self._settings.save_every or self._settings.every or DEFAULT_SAVE_EVERY
        milestones = None if self._settings.save_every else self._settings.retention.keep_every
        due = any(step // n > self._due_after // n for n in (every, milestones or every))
        directory = self._settings.directory
        if not directory or not (last or due):
            return
        self._finish_writing()
        self._due_after = step
        error = self._take(step, epoch)
        if not error:
            flag.check()
            token = f"{self._ranks}_{attempt_in(os.environ)}_{epoch}"
            draft = writing.draft_of(directory, step, token)
            self._writing = _Writing(step, draft, self._thread.submit(self._write, step, draft))
        elif error != self._said and not last:
            say(left_out(step, error, self._kept), on_any_rank=not self._has_group)
        self._said = error
        if last and (error := error or self._finish_writing()):
            raise StateError(saving.unwritten(step, error), repeats=False)

    def finish(self, step: int, epoch: int) -> None:
        if step and step != self._kept:
            self.step_done(step, epoch, last=True)

    def close(self, left: w.Left) -> None:
        if self._writing:  # After an exception nothing collective may run.
            self._writing.result.result()
        self._writing = None
        if self._meeting and self._has_group:
            with contextlib.suppress(RuntimeError):  # The store's host may have gone.
                self._meeting.leave()
        self._meeting = None
        if self._lock is not None:
            lock.release(self._lock)
            self._lock = None

    def _take(self, step: int, epoch: int) -> str:
        """Returns why the step cannot be kept, if it cannot."""
        check = self._settings.on_nan != "ignore"
        while True:
            vote = w.Vote(w.SnapshotName("", 0, step, epoch))
            try:
                taken = self._capture.take(step, epoch, self._sized, thorough=True, check=check)
                vote = w.Vote(vote.name, checksums=taken.checksums, nonfinite=taken.nonfinite)
            except (MemoryError, OSError):
                vote = w.Vote(vote.name, unable="there is too little memory for a copy")
            except StateError as error:
                vote = w.Vote(vote.name, unable=str(error))
            votes: list[w.Vote] = self._gather(vote, w.Vote)
            if len({one.name for one in votes}) != 1:
                return "the ranks are at different steps" if votes else A_RANK_HAS_LEFT
            if found := next((one.nonfinite for one in votes if one.nonfinite), None):
                what = divergence.summary(found, self._finite_step, step)
                why = 'no checkpoint is written of that; on_nan="ignore" would allow it'
                raise StateError(f"diverged: {what}; {why}", repeats=False)
            self._finite_step, unable = step, max(one.unable for one in votes)
            if unable or not (keys := checksums.unequal([one.checksums for one in votes])):
                return unable
            say(checksums.differ(keys))
            self._capture.keep_apart(keys)

    def _gather(self, own: Any, kind: Any) -> list[Any]:
        """Empty if a rank has left."""
        return (
            (self._meeting.gather(own, kind) or []) if self._meeting and self._has_group else [own]
        )

    def _sized(self, needed: int, wanted: int) -> bytearray:
        if len(self._buffer) < needed:
            if not allocation.has_room(wanted):
                raise MemoryError
            self._buffer = bytearray(wanted)
        return self._buffer

    def _write(self, step: int, draft: Path) -> _Written:
        """Whichever rank first finds all shares there commits them."""
        for pause_s in (0.0, *config.WRITE_AGAIN_S):
            time.sleep(pause_s)
            try:
                if self._lock is not None and not lock.is_current(self._lock, str(draft.parent)):
                    old, self._lock = self._lock, lock.acquire(str(draft.parent))
                    lock.release(old)
                with frozen_buffer.reading(self._frozen.path) as frozen:
                    writing.write_share(draft, self._rank, self._buffer, frozen=frozen)
                retention, only = self._settings.retention, self._ranks == 1
                return _Written(
                    "", writing.commit_if_complete(draft, self._ranks, retention, patient=only)
                )
            except (OSError, MemoryError, StateError) as raised:
                error = getattr(raised, "strerror", None) or error_line(raised)
        say(saving.unwritten(step, error), on_any_rank=True)
        if not self._has_group:
            writing.discard(draft)
        return _Written(error)

    def _finish_writing(self) -> str:
        """Returns why the checkpoint that was under way is not on disk, if it is not."""
        under_way, self._writing = self._writing, None
        if under_way is None:
            return ""
        every = self._gather(under_way.result.result(), _Written)
        error: str = max((one.error for one in every), default=A_RANK_HAS_LEFT)
        if self._has_group and every and not any(one.committed for one in every):
            own = self._commit(under_way, error) if self._rank == 0 else ""
            error = max(self._gather(own, str), default=A_RANK_HAS_LEFT)
        self._kept = self._kept if error else under_way.step
        return error

    def _commit(self, under_way: _Writing, error: str) -> str:
        """On shared storage it can be that no rank has seen all the others' files yet."""
        draft, retention = under_way.draft, self._settings.retention
        if not error:
            try:
                if writing.commit_if_complete(draft, self._ranks, retention, patient=True):
                    return ""
                error = saving.not_shared(str(draft.parent))
            except OSError as raised:
                error = raised.strerror or str(raised)
            say(saving.unwritten(under_way.step, error))
        writing.discard(draft)
        return error
