"""A launcher's presence in the job: it joins, keeps its claim, follows, and may come to lead.

    joining --Admitted--> member --Finish, or Dropped on its own signal--> retiring --> gone
       ^--- Dropped for its silence, under a new name ---+

A job on one node is the same, with a link that answers at once and no claims.
"""

import math
import signal
from collections.abc import Callable

from msgspec.structs import replace

from regroup.core import claims, following, leading, leaving
from regroup.core import linkage as k
from regroup.core import presence_state as s
from regroup.core import protocol as p
from regroup.core.presence_state import Presence, Step
from regroup.core.story import Injection


def decide(presence: Presence, event: s.Event, now: float) -> Step:
    presence, actions = _note(presence, event, now)
    for rule in (*(() if presence.end else _RULES), *_LAST_RULES):
        presence, more = rule(presence, now)
        actions += more
    return presence, actions


def deadline(presence: Presence) -> float:
    """When it next needs a Tick."""
    timed = presence.linked and not presence.cluster.alone
    check_at = presence.check_at if timed else math.inf
    if presence.end:
        return min(presence.retire_at, presence.exit_at, check_at)
    moments = [check_at, presence.join_at, leaving.give_up_at(presence)]
    moments += [presence.renew_at] if timed else []
    return min(*moments, presence.job.wake_at if presence.job else math.inf)


def _note(presence: Presence, event: s.Event, now: float) -> Step:
    if presence.end:
        return leaving.note_retiring(presence, event, now), []
    match event:
        case s.Tell():
            return _told(presence, event.fact, now)
        case s.Available():
            since = presence.since if presence.ready else now
            return s.offer(replace(presence, ready=True, since=since)), []
        case s.Offer():
            return s.offer(replace(presence, store_port=event.store_port)), []
        case k.Connected():
            return _connected(presence, event, now)
        case k.Entry():
            return following.read(presence, event, now)
        case k.Heard():
            return leading.heard(presence, event, now)
        case k.Renewed():
            return claims.renewed(presence, event, now), []
        case k.Checked():
            return claims.checked(presence, event, now)
        case k.Ignored():
            story = replace(presence.story, ignored_records=presence.story.ignored_records + 1)
            text = "ignored a record that is not this job's; the report counts them"
            first: list[s.Action] = [s.Say(text)] if story.ignored_records == 1 else []
            return replace(presence, story=story), first
        case Injection():
            story = replace(presence.story, injections=(*presence.story.injections, event))
            return replace(presence, story=story), []
        case k.Unreachable():
            text = f"cannot reach {presence.cluster.where} ({event.reason}); still trying"
            said: list[s.Action] = [] if presence.complaint else [s.Say(text)]
            return replace(presence, complaint=event.reason), said
        case k.Severed() if presence.welcomed or event.refusal or presence.member.hosts_engine:
            return leaving.sever(presence, event.reason, now)
        case k.Severed():
            return s.start_over(replace(presence, complaint=event.reason), now + s.JOIN_AGAIN_S), []
        case s.LinkDied() if presence.member.hosts_engine:
            return leaving.sever(presence, "the process that held the job's store was killed", now)
        case s.LinkDied() if presence.welcomed:
            return replace(presence, linked=False, job=None, bid=None, join_at=now), []
        case s.LinkDied():
            presence, said = _note(
                presence, k.Unreachable("the process that talks to it died"), now
            )
            return s.start_over(presence, now + s.JOIN_AGAIN_S), said
    return presence, []


def _told(presence: Presence, fact: p.Fact, now: float) -> Step:
    again = fact == p.StopAsked(signal.SIGINT) and fact in presence.standing
    if isinstance(fact, p.StopAsked | p.Broken) and (again or not presence.admitted):
        return leaving.finish(presence, leaving.own_end(fact), now)
    if not presence.admitted:
        return presence, []
    standing = tuple(old for old in presence.standing if type(old) is not type(fact))
    standing += () if isinstance(fact, p.Survey | p.Paces) else (fact,)
    return replace(presence, standing=standing, unsent=(*presence.unsent, fact)), []


def _connected(presence: Presence, event: k.Connected, now: float) -> Step:
    if not presence.welcomed:
        presence = replace(presence, member=replace(presence.member, address=event.address))
    presence = replace(presence, nonce=event.nonce, linked=True, read_at=now, renewed_at=now)
    presence = s.stand(replace(presence, renew_at=now, check_at=now))
    return leading.bid(presence) if event.founded else (presence, [])


def _join(presence: Presence, now: float) -> Step:
    if now < presence.join_at:
        return presence, []
    resume, forsaken = (presence.nonce, "") if presence.welcomed else ("", presence.nonce)
    join = k.Join(presence.cluster, presence.name, resume, presence.read, forsaken)
    return replace(presence, join_at=math.inf), [join]


def _post(presence: Presence, now: float) -> Step:
    term = presence.view.lead.term
    if not (presence.unsent and presence.linked and presence.claimed and term):
        return presence, []
    numbered = enumerate(presence.unsent, presence.posted)
    posts: list[s.Action] = [k.Post(term, presence.name, *pair) for pair in numbered]
    return replace(presence, unsent=(), posted=presence.posted + len(posts)), posts


Rules = tuple[Callable[[Presence, float], Step], ...]
_RULES: Rules = (_join, leading.lead, _post, claims.renew, claims.check, leaving.give_up)
_LAST_RULES: Rules = (leaving.retire, claims.check)
