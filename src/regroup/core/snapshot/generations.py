"""Who may commit a checkpoint, when a node that the job has gone on without may still be writing.

A generation is a run of attempts with the same nodes, and has the number of the first. Each draft
has its generation in its name. The checkpoints' directory itself says which is the newest, since
it is the one thing that both sides of a split must reach to do harm:

    a new generation   1. leaves its mark   2. takes older drafts away   3. reads and writes
    a writer           1. makes its draft   2. looks for a newer mark    3. renames the draft

Either the writer sees the mark, or its draft is taken away, or the rename is over before the new
generation has looked. So to the job the old side is one that died before that moment.
`process/generations` does this on disk.

A rollback begins a generation too, before it looks for later checkpoints. It cannot wait for every
writer: one may be overdue, or on a dropped node, or killed while its rename was under way.
"""

import re
from typing import NamedTuple

from regroup.core.spec import Place

SUPERSEDED = "the job has gone on without this node"
_TOKEN = re.compile(r"([0-9a-f]{8})_([0-9]{1,18})_(\w+)")


class Token(NamedTuple):
    """The last part of a draft's name."""

    job: str
    generation: int
    writers: str = "last"  # Those of the last checkpoint, if not of one attempt or one node.

    def __str__(self) -> str:
        return f"{self.job}_{self.generation}_{self.writers}"

    def supersedes(self, other: "Token | None") -> bool:
        return other is not None and other.job == self.job and other.generation < self.generation


def token_in(name: str) -> Token | None:
    match = _TOKEN.fullmatch(name.rpartition("-")[2])
    return Token(match[1], int(match[2]), match[3]) if match else None


def of_write(place: Place, salvage: bool, orphaned: bool) -> int:
    """The nodes that the job has told to write its last checkpoint are a generation of their own.

    An orphan has had no such word. It cannot tell a dead store from one that rejects it.
    """
    return place.attempt + 1 if salvage and not orphaned else place.generation
