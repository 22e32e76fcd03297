"""What a launcher makes of each decision in the job's log."""

import math

from msgspec.structs import replace

from regroup.core import job_state, leading, leaving
from regroup.core import linkage as k
from regroup.core import presence_state as s
from regroup.core import protocol as p
from regroup.core.job_state import Phase
from regroup.core.presence_state import Presence, Step


def read(presence: Presence, entry: k.Entry, now: float) -> Step:
    presence = replace(presence, read=entry.number + 1, read_at=now, date=entry.date)
    actions: list[s.Action] = []
    for decision in entry.decisions:
        decision = leading.reseated(decision, (), presence.view.seats)
        seated = presence.name in presence.view.seated
        view = job_state.apply(presence.view, decision, now)
        presence = replace(s.recorded(presence, decision, now), view=view)
        if presence.welcomed:
            ours = isinstance(decision, p.Dropped) and decision.member.name == presence.name
            actions += [] if ours else [s.Show(decision)]
            actions += [s.Obey(decision)] if _concerns(presence, decision, seated) else []
        elif isinstance(decision, p.Finish):
            text = "a job with this id has just ended; waiting for the nodes of the next"
            anew = replace(s.start_over(presence, now + s.JOIN_AGAIN_S), nonce=presence.nonce)
            return anew, [s.Say(text)]
        presence, more = _follow(presence, decision, now)
        actions += more
        if presence.end:
            break
    return presence, actions


def _concerns(presence: Presence, decision: p.Decision, seated: bool) -> bool:
    if isinstance(decision, p.Stop):
        return decision.node in (None, presence.name)
    return seated or isinstance(decision, p.StartAttempt)


def _follow(presence: Presence, decision: p.Decision, now: float) -> Step:
    match decision:
        case p.Lead():
            ours = decision.node == presence.name and presence.bid is not None
            early = presence.early
            presence = replace(presence, job=presence.view if ours else None, early=())
            actions: list[s.Action] = []
            for heard in early:
                presence, more = leading.heard(presence, heard, now)
                actions += more
            return s.stand(s.check_now(presence, now)), actions
        case p.Admitted() if decision.member.name == presence.name:
            spare: list[s.Action] = [] if presence.view.phase is Phase.WAITING else [s.Spare()]
            return replace(presence, welcomed=True), [s.Obey(decision), *spare]
        case p.Refused() if decision.node == presence.name:
            return leaving.sever(presence, decision.reason, now)
        case p.Dropped(signum=int(signum)) if decision.member.name == presence.name:
            return leaving.finish(presence, p.Finish("stopped", 128 + signum), now)
        case p.Dropped() if decision.member.name == presence.name:
            return _evicted(presence, now)
        case p.StartAttempt():
            stops = (fact for fact in presence.standing if isinstance(fact, p.StopAsked | p.Broken))
            spare = [] if presence.name in presence.view.seated else [s.Spare()]
            return replace(presence, standing=tuple(stops)), spare if presence.admitted else []
        case p.Release():
            standing = (fact for fact in presence.standing if not isinstance(fact, p.Returned))
            return replace(presence, standing=tuple(standing)), []
        case p.Finish():
            return leaving.retiring(presence, decision, now), []
    return presence, []


def _evicted(presence: Presence, now: float) -> Step:
    for fact in presence.standing:
        if isinstance(fact, p.StopAsked | p.Broken):
            return leaving.finish(presence, leaving.own_end(fact), now)
    presence = replace(presence, member=s.renamed(presence), lives=presence.lives + 1, job=None)
    presence = replace(presence, ready=False, claimed=False, standing=(), unsent=(), since=now)
    text = "the job has gone on without this node, which was silent too long"
    renew_at = presence.renew_at if presence.renew_at == math.inf else now
    return replace(presence, renew_at=renew_at), [s.Say(text), s.Evict()]
