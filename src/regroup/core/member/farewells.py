"""What a job makes of a launcher that has stopped without the back end.

That launcher never decides anything again, so its farewell is a promise with no end (`outage`).
It must have no bid on its way. A leader must have no other change of the roster on its way either,
and its farewell counts only for those that have read as much of the log: the next in line polls in
its place, and has to know whom to ask.

If it has stopped ranks, the others end theirs and write their part of its checkpoint. The leader
drops it as one that has left on a signal, which spends no restart.
"""

from collections.abc import Iterator
from itertools import chain, islice

from regroup.core import config
from regroup.core import events as e
from regroup.core.actions import Output, Say, SendToMember
from regroup.core.job import leader
from regroup.core.job.leader_state import Leader
from regroup.core.job.state import Judging, Running
from regroup.core.member import leading
from regroup.core.member.state import Active, Membership, Online, Step
from regroup.core.text import signal_name
from regroup.core.wire import protocol as p
from regroup.core.wire.polls import Farewell

HEARERS = 16  # The first in line. Thousands may stop at once, so the rest hear by the next poll.


def say(membership: Membership, signum: int, stopped_ranks: bool, now: float) -> Step:
    """Just before it retires."""
    job = membership.job
    if membership.cluster.backend != "etcd" or not _is_done_deciding(membership):
        return membership, []
    farewell = Farewell(membership.name, signum, job.lead.term, membership.log.read, stopped_ranks)
    others = (name for name in line(membership) if name != membership.name)
    staying = (job.roster[name] for name in others if name not in membership.outage.farewells)
    sends: list[Output] = [
        SendToMember(one.name, (one.address, one.peer_port), farewell)
        for one in islice(staying, HEARERS)
    ]
    return membership.riding(stays_until=now + config.FAREWELL_S * bool(sends)), sends


def hear(membership: Membership, farewell: Farewell, now: float) -> Step:
    roster, known = membership.job.roster, membership.outage.farewells
    if farewell.sender in known or farewell.sender not in roster:
        return membership, []
    known = {name: one for name, one in known.items() if name in roster}
    membership = membership.riding(farewells={**known, farewell.sender: farewell}, farewell_at=now)
    if membership.stopping or not isinstance(membership.phase, Active):
        return membership, []
    text = f"node {roster[farewell.sender]} has left on {signal_name(farewell.signum)}"
    if not (_has_stopped_ranks(membership, farewell) and _is_running(membership)):
        return membership, [Say(text)]
    text += f", so training stops until {membership.cluster.where} lets the job decide what follows"
    attempt = membership.job.attempt
    # It goes before Cleared, or a leader that has missed the farewell might see a success.
    redo = [p.Redo(attempt.number)] if membership.name in attempt.present else []
    return membership, [Say(text), *redo]


def line(membership: Membership) -> Iterator[str]:
    """The members, in the order in which they would poll."""
    lead, roster = membership.job.lead.node, membership.job.roster
    return chain([lead] * (lead in roster), (name for name in roster if name != lead))


def has_promised(membership: Membership, name: str) -> bool:
    """For ever."""
    farewell, lead = membership.outage.farewells.get(name), membership.job.lead
    if farewell is None or farewell.term > lead.term:
        return False
    return name != lead.node or farewell.read <= membership.log.read


def ends_attempt(membership: Membership) -> Farewell | None:
    heard = membership.outage.farewells.values()
    return next((one for one in heard if _has_stopped_ranks(membership, one)), None)


def end_ranks(membership: Membership, now: float) -> Step:
    """With the back end, the leader has that done."""
    attempt, outage = membership.job.attempt, membership.outage
    if not (outage.farewells and membership.is_out) or outage.deserted == attempt.number:
        return membership, []
    told = p.Redo(attempt.number) in membership.outbox.standing
    if membership.stopping or not (told and _is_running(membership) and ends_attempt(membership)):
        return membership, []
    return membership.riding(deserted=attempt.number), [e.Deserted()]


def let_go(membership: Membership, now: float) -> Step:
    role, heard = membership.role, membership.outage.farewells
    if not heard:
        return membership, []
    if isinstance(role, Leader):
        signums = {name: one.signum for name, one in heard.items() if name in role.job.roster}
        if not signums:
            return membership, []
        return leading.publish(membership, leader.let_go(role, signums, now), now)
    # A bid ends this node's promises, so it waits until etcd can take it.
    vacant = membership.job.lead.node in heard
    able = membership.is_active_online
    back = able and membership.lease.renewed_at > membership.outage.farewell_at
    return leading.bid(membership) if vacant and back else (membership, [])


def _is_done_deciding(membership: Membership) -> bool:
    job, role = membership.job, membership.role
    if isinstance(role, Leader):
        changes = job.roster.keys() ^ role.job.roster.keys()
        return all(has_promised(membership, name) for name in changes)
    bidding = role is not None and role.after == membership.log.read
    online = isinstance(membership.client, Online)
    return online and not bidding and job.lead.node != membership.name


def _has_stopped_ranks(membership: Membership, farewell: Farewell) -> bool:
    return farewell.stopped_ranks and farewell.sender in membership.job.attempt.present


def _is_running(membership: Membership) -> bool:
    return isinstance(membership.job.phase, Running | Judging)
