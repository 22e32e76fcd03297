"""The writer: a process that takes snapshots from the agent's memory to disk, with no rank."""

import os
from pathlib import Path

from regroup.core import ledger
from regroup.core import messages as m
from regroup.core.text import one_line
from regroup.process.channel import Channel
from regroup.state import checkpoint


def serve(agent: Channel) -> None:
    while taken := agent.take():
        order: m.WriteCheckpoint = taken[0]
        directory = Path(os.fsdecode(order.directory))
        draft = checkpoint.draft_of(directory, order.step, "writer")
        try:
            # A copy first, so that the ranks have their slot back long before the disk is done.
            shares = [_copy_of(path) for path in order.slots]
            agent.send(ledger.Copied())
            checkpoint.discard_drafts(directory)
            while shares:
                checkpoint.write_share(draft, len(shares) - 1, shares.pop())
            checkpoint.commit_if_complete(draft, len(order.slots), order.keep)
        except Exception as error:
            checkpoint.discard(draft)
            words = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            agent.send(ledger.Written(one_line(words)))
        else:
            agent.send(ledger.Written())


def _copy_of(path: str) -> bytearray:
    with open(path, "rb") as file:
        copy = bytearray(os.fstat(file.fileno()).st_size)
        file.readinto(copy)
    return copy
