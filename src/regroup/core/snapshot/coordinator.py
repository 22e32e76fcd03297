"""When a snapshot is whole, and when it goes to disk.

Each rank has two buffers. A rank fills one, votes, and may not write again until it has a Grant. A
step is whole once every rank has voted for it, and only then do Grants go out, for the other buffer.
So the whole step is never touched until a newer one has taken its place, whoever dies when. The
writers, one a node, read the whole step's buffer, and Grants for it wait for their copies.
"""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from regroup.core import config
from regroup.core.snapshot import replication
from regroup.core.wire.record import Record


class Open(Record, frozen=True):
    """A rank begins its `loop`th loop of this attempt."""

    loop: int
    directory: bytes = b""
    keep: int = 3
    timed_saves: bool = True  # Else the votes say when to save.


class Vote(Record, frozen=True):
    """This rank's share of the step is in its buffer, and no abort has touched it."""

    step: int
    pause_s: float = 0.0
    step_s: float = 0.0  # 0: not known yet.
    save: bool = False
    last: bool = False  # The loop is over, and the rank waits until this is on disk.
    saved: bool = False  # It came from disk, or is the untrained start.
    unable: str = ""  # Why the rank has no share after all.
    bound: bool = False  # Its share has shards, or is too large for another node to keep a copy.
    epoch: int = 0
    length: int | None = None  # Of the epoch that it is in.
    passing: bool = False  # It is `unable` for what the state holds, which may change again.
    checksums: Mapping[str, int] = {}  # Of what it has kept only a share of.
    thorough: bool = False  # Those are of each tensor.


class Close(Record, frozen=True):
    """The rank has left its loop."""


class Gone(Record, frozen=True):
    rank: int


class FromRank(Record, frozen=True):
    rank: int
    message: Open | Vote | Close


class Whole(Record, frozen=True):
    step: int
    buffer: int
    bound: bool = False  # Only the very nodes that took it can restore it.
    lasting: bool = False  # Its loop has a directory.
    foreign: bool = False  # Other assignments took it, so it cannot be written as it lies.
    epoch: int = 0

    @property
    def age(self) -> tuple[int, int]:
        """Later snapshots have a greater one."""
        return self.step, self.epoch


class NewAttempt(Record, frozen=True):
    ranks: int
    nodes: int = 1
    whole: Whole | None = None
    anew: bool = False  # A write that is under way has to begin again.


class Flush(Record, frozen=True):
    """The whole step is wanted on disk."""


class Abandon(Record, frozen=True):
    """The write that is under way or wanted will not be finished."""

    reason: str


class Copied(Record, frozen=True):
    serial: int


class Written(Record, frozen=True):
    """One node's shares."""

    serial: int
    error: str = ""


class Committed(Record, frozen=True):
    serial: int
    error: str = ""


class WriterLost(Record, frozen=True):
    pass


FromWriter = Copied | Written | Committed
Event = FromRank | Gone | NewAttempt | Flush | Abandon | FromWriter | WriterLost


class Grant(Record, frozen=True):
    whole: Whole | None
    buffer: int | None  # The one to fill next. None: no more snapshots in this loop.
    interval: int = 1
    void: Literal["", "unequal", "unable"] = ""  # Why the step that was voted for is not whole.
    unequal: tuple[str, ...] = ()  # The keys that each rank has to keep for itself, if known.


class Tell(Record, frozen=True):
    rank: int
    grant: Grant


class Write(Record, frozen=True):
    """For every node."""

    serial: int
    whole: Whole
    directory: bytes


class Commit(Record, frozen=True):
    """Make the shares a checkpoint or, after an error, remove them."""

    write: Write
    ranks: int
    keep: int
    error: str


class Say(Record, frozen=True):
    text: str


Action = Tell | Write | Commit | Say


class Coordinator(Record, frozen=True):
    ranks: int
    nodes: int = 1
    settings: Open = Open(0)
    whole: Whole | None = None
    interval: int = 1
    loops: Mapping[int, int] = {}  # The loop that each rank is in, or was in last.
    closed: Mapping[int, float] = {}  # The last loop that each has left.
    votes: Mapping[int, Vote] = {}
    owed: frozenset[int] = frozenset()  # Ranks that are due a Grant.
    hold: bool = False  # They get it only once the whole step is on disk.
    wanted: bool = False  # The whole step should be written as soon as the writer is free.
    writing: Write | None = None
    writes: int = 0
    copying: int = 0  # Nodes that have yet to copy it, and to write it.
    unwritten: int = 0
    error: str = ""
    retried: bool = False
    settled_step: int | None = None  # The newest that is on disk, or that could not be written.
    settled_epoch: int = 0
    said: str = ""  # Why snapshots are left out, while they are.
    since: float = 0.0
    began_at: float = 0.0
    save_at: float = 0.0

    @property
    def unsaved(self) -> bool:
        whole = self.whole
        settled = self.settled_step, self.settled_epoch
        return bool(self.settings.directory and whole and whole.age != settled)


