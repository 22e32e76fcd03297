"""When a State's whole snapshot goes to disk. This is the coordinator's part in that.

A write that fails is tried again, with whatever snapshot is whole by then. One that fails every
time is given up and said so, and stays unsaved: the next occasion begins anew.
"""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core.actions import Say
from regroup.core.text import one_line
from regroup.core.wire import snapshots as w
from regroup.core.wire.record import Record

GONE = "a node that holds a part of it is out of reach"


class Writing(Record, frozen=True):
    write: w.Write
    since: float
    copying: int  # Nodes that have yet to let go of its buffers, and to write it.
    unwritten: int
    error: str = ""


class Disk(Record, frozen=True):
    wanted: bool = False  # The whole snapshot should be written as soon as the writers are free,
    retry_at: float = 0.0  # and not before this.
    failures: int = 0  # In a row,
    failed: int = 0  # and in all.
    error: str = ""  # Why the last write was given up.
    cut: bool = False  # A write has to wait for the next attempt.
    announce: bool = False
    writing: Writing | None = None
    writes: int = 0
    saved: tuple[int, int] | None = None  # The last position that was written.
    save_at: float = 0.0  # When a timed checkpoint is next due.

    @property
    def is_busy(self) -> bool:
        return self.wanted or self.writing is not None

    @property
    def deadline(self) -> float:
        return self.retry_at if self.wanted and not self.writing else math.inf


Step = tuple[Disk, list[w.Write | w.Commit | Say]]


def unwritten(step: int, why: str) -> str:
    return f"cannot write the checkpoint of step {step}: {why}; any older checkpoints are kept"


def not_shared(directory: str) -> str:
    return f"other nodes' files are not in {directory}, which has to be shared storage"


def shown(directory: bytes) -> str:
    return one_line(directory.decode(errors="replace"))


def outcome(checkpoint: w.Checkpoint) -> str:
    if checkpoint.error:
        which = f"the last checkpoint, of step {checkpoint.step}"
        return f"{which}, was not written to {checkpoint.directory}: {checkpoint.error}"
    return f"the checkpoint of step {checkpoint.step} is written, in {checkpoint.directory}"


def want(disk: Disk) -> Disk:
    return replace(disk, wanted=True, error="")


def write(disk: Disk, whole: w.Whole | None, nodes: int, now: float) -> Step:
    if disk.writing or not disk.wanted or now < disk.retry_at:
        return disk, []
    if whole and whole.directory and whole.name.position != disk.saved:
        if whole.foreign:  # The ranks take it again as soon as they have restored it.
            return replace(disk, wanted=False, cut=True), []
        order = w.Write(disk.writes + 1, whole)
        disk = replace(disk, writing=Writing(order, now, nodes, nodes), writes=order.serial)
        return replace(disk, wanted=False, cut=False, save_at=math.inf), [order]
    text = "no checkpoint is written: no step has been kept yet"
    if whole and not whole.directory:
        text = "no checkpoint is written: the loop has no directory"
    elif whole and whole.name.step:
        text = outcome(w.Checkpoint(whole.name.step, shown(whole.directory)))
    said = Say(text, once=True)
    return replace(disk, wanted=False, announce=False), [said] if disk.announce else []


def hear(disk: Disk, news: w.WriterNews, ranks: int, ran_s: float, now: float) -> Step:
    writing = disk.writing
    if writing is None:
        return disk, []
    match news:
        case w.WriterLost():
            return _ended(disk, writing, news.why, not news.stuck, ran_s, now)
        case _ if news.serial != writing.write.serial:
            return disk, []
        case w.Copied():
            return replace(disk, writing=replace(writing, copying=writing.copying - 1)), []
        case w.Written():
            error = writing.error or news.error
            writing = replace(writing, unwritten=writing.unwritten - 1, error=error)
            commit = w.Commit(writing.write, ranks, error)
            return replace(disk, writing=writing), [] if writing.unwritten else [commit]
    return _ended(disk, writing, news.error, True, ran_s, now)


def _ended(disk: Disk, writing: Writing, error: str, again: bool, ran_s: float, now: float) -> Step:
    # Often at first, for short jobs; never so often that the disk is kept busy.
    pause_s = min(max(ran_s / 4, 1.0), config.MAX_BETWEEN_SAVES_S)
    save_at = now + max(pause_s, (now - writing.since) / config.DISK_SHARE)
    name, failures = writing.write.whole.name, disk.failures
    disk = replace(
        disk, writing=None, save_at=save_at, failures=0, failed=disk.failed + bool(error)
    )
    if not error:
        written = Say(
            outcome(w.Checkpoint(name.step, shown(writing.write.whole.directory))), once=True
        )
        speaks = failures or (disk.announce and not disk.wanted)
        disk = replace(disk, saved=name.position, announce=disk.announce and disk.wanted)
        return disk, [written] if speaks else []
    if again and failures < len(config.WRITE_AGAIN_S):
        retry_at = now + config.WRITE_AGAIN_S[failures]
        said = Say(f"writing the checkpoint of step {name.step} failed: {error}; trying again")
        disk = replace(disk, wanted=True, failures=failures + 1, retry_at=retry_at)
        return disk, [] if failures else [said]
    disk = replace(disk, wanted=False, announce=False, error=error)
    return disk, [Say(unwritten(name.step, error))]
