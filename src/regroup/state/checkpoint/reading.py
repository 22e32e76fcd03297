"""Whether a checkpoint is whole. The ranks divide its files between them to find out."""

import contextlib
import time
import zlib
from pathlib import Path

from regroup.core import config
from regroup.core.errors import StateError
from regroup.core.wire.snapshots import Finding
from regroup.process import storage
from regroup.state.capture.placing import Snapshot
from regroup.state.checkpoint import files, listing
from regroup.state.checkpoint.contents import Contents


def examine(
    directory: Path,
    step: int,
    rank: int = 0,
    ranks: int = 1,
    node_ranks: range = range(1),
    awaited: bool = False,
) -> tuple[Finding, Snapshot | None]:
    """This rank's part of the check. Nothing may be loaded until all `ranks` have found no fault.

    `node_ranks` are those on this machine. If `awaited`, the checkpoint is known to exist.
    """
    late = False
    for _ in storage.looks(directory / listing.name_of(step)):
        folder = listing.folder_of(directory, step)
        if (shown := listing.is_checkpoint(folder, step)) or not awaited:
            break
        late = True
    if not shown:
        words = f"{folder} is not to be seen on this machine; {directory} has to be shared storage"
        return Finding(step, 0, words if awaited else f"{folder} is gone", unreadable=True), None
    digest, patient = 0, late or _is_new(folder)
    try:
        raw = storage.shown(folder / files.INDEX, storage.read, patient)
        digest, index = zlib.crc32(raw), files.decode_index(raw, step)
        saved = index.world_size
        contents = Contents(folder, index, _checked_by(node_ranks, ranks, saved))
        contents.patient = patient
        for saved_rank in _checked_by(range(rank, rank + 1), ranks, saved):
            contents.check(saved_rank)
    except StateError as error:
        return Finding(step, digest, refusal=f"{folder} {error}; upgrade regroup"), None
    except storage.MISSING as error:
        name = Path(error.filename).name if error.filename else "a file"
        return Finding(step, digest, f"{folder} is damaged ({name} is missing)"), None
    except OSError as error:
        words = f"{folder} cannot be read ({error.strerror or error})"
        return Finding(step, digest, words, unreadable=True), None
    except files.MALFORMED as error:
        return Finding(step, digest, f"{folder} is damaged ({error})"), None
    contents.patient = True  # Any other file is loaded only once some rank has seen it.
    snapshot = Snapshot(saved, contents, contents.read, holders=index.holders, known_step=step)
    return Finding(step, digest), snapshot


def _checked_by(some: range, ranks: int, saved: int) -> range:
    """The saved ranks whose files `some` check: those with about the same part of each tensor."""
    return range(-(-some.start * saved // ranks), -(-some.stop * saved // ranks))


def _is_new(folder: Path) -> bool:
    """Whether it was committed so lately that some of its files may be yet to show."""
    for path in (folder / files.INDEX, folder / files.VALUES, folder):
        with contextlib.suppress(OSError):
            return abs(time.time() - storage.retried(path.stat).st_mtime) < config.SHOW_FILES_S
    return False
