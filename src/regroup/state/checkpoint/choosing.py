"""The newest checkpoint that every rank finds whole. `core/snapshot/agreement` has the rule."""

import os
from collections.abc import Callable
from pathlib import Path

from regroup.core.errors import StateError
from regroup.core.snapshot import agreement
from regroup.core.wire.snapshots import Agreed, Checkpoint, Finding
from regroup.state.capture.placing import Snapshot
from regroup.state.checkpoint import listing, reading
from regroup.state.ranks import rank_and_size, say

Agree = Callable[[Finding], Agreed]


def newest(
    directory: Path,
    least: int,
    agree: Agree | None,
    in_memory: bool = False,
    handed_on: Checkpoint | None = None,
) -> Snapshot | None:
    """Of step `least` or later. With no way to agree, each rank checks all of it.

    With an older snapshot `in_memory`, the job can do without those that are damaged.
    """
    rank, ranks = rank_and_size()
    first = rank - int(os.environ.get("LOCAL_RANK", 0))
    neighbours = range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    place = (rank, ranks, neighbours if rank in neighbours else range(rank, rank + 1))
    listed = [step for step in listing.steps_in(directory) if step >= least]
    search = agreement.begin(os.fsencode(directory), least, listed, handed_on)
    finding, snapshot = Finding(), None
    while True:
        if (step := search.step_among(listed)) < 0:
            finding, snapshot = Finding(), None
        elif step != finding.step:
            divided = place if agree else (0, 1, range(1))
            finding, snapshot = reading.examine(directory, step, *divided, search.at is not None)
        if finding.unreadable and ranks > 1 and not agree:
            why = "the other ranks may be able to read it, and there is no process group to ask"
            raise StateError(f"{finding.damage}; {why}", repeats=False)
        agreed = agree(finding) if agree else agreement.combine([finding])
        if (further := agreement.go_on(search, agreed)) is None:
            break
        search = further
    if agreed.finding.refusal:
        raise StateError(agreed.finding.refusal)
    if search.damaged and not (snapshot or in_memory):
        why = "and no older one is intact; move it away to start afresh"
        repeats = not any(one.unreadable for one in search.damaged)
        raise StateError(f"{search.damaged[0].damage}, {why}", repeats=repeats)
    back = listing.folder_of(directory, step).name if snapshot else "the snapshot in memory"
    for one in search.damaged:
        say(f"{one.damage}; going back to {back}")
    return snapshot
