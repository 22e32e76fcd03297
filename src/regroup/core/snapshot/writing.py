"""A node's waits for the disk: for a directory's lock, and for its writers, one for each State.

A file server may never answer. A writer says when it gets on; one that has been silent for too
long is killed, and its checkpoint given up. The older checkpoints stay, and training goes on.
"""

import math

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core import config
from regroup.core.snapshot import generations, saving
from regroup.core.snapshot.placement import ToWrite
from regroup.core.snapshot.state import Locking, Snapshots, Step, Writer
from regroup.core.wire import messages as m
from regroup.core.wire import snapshots as w
from regroup.core.wire.snapshots import BufferId


def lock(snapshots: Snapshots, state: str, rank: int, opened: w.Open, now: float) -> Step:
    """The rank's Open goes on once its directory is this job's."""
    asked = any(one.message.directory == opened.directory for one in snapshots.locking)
    locking = (*snapshots.locking, Locking(state, rank, opened, now))
    ask = a.LockDirectory(opened.directory, snapshots.place.generation)
    return replace(snapshots, locking=locking), [] if asked else [ask]


def locked(
    snapshots: Snapshots, directory: bytes, refusal: str
) -> tuple[Snapshots, list[a.Output], list[Locking]]:
    """The last are the Opens that can go on."""
    waited = [one for one in snapshots.locking if one.message.directory == directory]
    others = tuple(one for one in snapshots.locking if one.message.directory != directory)
    snapshots = replace(snapshots, locking=others)
    if refusal:
        refusals: list[a.Output] = [
            a.TellProbes(snapshots.workers[one.rank], m.Granted(one.state, refusal=refusal))
            for one in waited
        ]
        return snapshots, refusals, []
    return snapshots, [], waited


def own_shares(snapshots: Snapshots, whole: w.Whole) -> tuple[ToWrite, ...]:
    own = enumerate(snapshots.own.ranks)
    return tuple((r, BufferId(whole.name.state, "own", i, whole.buffer), None) for i, r in own)


def order(
    snapshots: Snapshots,
    write: w.Write,
    now: float,
    shares: tuple[ToWrite, ...] = (),
    commit: w.Commit | None = None,
) -> Step:
    state = write.whole.name.state
    # Shared storage may be mounted elsewhere on each node.
    directory = snapshots.directories.get(state, write.whole.directory)
    write = replace(write, whole=replace(write.whole, directory=directory))
    writer = snapshots.writers.get(state, Writer(write, 0, now))
    snapshots = _with(snapshots, state, replace(writer, write=write, orders=writer.orders + 1))
    commit = commit and replace(commit, write=write)
    generation = generations.of_write(snapshots.place, write.salvage, snapshots.orphaned)
    return snapshots, [a.TellWriter(write, snapshots.place, shares, commit, generation)]


def hear(snapshots: Snapshots, state: str, news: m.FromWriter | w.WriterLost, now: float) -> Step:
    if (writer := snapshots.writers.get(state)) is None:
        return snapshots, []
    orders = writer.orders - isinstance(news, w.Written | w.Committed)
    at_work = orders and not isinstance(news, w.WriterLost)
    snapshots = _with(snapshots, state, Writer(writer.write, orders, now) if at_work else None)
    if isinstance(news, m.Working):
        return snapshots, []
    if state in snapshots.salvaging:
        return snapshots, [snapshots.send(snapshots.place.node_rank, state, news)]
    return snapshots, [snapshots.send_up(state, news)]


def deadline(snapshots: Snapshots) -> float:
    if not (snapshots.locking or snapshots.writers):
        return math.inf
    moments = [_due_at(snapshots, one.since, one.noticed) for one in snapshots.locking]
    moments += [_due_at(snapshots, one.heard_at, one.noticed) for one in snapshots.writers.values()]
    return min(moments)


def check(snapshots: Snapshots, now: float) -> Step:
    outputs: list[a.Output] = []
    for state, writer in snapshots.writers.items():
        if now < _due_at(snapshots, writer.heard_at, writer.noticed):
            continue
        silent = _silence(writer.write.whole.directory, now - writer.heard_at)
        if now >= writer.heard_at + _patience_s(snapshots):
            snapshots, lost = hear(snapshots, state, w.WriterLost(silent), now)
            outputs += [a.KillWriter(state), *lost]
        else:
            step = writer.write.whole.name.step
            outputs.append(a.Say(f"waiting for the checkpoint of step {step}: {silent}"))
            snapshots = _with(snapshots, state, replace(writer, noticed=True))
    due = (one for one in snapshots.locking if now >= _due_at(snapshots, one.since, one.noticed))
    for directory, since in {one.message.directory: one.since for one in due}.items():
        silent = _silence(directory, now - since)
        if now >= since + _patience_s(snapshots):
            snapshots, refusals, _ = locked(
                snapshots, directory, f"{silent}; check its file server"
            )
            outputs += refusals
        else:
            outputs.append(a.Say(f"waiting to lock the checkpoints' directory: {silent}"))
            locking = tuple(
                replace(one, noticed=True) if one.message.directory == directory else one
                for one in snapshots.locking
            )
            snapshots = replace(snapshots, locking=locking)
    return snapshots, outputs


def _patience_s(snapshots: Snapshots) -> float:
    return max(snapshots.grace_s, config.DISK_AFTER_STOP_S) if snapshots.stopping else config.DISK_S


def _due_at(snapshots: Snapshots, since: float, noticed: bool) -> float:
    return since + min(_patience_s(snapshots), math.inf if noticed else config.DISK_NOTICE_S)


def _silence(directory: bytes, for_s: float) -> str:
    return f"{saving.shown(directory)} has not answered for {for_s:.0f} s"


def _with(snapshots: Snapshots, state: str, writer: Writer | None) -> Snapshots:
    others = {name: other for name, other in snapshots.writers.items() if name != state}
    return replace(snapshots, writers={**others, state: writer} if writer else others)
