"""How a node ends its ranks. Each step has a deadline, after which the next one is taken.

    after a failure:  abort --> SIGTERM --> SIGKILL --> kill the keeper
    in place:         abort --> SIGKILL, unless the rank has parked by its abort_timeout
    on a stop:        the stop's signal --> SIGKILL --> kill the keeper

A rank that takes the abort is spared the SIGTERM, so that its `finally` blocks can finish. Once
a victim's script has ended, its threads and atexit handlers are hurried only if a restart waits.
"""

import math
import signal

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core import config
from regroup.core.job import restart_mode
from regroup.core.node.state import Ending, Idle, Node, Rank, Step
from regroup.core.text import name_ranks, signal_name
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p


def abort(node: Node, verdict: p.Verdict | None, now: float) -> Step:
    if isinstance(node.phase, Idle | Ending):
        return node, [a.Store("close")] if isinstance(node.phase, Idle) else []
    node = _begin(node, now)
    last = verdict is not None and verdict.then != "restart"
    reason = _reason(verdict) if verdict else "the attempt was ended"
    allowed = verdict is not None and verdict.then == "restart" and verdict.in_place
    spoils = allowed and (node.place.nodes > 1 or any(rank.inside for rank in node.ranks))
    ranks, aborts = [], list[a.Output]()
    for rank in node.ranks:
        if allowed and rank.inside and restart_mode.can_stay(rank, node.ranks):
            rank = replace(rank, staying=True, kill_at=now + rank.inside.abort_timeout_s)
        elif rank.alive:
            rank = replace(rank, term_at=_term_at(rank, last, now))
        ranks.append(rank)
        if rank.alive and rank.probes:
            aborts.append(a.TellProbes(rank.worker, m.Abort(reason, rank.staying, spoils)))
        if rank.staying and rank.asked:  # It has not answered, and may be stopped.
            aborts.append(a.TellKeeper(rank.worker, m.Signal(signal.SIGCONT)))
    remind_at = now + config.REMIND_AFTER_S if verdict else math.inf
    ending = Ending(reason, remind_at, now + config.CLOSE_STORE_S, last)
    return replace(node.having(ranks), phase=ending), aborts


def stop(node: Node, signum: int, now: float) -> Step:
    if node.stop is not None:
        return node, []  # It was leaving, and now the whole job stops.
    node = replace(node, stop=signum)
    if isinstance(node.phase, Idle):
        return node, []
    node = _begin(node, now)
    node = node.having(replace(rank, term_at=math.inf) for rank in node.ranks if _is_hurried(rank))
    again = " Press Ctrl-C again to kill them." if signum == signal.SIGINT else ""
    text = f"{signal_name(signum)}: the ranks have {node.spec.grace_s:g} s to stop.{again}"
    signals = [_signal(node, rank, signum) for rank in node.ranks if not rank.swept]
    dismissals = [a.TellProbes(rank.worker, m.Dismiss()) for rank in node.ranks if rank.probes]
    return node, [a.Say(text), *signals, *dismissals]


def dismiss(node: Node, now: float) -> Node:
    """Ranks that are parked, or still run, have no next attempt to wait for."""
    if isinstance(node.phase, Idle) and all(rank.swept for rank in node.ranks):
        return node
    return _begin(node, now)


def kill(node: Node, now: float) -> Step:
    left = [rank for rank in node.ranks if not rank.swept]
    kills: list[a.Output] = [a.TellKeeper(rank.worker, m.Kill(everything=True)) for rank in left]
    return node.having(_killed(node, rank, now) for rank in left), kills


def reported(node: Node, rank: Rank, now: float) -> Rank:
    if _aborting(node) and rank.evidence.diagnostics.ended_at is not None:
        last = isinstance(node.phase, Ending) and node.phase.last
        last |= node.settle is not None and node.settle.last
        return replace(rank, term_at=_term_at(rank, last, now))
    return rank


def cannot_stay(node: Node, rank: Rank, word: m.CannotStay, now: float) -> Step:
    if not isinstance(node.phase, Ending):
        return node, []
    said: list[a.Output] = [a.Say(f"a rank is killed: {word.reason}", once=True)]
    if rank.staying:
        said = [a.Say(f"rank {rank.evidence.rank} gets a new process: {word.reason}")]
    if word.stuck:
        return node.having([_killed(node, rank, now)]), [*said, a.TellKeeper(rank.worker, m.Kill())]
    leaving = replace(rank, staying=False, parked=False, kill_at=now + node.spec.grace_s)
    return node.having([leaving]), said


def detached(node: Node, rank: Rank, now: float) -> Rank:
    """A wrapper script must not go on to its next line after its Python was aborted."""
    if _aborting(node) and not rank.evidence.diagnostics.own and not rank.probes:
        return replace(rank, term_at=now)
    return rank


def deadline(node: Node) -> float:
    if not isinstance(node.phase, Ending):
        return math.inf
    moments = (min(rank.term_at, rank.kill_at) for rank in node.ranks if not rank.swept)
    return min(node.phase.remind_at, node.phase.close_store_at, *moments)


