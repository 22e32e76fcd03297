"""Setting aside the checkpoints after a step: no resume finds them, and nothing deletes them."""

import contextlib
import time
from pathlib import Path

from regroup.core.errors import StateError
from regroup.core.snapshot.generations import Token
from regroup.process import generations, storage
from regroup.state.checkpoint import listing, publishing

MARK = ".regroup.rolled-back"
_SHOWN = 10


def check(directory: Path, step: int) -> None:
    steps = listing.steps_in(directory)
    if step not in steps:
        there = ", ".join(map(str, steps[:_SHOWN])) + ", ..." * (len(steps) > _SHOWN)
        has = f"it has those of {there}" if steps else "it has none yet"
        raise StateError(f"{directory} has no checkpoint of step {step}; {has}")
    if not listing.looks_whole(folder := listing.folder_of(directory, step), step):
        raise StateError(f"{folder} is damaged or cannot be read; choose another step")


def is_marked(directory: Path) -> bool:
    """Whether a run with this directory has ever been rolled back."""
    try:
        return storage.exists(directory / MARK)
    except OSError as error:
        raise listing.unreadable(directory, error) from None


def set_aside(directory: Path, step: int, ours: Token) -> list[str]:
    """Their new names. No writer of a generation before `ours` can add to them.

    After an error they have their old names, as far as that can be done, and those writers may
    commit again, since the job goes on.
    """
    suffix = f".set-aside-{time.strftime('%Y%m%d-%H%M%S')}"
    moved: list[tuple[Path, Path]] = []
    marks = directory / MARK, generations.mark_of(directory, ours)
    new_marks = [mark for mark in marks if not storage.exists(mark)]
    try:
        generations.begin(directory, ours)
        check(directory, step)
        later = [(at, path) for at, path in listing.folders_in(directory) if at > step]
        storage.mark(directory / MARK)
        # The newest last: until it has gone, a job that dies here resumes where it was.
        for _, folder in sorted(pair for pair in later if listing.is_checkpoint(pair[1], pair[0])):
            target = folder.with_name(folder.name + suffix)
            while storage.exists(target):
                target = target.with_name(target.name + "+")
            publishing.move(folder, target, {}, storage.unheard)
            moved.append((folder, target))
        storage.sync_folder(directory)
    except (OSError, StateError):
        for folder, target in moved:
            with contextlib.suppress(OSError):
                publishing.move(target, folder, {}, storage.unheard)
        for mark in new_marks:
            with contextlib.suppress(OSError):
                mark.unlink()
        raise
    return [target.name for _, target in moved]
