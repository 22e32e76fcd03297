"""When one State's snapshot is whole. It runs on an attempt's first node.

A rank fills one of its buffers, votes, and may not write again until it has a Grant. A snapshot
is whole once every rank has voted for it, and only then do Grants go out, for another
buffer. So the whole snapshot is never touched until a newer one has taken its place, whoever dies
when. The writers, one a node, read the whole snapshot's buffer, and Grants for it wait for them.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from regroup.core import config
from regroup.core.actions import Say
from regroup.core.diagnosis.incident import Divergence
from regroup.core.events import Tick
from regroup.core.snapshot import agreement, checksums, divergence, replicas, saving
from regroup.core.snapshot.replicas import Replicas
from regroup.core.snapshot.saving import Disk
from regroup.core.wire import snapshots as w
from regroup.core.wire.peers import (
    AskRoom,
    Flush,
    FromRanks,
    Gone,
    Replicate,
    Replicated,
    Reply,
    Room,
    Tell,
)
from regroup.core.wire.record import Record
from regroup.core.wire.snapshots import Grant, Vote, Whole


class NewAttempt(Record, frozen=True):
    ranks: int
    nodes: int = 1
    whole: Whole | None = None
    anew: bool = False  # A write that is under way has to begin again.
    saved: bool = False  # The whole snapshot is known to be on disk.
    divergence: Divergence | None = None
    safe: Whole | None = None


class Abandon(Record, frozen=True):
    """The write that is under way or wanted will not be finished in this attempt."""

    for_good: str = ""  # The reason, if it will not be later either.


class Diverged(Record, frozen=True):
    votes: Mapping[int, Vote]


class Coordinator(Record, frozen=True):
    ranks: int
    nodes: int = 1
    settings: w.Open = w.Open(0)
    whole: Whole | None = None
    filling: int | None = None  # The buffer that has been granted since.
    replicas: Replicas = Replicas()
    interval: int = 1
    loops: Mapping[int, int] = {}  # The loop that each rank is in, or was in last.
    closed: Mapping[int, float] = {}  # The last loop that each has left,
    latest_closed: float = -1  # and the latest of those.
    dropped: frozenset[int] = frozenset()
    findings: Mapping[int, w.Finding] = {}
    votes: Mapping[int, Vote] = {}
    voting_in: int = 0  # The earliest loop that they come from.
    owed: frozenset[int] = frozenset()  # Ranks that are due a Grant.
    last: bool = False  # They get it only once the whole snapshot is on disk, or cannot be.
    said: str = ""  # Why snapshots are left out, while they are.
    since: float = 0.0
    disk: Disk = Disk()
    divergence: Divergence | None = None  # An earlier attempt's, until this one is past it.

    @property
    def unsaved(self) -> bool:
        whole = self.whole
        return bool(whole and whole.directory and whole.name.position != self.disk.saved)

    @property
    def checkpoint(self) -> w.Checkpoint | None:
        """The whole snapshot's. None if there is to be none, or its write was cut short."""
        whole, directory = self.whole, saving.shown(self.whole.directory if self.whole else b"")
        if not (whole and whole.name.step and directory) or (self.unsaved and not self.disk.error):
            return None
        return w.Checkpoint(whole.name.step, directory, self.disk.error if self.unsaved else None)

    def with_disk(self, **changes: object) -> "Coordinator":
        return replace(self, disk=replace(self.disk, **changes))

    def wanting(self) -> "Coordinator":
        return replace(self, disk=saving.want(self.disk))


Event = FromRanks | Gone | NewAttempt | Flush | Abandon | Tick | Room | Replicated | w.WriterNews
# A Divergence among them is one that the attempt has got past.
Action = Tell | Reply | w.Write | w.Commit | AskRoom | Replicate | Say | Diverged | Divergence
Step = tuple[Coordinator, list[Action]]

A_RANK_HAS_LEFT = "a rank has left the loop before the others"


def left_out(step: int, why: str, kept: int | None) -> str:
    back = "the start" if kept is None else f"step {kept}"
    return f"step {step} is not kept: {why}. The job goes on, but a fault would go back to {back}"


def decide(state: Coordinator, events: Sequence[Event], now: float) -> Step:
    """What is known of all ranks is copied once for each kind of thing that some have said."""
    actions: list[Action] = []
    for kind, run in itertools.groupby(events, _said_by_ranks):
        if kind:
            state = _from_ranks(state, kind, [one for one in run if isinstance(one, FromRanks)])
        for event in () if kind else run:
            state, more = _note(state, event, now)
            actions += more
    for rule in (_agree, _count, _replicate, _write, _grant):
        state, more = rule(state, now)
        actions += more
    return state, actions


