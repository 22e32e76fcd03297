"""The leader's rules between attempts: wait for nodes, settle the last attempt, start or finish."""

from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core import config
from regroup.core.job import admitting, assigning, finishing, health, intervening, restart_mode
from regroup.core.job.assigning import Assignments, world_size
from regroup.core.job.leader_state import Leader, Step, decided
from regroup.core.job.state import Waiting
from regroup.core.snapshot import replicas, resume
from regroup.core.snapshot.placement import Kept
from regroup.core.spec import Repeats
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.snapshots import Saves


def advance(leader: Leader, waiting: Waiting, now: float) -> Step:
    job, attempt, cluster = leader.job, leader.job.attempt, leader.spec.cluster
    if not attempt.all_in(leader.facts.cleared):
        return leader, []  # A new leader has yet to be told again.
    if settle := waiting.settle:
        facts = leader.facts
        if not (attempt.present.isdisjoint(facts.unsettled) and attempt.all_in(facts.settled)):
            return _await_settled(leader, settle, waiting.settle_since, now)
        if settle.replicate and attempt.replicated is None:
            return decided(leader, now, _replicated(leader, settle))
    if job.result or job.intervening or job.leaving:
        leader, decisions, goes_on = _wind_up(leader, waiting, now)
        if not goes_on:
            return leader, decisions
    if health.is_awaited(leader):
        return leader, []
    first = attempt.number < 0
    needed = cluster.max_nodes if first and cluster.static else cluster.min_nodes
    if job.usable_count < needed:
        return _await_nodes(leader, waiting.since, needed, now)
    start_at = waiting.since + waiting.delay_s if waiting.delay_s else 0.0
    if first and job.usable_count < cluster.max_nodes:
        start_at = job.joined_at + cluster.last_call_s
    if now < start_at:
        return leader.until(start_at), []
    leader, admissions = admitting.admit_all(leader, now)
    return (leader, admissions) if admissions else _start(leader, waiting, *_kept(leader), now)


def _kept(leader: Leader) -> tuple[dict[str, Kept], dict[str, Kept]]:
    """The snapshots that stay, and those that are given up. It reads every node's report."""
    job, attempt = leader.job, leader.job.attempt
    replicated = (attempt.replicated or {}).values()
    reports = leader.facts.cleared.values()
    kept = resume.newest(attempt.kept, reports, attempt.assignments, replicated)
    return intervening.rolled_back(job.intervening, kept)


def _wind_up(leader: Leader, waiting: Waiting, now: float) -> tuple[Leader, list[p.Decision], bool]:
    """The job's end, a request, or nodes that leave. Also whether an attempt may start now."""
    job, (kept, given_up) = leader.job, _kept(leader)
    # A last checkpoint must not follow those that are being set aside.
    moving = job.intervening and job.intervening.rolling_back and not job.intervening.rolled_back
    if job.result and not moving:
        if settle := _settle(leader, waiting, save=not given_up):
            return *decided(leader, now, settle), False
        salvaged = bool(waiting.settle and waiting.settle.salvage)
        return *decided(leader, now, *finishing.finish(leader, kept, salvaged, job.result)), False
    if job.intervening:
        leader, decisions = intervening.between_attempts(
            leader, job.intervening, waiting, kept, now
        )
        if decisions or intervening.is_pending(job.intervening):
            return leader, decisions, False
    if job.leaving:
        return *decided(leader, now, *_let_leave(leader, waiting, kept)), False
    return leader, [], True


def _start(
    leader: Leader,
    waiting: Waiting,
    kept: Mapping[str, Kept],
    given_up: Mapping[str, Kept],
    now: float,
) -> Step:
    job, last, cleared = leader.job, leader.job.attempt, leader.facts.cleared
    culprit = None if leader.pinned else assigning.repeat_culprit(job.culprits)
    shunned = job.slow | {culprit} if culprit else job.slow
    grow = not leader.pinned
    nodes = assigning.arrange(leader.spec.cluster, job.usable, last.assignments, shunned, grow)
    if nodes is None or nodes[0].name not in leader.store_ports:
        return leader, []
    diverged = job.last.divergence if job.last and job.last.attempt == last.number else None
    if diverged and diverged.state in kept:
        kept = {**kept, diverged.state: replace(kept[diverged.state], divergence=diverged)}
    chosen = {state: resume.choose(one, nodes, job.roster) for state, one in kept.items()}
    usable = {state: one for state, one in chosen.items() if one}
    stranded = {
        state: replace(one, assignments=(), earlier=None)
        for state, one in kept.items()
        if state not in usable
    }
    by_choice = len(last.present - job.unfit) == len(last.assignments) and not leader.pinned
    rigid = any(not resume.can_change_size(one.whole) for one in usable.values())
    if by_choice and rigid and world_size(nodes) != world_size(last.assignments):
        text = "the nodes stay as they are: the ranks' own state would not suit another number"
        return replace(leader, pinned=True), [p.Remark(text)]
    reload = job.intervening is not None and job.intervening.request.kind == "restart"
    parked = any(fact.parked_in is not None for fact in cleared.values())
    dismiss = (reload and parked) or not restart_mode.parked_can_resume(last, cleared, nodes)
    if dismiss and (settle := _settle(leader, waiting, save=False)):
        return decided(leader, now, settle)
    saved = {state: one for state, one in finishing.checkpoints(leader).items() if not one.error}
    usable, stranded = resume.handed_on(usable, saved), resume.handed_on(stranded, saved)
    remarks = [
        resume.going_back(kept[state], one, job.roster)
        for state, one in chosen.items()
        if state not in saved and not (one and one.whole.name == kept[state].whole.name)
    ]
    if culprit and culprit in job.roster and assigning.index_of(nodes, culprit) is None:
        why = f"the last {assigning.STRIKES} incidents were its ranks'"
        remarks.append(f"node {job.roster[culprit]} is swapped for a spare: {why}")
    if last.assignments and nodes != last.assignments:
        remarks.append(assigning.change(last.assignments, nodes))
    mode = restart_mode.of_plan(cleared, nodes, dismissed=waiting.settle is not None)
    port = leader.store_ports[nodes[0].name]
    told = (fact.saves for fact in cleared.values() if fact.saves.at is not None)
    saves = max(told, key=lambda one: (one.failed, one.step is not None, one.at), default=Saves())
    saves = saves.shifted(waiting.since - now)
    start = p.StartAttempt(
        last.number + 1, nodes, port, mode, usable, {**stranded, **given_up}, reload, saves
    )
    start = replace(start, repeats=_repeats(leader, nodes))
    return decided(leader, now, *map(p.Remark, remarks), start)


