"""How a job trains on while none of its launchers can reach etcd.

A fence keeps a node's ranks from training once the job may have gone on without it, and only a
member of the job can decide that. So the leader polls all members, spares too, and each that is cut
off as well promises to take no lease for run out, for one node timeout. If all have promised after
some moment, that is as good as a renewal at that moment.

No clocks are compared. A round begins when all have answered the last, so a node's answer in one
round is earlier than every promise of the next, and the poll after that hands it back. If one
member is silent, has etcd, or knows of another leader, the round never ends and all fences stay.
A node that is admitted later was not asked, and so begins with a promise. One that has left
need not be asked, and if that is the leader, the next in line polls (`farewells`).
"""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core import events as e
from regroup.core.actions import CheckPeers, Output, Say, SendToMember
from regroup.core.job.assigning import Member
from regroup.core.job.leader_state import Leader
from regroup.core.member import farewells
from regroup.core.member.leaving import outage_s
from regroup.core.member.state import Candidate, Membership, Round, Step
from regroup.core.wire import protocol as p
from regroup.core.wire.polls import Poll, Promise


def promise(membership: Membership, now: float) -> Membership:
    if membership.cluster.backend != "etcd":
        return membership
    return membership.riding(promised_until=now + membership.cluster.node_timeout_s)


def renewed(membership: Membership, now: float) -> Step:
    """Others may need a moment longer to find etcd again."""
    if now < _late_at(membership):
        return membership, []
    said = Say(f"{membership.cluster.where} is in reach again")
    return membership.riding(back_at=now), [said] if membership.is_riding else []


def polled(membership: Membership, poll: Poll, now: float) -> Step:
    outage, cluster = membership.outage, membership.cluster
    if outage.poll and _order(poll) < _order(outage.poll):
        return membership, []
    if outage.poll and _order(poll) != _order(outage.poll):
        membership = membership.riding(promise=None)
    membership = _shared(membership.riding(poll=poll, owed=True), poll.sender, now)
    outputs = list[Output]()
    if poll.farewell:
        membership, outputs = farewells.hear(membership, poll.farewell, now)
    # The launcher's clock has left a suspension out, and the others' promises have not.
    if poll.since is None or poll.since <= outage.suspended_at:
        return membership, outputs
    known_at = max(outage.extended_at, membership.lease.renewed_at)
    if poll.since <= known_at or now < _late_at(membership):
        return membership, outputs
    outputs += [e.Extended(poll.since), CheckPeers()]
    if not (
        membership.is_riding or _is_in_trouble(membership) or farewells.ends_attempt(membership)
    ):
        text = (
            f"{cluster.where} is out of reach, but all launchers hear each other, so training goes"
            f" on without it for up to {outage_s(cluster):g} s. A restart would have to wait for it"
        )
        outputs.append(Say(text))
    return membership.riding(extended_at=poll.since), outputs


def promised(membership: Membership, answer: Promise, now: float) -> Membership:
    membership, ours = _shared(membership, answer.sender, now), membership.outage.round
    if (answer.term, answer.round) != (ours.term, ours.number):
        return membership
    return membership.riding(
        round=replace(ours, answers={**ours.answers, answer.sender: answer.at})
    )


def deadline(membership: Membership) -> float:
    outage = membership.outage
    if _turn(membership) is not None:
        return outage.round.due_at if outage.round.due_at < math.inf else _late_at(membership)
    return _late_at(membership) if _owes(membership) else math.inf


def answer(membership: Membership, now: float) -> Step:
    """A poll that comes again has the same answer, so a round that never ends binds nobody."""
    asked, given = membership.outage.poll, membership.outage.promise
    if not (asked and _owes(membership) and _is_cut_off(membership, now)):
        return membership, []
    if given is None:
        given = Promise(membership.name, asked.term, asked.round, now)
        membership = promise(membership, now)
    membership, leader = _shared(membership, asked.sender, now), membership.job.roster[asked.sender]
    return membership.riding(owed=False, promise=given), [_send(membership, leader, given)]


