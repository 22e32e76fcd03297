"""The last checkpoint of a job that has lost nodes, from the memory of those that are left.

Each node writes its own shares, and the replicas that it holds of lost ones. The first of them
writes what DDP replicates. That takes longest, and so it is also the one to commit. If the newest
snapshot has no replicas yet, they write the newest that has.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from regroup.core.actions import KillWriter, Output, Say
from regroup.core.job.assigning import world_size
from regroup.core.snapshot import placement, resume, saving, writing
from regroup.core.snapshot.placement import Kept
from regroup.core.snapshot.state import Salvaging, Snapshots, Step, learn, report
from regroup.core.wire import protocol as p
from regroup.core.wire import snapshots as w
from regroup.core.wire.peers import Tell

_ABANDONED = (
    "no last checkpoint is written, since a rollback was under way; before the job starts again,"
    " look at whether its directory still has later steps"
)


def orphan(snapshots: Snapshots, now: float) -> Step:
    """The job can no longer ask for it."""
    if snapshots.unasked:  # The other nodes' parts are not written a second time.
        return replace(snapshots, orphaned=True), []
    held, present = without_store(snapshots)
    snapshots = replace(snapshots, orphaned=True, unasked=True, cleared=True, coordinators={})
    if snapshots.abandoned:
        return snapshots, [Say(_ABANDONED)]
    return begin(snapshots, held, present, now)


def catch_up(snapshots: Snapshots, state: str, tell: Tell, now: float) -> Step:
    """An orphan's last vote may have made a newer snapshot whole, which the others then write."""
    snapshots, outputs = learn(snapshots, tell.grant.whole, tell.safe, now)
    held, present = without_store(snapshots)
    if state not in held or held[state].whole.name == snapshots.salvaging[state].write.whole.name:
        return snapshots, outputs
    snapshots, writes = begin(snapshots, {state: held[state]}, present, now)
    return snapshots, outputs + writes


def without_store(snapshots: Snapshots) -> tuple[dict[str, Kept], set[str]]:
    """What to write when the job's store has gone, and who does.

    There is no log to agree by. Each node takes it that only the store's host is lost, and that the
    others know of the same snapshot. If not, the shares do not add up, and nothing is committed.
    """
    present = {node.name for node in snapshots.nodes if not node.member.hosts_backend}
    present = present or {snapshots.own.name}
    before = {state: held.kept for state, held in snapshots.states.items() if held.kept}
    ours = report(snapshots, p.Cleared(snapshots.place.attempt, ()))
    found = {
        state: best(one, present) or one
        for state, one in resume.newest(before, [ours], snapshots.nodes).items()
        if one.whole.is_for_disk and one.loop.left != "end"
    }
    return found, present


def best(kept: Kept, present: Collection[str]) -> Kept | None:
    """The newest that these nodes can write."""
    held = (one for one in resume.choices(kept) if placement.is_held(one, present))
    return next((one for one in held if one.whole.is_for_disk), None)


def begin(
    snapshots: Snapshots, wanted: Mapping[str, Kept], present: Collection[str], now: float
) -> Step:
    outputs: list[Output] = []
    for state, kept in wanted.items():
        if not placement.is_held(kept, present):
            lost = w.Checkpoint(
                kept.whole.name.step, saving.shown(kept.whole.directory), saving.GONE
            )
            snapshots = replace(snapshots, salvaged={**snapshots.salvaged, state: lost})
        elif shares := placement.to_salvage(kept, present, snapshots.own.name):
            write, how = w.Write(0, kept.whole, salvage=True), shares[0][2]
            job = Salvaging(write, world_size(kept.assignments), commits=bool(how and how.rows))
            writers = {name: one for name, one in snapshots.writers.items() if name != state}
            snapshots = replace(
                snapshots, salvaging={**snapshots.salvaging, state: job}, writers=writers
            )
            snapshots, more = writing.order(snapshots, write, now, shares)
            outputs += [KillWriter(state), *more]  # It may be at a write that was cut short.
    return snapshots, outputs


def hear(snapshots: Snapshots, state: str, news: w.WriterNews, now: float) -> Step:
    job = snapshots.salvaging[state]
    match news:
        case w.Copied():
            return snapshots, []
        case w.Written() if job.commits:
            commit = w.Commit(job.write, job.ranks, news.error)
            return writing.order(snapshots, job.write, now, commit=commit)
    error = news.why if isinstance(news, w.WriterLost) else news.error
    step, directory = job.write.whole.name.step, saving.shown(job.write.whole.directory)
    result = {state: w.Checkpoint(step, directory, error or None)} if job.commits else {}
    others = {name: one for name, one in snapshots.salvaging.items() if name != state}
    return replace(snapshots, salvaging=others, salvaged={**snapshots.salvaged, **result}), []
