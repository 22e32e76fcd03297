"""The leader's rules for a restart on purpose: `regroup restart`, `regroup drain`, and a swap.

    Asked -> Intervene -> every CanPause -> PauseAt -> every Paused -> Intervened, EndAttempt
                                  a rollback then: Settle -> RollBack -> SetAside -> RolledBack

Until Intervened it can be Declined, and the job goes on as it was. So can a drain after that, if
the node's state cannot be handed on. If the attempt ends by itself
meanwhile, the request is carried out before the next.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core import config
from regroup.core.intervention import Intervention, Request
from regroup.core.job import assigning
from regroup.core.job.leader_state import Leader, Step, decided
from regroup.core.job.state import Intervening, Running, Waiting
from regroup.core.snapshot import resume
from regroup.core.snapshot.placement import Kept
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.snapshots import BackTo

_NOW = "With --now the steps since the last snapshot are done again"


def asked(leader: Leader, node: str, request: Request, now: float) -> Step:
    job = leader.job
    if request.id in job.requests:
        return leader, []
    if job.intervening:
        why = f"a {job.intervening.request.kind} is under way; ask again when that is over"
        return decided(leader, now, i.Declined(request.id, why))
    if why := _objection(leader, node, request):
        return decided(leader, now, i.Declined(request.id, why))
    if request.kind != "drain" or node in job.attempt.present:
        return decided(leader, now, i.Intervene(node, request))
    leader, decisions = decided(leader, now, i.Intervene(node, replace(request, wait_s=None)))
    leader, done = decided(leader, now, replace(_intervened(leader, None), spare=True))
    leader, drop = decided(leader, now, leader.job.leaving[node])
    return leader, decisions + done + drop


def heard(leader: Leader, node: str, fact: i.CanPause | i.Paused) -> Leader:
    one, facts = leader.job.intervening, leader.facts
    if one is None or fact.id != one.request.id:
        return leader
    if isinstance(fact, i.CanPause):
        return leader.knowing(can_pause={**facts.can_pause, node: fact.at})
    unkept = facts.unkept or bool(fact.unkept)
    return leader.knowing(paused={**facts.paused, node: fact}, unkept=unkept)


def swap(leader: Leader, rank: int, now: float) -> Step:
    """For a straggler. Once: if it is as slow on the next node, the machine was not the cause."""
    job = leader.job
    if not leader.spec.swap_stragglers or job.intervening or rank in leader.swapped:
        return leader, []
    node = next(node.name for node in job.attempt.assignments if rank in node.ranks)
    request = Request(f"swap-{job.attempt.number}-{rank}", "swap", config.STEP_END_S)
    if _objection(leader, node, request):
        return leader, []
    return decided(
        replace(leader, swapped=leader.swapped | {rank}), now, i.Intervene(node, request)
    )


def while_running(leader: Leader, one: Intervening, now: float) -> Step:
    attempt, facts, request = leader.job.attempt, leader.facts, one.request
    if why := _objection(leader, one.node, request):
        return _decline(leader, one, why, now)
    if request.wait_s is None and request.kind == "restart":
        return _end_attempt(leader, None, now)
    can, paused = facts.can_pause, facts.paused
    if not one.chosen and attempt.all_in(can):
        return decided(leader, now, i.PauseAt(request.id, max(can.values())))
    # Where a step cannot be kept, the ranks may not count alike, and others may wait for these.
    if attempt.all_in(paused) or facts.unkept:
        step = max((fact.step for fact in paused.values() if fact.step is not None), default=None)
        if why := _would_lose(leader, one, step, paused):
            return _decline(leader, one, why, now)
        return _end_attempt(leader, step, now)
    if request.wait_s is None:
        return leader, []
    if now < one.since + request.wait_s:
        return leader.until(one.since + request.wait_s), []
    why = f"the ranks have not come to a step's end in {request.wait_s:g} s"
    mend = "" if request.kind == "swap" else f"; allow longer with --wait SECONDS. {_NOW}"
    return _decline(leader, one, why + mend, now)


def between_attempts(
    leader: Leader, one: Intervening, waiting: Waiting, kept: Mapping[str, Kept], now: float
) -> Step:
    """No decision: it is done with, unless `is_pending`."""
    attempt, request = leader.job.attempt, one.request
    if not one.done:
        resizable = all(resume.can_change_size(state.whole) for state in kept.values())
        if why := _objection(leader, one.node, request) or _misfit(leader, one, resizable):
            return _decline(leader, one, why, now)
        return decided(replace(leader, streak=0), now, _intervened(leader, None))
    if not is_pending(one):
        return leader, []
    if not one.rolling_back:  # A write that is under way has to be over first.
        if attempt.present and not (waiting.settle and waiting.settle.rollback):
            return decided(leader, now, p.Settle(attempt.number, False, rollback=True))
        return decided(leader, now, i.RollBack(request.id))
    outcome = leader.facts.set_aside
    if outcome is None or outcome.id != request.id:
        here = one.node in leader.job.roster
        until = one.since + (config.DISK_AFTER_STOP_S if leader.job.result else config.DISK_S)
        if here and now < until:
            return leader.until(until), []
        why = "the directory does not answer" if here else "the node that asked has gone"
        outcome = i.SetAside(attempt.number, request.id, error=f"{why}; look at what it holds")
    return decided(leader, now, i.RolledBack(outcome))


def is_pending(one: Intervening) -> bool:
    return one.request.from_step is not None and one.rolled_back is None


def rolled_back(
    one: Intervening | None, kept: Mapping[str, Kept]
) -> tuple[dict[str, Kept], dict[str, Kept]]:
    """The snapshots that stay, and those that are given up until their loops have newer ones."""
    left = dict(kept)
    if one and one.rolled_back and not one.rolled_back.error and one.request.state in kept:
        request, step = one.request, one.request.from_step or 0
        old = kept[request.state]
        # Loops that share a directory are one run.
        left = {
            state: other
            for state, other in kept.items()
            if other.whole.directory != old.whole.directory or other.whole.name.step <= step
        }
        whole, loop = replace(old.whole, replica=None), replace(old.loop, rolled_back=True)
        back_to = BackTo(step, request.directory, one.rolled_back.attempt)
        left[request.state] = Kept(whole, (), loop, back_to=back_to)
    given_up = {state: other for state, other in left.items() if other.back_to}
    return {state: other for state, other in left.items() if state not in given_up}, given_up


def _objection(leader: Leader, node: str, request: Request) -> str:
    job, cluster = leader.job, leader.spec.cluster
    finishing = leader.facts.cleared or leader.facts.returned
    if job.result or (isinstance(job.phase, Running) and finishing and not job.leaving):
        return "the job is ending"
    if request.kind == "restart":
        return "" if job.attempt.number >= 0 else "the job has not started its ranks yet"
    if node not in job.roster or node in job.leaving:
        return "the node is leaving already"
    if request.kind == "swap":
        usable = job.usable
        spares = (usable[name] for name in usable.keys() - job.attempt.present - job.slow)
        return "" if any(s.nproc == job.roster[node].nproc for s in spares) else "there is no spare"
    stop = "to stop the job with its checkpoint written, send its launchers SIGTERM"
    if len(job.roster) == 1:
        return f"this is the job's only node; {stop}"
    if job.roster[node].hosts_backend:
        return f"this node hosts the job's store, which only etcd can do without; {stop}"
    if node in job.attempt.present and job.usable_count <= cluster.min_nodes:
        mend = stop if cluster.static else "start a spare first"
        return f"--nnodes needs {cluster.min_nodes}, and there is no spare; {mend}"
    return ""


def _would_lose(
    leader: Leader, one: Intervening, step: int | None, paused: Mapping[str, i.Paused]
) -> str:
    kind = one.request.kind
    if kind == "swap" and step is None:
        return "it is in no loop of a regroup.State, so its work would be lost"
    unkept = next((fact.unkept for fact in paused.values() if fact.unkept), "")
    if unkept:
        return f"step {step} cannot be kept: {unkept}" + f". {_NOW}" * (kind != "swap")
    return _misfit(leader, one, all(fact.resizable for fact in paused.values()))


def _misfit(leader: Leader, one: Intervening, resizable: bool) -> str:
    job = leader.job
    if one.request.kind != "drain" or resizable:
        return ""
    others = {name: member for name, member in job.usable.items() if name != one.node}
    after = assigning.arrange(leader.spec.cluster, others, job.attempt.assignments, (), False)
    if assigning.world_size(after or ()) == assigning.world_size(job.attempt.assignments):
        return ""
    return "the ranks' own state would not suit another number of them; start a spare first"


def _decline(leader: Leader, one: Intervening, why: str, now: float) -> Step:
    said = [p.Remark(f"the straggler's node is not swapped out: {why}")]
    return decided(
        leader, now, i.Declined(one.request.id, why), *said * (one.request.kind == "swap")
    )


def _end_attempt(leader: Leader, step: int | None, now: float) -> Step:
    end = p.EndAttempt(leader.job.attempt.number, None)
    return decided(replace(leader, streak=0), now, _intervened(leader, step), end)


def _intervened(leader: Leader, step: int | None) -> i.Intervened:
    job, one = leader.job, leader.job.intervening
    assert one is not None
    intervention = Intervention(
        attempt=max(job.attempt.number, 0),
        kind=one.request.kind,
        host=None if one.request.kind == "restart" else job.roster[one.node].host,
        step=step,
        from_step=one.request.from_step,
    )
    return i.Intervened(intervention, one.request.id)
