"""The rank that the others keep waiting for: the one that is seldom found waiting itself.

Each probe reports a `Pace` every few seconds. Once all have, the first node adds them to a `Tally`.
A straggler is named as soon as chance cannot explain it. It is *steady* only once it has been
behind for a minute on end, in a way that another machine could mend.
"""

import math
import statistics
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.incident import Straggler
from regroup.core.text import one_line
from regroup.core.wire.record import Record

MIN_SHARE = 0.15
_SIGMAS = 5  # A month holds many thousands of reports, and none may raise a false alarm.
_MIN_MOVES = 10  # Of ranks with uneven batches, any one is the last a few times in a row.
# Then the count starts again, so that a rank that slows down is seen.
_MAX_SAMPLES, _MAX_MOVES = 1000, 300
STEADY_PERIODS = 4  # A minute: a neighbour's burst of work or a cold cache is over by then.
_COMPARED = 64  # Ranks, for what the others are doing.
_EXPLAINS = 1 / 3  # Of the others' wait, for a place to be named.


class Spot(Record, frozen=True, array_like=True, gc=False):
    """Where a rank has lately been found while it was not waiting."""

    what: str  # Like "in its data loader". Empty at a script's top level.
    line: str  # Like "train.py:41". Empty for the sum of all the lines with this `what`.
    percent: int  # Of all its samples.

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.what, self.line and f"at {self.line}")))


class Pace(Record, frozen=True, tag="probe.pace", gc=False):
    """How often a probe has found its rank waiting. Pauses, such as a checkpoint, are left out."""

    samples: int = 0
    waiting: int = 0
    seconds: float = 0.0
    waited_s: float = 0.0  # Counted in a pause too.
    moves: int = 0  # The samples that found that the rank had communicated since the last.
    loading: float = 0.0  # The sum, over the samples, of the share of its loader's workers at work.
    transfers: bool = False  # It has used send or recv, as a pipeline's stage does.
    spots: tuple[Spot, ...] = ()

    @property
    def share(self) -> float:
        return self.waiting / (self.samples or 1)

    def plus(self, later: "Pace") -> "Pace":
        return Pace(
            self.samples + later.samples,
            self.waiting + later.waiting,
            self.seconds + later.seconds,
            0.0,
            self.moves + later.moves,
            self.loading + later.loading,
            self.transfers or later.transfers,
            later.spots or self.spots,
        )


Paces = Mapping[int, Pace]  # By rank.


class Streak(Record, frozen=True):
    """The periods in a row in which a rank has been behind, by about as much in each."""

    periods: int = 0
    samples: int = 0
    moves: int = 0
    behind: float = 0.0  # In samples.


class Tally(Record, frozen=True):
    """One attempt's."""

    arrived: Mapping[int, Paces] = {}  # Each node's, by its first rank, until all nodes' are in.
    ranks_arrived: int = 0
    total: Mapping[int, Pace] = {}
    period: Mapping[int, Pace] = {}
    streaks: Mapping[int, Streak] = {}
    found: Straggler | None = None
    steady: bool = False  # `found` is worth a restart on another node. It is named before that.


def thinned(paces: Paces) -> dict[int, Pace]:
    """A node's, with the spots of just two ranks: the likeliest straggler, and one to compare."""
    order = sorted(paces, key=lambda rank: paces[rank].share)
    kept = order[0], order[-1]
    return {r: pace if r in kept else replace(pace, spots=()) for r, pace in paces.items()}


def gather(tally: Tally, new: Paces, ranks: int) -> tuple[Tally, dict[int, Pace]]:
    """Take the report of one node or group. It gives those of all `ranks`, once they are in."""
    earlier = tally.arrived.get(min(new), {})
    arrived = {**tally.arrived, min(new): _sum(earlier, new)}
    count = tally.ranks_arrived + len(new) - len(earlier)
    if count < ranks:
        return replace(tally, arrived=arrived, ranks_arrived=count), {}
    of_all = {rank: pace for paces in arrived.values() for rank, pace in paces.items()}
    return replace(tally, arrived={}, ranks_arrived=0), of_all


