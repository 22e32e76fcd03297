"""When a snapshot is whole, and when it goes to disk.

Each rank has two slots. A rank fills one, votes, and may not write again until it has a Grant. A
step is whole once every rank has voted for it, and only then do Grants go out, for the other slot.
So the whole step is never touched until a newer one has taken its place, whoever dies when. The
writers, one a node, read the whole step's slot, and Grants for it wait for their copies.
"""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from regroup.core import replication
from regroup.core.record import Record

TIME_SHARE = 0.018  # Of training time, for snapshots at the default interval.
_DISK_SHARE = 0.05
_MAX_BETWEEN_SAVES_S = 600.0


class Open(Record, frozen=True):
    """A rank begins its `loop`th loop of this attempt."""

    loop: int
    directory: bytes = b""
    keep: int = 3
    timed_saves: bool = True  # Else the votes say when to save.


class Vote(Record, frozen=True):
    """This rank's share of the step is in its slot, and no abort has touched it."""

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
    slot: int
    bound: bool = False  # Only the very nodes that took it can restore it.
    lasting: bool = False  # Its loop has a directory.
    foreign: bool = False  # Other seats took it, so it cannot be written as it lies.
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
    slot: int | None  # The one to fill next. None: no more snapshots in this loop.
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


class Ledger(Record, frozen=True):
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


def free_slot(whole: Whole | None) -> int:
    return 1 - whole.slot if whole else 0


def unwritten(step: int, why: str) -> str:
    return f"cannot write the checkpoint of step {step}: {why}; the older checkpoints are kept"


def decide(ledger: Ledger, event: Event, now: float) -> tuple[Ledger, list[Action]]:
    ledger, actions = _note(ledger, event, now)
    for rule in (_count, _write, _grant):
        ledger, more = rule(ledger, now)
        actions += more
    return ledger, actions


def _note(ledger: Ledger, event: Event, now: float) -> tuple[Ledger, list[Action]]:
    match event:
        case FromRank(rank=rank, message=Open() as opened):
            loops, owed = {**ledger.loops, rank: opened.loop}, ledger.owed | {rank}
            ledger = replace(ledger, settings=opened, loops=loops, owed=owed)
        case FromRank(rank=rank, message=Vote() as vote):
            ledger = replace(ledger, votes={**ledger.votes, rank: vote})
        case FromRank(rank=rank):
            ledger = replace(ledger, closed={**ledger.closed, rank: ledger.loops.get(rank, 0)})
        case Gone():
            ledger = replace(ledger, closed={**ledger.closed, event.rank: math.inf})
        case NewAttempt():
            ledger = replace(ledger, ranks=event.ranks, nodes=event.nodes, whole=event.whole)
            ledger = replace(ledger, loops={}, closed={}, votes={}, owed=frozenset(), hold=False)
            if event.anew and ledger.writing:
                ledger = replace(ledger, writing=None, wanted=True, retried=False, save_at=now)
        case Flush():
            ledger = replace(ledger, wanted=True)
        case Abandon():
            said: list[Action] = (
                [Say(unwritten(ledger.whole.step, event.reason))]
                if ledger.whole and ledger.unsaved
                else []
            )
            return replace(ledger, writing=None, wanted=False, retried=False, save_at=now), said
        case WriterLost() if ledger.writing and not ledger.retried:
            ledger = replace(ledger, writing=None, wanted=True, retried=True)
        case WriterLost() if ledger.writing:
            return _settled(ledger, ledger.writing, "its writer was killed twice", now)
        case Copied() | Written() | Committed() if ledger.writing and event.serial == ledger.writes:
            return _from_writer(ledger, ledger.writing, event, now)
    return ledger, []


def _from_writer(
    ledger: Ledger, write: Write, event: FromWriter, now: float
) -> tuple[Ledger, list[Action]]:
    if isinstance(event, Copied):
        return replace(ledger, copying=ledger.copying - 1), []
    if isinstance(event, Committed):
        return _settled(ledger, write, event.error, now)
    ledger = replace(ledger, unwritten=ledger.unwritten - 1, error=ledger.error or event.error)
    commit = Commit(write, ledger.ranks, ledger.settings.keep, ledger.error)
    return ledger, [] if ledger.unwritten else [commit]


def _settled(ledger: Ledger, write: Write, error: str, now: float) -> tuple[Ledger, list[Action]]:
    # Often at first, for short jobs; never so often that the disk is kept busy.
    pause_s = min(max((now - ledger.since) / 4, 1.0), _MAX_BETWEEN_SAVES_S)
    save_at = now + max(pause_s, (now - ledger.began_at) / _DISK_SHARE)
    step = write.whole.step
    ledger = replace(ledger, writing=None, retried=False, settled_step=step, save_at=save_at)
    ledger = replace(ledger, settled_epoch=write.whole.epoch)
    return ledger, [Say(unwritten(step, error))] if error else []


