"""When one State's snapshot is whole, and when it goes to disk. It runs on an attempt's first node.

Each rank has two buffers. A rank fills one, votes, and may not write again until it has a Grant. A
snapshot is whole once every rank has voted for it, and only then do Grants go out, for the other
buffer. So the whole snapshot is never touched until a newer one has taken its place, whoever dies
when. The writers, one a node, read the whole snapshot's buffer, and Grants for it wait for them.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core import config
from regroup.core.actions import Say
from regroup.core.snapshot import replication
from regroup.core.wire import snapshots as w
from regroup.core.wire.peers import Flush, FromRank, Gone, Tell
from regroup.core.wire.record import Record
from regroup.core.wire.snapshots import Grant, Vote, Whole, free_buffer


class NewAttempt(Record, frozen=True):
    ranks: int
    nodes: int = 1
    whole: Whole | None = None
    anew: bool = False  # A write that is under way has to begin again.


class Abandon(Record, frozen=True):
    """The write that is under way or wanted will not be finished."""

    reason: str


class Writing(Record, frozen=True):
    write: w.Write
    since: float
    copying: int  # Nodes that have yet to copy it, and to write it.
    unwritten: int
    error: str = ""


class Disk(Record, frozen=True):
    wanted: bool = False  # The whole snapshot should be written as soon as the writers are free.
    writing: Writing | None = None
    writes: int = 0
    retried: bool = False
    settled: tuple[int, int] | None = None  # The last position that was written, or could not be.
    save_at: float = 0.0  # When a timed checkpoint is next due.


class Coordinator(Record, frozen=True):
    ranks: int
    nodes: int = 1
    settings: w.Open = w.Open(0)
    whole: Whole | None = None
    interval: int = 1
    loops: Mapping[int, int] = {}  # The loop that each rank is in, or was in last.
    closed: Mapping[int, float] = {}  # The last loop that each has left.
    votes: Mapping[int, Vote] = {}
    owed: frozenset[int] = frozenset()  # Ranks that are due a Grant.
    last: bool = False  # They get it only once the whole snapshot is on disk.
    said: str = ""  # Why snapshots are left out, while they are.
    since: float = 0.0
    disk: Disk = Disk()

    @property
    def unsaved(self) -> bool:
        whole = self.whole
        return bool(self.settings.directory and whole and whole.name.position != self.disk.settled)

    def with_disk(self, **changes: object) -> "Coordinator":
        return replace(self, disk=replace(self.disk, **changes))


Event = FromRank | Gone | NewAttempt | Flush | Abandon | w.WriterNews
Action = Tell | w.Write | w.Commit | Say
Step = tuple[Coordinator, list[Action]]


def unwritten(step: int, why: str) -> str:
    return f"cannot write the checkpoint of step {step}: {why}; the older checkpoints are kept"


def left_out(step: int, why: str, kept: int | None) -> str:
    back = "the start" if kept is None else f"step {kept}"
    return f"step {step} is not kept: {why}. The job goes on, but a fault would go back to {back}"


def decide(state: Coordinator, event: Event, now: float) -> Step:
    state, actions = _note(state, event, now)
    for rule in (_count, _write, _grant):
        state, more = rule(state, now)
        actions += more
    return state, actions


def _note(state: Coordinator, event: Event, now: float) -> Step:
    writing = state.disk.writing
    match event:
        case FromRank(rank=rank, message=Vote() as vote):
            state = replace(state, votes={**state.votes, rank: vote})
        case FromRank(rank=rank, message=w.Open() as opened):
            loops, owed = {**state.loops, rank: opened.loop}, state.owed | {rank}
            state = replace(state, settings=opened, loops=loops, owed=owed)
        case FromRank(rank=rank):
            state = replace(state, closed={**state.closed, rank: state.loops.get(rank, 0)})
        case Gone():
            state = replace(state, closed={**state.closed, event.rank: math.inf})
        case NewAttempt():
            state = replace(state, ranks=event.ranks, nodes=event.nodes, whole=event.whole)
            state = replace(state, loops={}, closed={}, votes={}, owed=frozenset(), last=False)
            if event.anew and writing:
                state = state.with_disk(writing=None, wanted=True, retried=False, save_at=now)
        case Flush():
            state = state.with_disk(wanted=True)
        case Abandon() if state.whole and state.unsaved:
            said = Say(unwritten(state.whole.name.step, event.reason))
            return state.with_disk(writing=None, wanted=False, retried=False, save_at=now), [said]
        case w.WriterLost() if writing and (event.stuck or state.disk.retried):
            return _settled(state, writing, event.stuck or "its writer was killed twice", now)
        case w.WriterLost() if writing:
            state = state.with_disk(writing=None, wanted=True, retried=True)
        case w.Copied() if writing and event.serial == writing.write.serial:
            state = state.with_disk(writing=replace(writing, copying=writing.copying - 1))
        case w.Written() if writing and event.serial == writing.write.serial:
            error = writing.error or event.error
            writing = replace(writing, unwritten=writing.unwritten - 1, error=error)
            commit = w.Commit(writing.write, state.ranks, state.settings.keep, error)
            return state.with_disk(writing=writing), [] if writing.unwritten else [commit]
        case w.Committed() if writing and event.serial == writing.write.serial:
            return _settled(state, writing, event.error, now)
    return state, []


def _settled(state: Coordinator, writing: Writing, error: str, now: float) -> Step:
    # Often at first, for short jobs; never so often that the disk is kept busy.
    pause_s = min(max((now - state.since) / 4, 1.0), config.MAX_BETWEEN_SAVES_S)
    save_at = now + max(pause_s, (now - writing.since) / config.DISK_SHARE)
    name = writing.write.whole.name
    state = state.with_disk(writing=None, retried=False, settled=name.position, save_at=save_at)
    return state, [Say(unwritten(name.step, error))] if error else []


def _count(state: Coordinator, now: float) -> Step:
    if not state.votes or (len(state.votes) < state.ranks and not state.closed):
        return state, []
    votes = list(state.votes.values())
    if len(votes) < state.ranks:
        loop = min(state.loops.get(rank, 0) for rank in state.votes)
        left = (rank for rank, last in state.closed.items() if last >= loop)
        return _call_off(state, "") if any(r not in state.votes for r in left) else (state, [])
    if reason := next((vote.unable for vote in votes if vote.unable and not vote.passing), ""):
        return _call_off(state, reason)
    if len({vote.name for vote in votes}) > 1:
        return _call_off(state, "the ranks are at different steps; give all the same `every`")
    if len({vote.length for vote in votes}) > 1:
        return _call_off(state, "the ranks' epochs differ in their number of batches")
    return _void(state, votes) or _whole(state, votes, now)


def _whole(state: Coordinator, votes: list[Vote], now: float) -> Step:
    vote, disk = votes[0], state.disk
    whole = Whole(
        vote.name,
        free_buffer(state.whole),
        serial=state.whole.serial + 1 if state.whole else 0,
        bound=any(vote.bound for vote in votes),
        lasting=bool(state.settings.directory),
    )
    pause_s, step_s = max(vote.pause_s for vote in votes), max(vote.step_s for vote in votes)
    timed = state.settings.timed_saves and now >= disk.save_at
    said: list[Action] = [Say(f"step {vote.name.step} is kept again")] if state.said else []
    state = replace(
        state,
        whole=whole,
        interval=max(math.ceil(pause_s / (config.SNAPSHOT_SHARE * step_s)), 1) if step_s else 1,
        votes={},
        owed=state.owed | state.votes.keys(),
        last=vote.last,
        since=state.since or now,
        said="",
    )
    wanted = disk.wanted or vote.save or vote.last or timed
    settled = vote.name.position if vote.saved else disk.settled
    return state.with_disk(wanted=wanted, settled=settled), said


def _void(state: Coordinator, votes: list[Vote]) -> Step | None:
    """If this snapshot cannot be whole, though a later one may."""
    grant, said = Grant(state.whole, free_buffer(state.whole), state.interval), list[Action]()
    unequal = replication.unequal([vote.checksums for vote in votes])
    if reason := next((vote.unable for vote in votes if vote.unable), ""):
        grant = replace(grant, void="unable")
        if reason != state.said:
            kept = state.whole.name.step if state.whole else None
            said = [Say(left_out(votes[0].name.step, reason, kept))]
        state = replace(state, said=reason)
    elif not unequal:
        return None
    elif all(vote.thorough for vote in votes):
        grant = replace(grant, void="unequal", unequal=tuple(unequal))
        said = [Say(replication.differ(unequal))]
    else:
        grant = replace(grant, void="unequal")
    return replace(state, votes={}), [*said, *(Tell(rank, grant) for rank in state.votes)]


def _call_off(state: Coordinator, reason: str) -> Step:
    actions: list[Action] = [Tell(rank, Grant(state.whole, None)) for rank in state.votes]
    if reason:
        back = f"step {state.whole.name.step}" if state.whole else "the start"
        text = f"no more snapshots: {reason}. The job goes on; a fault goes back to {back}"
        actions.append(Say(text))
    return replace(state, votes={}), actions


def _write(state: Coordinator, now: float) -> Step:
    if state.disk.writing or not state.disk.wanted:
        return state, []
    if not (state.unsaved and state.whole) or state.whole.foreign:
        return state.with_disk(wanted=False), []
    write = w.Write(state.disk.writes + 1, state.whole, state.settings.directory)
    writing = Writing(write, now, state.nodes, state.nodes)
    state = state.with_disk(writing=writing, writes=write.serial, wanted=False, save_at=math.inf)
    return state, [write]


def _grant(state: Coordinator, now: float) -> Step:
    writing, free = state.disk.writing, free_buffer(state.whole)
    being_read = writing and writing.copying and writing.write.whole.buffer == free
    if not state.owed or being_read or (state.last and state.unsaved):
        return state, []
    grant = Grant(state.whole, free, state.interval)
    tells: list[Action] = [Tell(rank, grant) for rank in sorted(state.owed)]
    return replace(state, owed=frozenset(), last=False), tells