def note(tally: Tally, new: Paces, ranks: int, attempt: int) -> Tally:
    """Take one report. Only the last of each round costs time for every rank."""
    tally, new = gather(tally, new, ranks)
    if not new:
        return tally
    full = all(p.samples >= _MAX_SAMPLES and p.moves >= _MAX_MOVES for p in tally.total.values())
    total, period = _sum({} if full else tally.total, new), _sum(tally.period, new)
    streaks = tally.streaks
    if all(
        pace.seconds >= config.STRAGGLER_PERIOD_S and pace.moves >= _MIN_MOVES
        for pace in period.values()
    ):
        streaks, period = _extend(streaks, period), {}
    found = _find(total, attempt)
    steady = found is not None and _has_lasted(streaks.get(found.rank)) and _may_mend(total, found)
    return Tally({}, 0, total, period, streaks, found, steady)


def _sum(paces: Paces, later: Paces) -> dict[int, Pace]:
    return {rank: paces[rank].plus(pace) for rank, pace in later.items()} if paces else dict(later)


def _typical(paces: Paces, least: int) -> float:
    """The median share of waiting, but for the rank that waits `least`.

    A rank loses no more than its own loader has to spare. Of loaders that are all as slow, the one
    that began last is last at every step, and no other would be faster without it.
    """
    losses = [
        min(p.waiting, p.samples - p.loading) / (p.samples or 1)
        for rank, p in paces.items()
        if rank != least
    ]
    return statistics.median(losses or [0.0])


def _least(paces: Paces) -> int:
    return min(paces, key=lambda rank: paces[rank].share)


def _find(paces: Paces, attempt: int) -> Straggler | None:
    samples, moves = min(p.samples for p in paces.values()), min(p.moves for p in paces.values())
    if len(paces) < 2 or moves < _MIN_MOVES:
        return None
    rank = _least(paces)
    share, seconds = _typical(paces, rank) - paces[rank].share, paces[rank].seconds
    # The samples of one slow step all say much the same.
    if share < max(MIN_SHARE, _SIGMAS * math.sqrt(max(0.5 / samples, 0.25 / moves))):
        return None
    figures = round(share, 2), round(share * seconds, 1), round(seconds, 1)
    return Straggler(attempt, rank, *figures, where=_where(paces, rank, share))


def _where(paces: Paces, rank: int, share: float) -> str | None:
    excess = {spot: more for spot, more, _ in _excesses(paces, rank) if more >= _EXPLAINS * share}
    best = max(excess, key=lambda spot: (bool(spot.line), excess[spot]), default=None)
    return one_line(str(best)) if best else None


def _excesses(paces: Paces, rank: int) -> Iterable[tuple[Spot, float, bool]]:
    """How much more of its time the rank spends at each spot, and whether others go there too."""
    others = [pace.spots for other, pace in paces.items() if other != rank and pace.spots]
    others = others[:: len(others) // _COMPARED or 1]
    for spot in paces[rank].spots:
        theirs = [
            sum(one.percent for one in spots if (one.what, one.line) == (spot.what, spot.line))
            for spots in others or [()]  # Ranks that do nothing but wait have none.
        ]
        yield spot, (spot.percent - statistics.median(theirs)) / 100, any(theirs)


def _extend(streaks: Mapping[int, Streak], period: Paces) -> dict[int, Streak]:
    typical, longer = _typical(period, _least(period)), {}
    for rank, pace in period.items():
        if (behind := typical - pace.share) >= MIN_SHARE / 2:
            old = streaks.get(rank, Streak())
            if not old.behind / 2 <= behind * old.samples <= old.behind * 2:
                old = Streak()  # Or chance could join one slow spell to the next.
            longer[rank] = Streak(
                old.periods + 1,
                old.samples + pace.samples,
                old.moves + pace.moves,
                old.behind + behind * pace.samples,
            )
    return longer


def _has_lasted(streak: Streak | None) -> bool:
    """The bound on chance holds even if each step waits throughout for one rank, drawn anew."""
    if streak is None or streak.periods < STEADY_PERIODS:
        return False
    return streak.behind / streak.samples >= max(MIN_SHARE, _SIGMAS / math.sqrt(streak.moves))


def _may_mend(paces: Paces, straggler: Straggler) -> bool:
    """Not if the rank may just have more to do: a pipeline's stage, or rank 0 with its logging."""
    if paces[straggler.rank].transfers:
        return False
    if straggler.rank:
        return True
    shared = (more for spot, more, theirs in _excesses(paces, 0) if spot.line and theirs)
    return sum(shared) >= straggler.share / 2


def waited_for(waited_s: Mapping[int, float]) -> dict[int, float]:
    """For each rank, how much longer the typical other one has waited."""
    if len(waited_s) < 2:
        return {}
    return {
        rank: max(statistics.median(s for other, s in waited_s.items() if other != rank) - own, 0)
        for rank, own in waited_s.items()
    }
