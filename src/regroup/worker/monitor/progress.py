"""A rank's account of its own progress.

The training thread only reads the clock and adds, and takes no lock. The probe's thread sends what
has been added since it last looked.
"""

import threading
import time
import zlib
from collections import Counter

from regroup.core import config
from regroup.core.wire import messages as m
from regroup.core.wire.progress import Phase, Progress, Stretch
from regroup.torch_compat import flag
from regroup.torch_compat.notes import notes

STEADY_SAMPLES = 8  # By then the launcher has found where training began.


class _Rank:
    """In one attempt."""

    def __init__(self) -> None:
        self.loops: list[Steps] = []  # Those that are open, or have something left to tell.
        self.names: dict[str, tuple[str, str]] = {}  # By State: its loop, and its place.
        self.made = Counter[str]()
        self.twins = Counter[str]()
        self.step: int | None = None
        self.counted_to = 0.0
        self.snapshot_s = self.copies_s = 0.0
        self.collective_at: float | None = None
        self.grouped_at: float | None = None
        self.groups = 0
        self.ended = self.blind = False
        self.told: tuple[Phase, float, float | None, bool] = ("outside", 0.0, None, False)
        self.sampled_at = 0.0
        self.moving = 0  # The samples in a row that have found a new step or collective.


_rank = _Rank()
_telling = threading.RLock()


class Steps:
    """Of one loop. Each step has the time since the one before, of whichever loop that was."""

    def __init__(self, loop: str, place: str, state: str, step: int) -> None:
        self._rank = _rank
        self._loop, self._place, self._state = loop, place, state
        self._begun_at = _rank.counted_to = time.monotonic()
        self._done = self._told = (step, 0.0, False)
        self._is_new = self.is_listed = True
        self._phase: Phase = "looping"
        _rank.step, _rank.copies_s = step, 0.0

    @property
    def phase(self) -> Phase:
        return self._phase

    @phase.setter
    def phase(self, phase: Phase) -> None:
        if phase == "saving":
            self.finish()
        self._phase = phase

    def finish(self) -> None:
        """The script is done with it."""
        self._done = self._done[0], self._done[1], True

    def step_done(self, step: int) -> None:
        """Before its snapshot. At an epoch's end, with the same step again."""
        rank, now = self._rank, time.monotonic()
        self._done = step, self._done[1] + now - rank.counted_to - rank.copies_s, False
        rank.snapshot_s += rank.copies_s
        rank.step, rank.counted_to, rank.copies_s = step, now, 0.0
        self._phase = "looping"  # A loop that its State has abandoned may just have been closed.
        if not self.is_listed:
            self.is_listed = True
            rank.loops.append(self)

    def snapshot_done(self) -> None:
        """Since `step_done`, training has waited for a snapshot, its Grant or the disk."""
        rank, now = self._rank, time.monotonic()
        rank.snapshot_s += now - rank.counted_to
        rank.counted_to, rank.copies_s = now, 0.0

    def take(self) -> tuple[Stretch, float | None] | None:
        """What it has not told yet, and when it began if that is among it."""
        done, told, begun_at = self._done, self._told, self._begun_at if self._is_new else None
        if done == told and begun_at is None:
            return None
        self._told, self._is_new = done, False
        took_s = done[1] - told[1]
        stretch = Stretch(self._loop, self._state, told[0], done[0], took_s, self._place, done[2])
        return stretch, begun_at


def begin_loop(state: str, name: bytes, place: str, step: int) -> Steps:
    """It has restored, and begins with `step` done.

    A State's name can be lost with its snapshots. So the loop is also known by `name`, its own or
    its directory's, or else by the lines that made it.
    """
    rank = _rank
    if state not in rank.names:
        rank.twins[place] += not name
        rank.made[place] += 1
        loop = name or f"{place}#{rank.twins[place]}".encode()
        rank.names[state] = _digest(loop), _digest(f"{place}#{rank.made[place]}".encode())
    steps = Steps(*rank.names[state], state, step)
    rank.loops.append(steps)
    return steps


def _digest(name: bytes) -> str:
    return f"{zlib.crc32(name):08x}"


def copy_awaited(waited_s: float) -> None:
    """In the middle of a step, training has waited for the copy of the last snapshot."""
    _rank.copies_s += waited_s


def collectives_moved(now: float) -> None:
    """Some have begun or finished since the probe's last sample."""
    rank, groups = _rank, -1 if notes.building else len(notes.groups)
    if notes.building or groups != rank.groups:
        rank.grouped_at, rank.groups = now, groups
    rank.collective_at = now


def collectives_unseen() -> None:
    _rank.blind = True


def script_ended() -> None:
    if notes.began_group and _rank.collective_at is None:  # All came after the last sample.
        _rank.collective_at = time.monotonic()
    _rank.ended = True


def step() -> int | None:
    return _rank.step


def begin_attempt() -> None:
    """In a process that restarts in place."""
    global _rank
    _rank = _Rank()


def news() -> list[m.FromProbe]:
    """With each of the probe's samples. After an abort it could pass for the next attempt's."""
    return [] if _can_wait(_rank, time.monotonic()) or flag.attempt_ended() else last_news()


def _can_wait(rank: _Rank, now: float) -> bool:
    """Telling the agent costs more than a sample does. So a rank that moves steadily tells with
    every second one, unless they are far apart. No news waits for longer than the next.
    """
    moved = max(rank.collective_at or 0.0, rank.counted_to) > rank.sampled_at
    steady = moved and now < rank.sampled_at + 2 * config.SAMPLE_S
    rank.sampled_at, rank.moving = now, rank.moving + 1 if steady else 0
    return rank.moving > STEADY_SAMPLES and rank.moving % 2 == 1


def last_news() -> list[m.FromProbe]:
    """Ahead of each report of diagnostics, the last among them."""
    with _telling:
        rank, loops = _rank, [(loop, loop.phase) for loop in list(_rank.loops)]
        taken = [one for loop, _ in loops if (one := loop.take())]
        for loop, phase in loops:
            if (
                phase == "outside" and loop in rank.loops
            ):  # A signal's handler may have come between.
                rank.loops.remove(loop)
                loop.is_listed = False
        phase = _phase(rank, {phase for _, phase in loops})
        present = phase, rank.snapshot_s, rank.collective_at, rank.blind
        (_, snapshot_s, collective_at, blind), told, rank.told = present, rank.told, present
        if not taken and present == told:
            return []
        moved, stepped_at = collective_at != told[2], rank.counted_to
        progress = Progress(
            time.monotonic(),
            phase,
            tuple(stretch for stretch, _ in taken),
            next((begun_at for _, begun_at in taken if begun_at is not None), None),
            stepped_at if taken or snapshot_s != told[1] else None,
            snapshot_s - told[1],
            collective_at if moved else None,
            grouping=moved and rank.grouped_at is not None and rank.grouped_at > (told[2] or 0.0),
            blind=blind,
        )
        return [progress]


def _phase(rank: _Rank, phases: set[Phase]) -> Phase:
    if rank.ended:
        return "done"
    if "saving" in phases:
        return "saving"
    if "looping" in phases:
        return "looping"
    return "outside" if notes.left_at is None else "done"
