"""The writer: a process that takes snapshots from the agent's memory to disk, with no rank."""

import errno
import functools
import os
from collections.abc import Callable
from pathlib import Path

from regroup.core.snapshot import coordinator
from regroup.core.text import error_line, one_line
from regroup.core.wire import messages as m
from regroup.process.channel import Channel
from regroup.state.checkpoint import disk


def serve(agent: Channel) -> None:
    while taken := agent.take():
        order: m.ToWriter = taken[0]
        if isinstance(order, m.WriteShares):
            serial = order.write.serial
            agent.send(
                coordinator.Written(serial, _words_of(functools.partial(_write, order, agent)))
            )
            continue
        commit = order.commit
        draft = _draft(commit.write, order.draft)
        error = commit.error or _words_of(functools.partial(_commit, draft, commit))
        if error:
            disk.discard(draft)
        agent.send(coordinator.Committed(commit.write.serial, error))


def _write(order: m.WriteShares, agent: Channel) -> None:
    try:
        # A copy first, so that the ranks have their buffer back long before the disk is done.
        shares = [_copy_of(path) for path in order.buffers]
    finally:
        agent.send(coordinator.Copied(order.write.serial))
    draft = _draft(order.write, order.draft)
    if order.first == 0:
        disk.discard_drafts(draft.parent, but=draft)
    while shares:
        disk.write_share(draft, order.first + len(shares) - 1, shares.pop())


def _commit(draft: Path, commit: coordinator.Commit) -> None:
    (draft / ".committing").unlink(missing_ok=True)  # A writer that was killed may have left it.
    if not disk.commit_if_complete(draft, commit.ranks, commit.keep):
        why = f"other nodes' files are not in {draft.parent}, which has to be shared storage"
        raise OSError(errno.ENOENT, why)


def _draft(write: coordinator.Write, token: str) -> Path:
    return disk.draft_of(Path(os.fsdecode(write.directory)), write.whole.step, token)


def _words_of(work: Callable[[], None]) -> str:
    """The words of its error, if it has one."""
    try:
        work()
    except Exception as error:
        return one_line(getattr(error, "strerror", None) or error_line(error))
    return ""


def _copy_of(path: str) -> bytearray:
    with open(path, "rb") as file:
        copy = bytearray(os.fstat(file.fileno()).st_size)
        file.readinto(copy)
    return copy
