"""A launcher's presence in the job: it joins, keeps its claim, follows, and may come to lead.

    joining --Admitted--> member --Finish, or Dropped on its own signal--> retiring --> gone
       ^--- Dropped for its silence, under a new name ---+

The leader is whoever published the last Lead. A member that finds the leader's claim expired bids
for the next entry of the log; since an entry can be written once, the old leader's next decision
or the bid fails. A job on one node is the same, with a link that answers at once and no claims.
"""

import math
import signal
from collections.abc import Callable, Collection

from msgspec.structs import replace

from regroup.core import job, job_state
from regroup.core import linkage as k
from regroup.core import presence_state as s
from regroup.core import protocol as p
from regroup.core.incident import Incident
from regroup.core.job_state import Job, Phase
from regroup.core.membership import Member, Seats, world_size
from regroup.core.presence_state import Presence, Step
from regroup.core.spec import JobSpec
from regroup.core.story import Story, record

# In node timeouts.
RENEW_EVERY = 0.2
HOLD = 0.9  # Ranks live this long after a renewal, so that they are gone before the claim is.
OUT_OF_REACH = 3.0
_GAP = 0.5

_CHECK_S = 0.1
_CHECK_PER_NODE_S = 0.0005
_JOIN_AGAIN_S = 0.5
_RETIRE_S = 2.0


def new_presence(spec: JobSpec, member: Member, now: float) -> Presence:
    return Presence(
        member, Job(spec), Story(run_id=spec.run_id), since=now, claimed=spec.cluster.alone
    )


def decide(presence: Presence, event: s.Event, now: float) -> Step:
    presence, actions = _note(presence, event, now)
    for rule in () if presence.end else _RULES:
        presence, more = rule(presence, now)
        actions += more
    presence, more = _retire(presence, now)
    return presence, actions + more


def deadline(presence: Presence) -> float:
    """When it next needs a Tick."""
    timed = presence.linked and not presence.cluster.alone
    check_at = presence.check_at if timed else math.inf
    if presence.end:
        return min(presence.retire_at, presence.exit_at, check_at)
    moments = [check_at, presence.join_at, _give_up_at(presence)]
    moments += [presence.renew_at] if timed else []
    return min(*moments, presence.job.wake_at if presence.job else math.inf)


def _note(presence: Presence, event: s.Event, now: float) -> Step:
    if presence.end:
        return _note_retiring(presence, event, now), []
    match event:
        case s.Tell():
            return _told(presence, event.fact, now)
        case s.Available():
            return _offer(replace(presence, ready=True)), []
        case s.Offer():
            return _offer(replace(presence, store_port=event.store_port)), []
        case k.Connected():
            return _connected(presence, event, now)
        case k.Entry():
            presence = replace(presence, read=event.number + 1, read_at=now, date=event.date)
            return _read(presence, event.decisions, now)
        case k.Heard() if presence.job and event.term == presence.job.lead.term:
            return _led(presence, job.decide(presence.job, event.node, event.fact, now))
        case k.Heard() if presence.bid and event.term == presence.bid[0] > presence.view.lead.term:
            return replace(presence, early=(*presence.early, event)), []
        case k.Renewed():
            renew_at = now + RENEW_EVERY * presence.cluster.node_timeout_s
            current = event.node == presence.name
            presence = replace(presence, renewed_at=now, claimed=current, complaint="")
            return replace(presence, renew_at=renew_at if current else now), []
        case k.Checked():
            return _checked(presence, event, now)
        case k.Ignored():
            story = replace(presence.story, ignored_records=presence.story.ignored_records + 1)
            text = "ignored a record that is not this job's; the report counts them"
            return replace(presence, story=story), [
                s.Say(text)
            ] if story.ignored_records == 1 else []
        case k.Unreachable():
            text = f"cannot reach {presence.cluster.where} ({event.reason}); still trying"
            said: list[s.Action] = [] if presence.complaint else [s.Say(text)]
            return replace(presence, complaint=event.reason), said
        case k.Severed() if presence.welcomed or event.refusal or presence.member.hosts_engine:
            return _sever(presence, event.reason, now)
        case k.Severed():
            return _start_over(replace(presence, complaint=event.reason), now + _JOIN_AGAIN_S), []
        case s.LinkDied() if presence.member.hosts_engine:
            return _sever(presence, "the process that held the job's store was killed", now)
        case s.LinkDied() if presence.welcomed:
            return replace(presence, linked=False, job=None, bid=None, join_at=now), []
        case s.LinkDied():
            presence, said = _note(
                presence, k.Unreachable("the process that talks to it died"), now
            )
            return _start_over(presence, now + _JOIN_AGAIN_S), said
    return presence, []


