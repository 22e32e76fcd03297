"""Decisions, put into words for the console."""

import math

from regroup.core.diagnosis.incident import Divergence, Incident, Straggler
from regroup.core.intervention import Intervention
from regroup.core.snapshot import divergence, resume, saving
from regroup.core.text import name_ranks, quote, signal_name
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.snapshots import Resume

_SCREEN = 16  # A longer traceback pushes the first line off the screen, so that is said again.
_MAX_OTHERS = 3
_OF_ALL_ITS_RANKS = ("mismatch", "node-lost", "diverged", "unhealthy")


def verdict_lines(verdict: p.Verdict, max_restarts: int) -> list[str]:
    """What happened, to whom, and what follows. Lines that begin with a space are quoted text."""
    return [*incident_lines(verdict.incident), _sequel(verdict, max_restarts)]


def incident_lines(incident: Incident) -> list[str]:
    lines = _description(incident)
    if incident.injected:
        lines.append("This fault was injected (--inject).")
    for other in incident.other_errors[:_MAX_OTHERS]:
        lines.append(f"Another error, on {name_ranks(other.ranks)}:")
        lines += quote(other.traceback)[-3:]
    if len(incident.other_errors) > _MAX_OTHERS:
        lines.append(f"{len(incident.other_errors) - _MAX_OTHERS} more errors: see --report.")
    if incident.victims:
        role = "Stopped" if incident.rank is None else "Victims, not at fault"
        lines.append(f"{role}: {name_ranks(incident.victims)}.")
    return lines


def news_lines(decision: p.Decision) -> list[str]:
    """For any decision but a verdict. Most are worth no word."""
    match decision:
        case p.Recovered():
            return [_recovery_line(decision)]
        case i.Intervened(spare=False):
            return [_purpose_line(decision.intervention)]
        case p.Notice():
            return _notice_lines(decision)
        case p.Straggling():
            return [straggler_line(decision.straggler)]
        case p.Noted(note=p.Note(resumed=Resume() as resumed)):
            return [resume.line(resumed)]
        case p.Noted(note=p.Note(passed=Divergence() as passed)):
            return [divergence.passed(passed)]
        case p.Saved(checkpoints=checkpoints, quiet=quiet):
            return [saving.outcome(one) for one in checkpoints if one.error or not quiet]
        case p.Remark(text=text) | p.GiveUp(reason=text):
            return [text]
        case p.Dropped(why=why) if why:
            return [f"node {decision.member} has left: {why}"]
        case p.Unfit(incident=Incident() as incident):
            return incident_lines(incident)
        case p.Dropped(early=True):
            return [f"node {decision.member} is dropped from the job: its port refuses connections"]
        case p.Dropped(signum=None):
            return [f"node {decision.member} is dropped from the job"]
        case p.Dropped(signum=int(signum)):
            return [f"node {decision.member} has left, on {signal_name(signum)}"]
    return []


def earned_line(earned: p.Earned, max_restarts: int) -> str:
    left = max_restarts - earned.restarts
    verb = "is" if left == 1 else "are"
    return f"progress has earned a restart back; {left} of {max_restarts} {verb} left."


def _notice_lines(notice: p.Notice) -> list[str]:
    incident = notice.incident
    lines = _description(incident, "still waiting")
    end = f"It becomes a hang in {notice.left_s:.0f} s, at the timeout."
    if notice.left_s == math.inf:
        end = "With --progress-timeout SECONDS it would become a hang."
    return [*lines, f"This is only a notice. {end}"]


def straggler_line(straggler: Straggler) -> str:
    host = f" It runs on {straggler.host}." if straggler.host else ""
    where = f" While they wait, it is {straggler.where}." if straggler.where else ""
    return (
        f"rank {straggler.rank} is a straggler: the others spent {straggler.share:.0%} of the last"
        f" {straggler.over_s:.0f} s waiting for it, about {straggler.lost_s:g} s.{host}{where}"
    )