def _repeats(leader: Leader, nodes: Assignments) -> Repeats:
    """With no incident, no request and no other nodes, only regroup has wanted the next attempt."""
    job, last = leader.job, leader.job.attempt
    if (job.last and job.last.attempt == last.number) or job.intervening:
        return last.repeats
    if nodes != last.assignments:
        return last.repeats
    # A script that is told of no restart may begin anew, over the checkpoints that it has written.
    accounts = (fact.spent for fact in leader.facts.cleared.values() if fact.spent)
    if any(one.new_s > 0 or one.ended_s >= config.SET_UP_NOTICE_S for one in accounts):
        return replace(last.repeats, trained=last.repeats.trained + 1)
    return replace(last.repeats, starts=last.repeats.starts + 1)


def _let_leave(leader: Leader, waiting: Waiting, kept: Mapping[str, Kept]) -> list[p.Decision]:
    """Once the others have replicas of what these nodes hold, or else a checkpoint of it."""
    job, attempt = leader.job, leader.job.attempt
    staying = job.roster.keys() - job.leaving.keys()
    at_risk = {state: one for state, one in kept.items() if not resume.outlasts(one, staying)}
    wanted = {
        state: replace(
            one.whole,
            replica=replicas.free_replica_buffer(one.earlier.whole if one.earlier else None),
        )
        for state, one in at_risk.items()
        if one.whole.replica is None and one.assignments == attempt.assignments
    }
    if (
        wanted
        and attempt.replicated is None
        and 1 < len(attempt.assignments) == len(attempt.present)
    ):
        return [p.Settle(attempt.number, save=False, replicate=wanted)]
    outcome = job.intervening.rolled_back if job.intervening else None
    abandoned = outcome is not None and not outcome.error  # Its step would be written too.
    if settle := _settle(leader, waiting, save=bool(at_risk) and not abandoned):
        return [settle]
    saved = {state for state, one in finishing.checkpoints(leader).items() if not one.error}
    lost = (one for state, one in at_risk.items() if state not in saved and one.loop.left != "end")
    if job.draining and job.intervening and any(one.whole.name.step for one in lost):
        why = "its state has no replica on another node, and no checkpoint; give the loop a"
        return [
            i.Declined(
                job.intervening.request.id,
                f"{why} directory. The job restarts with this node",
                True,
            )
        ]
    return list(job.leaving.values())


def _replicated(leader: Leader, settle: p.Settle) -> p.Replicated:
    answers = [leader.facts.settled.get(node.name) for node in leader.job.attempt.assignments]
    done = [one.replicated or () if one else () for one in answers]
    wholes = settle.replicate.items()
    return p.Replicated({state: one for state, one in wholes if all(state in its for its in done)})


def _settle(leader: Leader, waiting: Waiting, save: bool) -> p.Settle | None:
    """None if that has been done."""
    attempt = leader.job.attempt
    done = waiting.settle is not None and waiting.settle.save >= save
    if done or not attempt.present:
        return None
    return p.Settle(attempt.number, save, last=leader.job.result is not None)


def _await_settled(leader: Leader, settle: p.Settle, since: float, now: float) -> Step:
    if now < since + config.SETTLE_S:
        return leader.until(since + config.SETTLE_S), []
    settled = dict.fromkeys(leader.job.attempt.present, p.answer_to(settle))
    text = (
        f"the last checkpoint is still not written after {now - since:.0f} s; going on without it"
    )
    return leader.knowing(settled=settled, unsettled=frozenset(), overdue=True), [p.Remark(text)]


def _await_nodes(leader: Leader, since: float, needed: int, now: float) -> Step:
    cluster, waited_s = leader.spec.cluster, now - since
    notice_s = min(max(config.FIRST_NOTICE_S, 2.5 * leader.noticed_s), cluster.join_timeout_s)
    at_once = leader.job.attempt.number >= 0 and not leader.noticed_s
    if now < since + notice_s and not at_once:
        return leader.until(since + notice_s), []
    leader, admissions = admitting.admit_all(leader, now)
    if admissions:
        return leader, admissions
    text = assigning.missing(cluster, leader.job.usable, needed)
    if now >= since + cluster.join_timeout_s:
        mend = "start the others, or allow longer with --rdzv-conf join_timeout=SECONDS"
        return decided(leader, now, p.GiveUp(f"after {waited_s:.0f} s, only {text}; {mend}"))
    remark = p.Remark(f"{text}; waiting {cluster.join_timeout_s - waited_s:.0f} s more")
    return replace(leader, noticed_s=max(waited_s, 1.0)), [remark]
