"""A launcher renews its own claim, and checks those of the nodes that it depends on."""

import math

from msgspec.structs import replace

from regroup.core import job, leading, leaving
from regroup.core import linkage as k
from regroup.core import presence_state as s
from regroup.core.presence_state import Presence, Step

# In node timeouts.
RENEW_EVERY = 0.2
HOLD = 0.9  # Ranks live this long after a renewal, so that they are gone before the claim is.
_GAP = 0.5

_CHECK_S = 0.1
_CHECK_PER_NODE_S = 0.0005


def renew(presence: Presence, now: float) -> Step:
    if presence.cluster.alone or not presence.linked or now < presence.renew_at:
        return presence, []
    return replace(presence, renew_at=math.inf), [k.Renew(presence.name)]


def renewed(presence: Presence, event: k.Renewed, now: float) -> Presence:
    renew_at = now + RENEW_EVERY * presence.cluster.node_timeout_s
    current = event.node == presence.name
    presence = replace(presence, renewed_at=now, claimed=current, complaint="")
    return replace(presence, renew_at=renew_at if current else now)


def check(presence: Presence, now: float) -> Step:
    if presence.cluster.alone or not presence.linked or now < presence.check_at:
        return presence, []
    view = presence.view
    everyone = presence.job or presence.end or not presence.admitted
    nodes = {view.lead.node, *(view.roster if everyone else ())} - {""}
    return replace(presence, check_at=math.inf), [k.Check(tuple(sorted(nodes)))]


def checked(presence: Presence, event: k.Checked, now: float) -> Step:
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
        return leading.led(presence, job.expire(presence.job, sorted(absent), now))
    if presence.admitted:
        return leading.bid(presence) if view.lead.node in absent else (presence, [])
    # In the middle of a long log, the roster is of nodes that others have long since replaced.
    reading = now < presence.read_at + timeout_s
    if reading or not absent >= {*view.roster, view.lead.node} - {""}:
        return presence, []
    if presence.welcomed:
        return leaving.sever(presence, "no other node of the job is left", now)
    return replace(s.start_over(presence, now), nonce=presence.nonce), []
