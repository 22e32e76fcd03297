"""What a launcher makes of each decision in the job's log."""

from msgspec.structs import replace

from regroup.core import config
from regroup.core import events as e
from regroup.core.actions import Identify, Output, Say, Show
from regroup.core.job import abridging, assigning
from regroup.core.job.state import Waiting, apply, as_of
from regroup.core.member import hooks, leading, leaving, requests, watching
from regroup.core.member import state as s
from regroup.core.member.state import Active, Joining, Membership, Retiring, Step
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r


def begin(membership: Membership, summary: r.Summary, now: float) -> Membership:
    """In place of the entries before it."""
    log = replace(membership.log, read=summary.read, read_at=now)
    job, report = abridging.summary_in_full(summary.job, summary.report)
    report = replace(report, ignored_records=membership.report.ignored_records)
    return replace(membership, job=as_of(job, now), report=report, log=log)


def read(membership: Membership, entry: r.Entry, now: float) -> Step:
    """It waits for a renewal after a suspension, or if it would start ranks on an old one."""
    if membership.lease.stale_at is None:
        after, outputs = _read(membership, entry, now)
        starts = any(isinstance(one, e.Assigned) and one.place for one in outputs)
        if not starts or membership.cluster.alone or now <= membership.lease.fresh_until:
            return after, outputs
        membership = s.await_renewal(membership, now)
    log = replace(membership.log, unread=(*membership.log.unread, entry))
    return replace(membership, log=log), []


def _read(membership: Membership, entry: r.Entry, now: float) -> Step:
    log = replace(membership.log, read=entry.number + 1, read_at=now, date=entry.date)
    membership, outputs = replace(membership, log=log), list[Output]()
    before = membership.job
    for short in entry.decisions:
        attempt = membership.job.attempt
        decision = abridging.in_full(short, membership.job)
        job = apply(membership.spec, membership.job, decision, now)
        membership = replace(s.recorded(membership, decision, now), job=job)
        if not isinstance(membership.phase, Joining):
            outputs += _pass_on(decision, membership.name, membership.name in attempt.present)
        elif isinstance(decision, p.Finish):
            text = "a job with this id has just ended; waiting for the nodes of the next"
            return s.start_over(membership, now + config.JOIN_AGAIN_S, log.nonce), [Say(text)]
        membership, replies = requests.follow(membership, decision)
        outputs += [*replies, *hooks.follow(membership, decision)]
        membership, more = _follow(membership, decision, now)
        outputs += more
        if isinstance(membership.phase, Retiring):
            break
    if membership.job.roster is not before.roster or membership.job.lead is not before.lead:
        membership, more = watching.follow(membership, now)
        outputs += more
    return membership, outputs + leading.summarise(membership)


def _pass_on(decision: p.Decision, name: str, has_ranks: bool) -> list[Output]:
    """To the console and, if it concerns them, to the launcher's other parts."""
    if isinstance(decision, p.Dropped) and decision.member.name == name:
        return []
    concerns = decision.node in (None, name) if isinstance(decision, p.Stop) else has_ranks
    concerns |= isinstance(decision, p.Earned)
    return [Show(decision), decision] if concerns else [Show(decision)]


def _follow(membership: Membership, decision: p.Decision, now: float) -> Step:
    name, standing = membership.name, membership.outbox.standing
    active = isinstance(membership.phase, Active)
    match decision:
        case p.Lead():
            membership, outputs = leading.follow(membership, decision, now)
            return s.tell_again(s.check_now(membership, now)), outputs
        case p.Admitted() if name in membership.job.roster and not active:
            spare = [] if isinstance(membership.job.phase, Waiting) else [e.Spare()]
            identify = Identify(name, membership.log.nonce)
            return replace(membership, phase=Active()), [identify, *spare]
        case p.Refused() if decision.node == name:
            return leaving.sever(membership, decision.reason, now)
        case p.Dropped(signum=int(signum)) if decision.member.name == name:
            return leaving.finish(membership, p.Finish("stopped", 128 + signum), now)
        case p.Dropped(is_lost=False, status=status) if decision.member.name == name:
            end = p.Finish("failed" if status else "stopped", status)
            said = Say(f"this node leaves the job: {decision.why}")
            return leaving.finish(membership, end, now)[0], [said]
        case p.Dropped() if decision.member.name == name:
            return _evicted(membership, decision.early, now)
        case p.StartAttempt() if active:
            stops = (
                fact for fact in standing if isinstance(fact, p.StopAsked | p.Broken | i.Asked)
            )
            place = assigning.place(
                decision.assignments, name, decision.attempt, decision.store_port
            )
            generation = membership.job.attempt.generation
            place = place and replace(place, generation=generation, reload=decision.reload)
            place = place and replace(place, mixed=decision.mode != "in-process")
            place = place and replace(place, repeats=decision.repeats)
            spare = [] if place else [e.Spare()]
            return membership.posting(standing=tuple(stops)), [e.Assigned(decision, place), *spare]
        case p.Release():
            others = (fact for fact in standing if not isinstance(fact, p.Returned))
            return membership.posting(standing=tuple(others)), []
        case p.Noted(note=note):
            return membership.posting(standing=tuple(f for f in standing if f != note)), []
        case p.Unfit() if decision.node == name:
            return replace(membership, unfit=True), []
        case p.Finish():
            return leaving.retiring(membership, decision, now), []
    return membership, []


def _evicted(membership: Membership, early: bool, now: float) -> Step:
    for fact in membership.outbox.standing:
        if isinstance(fact, p.StopAsked | p.Broken):
            return leaving.finish(membership, leaving.own_end(fact), now)
    membership = replace(
        membership.posting(ready=False, standing=(), unsent=()),
        member=s.renamed(membership.member),
        phase=s.Rejoining(now),
        role=None,
        lease=replace(membership.lease, held=False),
    )
    why = "which was silent too long"
    if early:
        why = f"whose port {membership.member.peer_port} refused a launcher; look for a firewall"
    text = f"the job has gone on without this node, {why}"
    return s.renew_now(membership, now), [Say(text), e.Evicted()]
