"""How a launcher comes to lead, and publishes what its job decides.

The leader is whoever published the last Lead. A member that finds the leader's lease expired bids
for the next entry of the log; since an entry can be written once, the old leader's next decision
or the bid fails.
"""

from msgspec.structs import replace

from regroup.core.job import leader, state
from regroup.core.job.assigning import Assignments
from regroup.core.member import state as s
from regroup.core.member.state import Membership, Step
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k


def heard(membership: Membership, event: k.Heard, now: float) -> Step:
    if membership.job and event.term == membership.job.lead.term:
        return led(membership, leader.decide(membership.job, event.node, event.fact, now))
    if membership.bid and event.term == membership.bid[0] > membership.view.lead.term:
        return replace(membership, early=(*membership.early, event)), []
    return membership, []


def lead(membership: Membership, now: float) -> Step:
    if membership.job:
        due = now >= membership.job.wake_at
        return led(membership, leader.tick(membership.job, now)) if due else (membership, [])
    node = membership.view.lead.node
    vacant = node == membership.name or node in membership.view.gone
    return (
        bid(membership)
        if vacant and membership.admitted and membership.linked
        else (membership, [])
    )


def bid(membership: Membership) -> Step:
    view = membership.view
    place = (view.lead.term + 1, membership.read)
    if membership.bid == place:
        return membership, []
    taking = p.Lead(membership.name, place[0], view.lead.run_id or view.spec.run_id)
    return replace(membership, bid=place), [k.Publish(taking.term, (taking,), membership.read)]


def led(membership: Membership, step: state.Step) -> Step:
    ahead, decisions = step
    before = membership.job.assignments if membership.job else ()
    short = tuple(reassigned(decision, before, ()) for decision in decisions)
    publish: list[s.Action] = [k.Publish(ahead.lead.term, short)] if short else []
    return replace(membership, job=ahead), publish


def reassigned(decision: p.Decision, old: Assignments, new: Assignments) -> p.Decision:
    """Assignments that stay are left out of the log, or its traffic would grow with nodes squared."""
    if not isinstance(decision, p.StartAttempt):
        return decision
    kept = {
        n: replace(k, assignments=new) if k.assignments == old else k
        for n, k in decision.kept.items()
    }
    return replace(
        decision,
        assignments=new if decision.assignments == old else decision.assignments,
        kept=kept,
    )
