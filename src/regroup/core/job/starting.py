"""The job's rules between attempts: wait for nodes, settle the last attempt, start or finish."""

from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.incident import highest
from regroup.core.job import assigning
from regroup.core.job.assigning import Assignments
from regroup.core.job.state import Job, Step, decided
from regroup.core.snapshot.placement import Kept, is_usable
from regroup.core.wire import protocol as p


def advance(job: Job, now: float) -> Step:
    if not job.all_in(job.cleared):
        return job, []  # A new leader has yet to be told again.
    if job.settle and not job.all_in(job.settled) and now < job.settle_at + config.SETTLE_S:
        return _until(job, job.settle_at + config.SETTLE_S)
    if job.result:
        return decided(job, now, _settle(job, save=True) or job.result)
    kept = _kept(job)
    if job.leaving:
        taken = any(k.whole.bound or len(k.assignments) == 1 for k in kept.values())
        leaves = [p.Dropped(job.roster[name], signum) for name, signum in job.leaving.items()]
        settle = _settle(job, save=taken)
        return decided(job, now, *([settle] if settle else leaves))
    cluster, first = job.spec.cluster, job.attempt < 0
    needed = cluster.max_nodes if first and cluster.static else cluster.min_nodes
    if len(job.roster) < needed:
        return _await_nodes(job, needed, now)
    last_call_at = job.joined_at + cluster.last_call_s
    if first and len(job.roster) < cluster.max_nodes and now < last_call_at:
        return _until(job, last_call_at)
    return _until(job, job.restart_at) if now < job.restart_at else _start(job, kept, now)


def _start(job: Job, kept: Mapping[str, Kept], now: float) -> Step:
    culprit = None if job.pinned else assigning.repeat_culprit(job.culprits)
    shunned = [culprit] if culprit else []
    assignments = assigning.arrange(
        job.spec.cluster, job.roster, job.assignments, shunned, not job.pinned
    )
    if assignments is None or assignments[0].name not in job.store_ports:
        return job, []
    stranded = [k for k in kept.values() if not is_usable(k, assignments)]
    by_choice = len(job.assigned) == len(job.assignments)
    if by_choice and not job.pinned and not all(k.whole.lasting for k in stranded):
        text = "the nodes stay as they are: sharded state can only move through a `directory`"
        return replace(job, pinned=True), [p.Remark(text)]
    save = by_choice and bool(stranded)
    if (save or not _parked_can_resume(job, assignments)) and (settle := _settle(job, save)):
        return decided(job, now, settle)
    saved = job.settle is not None and job.settle.save
    remarks = [p.Remark(_going_back(k)) for k in stranded if not (saved and k.whole.lasting)]
    if culprit and culprit in job.roster and assigning.index_of(assignments, culprit) is None:
        why = f"the last {assigning.STRIKES} incidents were its ranks'"
        remarks.append(p.Remark(f"node {job.roster[culprit]} is swapped for a spare: {why}"))
    if job.assignments and assignments != job.assignments:
        remarks.append(p.Remark(assigning.change(job.assignments, assignments)))
    mode = highest(
        job.cleared[s.name].mode if s.name in job.cleared else "warm" for s in assignments
    )
    start = p.StartAttempt(
        job.attempt + 1,
        assignments,
        job.store_ports[assignments[0].name],
        highest([mode, "warm"]) if job.settle else mode,
        {name: k for name, k in kept.items() if k not in stranded},
    )
    return decided(job, now, *remarks, start)


def _settle(job: Job, save: bool) -> p.Settle | None:
    """None if that has been done."""
    done = job.settle is not None and job.settle.save >= save
    return None if done or not job.assigned else p.Settle(job.attempt, save)


def _kept(job: Job) -> dict[str, Kept]:
    wholes = [pair for cleared in job.cleared.values() for pair in cleared.wholes.items()]
    wholes.sort(key=lambda pair: pair[1].age)
    return {**job.kept, **{name: Kept(whole, job.assignments) for name, whole in wholes}}


def _parked_can_resume(job: Job, assignments: Assignments) -> bool:
    """A process may have read its rank at any time, and a new one begins at the script's top."""
    calls = {name: job.cleared[name].parked_in for name in job.assigned}
    if set(calls.values()) <= {None}:
        return True
    same_shape = [assignment.ranks for assignment in assignments] == [
        assignment.ranks for assignment in job.assignments
    ]
    moved = (old.name for old, new in zip(job.assignments, assignments, strict=False) if old != new)
    if not same_shape or any(calls.get(name) is not None for name in moved):
        return False
    return set(calls.values()) <= {None, 0} or (
        assignments == job.assignments and len({*calls.values()}) == 1
    )


def _await_nodes(job: Job, needed: int, now: float) -> Step:
    cluster, waited_s = job.spec.cluster, now - job.since
    notice_s = min(max(config.FIRST_NOTICE_S, 2.5 * job.noticed_s), cluster.join_timeout_s)
    at_once = job.attempt >= 0 and not job.noticed_s
    if now < job.since + notice_s and not at_once:
        return _until(job, job.since + notice_s)
    text = assigning.missing(cluster, job.roster, needed)
    if now >= job.since + cluster.join_timeout_s:
        mend = "start the others, or allow longer with --rdzv-conf join_timeout=SECONDS"
        return decided(job, now, p.GiveUp(f"after {waited_s:.0f} s, only {text}; {mend}"))
    remark = p.Remark(f"{text}; waiting {cluster.join_timeout_s - waited_s:.0f} s more")
    return replace(job, noticed_s=max(waited_s, 1.0)), [remark]


def _going_back(kept: Kept) -> str:
    back = "the newest checkpoint in its directory" if kept.whole.lasting else "the start"
    return f"a part of step {kept.whole.step}'s state went with a node; going back to {back}"


def _until(job: Job, moment: float) -> Step:
    return replace(job, wake_at=min(job.wake_at, moment)), []
