"""A launcher's membership in the job: it joins, keeps its lease, follows, and may come to lead.

    joining --Admitted--> member --Finish, or Dropped on its own signal--> retiring --> gone
       ^--- Dropped for its silence, under a new name ---+

A job on one node is the same, with a client that answers at once and no leases.
"""

import math
import signal
from collections.abc import Callable

from msgspec.structs import replace

from regroup.core import config
from regroup.core.member import following, leading, leases, leaving
from regroup.core.member import state as s
from regroup.core.member.state import Membership, Step
from regroup.core.report import Injection
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k


def decide(membership: Membership, event: s.Event, now: float) -> Step:
    membership, actions = _note(membership, event, now)
    for rule in (*(() if membership.end else _RULES), *_LAST_RULES):
        membership, more = rule(membership, now)
        actions += more
    return membership, actions


def deadline(membership: Membership) -> float:
    """When it next needs a Tick."""
    timed = membership.linked and not membership.cluster.alone
    check_at = membership.check_at if timed else math.inf
    if membership.end:
        return min(membership.retire_at, membership.exit_at, check_at)
    moments = [check_at, membership.join_at, leaving.give_up_at(membership)]
    moments += [membership.renew_at] if timed else []
    return min(*moments, membership.job.wake_at if membership.job else math.inf)


def _note(membership: Membership, event: s.Event, now: float) -> Step:
    if membership.end:
        return leaving.note_retiring(membership, event, now), []
    match event:
        case s.Tell():
            return _told(membership, event.fact, now)
        case s.Available():
            since = membership.since if membership.ready else now
            return s.offer(replace(membership, ready=True, since=since)), []
        case s.Offer():
            return s.offer(replace(membership, store_port=event.store_port)), []
        case k.Connected():
            return _connected(membership, event, now)
        case k.Entry():
            return following.read(membership, event, now)
        case k.Heard():
            return leading.heard(membership, event, now)
        case k.Renewed():
            return leases.renewed(membership, event, now), []
        case k.Checked():
            return leases.checked(membership, event, now)
        case k.Ignored():
            report = replace(
                membership.report, ignored_records=membership.report.ignored_records + 1
            )
            text = "ignored a record that is not this job's; the report counts them"
            first: list[s.Action] = [s.Say(text)] if report.ignored_records == 1 else []
            return replace(membership, report=report), first
        case Injection():
            report = replace(membership.report, injections=(*membership.report.injections, event))
            return replace(membership, report=report), []
        case k.Unreachable():
            text = f"cannot reach {membership.cluster.where} ({event.reason}); still trying"
            said: list[s.Action] = [] if membership.complaint else [s.Say(text)]
            return replace(membership, complaint=event.reason), said
        case k.Severed() if membership.welcomed or event.refusal or membership.member.hosts_backend:
            return leaving.sever(membership, event.reason, now)
        case k.Severed():
            return s.start_over(
                replace(membership, complaint=event.reason), now + config.JOIN_AGAIN_S
            ), []
        case s.ClientDied() if membership.member.hosts_backend:
            return leaving.sever(
                membership, "the process that held the job's store was killed", now
            )
        case s.ClientDied() if membership.welcomed:
            return replace(membership, linked=False, job=None, bid=None, join_at=now), []
        case s.ClientDied():
            membership, said = _note(
                membership, k.Unreachable("the process that talks to it died"), now
            )
            return s.start_over(membership, now + config.JOIN_AGAIN_S), said
    return membership, []


def _told(membership: Membership, fact: p.Fact, now: float) -> Step:
    again = fact == p.StopAsked(signal.SIGINT) and fact in membership.standing
    if isinstance(fact, p.StopAsked | p.Broken) and (again or not membership.admitted):
        return leaving.finish(membership, leaving.own_end(fact), now)
    if not membership.admitted:
        return membership, []
    standing = tuple(old for old in membership.standing if type(old) is not type(fact))
    standing += () if isinstance(fact, p.Survey | p.Paces) else (fact,)
    return replace(membership, standing=standing, unsent=(*membership.unsent, fact)), []


def _connected(membership: Membership, event: k.Connected, now: float) -> Step:
    if not membership.welcomed:
        membership = replace(membership, member=replace(membership.member, address=event.address))
    membership = replace(membership, nonce=event.nonce, linked=True, read_at=now, renewed_at=now)
    membership = s.stand(replace(membership, renew_at=now, check_at=now))
    return leading.bid(membership) if event.founded else (membership, [])


def _join(membership: Membership, now: float) -> Step:
    if now < membership.join_at:
        return membership, []
    resume, forsaken = (membership.nonce, "") if membership.welcomed else ("", membership.nonce)
    join = k.Join(membership.cluster, membership.name, resume, membership.read, forsaken)
    return replace(membership, join_at=math.inf), [join]


def _post(membership: Membership, now: float) -> Step:
    term = membership.view.lead.term
    if not (membership.unsent and membership.linked and membership.claimed and term):
        return membership, []
    numbered = enumerate(membership.unsent, membership.posted)
    posts: list[s.Action] = [k.Post(term, membership.name, *pair) for pair in numbered]
    return replace(membership, unsent=(), posted=membership.posted + len(posts)), posts


Rules = tuple[Callable[[Membership, float], Step], ...]
_RULES: Rules = (_join, leading.lead, _post, leases.renew, leases.check, leaving.give_up)
_LAST_RULES: Rules = (leaving.retire, leases.check)
