"""The job's state machine: the verdict, the attempt number, the budget and the membership.

    WAITING --enough nodes, back-off over--> RUNNING --Trouble--> JUDGING
     |  ^                                     |    |                 | every node's Account
     |  +------------- all Cleared -----------+    | a hang, a stop, v
     v  +------------- all Cleared ------------    +-- a node ---> ENDING
    OVER                                               lost or come

The leader runs it. A fact is first noted; then the rules of the phase are asked until none has
anything to decide. So a new leader needs only the facts that still stand, in any order of nodes.
"""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis import stragglers
from regroup.core.diagnosis.incident import Incident, highest
from regroup.core.job import assigning, hang_detector, restart_policy, starting
from regroup.core.job.state import Job, Phase, Step, decided, ranks_of
from regroup.core.wire import protocol as p


def decide(job: Job, node: str, fact: p.Fact, now: float) -> Step:
    """Take one fact from one node."""
    if job.phase is Phase.OVER or node in job.gone:
        return job, []
    return _then_tick(_note(job, node, fact, now), now)


def expire(job: Job, nodes: Iterable[str], now: float) -> Step:
    """These nodes have been silent for the node timeout."""
    drops = [_drop(job, name) for name in nodes if name in job.roster]
    return _then_tick(decided(job, now, *drops), now) if job.phase is not Phase.OVER else (job, [])


def tick(job: Job, now: float) -> Step:
    decisions: list[p.Decision] = []
    while job.phase is not Phase.OVER:
        job, more = _admit(replace(job, wake_at=math.inf), now)
        if not more:
            job, more = _RULES[job.phase](job, now)
        if not more:
            return job, decisions
        decisions += more
    return replace(job, wake_at=math.inf), decisions


def _then_tick(step: Step, now: float) -> Step:
    job, more = tick(step[0], now)
    return job, step[1] + more


def _note(job: Job, node: str, fact: p.Fact, now: float) -> Step:
    if isinstance(fact, p.Ready):
        job = replace(job, store_ports={**job.store_ports, node: fact.store_port})
        if node in job.roster or node in job.knocking:
            return job, []
        return replace(job, knocking={**job.knocking, node: (fact.member, now)}), []
    if node not in job.roster:
        return job, []
    if isinstance(fact, p.StopAsked):
        return _stop(job, node, fact.signum, now)
    if isinstance(fact, p.Broken):
        needed = len(job.roster) == 1 or job.roster[node].hosts_backend
        return decided(job, now, p.Finish("failed", fact.status) if needed else _drop(job, node))
    if fact.attempt != job.attempt or node not in job.assigned:
        return job, []  # Late news of an attempt that is over.
    match job.phase, fact:
        case Phase.RUNNING, p.Training():
            return replace(job, training={**job.training, node: fact}), []
        case Phase.RUNNING, p.Stalled():
            return replace(job, watch=hang_detector.stalled(job.watch, node, fact, now)), []
        case Phase.RUNNING, p.Survey():
            surveys = {**job.watch.surveys, node: fact}
            return replace(job, watch=replace(job.watch, surveys=surveys)), []
        case Phase.RUNNING, p.Returned():
            return replace(job, returned=job.returned | {node}), []
        case Phase.RUNNING, p.Paces():
            return _paced(replace(job, paces=stragglers.add(job.paces, fact.ranks)), now)
        case Phase.RUNNING, p.Trouble() if job.leaving:
            return decided(job, now, p.EndAttempt(job.attempt, None))
        case Phase.RUNNING, p.Trouble(incident=Incident() as incident):
            return restart_policy.judge(job, incident, now)
        case Phase.RUNNING, p.Trouble():
            linger = job.restarts >= job.spec.max_restarts
            order = p.Testify(job.attempt, linger, fact.explained, fact.failed_after)
            return decided(job, now, order)
        case Phase.RUNNING | Phase.JUDGING, p.Unfaithful():
            return decided(job, now, p.EndAttempt(job.attempt, None))
        case Phase.JUDGING, p.Account():
            return replace(job, accounts={**job.accounts, node: fact}), []
        case _, p.Cleared():
            return replace(job, cleared={**job.cleared, node: fact}), []
        case _, p.Settled() if job.settle and job.settle.save == fact.save:
            return replace(job, settled=job.settled | {node}), []
    return job, []


