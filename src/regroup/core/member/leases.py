"""A launcher renews its own lease, and checks those of the nodes that it depends on."""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core.job import leader
from regroup.core.member import leading, leaving
from regroup.core.member import state as s
from regroup.core.member.state import Membership, Step
from regroup.core.wire import rendezvous as k

# In node timeouts.


def renew(membership: Membership, now: float) -> Step:
    if membership.cluster.alone or not membership.linked or now < membership.renew_at:
        return membership, []
    return replace(membership, renew_at=math.inf), [k.Renew(membership.name)]


def renewed(membership: Membership, event: k.Renewed, now: float) -> Membership:
    renew_at = now + config.RENEW_EVERY * membership.cluster.node_timeout_s
    current = event.node == membership.name
    membership = replace(membership, renewed_at=now, claimed=current, complaint="")
    return replace(membership, renew_at=renew_at if current else now)


def check(membership: Membership, now: float) -> Step:
    if membership.cluster.alone or not membership.linked or now < membership.check_at:
        return membership, []
    view = membership.view
    everyone = membership.job or membership.end or not membership.admitted
    nodes = {view.lead.node, *(view.roster if everyone else ())} - {""}
    return replace(membership, check_at=math.inf), [k.Check(tuple(sorted(nodes)))]


def checked(membership: Membership, event: k.Checked, now: float) -> Step:
    timeout_s, view = membership.cluster.node_timeout_s, membership.view
    # If we could not look for a while, the others may not have been able to renew.
    if (
        membership.checked_at is not None
        and event.at - membership.checked_at > config.BLIND * timeout_s
    ):
        membership = replace(membership, trust_at=event.at + timeout_s)
    deputy = next((name for name in view.roster if name != view.lead.node), None)
    every_s = config.RENEW_EVERY * timeout_s
    if membership.job or membership.name == deputy:
        every_s = min(
            every_s,
            config.CHECK_LEASES_S
            + config.CHECK_PER_NODE_S * len(view.roster) * bool(membership.job),
        )
    membership = replace(membership, checked_at=event.at, check_at=now + every_s)
    absent = set(event.absent) - {membership.name} if event.at >= membership.trust_at else set()
    if membership.job:
        return leading.led(membership, leader.expire(membership.job, sorted(absent), now))
    if membership.admitted:
        return leading.bid(membership) if view.lead.node in absent else (membership, [])
    # In the middle of a long log, the roster is of nodes that others have long since replaced.
    reading = now < membership.read_at + timeout_s
    if reading or not absent >= {*view.roster, view.lead.node} - {""}:
        return membership, []
    if membership.welcomed:
        return leaving.sever(membership, "no other node of the job is left", now)
    return replace(s.start_over(membership, now), nonce=membership.nonce), []
