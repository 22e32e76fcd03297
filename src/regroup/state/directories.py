"""What is wrong with a loop's directory, such that a job would not resume from the right step."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from regroup.core.errors import StateError
from regroup.core.snapshot.identity import without_stamps
from regroup.core.wire.snapshots import BackTo
from regroup.state.capture.placing import Snapshot
from regroup.state.checkpoint import listing
from regroup.state.ranks import say
from regroup.state.settings import Settings
from regroup.worker import identity

_MINUTE = re.compile(r"(?<!\d)(20\d\d)" + r"\D?(\d\d)" * 4)
_UNIX_TIME = re.compile(r"(?<!\d)([12]\d{9})(?:\d{3})?(?!\d)")
_RECENT_S = 86400  # That covers any time zone, and a long set-up.
_warned = False


def to_resume_from(directory: Path | None, back_to: BackTo | None) -> Path | None:
    """A folder that has the time in its name is a new one at each start."""
    own = without_stamps(os.fsencode(directory or ""))
    if back_to and own == without_stamps(back_to.directory):
        return Path(os.fsdecode(back_to.directory))
    return directory


def check_rollback(back_to: BackTo, directory: Path | None, found: Snapshot | None) -> None:
    """The job may have trained since, and then lost every node that knew of that."""
    asked = f"the job was rolled back to step {back_to.step} in {os.fsdecode(back_to.directory)}"
    if found is None:
        raise StateError(f"{asked}, and the loop finds no checkpoint in {directory}; give it that")
    if (step := found.step) > back_to.step:
        name = found.manifests[0].name
        if not (name and back_to.attempt < name.attempt < identity.attempt()):
            raise StateError(f"{asked}, which now has a checkpoint of step {step}; move that away")


def check(settings: Settings) -> None:
    if own := settings.directory:
        listing.check(own)
    if own and settings.name:
        listing.check(own.parent)
        if listing.steps_in(own.parent) and not listing.steps_in(own):
            raise StateError(
                f"{own.parent} holds checkpoints of a loop with no name. If they are those of"
                f" {settings.name!r}, move them into {own}; else give another directory"
            )


def check_none_newer(directory: Path, step: int) -> None:
    if max(listing.steps_in(directory), default=0) > step:
        raise StateError(
            f"{directory} has a newer checkpoint than state.restore() has found; give that call the"
            " same directory"
        )


def warn_if_dated(directory: Path) -> None:
    """For a loop that has found nothing to resume from. Once, since a sweep has many."""
    global _warned
    # A later job is typed in the same folder. Hydra's `chdir` leaves this variable as it was.
    typed_in = os.environ.get("PWD", "/")
    fixed = os.path.commonpath([directory, os.path.realpath(typed_in)])
    times = _times_in(os.path.relpath(directory, fixed))
    if not _warned and any(abs(at - time.time()) < _RECENT_S for at in times):
        _warned = True
        say(
            f"{directory} seems to be named after the time of this start, as Hydra's output folder"
            " is. A later job would then get a new one, and train from step 0; give a directory"
            " that stays the same"
        )


def _times_in(path: str) -> Iterator[float]:
    yield from map(float, _UNIX_TIME.findall(path))
    for fields in _MINUTE.findall(path):
        year, month, day, hour, minute = map(int, fields)
        with contextlib.suppress(ValueError):
            yield datetime(year, month, day, hour, minute).timestamp()
