"""How a launcher comes to lead, and publishes what it decides for the job.

The leader is whoever published the last Lead. A member that finds the leader's lease run out bids
for the next entry of the log; since an entry can be written once, the old leader's next decision
or the bid fails.
"""

import math

from msgspec.structs import replace

from regroup.core.actions import Output
from regroup.core.job import abridging, batching, leader, leader_state
from regroup.core.job.leader_state import Leader
from regroup.core.job.state import Over, apply
from regroup.core.member.state import Candidate, Membership, Step
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r

SUMMARY_EVERY = 200  # Entries. A restart takes about five.


def heard(membership: Membership, event: r.Heard, now: float) -> Step:
    match membership.role:
        case Leader() as role if event.term == role.job.lead.term:
            return publish(membership, leader.decide(role, event.node, event.fact, now), now)
        case Candidate() as role if event.term == role.lead.term:
            return replace(membership, role=replace(role, early=(*role.early, event))), []
    return membership, []


def deadline(membership: Membership) -> float:
    role = membership.role
    return min(role.wake_at, role.batch.deadline) if isinstance(role, Leader) else math.inf


def lead(membership: Membership, now: float) -> Step:
    role, job = membership.role, membership.job
    if isinstance(role, Leader):
        due = now >= deadline(membership)
        return publish(membership, leader.tick(role, now), now) if due else (membership, [])
    vacant = job.lead.node == membership.name or job.lead.node in job.gone
    return bid(membership) if vacant and membership.is_active_online else (membership, [])


def bid(membership: Membership, *first: p.Decision) -> Step:
    role, last, read = membership.role, membership.job.lead, membership.log.read
    if isinstance(role, Candidate) and role.after == read:
        return membership, []
    run_id = last.run_id or membership.spec.run_id
    lead = p.Lead(membership.name, last.term + 1, run_id, membership.connections)
    entry = r.Publish(lead.term, (*first, lead), read)
    return replace(membership, role=Candidate(lead, read)), [entry]


def follow(membership: Membership, lead: p.Lead, now: float) -> Step:
    """A Lead has been read. It may be this launcher's own bid."""
    role, outputs = membership.role, list[Output]()
    if not (isinstance(role, Candidate) and role.lead == lead):
        return replace(membership, role=None), []
    membership = replace(membership, role=leader_state.new_leader(membership.spec, membership.job))
    for event in role.early:
        membership, more = heard(membership, event, now)
        outputs += more
    return membership, outputs


def publish(membership: Membership, step: leader_state.Step, now: float) -> Step:
    ahead, decisions = step
    if not decisions and now < ahead.batch.deadline:
        return replace(membership, role=ahead), []
    job = membership.role.job if isinstance(membership.role, Leader) else membership.job
    last = max((at for at, one in enumerate(decisions) if abridging.lists_nodes(one)), default=0)
    short = []
    for at, decision in enumerate(decisions):
        short.append(abridging.abridged(decision, job))
        if at < last:
            job = apply(membership.spec, job, decision, 0.0)  # Only its nodes are looked at.
    batch, due = batching.add(ahead.batch, short, now)
    entries: list[Output] = [r.Publish(ahead.job.lead.term, due)] if due else []
    return replace(membership, role=replace(ahead, batch=batch)), entries


def summarise(membership: Membership) -> list[Output]:
    """So that a node that joins in the job's third week need not read all of its log."""
    read, job = membership.log.read, membership.job
    if read % SUMMARY_EVERY or not isinstance(membership.role, Leader):
        return []
    report = replace(membership.report, ignored_records=0, injections=())
    summary = r.Summary(read, *abridging.abridged_summary(job, report))
    return [] if isinstance(job.phase, Over) else [r.Summarise(summary)]
