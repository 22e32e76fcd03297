"""How a launcher's part ends: by the job's word or without it, and then out of the engine."""

import math

from msgspec.structs import replace

from regroup.core import linkage as k
from regroup.core import presence_state as s
from regroup.core import protocol as p
from regroup.core.incident import Incident
from regroup.core.job_state import Phase
from regroup.core.membership import world_size
from regroup.core.presence_state import Presence, Step
from regroup.core.story import Story

OUT_OF_REACH = 3.0  # Node timeouts.
_IMPORT_S = 600.0  # For torch, without which the engine cannot be asked.
_RETIRE_S = 2.0
_LOOK_S = 0.025


def own_end(fact: p.StopAsked | p.Broken) -> p.Finish:
    if isinstance(fact, p.Broken):
        return p.Finish("failed", fact.status)
    return p.Finish("stopped", 128 + fact.signum)


def sever(presence: Presence, reason: str, now: float) -> Step:
    """End this node's part, with no word from the job."""
    view, actions = presence.view, list[s.Action]()
    if presence.name in view.seated and view.phase is not Phase.WAITING and not view.result:
        victims = tuple(range(world_size(view.seats)))
        incident = Incident(attempt=view.attempt, kind="node-lost", summary=reason, victims=victims)
        verdict = view.verdict or p.Verdict(incident, "severed", view.restarts)
        over = p.AttemptOver(view.attempt, replace(verdict, then="severed"))
        presence, actions = s.recorded(presence, over, now), [s.Show(over)]
    if not actions or view.verdict:
        actions.append(s.Say(reason))
    end = (presence.welcomed and view.result) or p.Finish("failed", 1)
    presence, more = finish(presence, end, now)
    return presence, actions + more


def finish(presence: Presence, end: p.Finish, now: float) -> Step:
    if not presence.welcomed:  # That job's story is not this launcher's to tell.
        presence = replace(presence, story=Story(run_id=presence.view.spec.run_id))
    return replace(s.recorded(presence, end, now), end=end, retire_at=now, job=None), []


def retiring(presence: Presence, end: p.Finish, now: float) -> Presence:
    """Whoever is to take the log away stays until the others have read it."""
    stays = presence.member.hosts_engine or presence.view.lead.node == presence.name
    stay_s = presence.cluster.node_timeout_s * stays
    return s.check_now(replace(presence, end=end, retire_at=now + stay_s), now)


def note_retiring(presence: Presence, event: s.Event, now: float) -> Presence:
    if isinstance(event, k.Checked) and presence.exit_at == math.inf:
        others = presence.view.roster.keys() - {presence.name, *event.absent}
        retire_at = presence.retire_at if others else now
        return replace(presence, check_at=now + _LOOK_S, retire_at=retire_at)
    if isinstance(event, k.Retired | k.Severed | s.LinkDied):
        return replace(presence, exit_at=now)
    return presence


def retire(presence: Presence, now: float) -> Step:
    if presence.end is None:
        return presence, []
    cut_off = not presence.linked or presence.complaint
    if presence.cluster.alone or cut_off or now >= presence.exit_at:
        return replace(presence, check_at=math.inf), [s.Exit(presence.end.status)]
    if now < presence.retire_at or presence.exit_at < math.inf:
        return presence, []
    view = presence.view
    clear = view.phase is Phase.OVER and view.lead.node == presence.name
    presence = replace(presence, retire_at=math.inf, check_at=math.inf, exit_at=now + _RETIRE_S)
    return presence, [k.Retire(presence.name, clear)]


def give_up_at(presence: Presence) -> float:
    cluster = presence.cluster
    if cluster.alone:
        return math.inf
    join_s = cluster.join_timeout_s if presence.ready else max(cluster.join_timeout_s, _IMPORT_S)
    join_by = math.inf if presence.admitted else presence.since + join_s
    hear_by = presence.renewed_at + OUT_OF_REACH * cluster.node_timeout_s
    return min(join_by, hear_by if presence.welcomed else math.inf)


def give_up(presence: Presence, now: float) -> Step:
    if now < give_up_at(presence):
        return presence, []
    cluster, why = presence.cluster, presence.complaint or "it does not answer"
    if presence.welcomed:
        reason = (
            f"{cluster.where} has been out of reach for {now - presence.renewed_at:.0f} s ({why})"
        )
    elif not presence.ready:
        reason = f"torch is still not imported after {now - presence.since:.0f} s; check its disk"
    else:
        reason = (
            f"could not join the job through {cluster.where} in {cluster.join_timeout_s:g} s"
            f" ({why}); check the endpoint, and that its host is up"
        )
    return sever(replace(presence, complaint=why), reason, now)