def _note(state: Coordinator, event: Event, now: float) -> Step:
    assert not isinstance(event, FromRanks)
    match event:
        case Gone():
            state = _close(state, dict.fromkeys(event.ranks, math.inf))
        case NewAttempt(whole=whole):
            disk = state.disk
            if disk.cut or (event.anew and disk.writing):
                disk = replace(saving.want(disk), writing=None, save_at=now)
            disk = replace(disk, saved=whole.name.position) if whole and event.saved else disk
            fresh = Coordinator(event.ranks, event.nodes, whole=whole, interval=state.interval)
            fresh = replace(fresh, replicas=Replicas(event.safe, event.safe))
            state = replace(fresh, since=state.since, disk=disk, divergence=event.divergence)
        case Flush():
            state = state.wanting().with_disk(announce=state.disk.announce or event.announce)
        case Abandon():
            cut = state.disk.cut or state.disk.is_busy
            state = state.with_disk(writing=None, wanted=False, cut=cut, error=event.for_good)
        case Tick():
            pass
        case Room() | Replicated():
            ours, lines = replicas.hear(state.replicas, state.whole, event, now)
            return replace(state, replicas=ours), [*lines]
        case _:
            disk, actions = saving.hear(state.disk, event, state.ranks, now - state.since, now)
            return replace(state, disk=disk), [*actions]
    return state, []


def _said_by_ranks(event: Event) -> type | None:
    return type(event.message) if isinstance(event, FromRanks) else None


def _from_ranks(state: Coordinator, kind: type, run: Sequence[FromRanks]) -> Coordinator:
    said: dict[int, Any] = {}
    for one in run:
        said |= dict.fromkeys(one.ranks, one.message)
    if kind is Vote:
        loop = min(state.loops.get(rank, 0) for rank in said)
        loop = min(loop, state.voting_in) if state.votes else loop
        return replace(state, votes={**state.votes, **said}, voting_in=loop)
    if kind is w.Open:
        loops = {**state.loops, **{rank: opened.loop for rank, opened in said.items()}}
        return replace(state, settings=run[-1].message, loops=loops, owed=state.owed.union(said))
    if kind is w.Finding:
        return replace(state, findings={**state.findings, **said})
    if kind is w.Save:
        return replace(state.wanting(), owed=state.owed.union(said), last=True)
    if kind is w.Close:
        return _close(state, {rank: state.loops.get(rank, 0) for rank in said})
    if kind is w.Drop:
        state = replace(state, dropped=state.dropped.union(said))
        return state.wanting() if len(state.dropped) == state.ranks else state
    return state


def _close(state: Coordinator, loops: Mapping[int, float]) -> Coordinator:
    latest = max([state.latest_closed, *loops.values()])
    return replace(state, closed={**state.closed, **loops}, latest_closed=latest)


def _agree(state: Coordinator, now: float) -> Step:
    """A rank that has gone loads nothing."""
    findings = state.findings
    if not findings or len(findings) + len(state.closed) < state.ranks:
        return state, []
    gone = sum(last == math.inf and rank not in findings for rank, last in state.closed.items())
    if len(findings) + gone < state.ranks:
        return state, []
    agreed = agreement.combine([findings[rank] for rank in sorted(findings)])
    return replace(state, findings={}), [Reply(tuple(sorted(findings)), agreed)]


def _count(state: Coordinator, now: float) -> Step:
    if len(state.votes) < state.ranks:
        if not state.votes or state.latest_closed < state.voting_in:
            return state, []
        left = (rank for rank, last in state.closed.items() if last >= state.voting_in)
        missed = any(rank not in state.votes for rank in left)
        return _call_off(state, A_RANK_HAS_LEFT) if missed else (state, [])
    votes = list({id(vote): vote for vote in state.votes.values()}.values())  # Many share one.
    if any(vote.nonfinite for vote in votes):  # No Grant follows, so no rank gets much further.
        return replace(state, votes={}), [Diverged(state.votes)]
    if len({vote.name for vote in votes}) > 1:
        return _call_off(state, "the ranks are at different steps; give all the same `every`")
    if len({vote.length for vote in votes}) > 1:
        return _call_off(state, "the ranks' epochs differ in their number of batches")
    return _void(state, votes) or _whole(state, votes, now)


