"""The launcher's part that follows its ranks' progress.

Every node keeps an account of the attempt, and hands it in with Cleared, so the job's account
survives the loss of any. While all is well only the first node says anything, and only once.
"""

import math
from collections.abc import Mapping

from msgspec.structs import asdict, replace

from regroup.core import config
from regroup.core import events as e
from regroup.core.actions import Output, Say
from regroup.core.progress import accounting, idleness, paces, rank_account, usual_stalls
from regroup.core.progress.goal import Goal, loop_of
from regroup.core.progress.rank_account import RankAccount
from regroup.core.report import Report, with_spent, with_time
from regroup.core.snapshot import tree
from regroup.core.spec import JobSpec, Place
from regroup.core.wire import protocol as p
from regroup.core.wire.peers import Paces, PeerMessage
from regroup.core.wire.progress import Account, Idle, Progress, Progressed, Spent, Waits, extent
from regroup.core.wire.record import Record
from regroup.core.wire.rendezvous import Entry

_End = p.Trouble | p.Collect | p.EndAttempt | p.Stop | e.Evicted | e.Orphaned | e.Deserted
_FromJob = e.Assigned | Entry | p.Accounted | p.Notice | p.AttemptOver | p.Cleared
_OfWaits = Waits | Paces | PeerMessage | e.PeerLost
Input = e.Tick | e.FromWorker | e.Suspended | _FromJob | _End | _OfWaits

_BLIND = (
    "--progress-timeout cannot be held outside a loop of regroup.State: torch's flight recorder"
    " is off or does not cover this job's backend, so its collectives cannot be seen."
)


class Attempt(Record, frozen=True):
    """One in which this node has ranks."""

    place: Place
    started_at: float
    goal: Goal
    loops: Mapping[str, str]  # What earlier attempts have called each State's.
    new_s: float  # The progress of those attempts,
    earned: int  # and how many restarts the job has earned with this one's.
    ranks: Mapping[int, RankAccount] = {}  # By worker.
    moved_at: float = math.inf  # Never, until the job is known to have steps or collectives.
    gap: idleness.Gap = idleness.Gap()
    idle: Idle | None = None  # As the leader has been told.
    told: tuple[bool, ...] = ()  # Of the last Account: whether it had steps, a pace, was back.
    ended: tuple[float, bool] | None = None  # When it was cut short, and whether it was training.
    cleared: Spent | None = None
    over: bool = False
    pacing: paces.Pacing = paces.Pacing()


class NodeProgress(Record, frozen=True):
    spec: JobSpec
    started_at: float
    step: int | None = None  # How many are done.
    step_s: float | None = None  # What one has taken of late.
    attempt: Attempt | None = None
    pauses: idleness.Pauses = (0.0, 0.0)
    stalls: usual_stalls.Stalls = usual_stalls.Stalls()
    woke_at: float = -math.inf  # From a suspension.
    date: float = 0.0  # How far the log's clock is ahead of the launcher's.
    announced: int = -1  # The last attempt whose incident's loss has been said.
    said_blind: bool = False


Step = tuple[NodeProgress, list[Output]]


def up_to(report: Report, progress: NodeProgress, now: float) -> Report:
    """With this node's own account of the attempt that is running. Losses are only the log's."""
    if report.outcome != "running" or not report.timeline:
        return report
    if progress.attempt is None:
        return replace(report, time=None)
    return replace(with_own(report, progress, now), incidents=report.incidents)


def with_own(report: Report, progress: NodeProgress, now: float) -> Report:
    """Also for a node whose part has ended while the job's log has not."""
    if attempt := progress.attempt:
        cut_short = attempt.ended is not None or report.outcome != "running"
        own = spent(progress, attempt, now, cut_short)
        report = with_spent(report, attempt.place.attempt, own)
    elif not any(span.spent and span.spent.final for span in report.timeline[-1:]):
        return replace(report, time=None)
    return with_time(report, now + progress.date)


def spent(progress: NodeProgress, attempt: Attempt, now: float, cut_short: bool = False) -> Spent:
    if attempt.cleared:
        return attempt.cleared
    rank = _furthest(attempt)
    if cut_short:
        at, training = attempt.ended or (now, rank.is_training)
        own = replace(rank_account.failed(rank), ended_s=_on_its_clock(rank, at))
        own = replace(own, training=training)
    else:
        own = rank_account.until(rank, _on_its_clock(rank, now))
    launch_s = attempt.started_at - progress.started_at if attempt.place.attempt == 0 else 0.0
    return _rounded(replace(own, launch_s=launch_s, final=cut_short))


def deadline(progress: NodeProgress) -> float:
    running = progress.attempt and not progress.attempt.ended
    return min(_idle_at(progress), progress.stalls.tell_at) if running else math.inf


