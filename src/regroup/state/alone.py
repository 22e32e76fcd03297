"""A loop's snapshots under any other launcher: each rank writes its own share to the directory."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from regroup.comm import flag
from regroup.core.ledger import unwritten
from regroup.core.manifest import Sharing
from regroup.process import lock
from regroup.state import checkpoint
from regroup.state.capture import Capture
from regroup.state.parts import Part

DEFAULT_SAVE_EVERY = 100  # Steps, since ranks with no agent have no clock in common.


class Alone:
    def __init__(self, parts: Sequence[Part], rank: int, ranks: int, gpu: int | None) -> None:
        self._capture = Capture(parts, Sharing(rank, ranks), gpu)
        self._rank, self._ranks = rank, ranks
        self._buffer = bytearray()
        self._directory: Path | None = None
        self._save_every = self._keep = 1
        self._lock: int | None = None
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def open(
        self, every: int | None, directory: Path | None, save_every: int | None, keep: int
    ) -> None:
        self._directory, self._keep = directory, keep
        self._save_every = save_every or every or DEFAULT_SAVE_EVERY
        if directory and self._rank == 0:
            self._lock = lock.claim(str(directory))
            checkpoint.discard_drafts(directory)

    def begin(self, step: int, in_memory: bool) -> None:
        pass

    def step_done(self, step: int, last: bool) -> None:
        if self._directory and (last or step % self._save_every == 0):
            self._finish_writing()
            self._capture.take(step, self._sized)
            flag.check()
            token = f"{self._ranks}_{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            draft = checkpoint.draft_of(self._directory, step, token)
            self._writing = self._thread.submit(self._write, draft, step)

    def close(self) -> None:
        self._finish_writing()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _sized(self, needed: int, wanted: int) -> bytearray:
        if len(self._buffer) < needed:
            self._buffer = bytearray(wanted)
        return self._buffer

    def _write(self, draft: Path, step: int) -> None:
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            checkpoint.write_share(draft, self._rank, self._buffer)
            checkpoint.commit_if_complete(draft, self._ranks, self._keep)
        except OSError as error:
            checkpoint.discard(draft)
            print(f"regroup: {unwritten(step, error.strerror or str(error))}", file=sys.stderr)

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