def _told(presence: Presence, fact: p.Fact, now: float) -> Step:
    again = fact == p.StopAsked(signal.SIGINT) and fact in presence.standing
    if isinstance(fact, p.StopAsked | p.Broken) and (again or not presence.admitted):
        return _finish(presence, _own_end(fact), now)
    if not presence.admitted:
        return presence, []
    standing = tuple(old for old in presence.standing if type(old) is not type(fact))
    standing += () if isinstance(fact, p.Survey | p.Paces) else (fact,)
    return replace(presence, standing=standing, unsent=(*presence.unsent, fact)), []


def _own_end(fact: p.StopAsked | p.Broken) -> p.Finish:
    if isinstance(fact, p.Broken):
        return p.Finish("failed", fact.status)
    return p.Finish("stopped", 128 + fact.signum)


def _offer(presence: Presence) -> Presence:
    ready = (p.Ready(presence.member, presence.store_port),) if presence.ready else ()
    return replace(presence, unsent=(*presence.unsent, *ready))


def _stand(presence: Presence) -> Presence:
    """Tell all that still stands, to a leader that may not have heard it."""
    ready = _offer(replace(presence, unsent=())).unsent
    return replace(presence, unsent=(*ready, *presence.standing))


def _connected(presence: Presence, event: k.Connected, now: float) -> Step:
    if not presence.welcomed:
        presence = replace(presence, member=replace(presence.member, address=event.address))
    presence = replace(presence, nonce=event.nonce, linked=True, read_at=now, renewed_at=now)
    presence = _stand(replace(presence, renew_at=now, check_at=now))
    return _bid(presence) if event.founded else (presence, [])


def _start_over(presence: Presence, join_at: float) -> Presence:
    """Before it was ever admitted: the job that it had found was an earlier one."""
    fresh = new_presence(presence.view.spec, _renamed(presence), presence.since)
    kept = {name: getattr(presence, name) for name in ("ready", "store_port", "complaint")}
    return replace(fresh, lives=presence.lives + 1, join_at=join_at, **kept)


def _renamed(presence: Presence) -> Member:
    return replace(presence.member, name=f"{presence.name.partition('+')[0]}+{presence.lives + 1}")


def _read(presence: Presence, decisions: Collection[p.Decision], now: float) -> Step:
    actions: list[s.Action] = []
    for decision in decisions:
        decision = _reseated(decision, (), presence.view.seats)
        seated = presence.name in presence.view.seated
        view = job_state.apply(presence.view, decision, now)
        presence = replace(_recorded(presence, decision, now), view=view)
        if presence.welcomed:
            ours = isinstance(decision, p.Dropped) and decision.member.name == presence.name
            actions += [] if ours else [s.Show(decision)]
            actions += [s.Obey(decision)] if _concerns(presence, decision, seated) else []
        elif isinstance(decision, p.Finish):
            text = "a job with this id has just ended; waiting for the nodes of the next"
            anew = replace(_start_over(presence, now + _JOIN_AGAIN_S), nonce=presence.nonce)
            return anew, [s.Say(text)]
        presence, more = _follow(presence, decision, now)
        actions += more
        if presence.end:
            break
    return presence, actions


def _recorded(presence: Presence, decision: p.Decision, now: float) -> Presence:
    date = presence.date + now - presence.read_at
    return replace(presence, story=record(presence.story, decision, date))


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
                presence, more = _note(presence, heard, now)
                actions += more
            return _stand(_check_now(presence, now)), actions
        case p.Admitted() if decision.member.name == presence.name:
            spare: list[s.Action] = [] if presence.view.phase is Phase.WAITING else [s.Spare()]
            return replace(presence, welcomed=True), [s.Obey(decision), *spare]
        case p.Refused() if decision.node == presence.name:
            return _sever(presence, decision.reason, now)
        case p.Dropped(signum=int(signum)) if decision.member.name == presence.name:
            return _finish(presence, p.Finish("stopped", 128 + signum), now)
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
            return _retiring(presence, decision, now), []
    return presence, []


