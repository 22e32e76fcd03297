"""How a launcher comes to lead, and publishes what its job decides.

The leader is whoever published the last Lead. A member that finds the leader's claim expired bids
for the next entry of the log; since an entry can be written once, the old leader's next decision
or the bid fails.
"""

from msgspec.structs import replace

from regroup.core import job, job_state
from regroup.core import linkage as k
from regroup.core import presence_state as s
from regroup.core import protocol as p
from regroup.core.membership import Seats
from regroup.core.presence_state import Presence, Step


def heard(presence: Presence, event: k.Heard, now: float) -> Step:
    if presence.job and event.term == presence.job.lead.term:
        return led(presence, job.decide(presence.job, event.node, event.fact, now))
    if presence.bid and event.term == presence.bid[0] > presence.view.lead.term:
        return replace(presence, early=(*presence.early, event)), []
    return presence, []


def lead(presence: Presence, now: float) -> Step:
    if presence.job:
        due = now >= presence.job.wake_at
        return led(presence, job.tick(presence.job, now)) if due else (presence, [])
    leader = presence.view.lead.node
    vacant = leader == presence.name or leader in presence.view.gone
    return bid(presence) if vacant and presence.admitted and presence.linked else (presence, [])


def bid(presence: Presence) -> Step:
    view = presence.view
    place = (view.lead.term + 1, presence.read)
    if presence.bid == place:
        return presence, []
    taking = p.Lead(presence.name, place[0], view.lead.run_id or view.spec.run_id)
    return replace(presence, bid=place), [k.Publish(taking.term, (taking,), presence.read)]


def led(presence: Presence, step: job_state.Step) -> Step:
    ahead, decisions = step
    before = presence.job.seats if presence.job else ()
    short = tuple(reseated(decision, before, ()) for decision in decisions)
    publish: list[s.Action] = [k.Publish(ahead.lead.term, short)] if short else []
    return replace(presence, job=ahead), publish


def reseated(decision: p.Decision, old: Seats, new: Seats) -> p.Decision:
    """Seats that stay are left out of the log, or its traffic would grow with nodes squared."""
    if not isinstance(decision, p.StartAttempt):
        return decision
    kept = {n: replace(k, seats=new) if k.seats == old else k for n, k in decision.kept.items()}
    return replace(decision, seats=new if decision.seats == old else decision.seats, kept=kept)
