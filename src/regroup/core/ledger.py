"""When a snapshot is whole, and when it goes to disk.

Each rank has two slots. A rank fills one, votes, and may not write again until it has a Grant. A
step is whole once every rank has voted for it, and only then do Grants go out, for the other slot.
So the whole step is never touched until a newer one has taken its place, whoever dies when. The
writer reads the whole step's slot, and Grants for that slot wait until it has its copy.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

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


class Close(Record, frozen=True):
    """The rank has left its loop."""


class Gone(Record, frozen=True):
    rank: int


class FromRank(Record, frozen=True):
    rank: int
    message: Open | Vote | Close


class NewAttempt(Record, frozen=True):
    pass


class Flush(Record, frozen=True):
    """The job is over."""


class Copied(Record, frozen=True):
    pass


class Written(Record, frozen=True):
    error: str = ""


class WriterLost(Record, frozen=True):
    pass


Event = WriterLost | FromRank | Gone | NewAttempt | Flush | Copied | Written


class Whole(Record, frozen=True):
    step: int
    slot: int


class Grant(Record, frozen=True):
    whole: Whole | None
    slot: int | None  # The one to fill next. None: no more snapshots in this loop.
    interval: int = 1


class Tell(Record, frozen=True):
    rank: int
    grant: Grant


class Write(Record, frozen=True):
    whole: Whole


class Say(Record, frozen=True):
    text: str


Action = Tell | Write | Say


class Ledger(Record, frozen=True):
    ranks: int
    settings: Open = Open(0)
    whole: Whole | None = None
    interval: int = 1
    loops: Mapping[int, int] = {}  # The loop that each rank is in, or was in last.
    closed: Mapping[int, float] = {}  # The last loop that each has left.
    votes: Mapping[int, Vote] = {}
    owed: frozenset[int] = frozenset()  # Ranks that are due a Grant.
    hold: bool = False  # They get it only once the whole step is on disk.
    wanted: bool = False  # The whole step should be written as soon as the writer is free.
    writing: Whole | None = None
    copying: bool = False
    retried: bool = False
    settled_step: int | None = None  # The newest that is on disk, or that could not be written.
    since: float = 0.0
    began_at: float = 0.0
    save_at: float = 0.0

    @property
    def free_slot(self) -> int:
        return 1 - self.whole.slot if self.whole else 0

    @property
    def unsaved(self) -> bool:
        return bool(self.settings.directory and self.whole and self.whole.step != self.settled_step)

    @property
    def busy(self) -> bool:
        return self.writing is not None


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
            ledger = replace(ledger, loops={}, closed={}, votes={}, owed=frozenset(), hold=False)
        case Flush():
            ledger = replace(ledger, wanted=True)
        case Copied():
            ledger = replace(ledger, copying=False)
        case WriterLost() if ledger.writing and not ledger.retried:
            ledger = replace(ledger, writing=None, copying=False, wanted=True, retried=True)
        case WriterLost():
            return _note(ledger, Written("its writer was killed twice"), now)
        case Written() if ledger.writing:
            # Often at first, for short jobs; never so often that the disk is kept busy.
            pause_s = min(max((now - ledger.since) / 4, 1.0), _MAX_BETWEEN_SAVES_S)
            save_at = now + max(pause_s, (now - ledger.began_at) / _DISK_SHARE)
            step = ledger.writing.step
            ledger = replace(ledger, writing=None, copying=False, retried=False)
            ledger = replace(ledger, settled_step=step, save_at=save_at)
            if event.error:
                kept = "the older checkpoints are kept"
                return ledger, [
                    Say(f"cannot write the checkpoint of step {step}: {event.error}; {kept}")
                ]
    return ledger, []


def _count(ledger: Ledger, now: float) -> tuple[Ledger, list[Action]]:
    votes = list(ledger.votes.values())
    if not votes:
        return ledger, []
    if len(votes) < ledger.ranks:
        loop = min(ledger.loops.get(rank, 0) for rank in ledger.votes)
        left = (rank for rank, last in ledger.closed.items() if last >= loop)
        return _call_off(ledger, "") if any(r not in ledger.votes for r in left) else (ledger, [])
    if reason := next((vote.unable for vote in votes if vote.unable), ""):
        return _call_off(ledger, reason)
    if len({vote.step for vote in votes}) > 1:
        return _call_off(ledger, "the ranks are at different steps; give all the same `every`")
    vote, step_s = votes[0], max(vote.step_s for vote in votes)
    pause_s = max(vote.pause_s for vote in votes)
    timed = ledger.settings.timed_saves and now >= ledger.save_at
    ledger = replace(
        ledger,
        whole=Whole(vote.step, ledger.free_slot),
        interval=max(math.ceil(pause_s / (TIME_SHARE * step_s)), 1) if step_s else 1,
        votes={},
        owed=ledger.owed | ledger.votes.keys(),
        hold=vote.last,
        wanted=ledger.wanted or vote.save or vote.last or timed,
        settled_step=vote.step if vote.saved else ledger.settled_step,
        since=ledger.since or now,
    )
    return ledger, []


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
    if not (ledger.unsaved and ledger.whole):
        return replace(ledger, wanted=False), []
    started = replace(ledger, writing=ledger.whole, copying=True, wanted=False, began_at=now)
    return replace(started, save_at=math.inf), [Write(ledger.whole)]


def _grant(ledger: Ledger, now: float) -> tuple[Ledger, list[Action]]:
    being_read = ledger.copying and ledger.writing and ledger.writing.slot == ledger.free_slot
    if not ledger.owed or being_read or (ledger.hold and ledger.unsaved):
        return ledger, []
    grant = Grant(ledger.whole, ledger.free_slot, ledger.interval)
    tells: list[Action] = [Tell(rank, grant) for rank in sorted(ledger.owed)]
    return replace(ledger, owed=frozenset(), hold=False), tells