def _evicted(presence: Presence, now: float) -> Step:
    for fact in presence.standing:
        if isinstance(fact, p.StopAsked | p.Broken):
            return _finish(presence, _own_end(fact), now)
    presence = replace(presence, member=_renamed(presence), lives=presence.lives + 1, job=None)
    presence = replace(presence, ready=False, claimed=False, standing=(), unsent=(), since=now)
    text = "the job has gone on without this node, which was silent too long"
    renew_at = presence.renew_at if presence.renew_at == math.inf else now
    return replace(presence, renew_at=renew_at), [s.Say(text), s.Evict()]


def _checked(presence: Presence, event: k.Checked, now: float) -> Step:
    timeout_s, view = presence.cluster.node_timeout_s, presence.view
    # If we could not look for a while, the others may not have been able to renew.
    if presence.checked_at is not None and event.at - presence.checked_at > _GAP * timeout_s:
        presence = replace(presence, trust_at=event.at + timeout_s)
    deputy = next((name for name in view.roster if name != view.lead.node), None)
    every_s = RENEW_EVERY * timeout_s
    if presence.job or presence.name == deputy:
        every_s = min(every_s, _CHECK_S + _CHECK_PER_NODE_S * len(view.roster) * bool(presence.job))
    presence = replace(presence, checked_at=event.at, check_at=now + every_s)
    absent = set(event.absent) - {presence.name} if event.at >= presence.trust_at else set()
    if presence.job:
        return _led(presence, job.expire(presence.job, sorted(absent), now))
    if presence.admitted:
        return _bid(presence) if view.lead.node in absent else (presence, [])
    # In the middle of a long log, the roster is of nodes that others have long since replaced.
    reading = now < presence.read_at + timeout_s
    if reading or not absent >= {*view.roster, view.lead.node} - {""}:
        return presence, []
    if presence.welcomed:
        return _sever(presence, "no other node of the job is left", now)
    return replace(_start_over(presence, now), nonce=presence.nonce), []


def _bid(presence: Presence) -> Step:
    view = presence.view
    bid = (view.lead.term + 1, presence.read)
    if presence.bid == bid:
        return presence, []
    lead = p.Lead(presence.name, bid[0], view.lead.run_id or view.spec.run_id)
    return replace(presence, bid=bid), [k.Publish(lead.term, (lead,), presence.read)]


def _led(presence: Presence, step: job_state.Step) -> Step:
    led, decisions = step
    before = presence.job.seats if presence.job else ()
    short = tuple(_reseated(decision, before, ()) for decision in decisions)
    publish: list[s.Action] = [k.Publish(led.lead.term, short)] if short else []
    return replace(presence, job=led), publish


def _reseated(decision: p.Decision, old: Seats, new: Seats) -> p.Decision:
    """Seats that stay are left out of the log, or its traffic would grow with nodes squared."""
    if not isinstance(decision, p.StartAttempt):
        return decision
    kept = {n: replace(k, seats=new) if k.seats == old else k for n, k in decision.kept.items()}
    return replace(decision, seats=new if decision.seats == old else decision.seats, kept=kept)


def _sever(presence: Presence, reason: str, now: float) -> Step:
    """End this node's part, with no word from the job."""
    view, actions = presence.view, list[s.Action]()
    if presence.name in view.seated and view.phase is not Phase.WAITING and not view.result:
        victims = tuple(range(world_size(view.seats)))
        incident = Incident(attempt=view.attempt, kind="node-lost", summary=reason, victims=victims)
        verdict = view.verdict or p.Verdict(incident, "severed", view.restarts)
        over = p.AttemptOver(view.attempt, replace(verdict, then="severed"))
        presence, actions = _recorded(presence, over, now), [s.Show(over)]
    if not actions or view.verdict:
        actions.append(s.Say(reason))
    end = (presence.welcomed and view.result) or p.Finish("failed", 1)
    presence, more = _finish(presence, end, now)
    return presence, actions + more


def _finish(presence: Presence, end: p.Finish, now: float) -> Step:
    if not presence.welcomed:  # That job's story is not this launcher's to tell.
        presence = replace(presence, story=Story(run_id=presence.view.spec.run_id))
    return replace(_recorded(presence, end, now), end=end, retire_at=now, job=None), []


