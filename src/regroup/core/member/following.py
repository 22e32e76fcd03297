"""What a launcher makes of each decision in the job's log."""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core.job import state
from regroup.core.job.state import Phase
from regroup.core.member import leading, leaving
from regroup.core.member import state as s
from regroup.core.member.state import Membership, Step
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k


def read(membership: Membership, entry: k.Entry, now: float) -> Step:
    membership = replace(membership, read=entry.number + 1, read_at=now, date=entry.date)
    actions: list[s.Action] = []
    for decision in entry.decisions:
        decision = leading.reassigned(decision, (), membership.view.assignments)
        assigned = membership.name in membership.view.assigned
        view = state.apply(membership.view, decision, now)
        membership = replace(s.recorded(membership, decision, now), view=view)
        if membership.welcomed:
            ours = isinstance(decision, p.Dropped) and decision.member.name == membership.name
            actions += [] if ours else [s.Show(decision)]
            actions += [s.Obey(decision)] if _concerns(membership, decision, assigned) else []
        elif isinstance(decision, p.Finish):
            text = "a job with this id has just ended; waiting for the nodes of the next"
            anew = replace(
                s.start_over(membership, now + config.JOIN_AGAIN_S), nonce=membership.nonce
            )
            return anew, [s.Say(text)]
        membership, more = _follow(membership, decision, now)
        actions += more
        if membership.end:
            break
    return membership, actions


def _concerns(membership: Membership, decision: p.Decision, assigned: bool) -> bool:
    if isinstance(decision, p.Stop):
        return decision.node in (None, membership.name)
    return assigned or isinstance(decision, p.StartAttempt)


def _follow(membership: Membership, decision: p.Decision, now: float) -> Step:
    match decision:
        case p.Lead():
            ours = decision.node == membership.name and membership.bid is not None
            early = membership.early
            membership = replace(membership, job=membership.view if ours else None, early=())
            actions: list[s.Action] = []
            for heard in early:
                membership, more = leading.heard(membership, heard, now)
                actions += more
            return s.stand(s.check_now(membership, now)), actions
        case p.Admitted() if decision.member.name == membership.name:
            spare: list[s.Action] = [] if membership.view.phase is Phase.WAITING else [s.Spare()]
            return replace(membership, welcomed=True), [s.Obey(decision), *spare]
        case p.Refused() if decision.node == membership.name:
            return leaving.sever(membership, decision.reason, now)
        case p.Dropped(signum=int(signum)) if decision.member.name == membership.name:
            return leaving.finish(membership, p.Finish("stopped", 128 + signum), now)
        case p.Dropped() if decision.member.name == membership.name:
            return _evicted(membership, now)
        case p.StartAttempt():
            stops = (
                fact for fact in membership.standing if isinstance(fact, p.StopAsked | p.Broken)
            )
            spare = [] if membership.name in membership.view.assigned else [s.Spare()]
            return replace(membership, standing=tuple(stops)), spare if membership.admitted else []
        case p.Release():
            standing = (fact for fact in membership.standing if not isinstance(fact, p.Returned))
            return replace(membership, standing=tuple(standing)), []
        case p.Finish():
            return leaving.retiring(membership, decision, now), []
    return membership, []


def _evicted(membership: Membership, now: float) -> Step:
    for fact in membership.standing:
        if isinstance(fact, p.StopAsked | p.Broken):
            return leaving.finish(membership, leaving.own_end(fact), now)
    membership = replace(
        membership, member=s.renamed(membership), lives=membership.lives + 1, job=None
    )
    membership = replace(membership, ready=False, claimed=False, standing=(), unsent=(), since=now)
    text = "the job has gone on without this node, which was silent too long"
    renew_at = membership.renew_at if membership.renew_at == math.inf else now
    return replace(membership, renew_at=renew_at), [s.Say(text), s.Evict()]