def free_buffer(whole: Whole | None) -> int:
    return 1 - whole.buffer if whole else 0


def unwritten(step: int, why: str) -> str:
    return f"cannot write the checkpoint of step {step}: {why}; the older checkpoints are kept"


def decide(coordinator: Coordinator, event: Event, now: float) -> tuple[Coordinator, list[Action]]:
    coordinator, actions = _note(coordinator, event, now)
    for rule in (_count, _write, _grant):
        coordinator, more = rule(coordinator, now)
        actions += more
    return coordinator, actions


def _note(coordinator: Coordinator, event: Event, now: float) -> tuple[Coordinator, list[Action]]:
    match event:
        case FromRank(rank=rank, message=Open() as opened):
            loops, owed = {**coordinator.loops, rank: opened.loop}, coordinator.owed | {rank}
            coordinator = replace(coordinator, settings=opened, loops=loops, owed=owed)
        case FromRank(rank=rank, message=Vote() as vote):
            coordinator = replace(coordinator, votes={**coordinator.votes, rank: vote})
        case FromRank(rank=rank):
            coordinator = replace(
                coordinator, closed={**coordinator.closed, rank: coordinator.loops.get(rank, 0)}
            )
        case Gone():
            coordinator = replace(coordinator, closed={**coordinator.closed, event.rank: math.inf})
        case NewAttempt():
            coordinator = replace(
                coordinator, ranks=event.ranks, nodes=event.nodes, whole=event.whole
            )
            coordinator = replace(
                coordinator, loops={}, closed={}, votes={}, owed=frozenset(), hold=False
            )
            if event.anew and coordinator.writing:
                coordinator = replace(
                    coordinator, writing=None, wanted=True, retried=False, save_at=now
                )
        case Flush():
            coordinator = replace(coordinator, wanted=True)
        case Abandon():
            said: list[Action] = (
                [Say(unwritten(coordinator.whole.step, event.reason))]
                if coordinator.whole and coordinator.unsaved
                else []
            )
            return replace(
                coordinator, writing=None, wanted=False, retried=False, save_at=now
            ), said
        case WriterLost() if coordinator.writing and not coordinator.retried:
            coordinator = replace(coordinator, writing=None, wanted=True, retried=True)
        case WriterLost() if coordinator.writing:
            return _settled(coordinator, coordinator.writing, "its writer was killed twice", now)
        case Copied() | Written() | Committed() if (
            coordinator.writing and event.serial == coordinator.writes
        ):
            return _from_writer(coordinator, coordinator.writing, event, now)
    return coordinator, []


def _from_writer(
    coordinator: Coordinator, write: Write, event: FromWriter, now: float
) -> tuple[Coordinator, list[Action]]:
    if isinstance(event, Copied):
        return replace(coordinator, copying=coordinator.copying - 1), []
    if isinstance(event, Committed):
        return _settled(coordinator, write, event.error, now)
    coordinator = replace(
        coordinator, unwritten=coordinator.unwritten - 1, error=coordinator.error or event.error
    )
    commit = Commit(write, coordinator.ranks, coordinator.settings.keep, coordinator.error)
    return coordinator, [] if coordinator.unwritten else [commit]


def _settled(
    coordinator: Coordinator, write: Write, error: str, now: float
) -> tuple[Coordinator, list[Action]]:
    # Often at first, for short jobs; never so often that the disk is kept busy.
    pause_s = min(max((now - coordinator.since) / 4, 1.0), config.MAX_BETWEEN_SAVES_S)
    save_at = now + max(pause_s, (now - coordinator.began_at) / config.DISK_SHARE)
    step = write.whole.step
    coordinator = replace(
        coordinator, writing=None, retried=False, settled_step=step, save_at=save_at
    )
    coordinator = replace(coordinator, settled_epoch=write.whole.epoch)
    return coordinator, [Say(unwritten(step, error))] if error else []