def _idle_at(progress: NodeProgress) -> float:
    attempt = progress.attempt
    if attempt is None or attempt.idle or attempt.over:
        return math.inf
    terms = _terms(progress, attempt)
    return attempt.moved_at + min(terms.notice_s, terms.limit_s or math.inf)


def decide(progress: NodeProgress, event: Input, report: Report, now: float) -> Step:
    attempt = progress.attempt
    if isinstance(event, _OfWaits):
        return _of_waits(progress, attempt, event, now) if attempt else (progress, [])
    match event:
        case e.FromWorker(message=Progress() as news) if attempt and not attempt.cleared:
            return _hear(progress, attempt, event.worker, news, now)
        case Entry():
            return replace(progress, date=event.date - now), []
        case e.Suspended():
            return replace(progress, woke_at=now), []
        case e.Assigned():
            return _begin(progress, event, report, now), []
        case p.Accounted():
            return _announce(progress, event.account, report)
        case p.Notice() if attempt and attempt.place.node_rank == 0 and not attempt.cleared:
            return progress, [Account(attempt.place.attempt, spent(progress, attempt, now))]
        case e.Tick() if attempt:
            stalls, facts = usual_stalls.check(progress.stalls, attempt.place.attempt, now)
            if now >= _idle_at(progress):
                idle = replace(_terms(progress, attempt), idle_s=now - attempt.moved_at)
                attempt, facts = replace(attempt, idle=idle), [*facts, idle]
            return replace(progress, attempt=attempt, stalls=stalls), facts
        case p.Cleared() if attempt and not attempt.cleared:
            attempt = replace(attempt, cleared=_final(progress, attempt, now))
        case p.AttemptOver() if attempt:
            attempt = replace(attempt, over=True)
        case p.Collect(purpose="hang" | "status"):
            pass
        case _ if attempt and not attempt.ended and isinstance(event, _End):
            attempt = replace(attempt, ended=(now, _furthest(attempt).is_training))
    return progress if attempt is progress.attempt else replace(progress, attempt=attempt), []


def with_account(progress: NodeProgress, cleared: p.Cleared) -> p.Cleared:
    return replace(cleared, spent=progress.attempt.cleared) if progress.attempt else cleared


def _of_waits(progress: NodeProgress, attempt: Attempt, event: _OfWaits, now: float) -> Step:
    place, spec, pacing = attempt.place, progress.spec, attempt.pacing
    match event:
        case Waits():
            stalls, facts = usual_stalls.hear(progress.stalls, event, spec, place.attempt, now)
            return replace(progress, stalls=stalls), facts
        case Paces():
            pacing, outputs = paces.from_ranks(pacing, place, event)
        case PeerMessage(attempt=place.attempt, body=Paces() as theirs) if tree.is_from(
            event, pacing.nodes
        ):
            pacing, outputs = paces.from_node(pacing, place, theirs, spec.swap_stragglers)
        case e.PeerLost(attempt=place.attempt) if not (attempt.ended or attempt.cleared):
            pacing, outputs = paces.lost(pacing)
        case _:
            return progress, []
    return replace(progress, attempt=replace(attempt, pacing=pacing)), outputs


