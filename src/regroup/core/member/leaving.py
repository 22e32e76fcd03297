"""How a launcher's part ends: by the job's word or without it, and then out of the backend."""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.incident import Incident
from regroup.core.job.assigning import world_size
from regroup.core.job.state import Phase
from regroup.core.member import state as s
from regroup.core.member.state import Membership, Step
from regroup.core.report import Report
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k


def own_end(fact: p.StopAsked | p.Broken) -> p.Finish:
    if isinstance(fact, p.Broken):
        return p.Finish("failed", fact.status)
    return p.Finish("stopped", 128 + fact.signum)


def sever(membership: Membership, reason: str, now: float) -> Step:
    """End this node's part, with no word from the job."""
    view, actions = membership.view, list[s.Action]()
    if membership.name in view.assigned and view.phase is not Phase.WAITING and not view.result:
        victims = tuple(range(world_size(view.assignments)))
        incident = Incident(attempt=view.attempt, kind="node-lost", summary=reason, victims=victims)
        verdict = view.verdict or p.Verdict(incident, "severed", view.restarts)
        over = p.AttemptOver(view.attempt, replace(verdict, then="severed"))
        membership, actions = s.recorded(membership, over, now), [s.Show(over)]
    if not actions or view.verdict:
        actions.append(s.Say(reason))
    end = (membership.welcomed and view.result) or p.Finish("failed", 1)
    membership, more = finish(membership, end, now)
    return membership, actions + more


def finish(membership: Membership, end: p.Finish, now: float) -> Step:
    if not membership.welcomed:  # That job's report is not this launcher's to tell.
        membership = replace(membership, report=Report(run_id=membership.view.spec.run_id))
    return replace(s.recorded(membership, end, now), end=end, retire_at=now, job=None), []


def retiring(membership: Membership, end: p.Finish, now: float) -> Membership:
    """Whoever is to take the log away stays until the others have read it."""
    stays = membership.member.hosts_backend or membership.view.lead.node == membership.name
    stay_s = membership.cluster.node_timeout_s * stays
    return s.check_now(replace(membership, end=end, retire_at=now + stay_s), now)


def note_retiring(membership: Membership, event: s.Event, now: float) -> Membership:
    if isinstance(event, k.Checked) and membership.exit_at == math.inf:
        others = membership.view.roster.keys() - {membership.name, *event.absent}
        retire_at = membership.retire_at if others else now
        return replace(membership, check_at=now + config.CHECK_RETIRED_S, retire_at=retire_at)
    if isinstance(event, k.Retired | k.Severed | s.ClientDied):
        return replace(membership, exit_at=now)
    return membership


def retire(membership: Membership, now: float) -> Step:
    if membership.end is None:
        return membership, []
    cut_off = not membership.linked or membership.complaint
    if membership.cluster.alone or cut_off or now >= membership.exit_at:
        return replace(membership, check_at=math.inf), [s.Exit(membership.end.status)]
    if now < membership.retire_at or membership.exit_at < math.inf:
        return membership, []
    view = membership.view
    clear = view.phase is Phase.OVER and view.lead.node == membership.name
    membership = replace(
        membership, retire_at=math.inf, check_at=math.inf, exit_at=now + config.RETIRE_S
    )
    return membership, [k.Retire(membership.name, clear)]


def give_up_at(membership: Membership) -> float:
    cluster = membership.cluster
    if cluster.alone:
        return math.inf
    join_s = (
        cluster.join_timeout_s if membership.ready else max(cluster.join_timeout_s, config.IMPORT_S)
    )
    join_by = math.inf if membership.admitted else membership.since + join_s
    hear_by = membership.renewed_at + config.OUT_OF_REACH * cluster.node_timeout_s
    return min(join_by, hear_by if membership.welcomed else math.inf)


def give_up(membership: Membership, now: float) -> Step:
    if now < give_up_at(membership):
        return membership, []
    cluster, why = membership.cluster, membership.complaint or "it does not answer"
    if membership.welcomed:
        reason = (
            f"{cluster.where} has been out of reach for {now - membership.renewed_at:.0f} s ({why})"
        )
    elif not membership.ready:
        reason = f"torch is still not imported after {now - membership.since:.0f} s; check its disk"
    else:
        reason = (
            f"could not join the job through {cluster.where} in {cluster.join_timeout_s:g} s"
            f" ({why}); check the endpoint, and that its host is up"
        )
    return sever(replace(membership, complaint=why), reason, now)