def _count(coordinator: Coordinator, now: float) -> tuple[Coordinator, list[Action]]:
    if not coordinator.votes or (
        len(coordinator.votes) < coordinator.ranks and not coordinator.closed
    ):
        return coordinator, []
    votes = list(coordinator.votes.values())
    if len(votes) < coordinator.ranks:
        loop = min(coordinator.loops.get(rank, 0) for rank in coordinator.votes)
        left = (rank for rank, last in coordinator.closed.items() if last >= loop)
        return (
            _call_off(coordinator, "")
            if any(r not in coordinator.votes for r in left)
            else (coordinator, [])
        )
    if reason := next((vote.unable for vote in votes if vote.unable and not vote.passing), ""):
        return _call_off(coordinator, reason)
    if len({(vote.step, vote.epoch) for vote in votes}) > 1:
        return _call_off(coordinator, "the ranks are at different steps; give all the same `every`")
    if len({vote.length for vote in votes}) > 1:
        return _call_off(coordinator, "the ranks' epochs differ in their number of batches")
    if void := _void(coordinator, votes):
        return void
    vote, step_s = votes[0], max(vote.step_s for vote in votes)
    pause_s = max(vote.pause_s for vote in votes)
    bound = any(vote.bound for vote in votes)
    lasting = bool(coordinator.settings.directory)
    said: list[Action] = [Say(f"step {vote.step} is kept again")] if coordinator.said else []
    timed = coordinator.settings.timed_saves and now >= coordinator.save_at
    coordinator = replace(
        coordinator,
        whole=Whole(vote.step, free_buffer(coordinator.whole), bound, lasting, epoch=vote.epoch),
        interval=max(math.ceil(pause_s / (config.SNAPSHOT_SHARE * step_s)), 1) if step_s else 1,
        votes={},
        owed=coordinator.owed | coordinator.votes.keys(),
        hold=vote.last,
        wanted=coordinator.wanted or vote.save or vote.last or timed,
        settled_step=vote.step if vote.saved else coordinator.settled_step,
        settled_epoch=vote.epoch if vote.saved else coordinator.settled_epoch,
        since=coordinator.since or now,
        said="",
    )
    return coordinator, said


def _void(coordinator: Coordinator, votes: list[Vote]) -> tuple[Coordinator, list[Action]] | None:
    """If this step cannot be whole, though a later one may."""
    grant, said = (
        Grant(coordinator.whole, free_buffer(coordinator.whole), coordinator.interval),
        list[Action](),
    )
    unequal = replication.unequal([vote.checksums for vote in votes])
    if reason := next((vote.unable for vote in votes if vote.unable), ""):
        grant = replace(grant, void="unable")
        if reason != coordinator.said:
            kept = coordinator.whole.step if coordinator.whole else None
            said = [Say(left_out(votes[0].step, reason, kept))]
        coordinator = replace(coordinator, said=reason)
    elif not unequal:
        return None
    elif all(vote.thorough for vote in votes):
        grant = replace(grant, void="unequal", unequal=tuple(unequal))
        said = [Say(replication.differ(unequal))]
    else:
        grant = replace(grant, void="unequal")
    return replace(coordinator, votes={}), [
        *said,
        *(Tell(rank, grant) for rank in coordinator.votes),
    ]


def left_out(step: int, why: str, kept: int | None) -> str:
    back = "the start" if kept is None else f"step {kept}"
    return f"step {step} is not kept: {why}. The job goes on, but a fault would go back to {back}"


def _call_off(coordinator: Coordinator, reason: str) -> tuple[Coordinator, list[Action]]:
    actions: list[Action] = [
        Tell(rank, Grant(coordinator.whole, None)) for rank in coordinator.votes
    ]
    if reason:
        back = f"step {coordinator.whole.step}" if coordinator.whole else "the start"
        actions.append(
            Say(f"no more snapshots: {reason}. The job goes on; a fault goes back to {back}")
        )
    return replace(coordinator, votes={}), actions


def _write(coordinator: Coordinator, now: float) -> tuple[Coordinator, list[Action]]:
    if coordinator.writing or not coordinator.wanted:
        return coordinator, []
    if not (coordinator.unsaved and coordinator.whole) or coordinator.whole.foreign:
        return replace(coordinator, wanted=False), []
    write = Write(coordinator.writes + 1, coordinator.whole, coordinator.settings.directory)
    coordinator = replace(coordinator, writing=write, writes=write.serial, wanted=False, error="")
    coordinator = replace(coordinator, copying=coordinator.nodes, unwritten=coordinator.nodes)
    return replace(coordinator, began_at=now, save_at=math.inf), [write]


def _grant(coordinator: Coordinator, now: float) -> tuple[Coordinator, list[Action]]:
    being_read = (
        coordinator.writing
        and coordinator.copying
        and coordinator.writing.whole.buffer == free_buffer(coordinator.whole)
    )
    if not coordinator.owed or being_read or (coordinator.hold and coordinator.unsaved):
        return coordinator, []
    grant = Grant(coordinator.whole, free_buffer(coordinator.whole), coordinator.interval)
    tells: list[Action] = [Tell(rank, grant) for rank in sorted(coordinator.owed)]
    return replace(coordinator, owed=frozenset(), hold=False), tells