def _begin(progress: NodeProgress, event: e.Assigned, report: Report, now: float) -> NodeProgress:
    place, stalls = event.place, usual_stalls.Stalls(progress.stalls.seen)
    known = (one.attempt for one in report.incidents if one.lost_s is not None)
    progress = replace(progress, announced=max(known, default=-1), stalls=stalls)
    if place is None:
        return replace(progress, attempt=None, step=None, step_s=None)
    earlier = [span.spent for span in report.timeline if span.spent]
    loops = {stretch.state: stretch.loop for one in earlier for stretch in one.stretches}
    new_s = sum(one.new_s for one in earlier)
    earned = int(new_s // (progress.spec.earn_restart_s or math.inf))
    moved_at = now if any(one.begun_s is not None for one in earlier) else math.inf
    attempt = Attempt(place, now, accounting.goal(report), loops, new_s, earned, moved_at=moved_at)
    return replace(progress, attempt=replace(attempt, pacing=paces.Pacing(event.start.assignments)))


def _hear(
    progress: NodeProgress, attempt: Attempt, worker: int, news: Progress, now: float
) -> Step:
    rank = attempt.ranks.get(worker) or RankAccount(news.sent_at - (now - attempt.started_at))
    if rank.is_training and not attempt.ended and not _was_suspended(progress, rank, now):
        stepped = any(one.last > one.first for one in news.stretches)
        trains = stepped if rank.spent.stretches else news.collective_at is not None
        gap = idleness.Gap(now - attempt.moved_at, now)
        pauses, gap = idleness.learn(progress.pauses, attempt.gap, gap, trains)
        progress, attempt = replace(progress, pauses=pauses), replace(attempt, gap=gap)
    news = _named(attempt, rank, news) if news.stretches else news
    if attempt.ended:  # Collectives end by the abort.
        news = replace(news, collective_at=None)
    usual_s, suspended = idleness.usual_s(progress.pauses), _was_suspended(progress, rank, now)
    rank = replace(rank_account.add(rank, news, attempt.goal, usual_s, suspended), heard_at=now)
    outputs: list[Output] = [Idle(attempt.place.attempt)] if attempt.idle else []
    if news.blind and progress.spec.progress_timeout_s and not progress.said_blind:
        progress, outputs = replace(progress, said_blind=True), [*outputs, Say(_BLIND)]
    attempt = replace(attempt, ranks={**attempt.ranks, worker: rank}, moved_at=now, idle=None)
    furthest = _furthest(attempt)
    if stretches := furthest.spent.stretches:
        progress = replace(progress, step=stretches[-1].last, step_s=furthest.step_s)
    awaited = attempt.place.reload and extent(furthest.spent)[0] > 0  # By `regroup restart`.
    if attempt.place.node_rank == 0 and (furthest.is_steady or awaited):
        attempt, more = _tell(progress, attempt, furthest, now)
        outputs += more
    return replace(progress, attempt=attempt), outputs


def _named(attempt: Attempt, rank: RankAccount, news: Progress) -> Progress:
    """With its loops called as earlier attempts have called them."""
    known = {one.state: one.loop for one in rank.spent.stretches}
    for one in news.stretches:
        if one.state not in known:
            loop = attempt.loops.get(one.state) or loop_of(attempt.goal, one, known.values())
            known[one.state] = loop
    return replace(
        news, stretches=tuple(replace(one, loop=known[one.state]) for one in news.stretches)
    )


def _tell(
    progress: NodeProgress, attempt: Attempt, rank: RankAccount, now: float
) -> tuple[Attempt, list[Output]]:
    spec, number, facts = progress.spec, attempt.place.attempt, list[Output]()
    own, steady = rank_account.judged(rank).spent, rank.is_steady
    earned = int((attempt.new_s + own.new_s * steady) // (spec.earn_restart_s or math.inf))
    facts += [Progressed(number)] * min(earned - attempt.earned, spec.max_restarts)
    news = max(attempt.told, (bool(own.stretches), steady, steady and own.back_s is not None))
    if news != attempt.told and not attempt.ended:
        facts.append(Account(number, spent(progress, attempt, now)))
    return replace(attempt, earned=max(earned, attempt.earned), told=news), facts


def _final(progress: NodeProgress, attempt: Attempt, now: float) -> Spent:
    own = spent(progress, attempt, now, cut_short=True)
    if attempt.ended:
        return own
    done = rank_account.succeeded(_furthest(attempt))
    return _rounded(replace(own, begun_s=done.begun_s, back_s=done.back_s, training=False))


def _rounded(own: Spent) -> Spent:
    times = {key: round(s, 4) for key, s in asdict(own).items() if isinstance(s, float)}
    stretches = tuple(replace(one, seconds=round(one.seconds, 4)) for one in own.stretches)
    return replace(own, stretches=stretches, **times)


def _announce(progress: NodeProgress, account: Account, report: Report) -> Step:
    last = next((one for one in reversed(report.incidents) if one.lost_s is not None), None)
    if last is None or last.attempt <= progress.announced:
        return progress, []
    where = ""
    if progress.attempt and (stretches := account.spent.stretches):
        goal = progress.attempt.goal
        own = next((one for one in stretches if one.loop == goal.loop), stretches[-1])
        where = f" at step {max(goal.steps.get(own.loop, 0), own.first)}"
    text = f"training is back{where}, {last.lost_s:.1f} s lost."
    return replace(progress, announced=last.attempt), [Say(text)]


def _terms(progress: NodeProgress, attempt: Attempt) -> Idle:
    return idleness.terms(
        attempt.place.attempt,
        list(attempt.ranks.values()),
        attempt.cleared is not None,
        progress.pauses,
        progress.spec.progress_timeout_s,
    )


def _furthest(attempt: Attempt) -> RankAccount:
    """A rank that is killed does not tell of its last steps."""
    silent = RankAccount(0.0, heard_at=attempt.started_at)
    return max(attempt.ranks.values(), key=lambda rank: extent(rank.spent), default=silent)


def _on_its_clock(rank: RankAccount, at: float) -> float:
    """Unlike the launcher's, that has run on while the job was suspended."""
    return max(rank.sent_s + at - rank.heard_at, 0.0)


def _was_suspended(progress: NodeProgress, rank: RankAccount, now: float) -> bool:
    """In the step of which it tells now."""
    return now <= progress.woke_at + (rank.step_s or 0.0) + config.MAX_SAMPLE_GAP_S
