"""A launcher renews its own lease, and checks those of the nodes that it depends on.

The leader checks every node's, and the others check the leader's. `fence` has what a lease that
runs out means for its node's ranks.
"""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core.actions import CheckPeers
from regroup.core.job import leader
from regroup.core.job.leader_state import Leader
from regroup.core.member import leading, leaving, outage
from regroup.core.member import state as s
from regroup.core.member.state import Active, Membership, Offline, Rejoining, Retiring, Step
from regroup.core.wire import rendezvous as r


def renew(membership: Membership, now: float) -> Step:
    client = membership.client
    if isinstance(client, Offline) or now < client.renew_at:
        return membership, []
    return replace(membership, client=replace(client, renew_at=math.inf)), [
        r.Renew(membership.name)
    ]


def suspended(membership: Membership, now: float) -> Membership:
    if membership.cluster.alone:
        return membership
    return s.await_renewal(membership.riding(suspended_at=now), now)


def renewed(membership: Membership, event: r.Renewed, now: float) -> Step:
    lease, log, timeout_s = membership.lease, membership.log, membership.cluster.node_timeout_s
    if event.node != membership.name or (lease.stale_at is not None and event.at < lease.stale_at):
        return replace(membership, client=replace(membership.client, renew_at=now)), []
    membership, said = outage.renewed(membership, now)
    renew_at = now + config.RENEW_EVERY * timeout_s
    # What has waited for this one waits no more, or a slow back end would let no rank start.
    fresh_until = max(event.at + config.FRESH * timeout_s, now)
    membership = replace(
        membership,
        lease=replace(lease, held=True, renewed_at=now, fresh_until=fresh_until, stale_at=None),
        log=replace(log, unread=()),
        client=replace(membership.client, renew_at=renew_at),
        complaint="",
    )
    return membership, [*said, CheckPeers(), *log.unread]


def check(membership: Membership, now: float) -> Step:
    client, job = membership.client, membership.job
    if isinstance(client, Offline) or now < client.check_at:
        return membership, []
    phase, everyone = membership.phase, isinstance(membership.role, Leader)
    everyone |= isinstance(phase, Retiring)
    everyone |= membership.lease.leaderless and not isinstance(phase, Active)
    nodes = {job.lead.node, *(job.roster if everyone else ())} - {""}
    if isinstance(phase, Active) and now < membership.outage.promised_until:
        nodes = set()  # The answer could come after the promise's end, and be of a time before it.
    client = replace(client, check_at=math.inf)
    return replace(membership, client=client), [r.Check(tuple(sorted(nodes)))]


def checked(membership: Membership, event: r.Checked, now: float) -> Step:
    timeout_s, job, lease = membership.cluster.node_timeout_s, membership.job, membership.lease
    # If we could not look for a while, the others may not have been able to renew.
    if lease.checked_at is not None and event.at - lease.checked_at > config.BLIND * timeout_s:
        lease = replace(lease, trust_at=event.at + timeout_s)
    client = replace(membership.client, check_at=now + _check_every_s(membership))
    lease = replace(lease, checked_at=event.at, leaderless=job.lead.node in event.absent)
    membership = replace(membership, lease=lease, client=client)
    trusted = event.at >= lease.trust_at and now >= membership.outage.promised_until
    absent = set(event.absent) - {membership.name} if trusted else set()
    if isinstance(membership.role, Leader):
        step = leader.expire(membership.role, sorted(absent), now)
        return leading.publish(membership, step, now)
    if isinstance(membership.phase, Active):
        return leading.bid(membership) if job.lead.node in absent else (membership, [])
    # In the middle of a long log, the roster is of nodes that others have long since replaced.
    reading = now < membership.log.read_at + timeout_s
    if reading or not absent >= {*job.roster, job.lead.node} - {""}:
        return membership, []
    if isinstance(membership.phase, Rejoining):
        return leaving.sever(membership, "no other node of the job is left", now)
    return s.start_over(membership, now, forsaken=membership.log.nonce), []


def _check_every_s(membership: Membership) -> float:
    """Often on the leader, and on the one node that would take over from it first."""
    job, seldom_s = membership.job, config.RENEW_EVERY * membership.cluster.node_timeout_s
    if isinstance(membership.role, Leader):
        return min(seldom_s, config.CHECK_LEASES_S + config.CHECK_PER_NODE_S * len(job.roster))
    return min(seldom_s, config.CHECK_LEASES_S) if membership.name == job.deputy else seldom_s