def poll(membership: Membership, now: float) -> Step:
    role, ours, timeout_s = (
        membership.role,
        membership.outage.round,
        membership.cluster.node_timeout_s,
    )
    turn = _turn(membership) if _is_cut_off(membership, now) else None
    if turn is None:
        idle = Round(ours.term, ours.number + 1)
        return membership if ours.due_at == math.inf else membership.riding(round=idle), []
    job = role.job if isinstance(role, Leader) else membership.job
    term, staying, left = job.lead.term, job.roster, membership.outage.farewells
    begun = ours.due_at < math.inf and ours.term == term
    if begun and now < ours.due_at and len(ours.answers) + len(left) < len(staying):
        return membership, []
    # One that this leader has dropped may have become the leader before the log had that.
    asked = {**membership.job.roster, **staying}
    for name in left:
        if farewells.has_promised(membership, name):
            asked.pop(name, None)
    again_at = now + config.POLL_AGAIN * timeout_s
    if not begun:
        ours = Round(term, ours.number + 1, now, again_at)
    elif ours.answers.keys() >= asked.keys():
        next_at = ours.begun_at + config.POLL_EVERY * timeout_s * bool(ours.before_last)
        if now < next_at:
            return membership.riding(round=replace(ours, due_at=next_at)), []
        ours = Round(term, ours.number + 1, now, again_at, {}, ours.answers, ours.last)
    elif now < ours.due_at:
        return membership, []
    else:
        ours = replace(ours, due_at=again_at)
    since = {name: at for name, at in ours.before_last.items() if name in staying}
    question = Poll(
        membership.name, term, ours.number, None, turn, farewells.ends_attempt(membership)
    )
    polls = [
        _send(membership, member, replace(question, since=since.get(name)))
        for name, member in asked.items()
        if name not in ours.answers
    ]
    return membership.riding(round=ours), polls


def tell_unjudged(membership: Membership, now: float) -> Step:
    if not membership.is_out or membership.outbox.unjudged or not _is_in_trouble(membership):
        return membership, []
    ours, roster = membership.outage.round, membership.job.roster
    heard = {membership.name, *ours.answers, *membership.outage.farewells}
    silent = (f"node {one}" for name, one in roster.items() if name not in heard)
    unjudged = e.Unjudged(next(silent, "") if ours.due_at < math.inf else "")
    return membership.posting(unjudged=True), [unjudged]


def _is_in_trouble(membership: Membership) -> bool:
    return any(isinstance(fact, p.Trouble) for fact in membership.outbox.standing)


def _turn(membership: Membership) -> int | None:
    """Its place in line, if it is the one to poll."""
    if isinstance(membership.role, Leader):
        return 0
    if not farewells.has_promised(membership, membership.job.lead.node):
        return None
    for turn, name in enumerate(farewells.line(membership)):
        if not farewells.has_promised(membership, name):
            return turn if name == membership.name else None
    return None


def _order(poll: Poll) -> tuple[int, int, int]:
    return poll.term, poll.turn, poll.round


def _shared(membership: Membership, sender: str, now: float) -> Membership:
    shares = sender != membership.name and now >= _late_at(membership)
    return membership.riding(shared_at=now) if shares else membership


def _owes(membership: Membership) -> bool:
    """A bid may drop the leader, until the entry that it was for has been read."""
    asked, job, role = membership.outage.poll, membership.job, membership.role
    if not (asked and membership.outage.owed and asked.sender in job.roster):
        return False
    ours = asked.term == job.lead.term
    bidding = isinstance(role, Candidate) and role.after == membership.log.read
    return membership.is_active_online and ours and not bidding


def _late_at(membership: Membership) -> float:
    cluster = membership.cluster
    if cluster.backend != "etcd":  # A TCPStore does not come back.
        return math.inf
    return membership.lease.renewed_at + config.LATE * cluster.node_timeout_s


def _is_cut_off(membership: Membership, now: float) -> bool:
    helps_until = (
        membership.outage.back_at + config.AFTER_OUTAGE * membership.cluster.node_timeout_s
    )
    return now >= _late_at(membership) or now < helps_until


def _send(membership: Membership, to: Member, message: Poll | Promise) -> Output:
    if to.name == membership.name:
        return message
    return SendToMember(to.name, (to.address, to.peer_port), message)
