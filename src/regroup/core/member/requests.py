"""A launcher passes `regroup restart` and `regroup drain` on, and tells them what comes of it."""

from msgspec.structs import replace

from regroup.core.actions import Output, SetAside
from regroup.core.intervention import Reply, Request
from regroup.core.member.state import Active, Asking, Membership, Step
from regroup.core.snapshot import resume
from regroup.core.text import counted
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.progress import Account
from regroup.core.wire.snapshots import Resume

_SHOWN = 3  # Of the checkpoints that were set aside.


def begin(membership: Membership, request: Request) -> Step:
    if not isinstance(membership.phase, Active):
        why = "this launcher is in no job at present; SIGTERM ends it"
        return membership, [Reply(request.id, why, 1)]
    if (asking := membership.asking) and not asking.ended:
        why = f"a {asking.request.kind} is under way; ask again when that is over"
        return membership, [Reply(request.id, why, 1)]
    membership, replies = end(membership, "another request has come before the job trained again")
    return replace(membership, asking=Asking(request)), [*replies, i.Asked(request)]


def follow(membership: Membership, decision: p.Decision) -> Step:
    asking = membership.asking
    if asking is None:
        return membership, []
    request, attempt = asking.request, membership.job.attempt.number
    match decision:
        case i.Intervene() if decision.request.id == request.id:
            return _answered(membership), []
        case i.Declined() if decision.id == request.id:
            return end(_answered(membership), f"no {request.kind}: {decision.reason}")
        case i.Intervened(intervention=done) if decision.id == request.id:
            asking = replace(asking, ended=attempt + 1, step=done.step)
            lines = [] if done.step is None else [f"the ranks have stopped after step {done.step}"]
            return replace(membership, asking=asking), [Reply(request.id, line) for line in lines]
        case i.RollBack() if decision.id == request.id:
            return membership, [SetAside(attempt, request, membership.job.attempt.generation)]
        case i.RolledBack(outcome=outcome) if outcome.id == request.id:
            if outcome.error:
                return end(membership, rollback_line(outcome))
            return membership, [Reply(request.id, rollback_line(outcome))]
        case p.Dropped() if decision.member.name == membership.name:
            if request.kind == "drain" and asking.ended and not decision.is_lost:
                return end(membership, "this node is out of the job, and its launcher exits", 0)
            return end(membership, "this node was dropped from the job meanwhile")
        case p.Finish():
            return end(
                membership,
                f"the job has ended ({decision.outcome})",
                int(not asking.ended or decision.status != 0),
            )
    if request.kind == "restart" and asking.ended and attempt >= asking.ended:
        return _restarted(membership, asking, decision)
    return membership, []


def end(membership: Membership, text: str, status: int = 1) -> Step:
    asking = membership.asking
    replies: list[Output] = [Reply(asking.request.id, text, status)] if asking else []
    return replace(membership, asking=None), replies


def rollback_line(outcome: i.SetAside) -> str:
    if outcome.error:
        return f"no rollback: {outcome.error}. The job goes on from where it was"
    more = ", ..." * (len(outcome.folders) > _SHOWN)
    names = f": {', '.join(outcome.folders[:_SHOWN])}{more}" if outcome.folders else ""
    return f"{counted(len(outcome.folders), 'later checkpoint')} set aside{names}"


def _restarted(membership: Membership, asking: Asking, decision: p.Decision) -> Step:
    """With State it has worked only once the changed script has finished a step."""
    request = asking.request
    wanted = asking.step if request.from_step is None else request.from_step
    match decision:
        case p.Recovered():
            text = f"attempt {decision.attempt + 1} is up after {decision.downtime_s:.2f} s"
            text += f" ({decision.mode} restart)"
            if wanted is None and not request.state:
                return end(membership, text, 0)
            return membership, [Reply(request.id, text)]
        case p.Noted(note=p.Note(resumed=Resume() as resumed) as note):
            lines = [resume.line(resumed), *note.overridden]
            replies: list[Output] = [Reply(request.id, line) for line in lines]
            if note.state != request.state or wanted in (None, resumed.step):
                return membership, replies
            membership, last = end(membership, f"that is not step {wanted}; see the job's output")
            return membership, replies + last
        case p.Accounted(account=Account(spent=spent)) if not spent.final:
            if done := [one.last for one in spent.stretches if one.last > one.first]:
                return end(membership, f"the job trains again, and has finished step {done[-1]}", 0)
        case p.AttemptOver(verdict=p.Verdict(incident=incident)):
            return end(membership, f"the restarted script has failed: {incident.summary}")
    return membership, []


def _answered(membership: Membership) -> Membership:
    standing = (fact for fact in membership.outbox.standing if not isinstance(fact, i.Asked))
    return membership.posting(standing=tuple(standing))
