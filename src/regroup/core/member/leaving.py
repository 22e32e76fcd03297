"""How a launcher's part ends, by the job's decision or without it, and it gives up its lease."""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core import events as e
from regroup.core.actions import Exit, Output, Say, Show
from regroup.core.diagnosis.incident import Incident
from regroup.core.job.assigning import world_size
from regroup.core.job.state import Ending, Over, Waiting
from regroup.core.member import hooks
from regroup.core.member import state as s
from regroup.core.member.state import Active, Joining, Membership, Offline, Online, Retiring, Step
from regroup.core.report import Report
from regroup.core.spec import ClusterSpec
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r


def own_end(fact: p.StopAsked | p.Broken) -> p.Finish:
    if isinstance(fact, p.Broken):
        return p.Finish("failed", fact.status)
    return p.Finish("stopped", 128 + fact.signum)


def sever(membership: Membership, reason: str, now: float) -> Step:
    """End this node's part, with no word from the job."""
    job, attempt = membership.job, membership.job.attempt
    outputs: list[Output] = [Say(reason)]
    if membership.name in attempt.present and not (isinstance(job.phase, Waiting) or job.result):
        victims = tuple(range(world_size(attempt.assignments)))
        lost = Incident(attempt=attempt.number, kind="node-lost", summary=reason, victims=victims)
        known = job.phase.verdict if isinstance(job.phase, Ending) else None
        verdict = replace(known or p.Verdict(lost, "severed", job.restarts), then="severed")
        over = p.AttemptOver(attempt.number, verdict)
        membership = s.recorded(membership, over, now)
        outputs = [Show(over), *outputs] if known else [Show(over)]
        outputs += hooks.severed(membership, over)
    result = None if isinstance(membership.phase, Joining) else job.result
    # The store's host has no part in the last checkpoint, unless it is the only node.
    store_gone = membership.cluster.backend != "etcd" and membership.name in attempt.present
    orphaned = store_gone and (len(attempt.assignments) == 1 or not membership.member.hosts_backend)
    orphaned |= membership.unwritable or _has_ridden_to_the_end(membership, now)
    stop = membership.stopping and own_end(p.StopAsked(membership.stopping.signum))
    end = result or stop or p.Finish("failed", 1)
    membership = finish(membership, end, now)[0]
    membership, more = orphan(membership, end) if orphaned else (membership, [])
    return membership, outputs + more


def orphan(membership: Membership, end: p.Finish) -> Step:
    """It stays for its part of the last checkpoint, which the job can no longer ask for."""
    phase = Retiring(end, math.inf, saving=True)
    return replace(membership, phase=phase, client=Offline(math.inf)), [e.Orphaned()]


def _has_ridden_to_the_end(membership: Membership, now: float) -> bool:
    """Then no other node has etcd either, and all give up together."""
    over_at = membership.lease.renewed_at + outage_s(membership.cluster)
    return membership.is_riding and now >= over_at


def salvaged(membership: Membership, event: e.Salvaged, now: float) -> Step:
    phase, saved = membership.phase, p.Saved(event.checkpoints)
    if not isinstance(phase, Retiring):
        return membership, [Show(saved)]
    membership, end = s.recorded(membership, saved, now), phase.end
    if end.outcome == "succeeded" and any(one.error for one in event.checkpoints):
        end = p.Finish("failed", 1)
        membership = s.recorded(membership, end, now)
    retire_at = max(now, membership.outage.stays_until)
    return replace(membership, phase=Retiring(end, retire_at)), [Show(saved)]


def finish(membership: Membership, end: p.Finish, now: float) -> Step:
    if isinstance(membership.phase, Joining):  # That job's report is not this launcher's to give.
        membership = replace(membership, report=Report(run_id=membership.spec.run_id))
    return replace(s.recorded(membership, end, now), phase=Retiring(end, now), role=None), []


def retiring(membership: Membership, end: p.Finish, now: float) -> Membership:
    """Whoever is to take the log away stays until the others have read it."""
    stays = membership.member.hosts_backend or membership.job.lead.node == membership.name
    retire_at = now + membership.cluster.node_timeout_s * stays
    return s.check_now(replace(membership, phase=Retiring(end, retire_at)), now)


def note_retiring(membership: Membership, phase: Retiring, event: object, now: float) -> Membership:
    if phase.saving or isinstance(membership.client, Offline):
        return membership
    if isinstance(event, r.Checked) and phase.exit_at == math.inf:
        others = membership.job.roster.keys() - {membership.name, *event.absent}
        phase = phase if others else replace(phase, retire_at=now)
        client = Online(math.inf, now + config.CHECK_RETIRED_S)
        return replace(membership, phase=phase, client=client)
    if isinstance(event, r.Retired | r.Severed | e.ClientDied):
        return replace(membership, phase=replace(phase, exit_at=now))
    return membership


def retire(membership: Membership, now: float) -> Step:
    phase, job = membership.phase, membership.job
    if not isinstance(phase, Retiring) or phase.saving or now < membership.outage.stays_until:
        return membership, []
    cut_off = isinstance(membership.client, Offline) or membership.complaint
    if membership.cluster.alone or cut_off or now >= phase.exit_at:
        status = phase.end.status or int(membership.unfit)  # Whatever has become of the job.
        return replace(membership, client=Offline(math.inf)), [Exit(status)]
    if now < phase.retire_at:
        return membership, []
    clear = isinstance(job.phase, Over) and job.lead.node == membership.name
    phase = Retiring(phase.end, math.inf, now + config.RETIRE_S)
    membership = replace(membership, phase=phase, client=Online(math.inf, math.inf))
    return membership, [r.Retire(membership.name, clear)]


def outage_s(cluster: ClusterSpec) -> float:
    """The longest that a job goes without its back end."""
    return max(cluster.join_timeout_s, config.OUT_OF_REACH * cluster.node_timeout_s)


def give_up_at(membership: Membership) -> float:
    """The wait to be admitted begins once torch is imported and the node is checked."""
    cluster, phase = membership.cluster, membership.phase
    if cluster.alone or isinstance(phase, Retiring):
        return math.inf
    renewed_at, silence_s = (
        membership.lease.renewed_at,
        config.OUT_OF_REACH * cluster.node_timeout_s,
    )
    heard_at = max(renewed_at, membership.outage.extended_at)
    # Its fence ends its ranks, but the job may be waiting for etcd too, and go on with this node.
    waits = membership.shares_outage and not membership.job.result
    hear_by = min(math.inf if waits else heard_at + silence_s, renewed_at + outage_s(cluster))
    if isinstance(phase, Active):
        return hear_by
    join_by = phase.since + cluster.join_timeout_s if membership.outbox.is_offering else math.inf
    return join_by if isinstance(phase, Joining) else min(join_by, hear_by)


def give_up(membership: Membership, now: float) -> Step:
    if now < give_up_at(membership):
        return membership, []
    cluster, why = membership.cluster, membership.complaint or "it does not answer"
    silent_s = now - membership.lease.renewed_at
    reason = f"{cluster.where} has been out of reach for {silent_s:.0f} s ({why})"
    if isinstance(membership.phase, Joining):
        # A complaint that knows the likely cause has its own advice, after a semicolon.
        why_not, _, advice = why.partition("; ")
        reason = (
            f"could not join the job through {cluster.where} in {cluster.join_timeout_s:g} s"
            f" ({why_not}); {advice or 'check the endpoint, and that its host is up'}"
        )
    return sever(replace(membership, complaint=why), reason, now)