def _retiring(presence: Presence, end: p.Finish, now: float) -> Presence:
    """Whoever is to take the log away stays until the others have read it."""
    stays = presence.member.hosts_engine or presence.view.lead.node == presence.name
    stay_s = presence.cluster.node_timeout_s * stays
    return _check_now(replace(presence, end=end, retire_at=now + stay_s), now)


def _check_now(presence: Presence, now: float) -> Presence:
    return presence if presence.check_at == math.inf else replace(presence, check_at=now)


def _note_retiring(presence: Presence, event: s.Event, now: float) -> Presence:
    if isinstance(event, k.Checked) and presence.exit_at == math.inf:
        others = presence.view.roster.keys() - {presence.name, *event.absent}
        retire_at = presence.retire_at if others else now
        return replace(presence, check_at=now + _CHECK_S / 4, retire_at=retire_at)
    if isinstance(event, k.Retired | k.Severed | s.LinkDied):
        return replace(presence, exit_at=now)
    return presence


def _retire(presence: Presence, now: float) -> Step:
    if presence.end is None:
        return presence, []
    cut_off = not presence.linked or presence.complaint
    if presence.cluster.alone or cut_off or now >= presence.exit_at:
        return presence, [s.Exit(presence.end.status)]
    if now < presence.retire_at and presence.exit_at == math.inf:
        return _check(presence, now)
    if presence.exit_at < math.inf:
        return presence, []
    view = presence.view
    clear = view.phase is Phase.OVER and view.lead.node == presence.name
    presence = replace(presence, retire_at=math.inf, check_at=math.inf, exit_at=now + _RETIRE_S)
    return presence, [k.Retire(presence.name, clear)]


def _join(presence: Presence, now: float) -> Step:
    if now < presence.join_at:
        return presence, []
    resume, forsaken = (presence.nonce, "") if presence.welcomed else ("", presence.nonce)
    join = k.Join(presence.cluster, presence.name, resume, presence.read, forsaken)
    return replace(presence, join_at=math.inf), [join]


def _lead(presence: Presence, now: float) -> Step:
    if presence.job:
        due = now >= presence.job.wake_at
        return _led(presence, job.tick(presence.job, now)) if due else (presence, [])
    leader = presence.view.lead.node
    vacant = leader == presence.name or leader in presence.view.gone
    return _bid(presence) if vacant and presence.admitted and presence.linked else (presence, [])


def _post(presence: Presence, now: float) -> Step:
    term = presence.view.lead.term
    if not (presence.unsent and presence.linked and presence.claimed and term):
        return presence, []
    numbered = enumerate(presence.unsent, presence.posted)
    posts: list[s.Action] = [k.Post(term, presence.name, *pair) for pair in numbered]
    return replace(presence, unsent=(), posted=presence.posted + len(posts)), posts


def _renew(presence: Presence, now: float) -> Step:
    if presence.cluster.alone or not presence.linked or now < presence.renew_at:
        return presence, []
    return replace(presence, renew_at=math.inf), [k.Renew(presence.name)]


def _check(presence: Presence, now: float) -> Step:
    if presence.cluster.alone or not presence.linked or now < presence.check_at:
        return presence, []
    view = presence.view
    everyone = presence.job or presence.end or not presence.admitted
    nodes = {view.lead.node, *(view.roster if everyone else ())} - {""}
    return replace(presence, check_at=math.inf), [k.Check(tuple(sorted(nodes)))]


def _give_up_at(presence: Presence) -> float:
    cluster = presence.cluster
    if cluster.alone:
        return math.inf
    join_by = math.inf if presence.admitted else presence.since + cluster.join_timeout_s
    hear_by = presence.renewed_at + OUT_OF_REACH * cluster.node_timeout_s
    return min(join_by, hear_by if presence.welcomed else math.inf)


def _give_up(presence: Presence, now: float) -> Step:
    if now < _give_up_at(presence):
        return presence, []
    cluster, why = presence.cluster, presence.complaint or "it does not answer"
    if presence.welcomed:
        reason = (
            f"{cluster.where} has been out of reach for {now - presence.renewed_at:.0f} s ({why})"
        )
    else:
        reason = (
            f"could not join the job through {cluster.where} in {cluster.join_timeout_s:g} s"
            f" ({why}); check the endpoint, and that its host is up"
        )
    return _sever(replace(presence, complaint=why), reason, now)


_RULES: tuple[Callable[[Presence, float], Step], ...] = (
    _join,
    _lead,
    _post,
    _renew,
    _check,
    _give_up,
)