def _count(ledger: Ledger, now: float) -> tuple[Ledger, list[Action]]:
    if not ledger.votes or (len(ledger.votes) < ledger.ranks and not ledger.closed):
        return ledger, []
    votes = list(ledger.votes.values())
    if len(votes) < ledger.ranks:
        loop = min(ledger.loops.get(rank, 0) for rank in ledger.votes)
        left = (rank for rank, last in ledger.closed.items() if last >= loop)
        return _call_off(ledger, "") if any(r not in ledger.votes for r in left) else (ledger, [])
    if reason := next((vote.unable for vote in votes if vote.unable and not vote.passing), ""):
        return _call_off(ledger, reason)
    if len({(vote.step, vote.epoch) for vote in votes}) > 1:
        return _call_off(ledger, "the ranks are at different steps; give all the same `every`")
    if len({vote.length for vote in votes}) > 1:
        return _call_off(ledger, "the ranks' epochs differ in their number of batches")
    if void := _void(ledger, votes):
        return void
    vote, step_s = votes[0], max(vote.step_s for vote in votes)
    pause_s = max(vote.pause_s for vote in votes)
    bound = any(vote.bound for vote in votes)
    lasting = bool(ledger.settings.directory)
    said: list[Action] = [Say(f"step {vote.step} is kept again")] if ledger.said else []
    timed = ledger.settings.timed_saves and now >= ledger.save_at
    ledger = replace(
        ledger,
        whole=Whole(vote.step, free_slot(ledger.whole), bound, lasting, epoch=vote.epoch),
        interval=max(math.ceil(pause_s / (TIME_SHARE * step_s)), 1) if step_s else 1,
        votes={},
        owed=ledger.owed | ledger.votes.keys(),
        hold=vote.last,
        wanted=ledger.wanted or vote.save or vote.last or timed,
        settled_step=vote.step if vote.saved else ledger.settled_step,
        settled_epoch=vote.epoch if vote.saved else ledger.settled_epoch,
        since=ledger.since or now,
        said="",
    )
    return ledger, said


def _void(ledger: Ledger, votes: list[Vote]) -> tuple[Ledger, list[Action]] | None:
    """If this step cannot be whole, though a later one may."""
    grant, said = Grant(ledger.whole, free_slot(ledger.whole), ledger.interval), list[Action]()
    unequal = replication.unequal([vote.checksums for vote in votes])
    if reason := next((vote.unable for vote in votes if vote.unable), ""):
        grant = replace(grant, void="unable")
        if reason != ledger.said:
            kept = ledger.whole.step if ledger.whole else None
            said = [Say(left_out(votes[0].step, reason, kept))]
        ledger = replace(ledger, said=reason)
    elif not unequal:
        return None
    elif all(vote.thorough for vote in votes):
        grant = replace(grant, void="unequal", unequal=tuple(unequal))
        said = [Say(replication.differ(unequal))]
    else:
        grant = replace(grant, void="unequal")
    return replace(ledger, votes={}), [*said, *(Tell(rank, grant) for rank in ledger.votes)]


def left_out(step: int, why: str, kept: int | None) -> str:
    back = "the start" if kept is None else f"step {kept}"
    return f"step {step} is not kept: {why}. The job goes on, but a fault would go back to {back}"


def _call_off(ledger: Ledger, reason: str) -> tuple[Ledger, list[Action]]:
    actions: list[Action] = [Tell(rank, Grant(ledger.whole, None)) for rank in ledger.votes]
    if reason:
        back = f"step {ledger.whole.step}" if ledger.whole else "the start"
        actions.append(
            Say(f"no more snapshots: {reason}. The job goes on; a fault goes back to {back}")
        )
    return replace(ledger, votes={}), actions


def _write(ledger: Ledger, now: float) -> tuple[Ledger, list[Action]]:
    if ledger.writing or not ledger.wanted:
        return ledger, []
    if not (ledger.unsaved and ledger.whole) or ledger.whole.foreign:
        return replace(ledger, wanted=False), []
    write = Write(ledger.writes + 1, ledger.whole, ledger.settings.directory)
    ledger = replace(ledger, writing=write, writes=write.serial, wanted=False, error="")
    ledger = replace(ledger, copying=ledger.nodes, unwritten=ledger.nodes)
    return replace(ledger, began_at=now, save_at=math.inf), [write]


def _grant(ledger: Ledger, now: float) -> tuple[Ledger, list[Action]]:
    being_read = (
        ledger.writing and ledger.copying and ledger.writing.whole.slot == free_slot(ledger.whole)
    )
    if not ledger.owed or being_read or (ledger.hold and ledger.unsaved):
        return ledger, []
    grant = Grant(ledger.whole, free_slot(ledger.whole), ledger.interval)
    tells: list[Action] = [Tell(rank, grant) for rank in sorted(ledger.owed)]
    return replace(ledger, owed=frozenset(), hold=False), tells