def escalate(node: Node, now: float) -> Step:
    ending = node.phase
    if not isinstance(ending, Ending) or now < deadline(node):
        return node, []
    actions: list[a.Output] = []
    changed, overdue, hurried = [], [], []
    for rank in node.ranks:
        if rank.swept:
            continue
        if now >= rank.kill_at:
            changed.append(_killed(node, rank, now))
            actions.append(a.TellKeeper(rank.worker, m.Kill()))
            if rank.staying and rank.inside:
                late = f"did not leave its function within {rank.inside.abort_timeout_s:g} s"
                actions.append(a.Say(f"rank {rank.evidence.rank} {late}, and gets a new process"))
            elif rank.alive:
                overdue.append(rank)
        elif now >= rank.term_at:
            changed.append(replace(rank, term_at=math.inf))
            actions += [_signal(node, rank, signal.SIGTERM)] if rank.alive else []
            hurried += [rank] if _is_hurried(rank) else []
    actions += [_say_killed(node, overdue)] if overdue else []
    actions += [_say_hurried(hurried)] if hurried else []
    if now >= ending.close_store_at:
        ending = replace(ending, close_store_at=math.inf)
        actions.append(a.Store("close"))
    if now >= ending.remind_at:
        ending = replace(ending, remind_at=math.inf)
        actions += _remind(node, ending.reason)
    return replace(node.having(changed), phase=ending), actions


def _aborting(node: Node) -> bool:
    return isinstance(node.phase, Ending) and node.stop is None


def _begin(node: Node, now: float) -> Node:
    if isinstance(node.phase, Ending):
        return replace(node, phase=replace(node.phase, remind_at=math.inf))
    ranks = (replace(rank, kill_at=now + node.spec.grace_s) for rank in node.ranks)
    return replace(node.having(ranks), phase=Ending())


def _term_at(rank: Rank, last: bool, now: float) -> float:
    if not rank.probes:
        return now
    said = rank.evidence.diagnostics
    if said.ended_at is None:
        return now + config.TAKE_ABORT_S
    victim = said.raised is not None and said.raised.nature != "own"
    return now + config.VICTIM_EXIT_S if victim and not last else math.inf


def _is_exiting(rank: Rank) -> bool:
    """Its script has ended, and threads or atexit handlers keep its Python alive."""
    return rank.alive and bool(rank.probes) and rank.evidence.diagnostics.ended_at is not None


def _is_hurried(rank: Rank) -> bool:
    return _is_exiting(rank) and rank.term_at < math.inf


def _say_hurried(ranks: list[Rank]) -> a.Say:
    return a.Say(
        f"sending SIGTERM to {name_ranks([rank.evidence.rank for rank in ranks])}, whose threads or"
        f" atexit handlers have held up the restart for {config.VICTIM_EXIT_S:g} s; what they have"
        " not finished, such as a tracker's upload, is lost. Finish it in a `finally` block, which"
        " has all of --shutdown-timeout"
    )


def _say_killed(node: Node, ranks: list[Rank]) -> a.Say:
    who = name_ranks([rank.evidence.rank for rank in ranks])
    text = f"killing {who} after {node.spec.grace_s:g} s (--shutdown-timeout)"
    if any(map(_is_exiting, ranks)):
        text += (
            "; threads or atexit handlers were still busy. Raise the timeout if they had work to"
            " finish, such as a tracker's upload; make a thread that never ends a daemon"
        )
    return a.Say(text)


def _killed(node: Node, rank: Rank, now: float) -> Rank:
    give_up_at = min(rank.give_up_at, now + node.spec.unkillable_s + config.KEEPER_SLACK_S)
    rank = replace(rank, staying=False, parked=False)
    return replace(rank, term_at=math.inf, kill_at=math.inf, give_up_at=give_up_at)


def _signal(node: Node, rank: Rank, signum: int) -> a.Output:
    if node.spec.mode != "program":
        return a.TellKeeper(rank.worker, m.Signal(signum))
    # A wrapper gets it along with its Pythons: its traps run, and its next line does not.
    pids = (rank.evidence.pid, *rank.probes) if rank.probes else ()
    grace_s = node.spec.grace_s if node.stop is not None else 0.0
    return a.TellKeeper(rank.worker, m.Signal(signum, pids, True, grace_s))


def _remind(node: Node, reason: str) -> list[a.Output]:
    slow = [r.evidence.rank for r in node.ranks if r.alive and not (r.staying or _is_hurried(r))]
    inside = {r.evidence.rank: r.inside for r in node.ranks if r.staying and not r.parked}
    if not (slow or inside):
        return []
    if slow:
        wait = f"may take up to {node.spec.grace_s:g} s to clean up (--shutdown-timeout)"
    else:
        timeout_s = max(call.abort_timeout_s for call in inside.values() if call)
        wait = f"may take up to {timeout_s:g} s to leave the function (abort_timeout)"
    return [a.Say(f"{reason}; {name_ranks(slow or list(inside))} {wait}")]


def _reason(verdict: p.Verdict) -> str:
    incident = verdict.incident
    who = "the job" if incident.rank is None else f"rank {incident.rank}"
    return f"{who} failed: {incident.summary}"
