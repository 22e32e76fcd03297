"""The rank that the others keep waiting for: the one that is seldom found waiting itself."""

import math
import statistics
from collections.abc import Mapping

from regroup.core.diagnosis.incident import Straggler
from regroup.core.wire.record import Record

MIN_SHARE = 0.15
_SIGMAS = 5  # A month holds many thousands of windows, and none may raise a false alarm.
_MAX_SAMPLES = 1000  # Then the count starts again, so that a rank that slows down is seen.


class Pace(Record, frozen=True, tag="probe.pace"):
    """How often a probe has found its rank waiting, while the rank kept moving."""

    samples: int = 0
    waiting: int = 0
    seconds: float = 0.0
    waited_s: float = 0.0  # Counted in a pause too.


def add(paces: Mapping[int, Pace], new: Mapping[int, Pace]) -> dict[int, Pace]:
    """A rank that reports no samples has paused, and one long pause is no straggling."""
    if any(not pace.samples for pace in new.values()):
        return {}
    total = {} if any(pace.samples >= _MAX_SAMPLES for pace in paces.values()) else dict(paces)
    for rank, pace in new.items():
        old = total.get(rank, Pace())
        total[rank] = Pace(
            old.samples + pace.samples, old.waiting + pace.waiting, old.seconds + pace.seconds
        )
    return total


def find(paces: Mapping[int, Pace], attempt: int) -> Straggler | None:
    if len(paces) < 2:
        return None
    shares = {rank: pace.waiting / pace.samples for rank, pace in paces.items()}
    rank = min(shares, key=shares.__getitem__)
    own = shares.pop(rank)
    share = statistics.median(shares.values()) - own
    noise = math.sqrt(0.5 / min(pace.samples for pace in paces.values()))
    if share < max(MIN_SHARE, _SIGMAS * noise):
        return None
    seconds = paces[rank].seconds
    return Straggler(attempt, rank, round(share, 2), round(share * seconds, 1), round(seconds, 1))


def waited_for(waited_s: Mapping[int, float]) -> dict[int, float]:
    """For each rank, how much longer the typical other one has waited."""
    if len(waited_s) < 2:
        return {}
    return {
        rank: max(statistics.median(s for other, s in waited_s.items() if other != rank) - own, 0)
        for rank, own in waited_s.items()
    }
