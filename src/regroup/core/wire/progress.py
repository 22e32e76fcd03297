"""What ranks and nodes say of how far training has come."""

import math
from typing import Literal

from regroup.core.diagnosis.incident import Straggler
from regroup.core.wire.record import Record

# "outside" is outside any loop of a State. "saving" waits for a loop's last checkpoint.
Phase = Literal["outside", "looping", "saving", "done"]


class Stretch(Record, frozen=True):
    """The steps of one loop from `first` done to `last` done, and the time spent on them."""

    loop: str  # The same in every attempt.
    state: str  # Whose snapshots it has.
    first: int
    last: int
    seconds: float = 0.0
    place: str = ""  # The lines that made its State, and how many they had made before.
    finished: bool = False  # The script has left it on purpose, not by an error.


class Progress(Record, frozen=True, tag="probe.progress"):
    """What a rank has done since its last one. Moments are on the machine's clock."""

    sent_at: float
    phase: Phase = "outside"
    stretches: tuple[Stretch, ...] = ()  # One with no step, for a loop that has just begun.
    begun_at: float | None = None  # When the first of them began, if it has only now.
    stepped_at: float | None = None  # The end of the last step, with its snapshot.
    snapshot_s: float = 0.0
    collective_at: float | None = None
    grouping: bool = False  # That was the building of a group.
    blind: bool = False  # It makes collectives that its probe cannot see.


class Spent(Record, frozen=True):
    """How one attempt has spent its time. These are the report's keys.

    All but the durations `launch_s`, `paused_s`, `snapshot_s` and `new_s` count from its start.
    """

    launch_s: float = 0.0  # Before the first attempt, since the launcher's own start.
    begun_s: float | None = None  # When training began.
    back_s: float | None = None  # When it was as far as earlier attempts had come.
    progress_s: float | None = None  # When it last made any.
    ended_s: float = 0.0  # When the attempt was known to be over; until then, the present.
    stretches: tuple[Stretch, ...] = ()
    paused_s: float = 0.0  # In which nothing moved, before training went on.
    snapshot_s: float = 0.0
    new_s: float = 0.0  # Of training, after `back_s`.
    training: bool = False  # More progress is due.
    final: bool = False


def extent(spent: Spent) -> tuple[int, bool, float]:
    """The greatest has the most steps. Of equals, a slow rank's waited least for others' votes."""
    steps = sum(stretch.last - stretch.first for stretch in spent.stretches)
    return steps, spent.begun_s is not None, -spent.snapshot_s


class Waits(Record, frozen=True):
    """The node's stalled ranks, the first of them `since` then. None: there are none."""

    since: float | None = None
    timeout_s: float = math.inf
    place: int = 0  # Stands for the lines at which they wait.


class Idle(Record, frozen=True, tag="fact.idle"):
    """No rank of the node has finished a step or a collective for `idle_s`. None: one has."""

    attempt: int
    idle_s: float | None = None
    notice_s: float = 0.0  # After how long that is worth a notice,
    limit_s: float | None = None  # and a hang.
    excused: bool = False  # Its ranks are done, so it only does not keep the job from being idle.
    step_s: float | None = None


class Account(Record, frozen=True, tag="fact.account"):
    """For the report. The first node sends one when training has begun, and when it is back."""

    attempt: int
    spent: Spent


class Progressed(Record, frozen=True, tag="fact.progressed"):
    """The job has trained for another --earn-restart-every, on steps that it had not done yet."""

    attempt: int


class Straggled(Record, frozen=True, tag="fact.straggled"):
    """The first node sends one when it has found a straggler, and when `steady` changes."""

    attempt: int
    straggler: Straggler
    steady: bool = False  # Its node is worth swapping for a spare.