def _whole(state: Coordinator, votes: list[Vote], now: float) -> Step:
    vote, disk, earlier = votes[0], state.disk, state.divergence
    again = state.whole and state.whole.foreign and state.whole.name.position == vote.name.position
    loop = state.whole if state.whole and again else state.settings
    footprint = w.largest(one.footprint for one in votes)
    whole = Whole(
        vote.name,
        vote.buffer,
        serial=state.whole.serial + 1 if state.whole else 0,
        footprint=footprint,
        replica=None if footprint.bound or state.nodes == 1 else vote.buffer,
        directory=loop.directory,
        retention=loop.retention,
    )
    timed = state.settings.timed_saves and now >= disk.save_at
    said: list[Action] = [Say(f"step {vote.name.step} is kept again")] if state.said else []
    if earlier and divergence.is_past(earlier, vote.name.step):
        said += [] if earlier.repeats else [earlier]
        earlier = None
    state = replace(
        state,
        whole=whole,
        filling=None,
        replicas=replicas.note_whole(state.replicas, whole, state.nodes),
        interval=_interval(votes) or state.interval,
        votes={},
        owed=state.owed | state.votes.keys(),
        last=vote.last,
        since=state.since or now,
        said="",
        divergence=earlier,
    )
    state = state.with_disk(saved=vote.name.position) if vote.saved else state
    return state.wanting() if vote.save or vote.last or timed or disk.cut else state, said


def _interval(votes: list[Vote]) -> int | None:
    """None if they have timed no step, as for an attempt's first snapshot, which costs the most."""
    pause_s, step_s = max(vote.pause_s for vote in votes), max(vote.step_s for vote in votes)
    return max(math.ceil(pause_s / (config.SNAPSHOT_SHARE * step_s)), 1) if step_s else None


def _void(state: Coordinator, votes: list[Vote]) -> Step | None:
    """If this snapshot cannot be whole, though a later one may."""
    grant, said = Grant(state.whole, state.filling, state.interval), list[Action]()
    unequal = checksums.unequal([vote.checksums for vote in votes])
    if reason := next((vote.unable for vote in votes if vote.unable), ""):
        grant = replace(grant, void="unable", unwritten=reason)
        if reason.startswith(w.NO_MEMORY) and votes[0].buffer >= w.PLAIN_BUFFERS:
            ours, lines = replicas.refuse(state.replicas, state.whole, w.NO_MEMORY)
            state, said = replace(state, replicas=ours), [*lines]
            if not _is_being_read(state, free := replicas.free_buffer(ours, state.whole)):
                state, grant = replace(state, filling=free), replace(grant, buffer=free)
        if reason != state.said:
            kept = state.whole.name.step if state.whole else None
            said += [Say(left_out(votes[0].name.step, reason, kept))]
        state = replace(state, said=reason)
    elif not unequal:
        return None
    elif all(vote.thorough for vote in votes):
        grant = replace(grant, void="unequal", unequal=tuple(unequal))
        said = [Say(checksums.differ(unequal))]
    else:
        grant = replace(grant, void="unequal")
    return replace(state, votes={}), [*said, _tell(state, state.votes, grant)]


def _tell(state: Coordinator, ranks: Iterable[int], grant: Grant) -> Tell:
    return Tell(tuple(sorted(ranks)), grant, state.replicas.safe)


def _call_off(state: Coordinator, reason: str) -> Step:
    grant = Grant(state.whole, None, unwritten=reason)
    actions: list[Action] = [_tell(state, state.votes, grant)]
    if reason != A_RANK_HAS_LEFT:
        back = f"step {state.whole.name.step}" if state.whole else "the start"
        text = f"no more snapshots: {reason}. The job goes on; a fault goes back to {back}"
        actions.append(Say(text))
    return replace(state, votes={}), actions


def _replicate(state: Coordinator, now: float) -> Step:
    ours, actions = replicas.advance(state.replicas, state.whole, state.nodes, now)
    return state if ours is state.replicas else replace(state, replicas=ours), [*actions]


def _write(state: Coordinator, now: float) -> Step:
    disk, actions = saving.write(state.disk, state.whole, state.nodes, now)
    return state if disk is state.disk else replace(state, disk=disk), [*actions]


def _is_being_read(state: Coordinator, buffer: int) -> bool:
    writing = state.disk.writing
    return bool(writing and writing.copying and writing.write.whole.buffer == buffer)


def _grant(state: Coordinator, now: float) -> Step:
    awaited = state.last and state.unsaved
    if not state.owed or state.replicas.unasked or (awaited and not state.disk.error):
        return state, []
    free = state.filling
    free = replicas.free_buffer(state.replicas, state.whole) if free is None else free
    if _is_being_read(state, free):
        return state, []
    grant = Grant(state.whole, free, state.interval, unwritten=state.disk.error if awaited else "")
    tell = _tell(state, state.owed, grant)
    return replace(state, filling=free, owed=frozenset(), last=False), [tell]
