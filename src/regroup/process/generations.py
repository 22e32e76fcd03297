"""A generation's mark in a checkpoints' directory. `core/snapshot/generations` has the rule."""

import contextlib
import os
from pathlib import Path

from regroup.core.errors import StateError
from regroup.core.snapshot.generations import SUPERSEDED, Token, token_in
from regroup.process import storage

_MARK = ".regroup.generation-"
_DRAFT = ".draft-"


def mark_of(directory: Path, ours: Token) -> Path:
    return directory / f"{_MARK}{Token(ours.job, ours.generation, 'mark')}"


def begin(directory: Path, ours: Token) -> None:
    """Once this has returned, no earlier generation can commit a checkpoint there."""
    if not ours.generation:
        return
    storage.retried(lambda: storage.touch(mark_of(directory, ours)))
    names = storage.names_in(directory)
    for name in names:
        if name.startswith(_DRAFT) and ours.supersedes(token_in(name)):
            _take_away(directory / name)
    marks = {name: mark for name in names if name.startswith(_MARK) and (mark := token_in(name))}
    # The one before ours stays: a listing that is under way might miss both it and ours.
    before = max(filter(ours.supersedes, marks.values()), default=ours)
    for name, mark in marks.items():
        if mark.job != ours.job or before.supersedes(mark):
            with contextlib.suppress(OSError):
                (directory / name).unlink()


def check(directory: Path, ours: Token) -> None:
    marks = (token_in(name) for name in storage.names_in(directory) if name.startswith(_MARK))
    if any(mark and mark.supersedes(ours) for mark in marks):
        raise StateError(SUPERSEDED)


def _take_away(draft: Path) -> None:
    """The next writer discards it. Where folders cannot be renamed, a commit copies its files."""
    aside = draft.with_name(f".old-{draft.name.removeprefix(_DRAFT)}_{os.urandom(4).hex()}")
    with contextlib.suppress(FileNotFoundError):  # Another node was first.
        try:
            draft.rename(aside)
        except OSError:
            for name in () if draft.is_symlink() else storage.names_in(draft):
                (draft / name).unlink(missing_ok=True)