def _description(incident: Incident, occasion: str = "") -> list[str]:
    quoted = quote(incident.traceback or "") if incident.kind != "mismatch" else []
    first = headline(incident, occasion, brief=bool(quoted))
    lines = [first + (":" if quoted else "."), *quoted]
    if len(quoted) > _SCREEN:
        lines.append(headline(incident, occasion, brief=False))
    lines += incident.notes
    for party in incident.parties:
        where = f", at {party.where}" if party.where else ""
        lines.append(f"    {name_ranks(party.ranks)}: {party.doing}{where}")
    if len(incident.ranks) > 1 and incident.kind not in _OF_ALL_ITS_RANKS:
        lines.append(f"That goes for each of {name_ranks(incident.ranks)}.")
    return lines


def _purpose_line(intervention: Intervention) -> str:
    """For whoever reads the job's output later, and was not the one who asked."""
    back = "" if intervention.from_step is None else f" --from {intervention.from_step}"
    asked = {
        "restart": f"`regroup restart{back}`",
        "drain": f"`regroup drain` on {intervention.host}",
        "swap": f"--swap-stragglers, which swaps {intervention.host} out",
    }
    return f"restarting on purpose, for {asked[intervention.kind]}."


def _recovery_line(recovered: p.Recovered) -> str:
    """Its ranks have their groups. What was lost is said when training is back."""
    cause = "the last was ended" if recovered.on_purpose else "the fault"
    return (
        f"attempt {recovered.attempt + 1} is up, {recovered.downtime_s:.2f} s after {cause}"
        f" ({recovered.mode} restart)."
    )


def headline(incident: Incident, occasion: str = "", brief: bool = False) -> str:
    occasion = occasion or {"hang": "hang", "mismatch": "mismatch"}.get(incident.kind, "")
    if incident.kind == "node-lost":
        whose = f", and the job lost {name_ranks(incident.ranks)}" if incident.ranks else ""
        return f"{incident.summary}{whose}"
    if incident.kind == "diverged":
        whose = f" on {name_ranks(incident.ranks)}" if incident.ranks else ""
        return f"diverged{whose}: {incident.summary}"
    if incident.kind == "unhealthy":
        return f"unhealthy: {incident.summary}"
    if incident.rank is None:
        return f"{occasion or 'failure'}, and no rank is blamed: {incident.summary}"
    where = ", ".join(filter(None, [incident.host, f"pid {incident.pid}" if incident.pid else ""]))
    who = f"{occasion and occasion + ': '}rank {incident.rank}{where and f' ({where})'}"
    match incident.kind:
        case "exception":
            return f"{who} raised {'an exception' if brief else incident.summary}"
        case "signal":
            return f"{who} was {incident.summary}"
        case "abort":
            return f"{who} called regroup.abort({incident.summary!r})"
    return f"{who} {incident.summary}"


def _sequel(verdict: p.Verdict, max_restarts: int) -> str:
    match verdict.then:
        case "restart" if verdict.delay_s:
            return (
                f"Restarting in {verdict.delay_s:g} s, as the same failure keeps coming with no"
                f" progress (restart {verdict.restarts} of {max_restarts})."
            )
        case "restart" if verdict.incident.kind == "unhealthy":
            return "Restarting without that node, which spends none of --max-restarts."
        case "restart":
            return f"Restarting ({verdict.restarts} of {max_restarts})."
        case "budget-spent" if max_restarts:
            return f"Not restarting: {max_restarts} of {max_restarts} restarts used."
        case "budget-spent" if verdict.in_place:
            return "Not restarting, though a restart in place was possible: give --max-restarts N."
        case "budget-spent":
            return "Not restarting: allow restarts with --max-restarts N, before the script."
        case "status-listed":
            return f"Not restarting: status {verdict.incident.status} is in --no-restart-on."
        case "severed":
            return "Not restarting: this node cannot go on without the others."
        case "unfit":
            return "Not restarting: this node is not fit to train, and there is no other."
        case "would-repeat":
            return "Not restarting: a restart would meet the same error."
        case "user-quit":
            return "Not restarting: the debugger was quit."
    return "Not restarting: the job was told to stop."