def _admit(job: Job, now: float) -> Step:
    for name, (member, since) in job.knocking.items():
        reason = assigning.objection(member, job.spec.terms, job.roster, job.attempt >= 0)
        if not reason and (rival := assigning.rival(member, job.roster)):
            refuse_at = since + config.RIVAL * job.spec.cluster.node_timeout_s
            if now < refuse_at:
                job = replace(job, wake_at=min(job.wake_at, refuse_at))
                continue
            reason = f"node {rival} has --node-rank {rival.node_rank} too; give each node its own"
        job = replace(job, knocking={k: knock for k, knock in job.knocking.items() if k != name})
        return decided(job, now, p.Refused(name, reason) if reason else p.Admitted(member))
    return job, []


def _stop(job: Job, node: str, signum: int, now: float) -> Step:
    """The node leaves alone if the job can go on without it."""
    if job.result or node in job.leaving:
        return job, []
    cluster, member = job.spec.cluster, job.roster[node]
    staying = len(job.roster) - len(job.leaving) - 1
    elastic = cluster.min_nodes < cluster.max_nodes
    if member.hosts_backend and staying:
        remark = p.Remark(f"node {member} was told to stop, and it hosts the job's store")
        return decided(job, now, remark, p.Stop(signum))
    if staying < (1 if elastic or node not in job.assigned else cluster.min_nodes):
        return decided(job, now, p.Stop(signum))
    if node not in job.assigned or (job.phase is Phase.RUNNING and node in job.cleared):
        return decided(job, now, _drop(job, node, signum))
    return decided(job, now, p.Stop(signum, node))


def _drop(job: Job, node: str, signum: int | None = None) -> p.Dropped:
    return p.Dropped(job.roster[node], signum, done=node in job.cleared)


def _paced(job: Job, now: float) -> Step:
    if len(job.paces) < assigning.world_size(job.assignments):
        return job, []
    straggler = stragglers.find(job.paces, job.attempt)
    if straggler is None or straggler.rank in job.stragglers:
        return job, []
    return decided(job, now, p.Straggling(straggler))


def _running(job: Job, now: float) -> Step:
    if job.lost:
        return restart_policy.judge(job, restart_policy.cause(job), now)
    if job.leaving:  # The others run on through its grace, in case they are told to stop too.
        gone = any(name in job.cleared for name in job.leaving)
        return decided(job, now, p.EndAttempt(job.attempt, None)) if gone else (job, [])
    if job.all_in(job.cleared):
        return decided(job, now, p.AttemptOver(job.attempt, None, succeeded=True))
    if job.returned and job.all_in(job.returned.union(job.cleared)):
        return replace(job, returned=frozenset()), [p.Release(job.attempt)]
    if job.recovering and job.all_in(job.training):
        mode = highest(fact.mode for fact in job.training.values())
        return decided(job, now, p.Recovered(job.attempt - 1, mode, now - job.failed_at))
    if _can_grow(job):
        if now >= job.joined_at + config.GROW_AFTER_S:
            remark = p.Remark("a node has come; restarting to take it in")
            return decided(job, now, remark, p.EndAttempt(job.attempt, None))
        job = replace(job, wake_at=min(job.wake_at, job.joined_at + config.GROW_AFTER_S))
    return _watching(job, now)


def _can_grow(job: Job) -> bool:
    """Not in the middle of a restart, nor when the work is nearly done."""
    room = len(job.assignments) < min(len(job.roster), job.spec.cluster.max_nodes)
    return room and job.all_in(job.training) and not (job.pinned or job.cleared or job.returned)


def _watching(job: Job, now: float) -> Step:
    if job.watch.looking and job.all_in(job.watch.surveys):
        weighed, finding = hang_detector.weigh(job.watch, ranks_of(job.watch.surveys), now)
        job = replace(job, watch=weighed)
        if isinstance(finding, Incident):
            return restart_policy.judge(job, finding, now)
        if finding:
            return job, [finding]
    if now >= job.watch.deadline:
        looking, look = hang_detector.look(job.watch, job.attempt, now)
        return replace(job, watch=looking), [look]
    return replace(job, wake_at=min(job.wake_at, job.watch.deadline)), []


def _judging(job: Job, now: float) -> Step:
    return (
        restart_policy.judge(job, restart_policy.cause(job), now)
        if job.all_in(job.accounts)
        else (job, [])
    )


def _ending(job: Job, now: float) -> Step:
    if not job.all_in(job.cleared):
        return job, []
    return decided(job, now, p.AttemptOver(job.attempt, restart_policy.final_verdict(job)))


_RULES = {
    Phase.WAITING: starting.advance,
    Phase.RUNNING: _running,
    Phase.JUDGING: _judging,
    Phase.ENDING: _ending,
}
