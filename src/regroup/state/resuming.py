"""Where a loop begins: at a snapshot in memory, at a checkpoint on disk, or where its parts stand.

Choosing changes nothing, so an abort may interrupt it. Only `load` touches the parts.
"""

import os
from pathlib import Path
from typing import NamedTuple

from regroup.core.errors import StateError
from regroup.core.snapshot import saving
from regroup.core.text import counted
from regroup.core.wire.snapshots import Resume
from regroup.state import directories
from regroup.state.alone import Alone
from regroup.state.capture.parts import Parts
from regroup.state.capture.placing import Snapshot
from regroup.state.capture.restore import restore
from regroup.state.checkpoint import choosing, listing, rollback
from regroup.state.ranks import rank_and_size, say
from regroup.state.supervised import Supervised
from regroup.worker import identity

Sink = Supervised | Alone


class Beginning(NamedTuple):
    step: int
    snapshot: Snapshot | None = None  # None: the parts stay as they are.
    folder: Path | None = None  # If that snapshot is a checkpoint.


def choose(sink: Sink, in_memory: Snapshot | None, directory: Path | None, step: int) -> Beginning:
    """The newest that is no older than `step`, at which the parts stand."""
    directory = directories.to_resume_from(directory, sink.back_to)
    snapshot, folder = in_memory, None
    if directory and (in_memory is None or in_memory.outdated):
        least = max(step, in_memory.step + 1 if in_memory else 0)
        newer = choosing.newest(directory, least, sink.agree, in_memory is not None, sink.handed_on)
        if newer:
            snapshot, folder = newer, listing.folder_of(directory, newer.step)
    if sink.back_to:
        directories.check_rollback(sink.back_to, directory, snapshot)
    if snapshot and snapshot.step >= step:
        return Beginning(snapshot.step, snapshot, folder)
    return Beginning(step)


def choose_first(
    sink: Sink, in_memory: Snapshot | None, directory: Path | None, own_step: int
) -> Beginning:
    """For a State's first loop in an attempt. A Trainer's own checkpoint is of `own_step`."""
    distrusted = own_step and _distrusts_own_checkpoint(sink, in_memory, directory)
    chosen = choose(sink, in_memory, directory, 0 if distrusted else own_step)
    if chosen.snapshot and chosen.step < own_step and not sink.divergence:
        own = f"the Trainer's own checkpoint of step {own_step}"
        say(f"{own} is passed over, since this run has been rolled back")
    return chosen


def load(parts: Parts, snapshot: Snapshot, folder: Path | None) -> None:
    rank, ranks = rank_and_size()
    try:
        lost = restore(parts, snapshot, rank, ranks)
    except StateError as error:
        words = f"cannot resume from {folder or 'memory'}: {error}"
        raise StateError(words, repeats=error.repeats) from error.__cause__
    if snapshot.world_size != ranks:
        names = ", ".join("the random generators" if name[0] == "_" else name for name in lost)
        say(
            f"step {snapshot.step} was saved by {counted(snapshot.world_size, 'rank')}, and the job"
            f" now has {ranks}. Any shards were resharded, and other state is rank 0's."
            f" Per-rank state that could not be kept: {names}"
        )


def for_report(chosen: Beginning, name: str, reached: int | None) -> Resume | None:
    """None if nothing was loaded and no step was lost."""
    step, snapshot, folder = chosen
    if not snapshot and (step or not reached):
        return None
    return Resume(
        attempt=identity.attempt(),
        name=name or None,
        step=step,
        source="disk" if folder else "memory" if snapshot else "start",
        checkpoint=saving.shown(os.fsencode(folder)) if folder else None,
        redone_steps=None if reached is None else max(reached - step, 0),
    )


def _distrusts_own_checkpoint(
    sink: Sink, in_memory: Snapshot | None, directory: Path | None
) -> bool:
    """It may hold a NaN, or steps that the user has gone back from."""
    if sink.rolled_back or (in_memory and sink.divergence):
        return True
    directory = directories.to_resume_from(directory, sink.back_to)
    if not (directory and rollback.is_marked(directory)):  # By an earlier job.
        return False
    return bool(in_memory or listing.steps_in(directory))
