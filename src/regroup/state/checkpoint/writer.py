"""The writer: a process that takes snapshots from the agent's memory to disk, with no rank."""

import contextlib
import errno
import mmap
import os
import time
from pathlib import Path

from regroup.core import config
from regroup.core.errors import StateError
from regroup.core.snapshot import saving
from regroup.core.snapshot.generations import token_in
from regroup.core.text import error_line, one_line
from regroup.core.wire import messages as m
from regroup.core.wire import snapshots as w
from regroup.process import allocation, generations, lock, memory
from regroup.process.channel import Channel
from regroup.state.capture import frozen_buffer
from regroup.state.capture.copying import Buffer
from regroup.state.checkpoint import writing


def serve(agent: Channel) -> None:
    writer = Writer(agent)
    while taken := agent.take():
        writer.obey(taken[0])


class Writer:
    def __init__(self, agent: Channel) -> None:
        self._agent = agent
        self._quiet_until = 0.0
        self._lock: int | None = None

    def obey(self, order: m.ToWriter) -> None:
        self._working()
        write = order.write if isinstance(order, m.WriteShares) else order.commit.write
        directory, error = Path(os.fsdecode(write.whole.directory)), ""
        draft = writing.draft_of(directory, write.whole.name.step, order.draft)
        try:
            if isinstance(order, m.WriteShares):
                self._write(order, draft)
            elif not (error := order.commit.error):
                self._commit(order.commit, draft)
        except Exception as raised:
            error = one_line(getattr(raised, "strerror", None) or _words(raised))
        if isinstance(order, m.WriteShares):
            self._agent.send(w.Written(write.serial, error))
            return
        if error:
            writing.discard(draft)
        self._agent.send(w.Committed(write.serial, error))

    def _working(self) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + config.WRITER_PROGRESS_S
            self._agent.send(m.Working(os.getpid()))

    def _write(self, order: m.WriteShares, draft: Path) -> None:
        """With memory to spare, from a copy: the ranks then have their buffer back at once."""
        paths, write = [path for _, path, _ in order.shares], order.write
        with contextlib.ExitStack() as held, contextlib.ExitStack() as reading:
            reading.callback(self._agent.send, w.Copied(write.serial))
            frozen = {
                rank: held.enter_context(frozen_buffer.reading(path)) for rank, path in order.frozen
            }
            shares = [] if write.salvage else self._copies_of(paths)
            if shares:
                reading.close()
            shares = shares or [memory.Reader(path).mapping for path in paths]
            self._check(shares, write)
            first = order.shares[0][0] == 0 and not write.salvage
            _check_generation(draft)
            if first:
                self._hold(str(draft.parent), order.job)
            if (first or write.salvage) and (token := token_in(draft.name)):
                draft.parent.mkdir(parents=True, exist_ok=True)  # It may have been deleted.
                generations.begin(draft.parent, token)
            if first:
                writing.discard_drafts(draft.parent, but=draft)
            for rank, _, replicated in reversed(order.shares):
                writing.write_share(
                    draft, rank, shares[-1], self._working, replicated, frozen.get(rank)
                )
                self._check([shares.pop()], write)

    def _hold(self, directory: str, job: str) -> None:
        """If the directory was deleted, so was the job's lock, and another job may have it now."""
        if self._lock is not None and not lock.is_current(self._lock, directory):
            lock.release(self._lock)
            self._lock = None
        if self._lock is None:
            self._lock = lock.acquire(directory, job)

    def _copies_of(self, paths: list[str]) -> list[Buffer]:
        """None at all, unless as much again would still be free."""
        if not allocation.has_room(2 * sum(os.stat(path).st_size for path in paths)):
            return []
        copies: list[Buffer] = []
        try:
            for path in paths:
                with open(path, "rb") as file:
                    # Unlike a bytearray, a mapping goes back to the system when it is let go.
                    copies.append(mmap.mmap(-1, os.fstat(file.fileno()).st_size, mmap.MAP_PRIVATE))
                    file.readinto(copies[-1])
                self._working()
        except OSError:
            return []
        return copies

    def _check(self, shares: list[Buffer], write: w.Write) -> None:
        if any(memory.get_manifest(share).name != write.whole.name for share in shares):
            raise StateError("a buffer holds another snapshot")

    def _commit(self, commit: w.Commit, draft: Path) -> None:
        def on_progress() -> None:
            if time.monotonic() >= self._quiet_until:  # After a pause, it must not go on pruning.
                _check_generation(draft)
            self._working()

        _check_generation(draft)
        ranks, retention = commit.ranks, commit.write.whole.retention
        if not writing.commit_if_complete(draft, ranks, retention, on_progress, patient=True):
            raise OSError(errno.ENOENT, saving.not_shared(str(draft.parent)))


def _check_generation(draft: Path) -> None:
    if token := token_in(draft.name):
        generations.check(draft.parent, token)


def _words(error: Exception) -> str:
    return str(error) if isinstance(error, StateError) else error_line(error)
