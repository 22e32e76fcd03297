"""The leader's rules for the end of a job: its last checkpoints, and then its outcome."""

from collections.abc import Mapping

from regroup.core.job.leader_state import Leader
from regroup.core.snapshot import resume, salvage, saving
from regroup.core.snapshot.placement import Kept
from regroup.core.wire import protocol as p
from regroup.core.wire.snapshots import Checkpoint

_UNKNOWN = (
    "the ranks have succeeded, but their nodes went before they said whether the last checkpoint"
    " is written, so this node exits with 1; their own output and status tell how the job ended"
)


def is_saved(leader: Leader) -> bool:
    """Once every node has cleared. A loop's end waits for the disk."""
    attempt = leader.job.attempt
    kept = resume.newest(attempt.kept, leader.facts.cleared.values(), attempt.assignments)
    return all(one.loop.left == "end" for one in kept.values() if one.whole.is_for_disk)


def checkpoints(leader: Leader) -> dict[str, Checkpoint]:
    """What the nodes have said of them, in answer to Settle. A success outweighs a failure."""
    told = (pair for fact in leader.facts.settled.values() for pair in fact.checkpoints.items())
    return dict(sorted(told, key=lambda pair: not pair[1].error))


def finish(
    leader: Leader, kept: Mapping[str, Kept], salvaged: bool, result: p.Finish
) -> list[p.Decision]:
    """Once the nodes have settled."""
    attempt, last, wanted = leader.job.attempt, checkpoints(leader), {}
    succeeded, overdue = result.outcome == "succeeded", leader.facts.overdue
    if succeeded and not (attempt.present or leader.facts.settled):  # Only spares are left.
        if not attempt.saved:
            return [p.Remark(_UNKNOWN), p.Finish("failed", 1)]
        if not leader.facts.cleared:  # Then `kept` is only what the attempt began with.
            return [result]
    why = "it took too long" if overdue else saving.GONE
    for state, one in kept.items():
        if one.whole.is_for_disk and state not in last:
            error = None if one.loop.left == "end" else why  # A loop's end waits for the disk.
            last[state] = Checkpoint(one.whole.name.step, saving.shown(one.whole.directory), error)
            held = salvage.best(one, attempt.present)
            if error and held and not (salvaged or overdue):
                wanted[state] = held
    if wanted:
        return [p.Settle(attempt.number, True, wanted, attempt.present)]
    if succeeded and any(checkpoint.error for checkpoint in last.values()):
        result = p.Finish("failed", 1)
    ordered = sorted(last.values(), key=lambda checkpoint: bool(checkpoint.error))
    return [p.Saved(tuple(ordered), quiet=succeeded), result] if last else [result]
