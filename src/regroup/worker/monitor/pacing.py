"""From a probe's samples to its rank's `Pace`. It reads no clock.

Samples are held until the rank next communicates. If that took long, and nothing as long has come
again and again of late, it was a pause, such as a checkpoint or a validation, and they are dropped.
"""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.stragglers import Pace, Spot

SAMPLES_PER_PACE = 20
_RECENT_MOVES = 48  # Twice in these is a slow step, or a loader whose workers deliver together.
_RECENT_STEPS = 4  # The same for a State's steps, each of which may have hundreds of collectives.
_SPOTS = 3  # That are reported: so many lines, and as many sums.
_MAX_SPOTS = 64  # That are counted.
_FADE = 0.85  # With each report, so that the spots are those of the last half minute.

Place = tuple[str, str]  # As in a Spot.


class _Stillness(NamedTuple):
    seconds: float
    move: int
    step: int


class Pacer:
    def __init__(self) -> None:
        self._samples = self._moves = 0
        self._waited_s = 0.0
        self._pace, self._held = Pace(), Pace()
        self._held_places: dict[Place, int] = {}
        self._places: dict[Place, float] = {}
        self._weight = 0.0  # Of all samples, faded as the places are.
        self._long = deque[_Stillness](maxlen=_RECENT_MOVES)

    def note(
        self, passed_s: float, moved: bool, place: Place | None, step: int, loading: float = 0.0
    ) -> Pace | None:
        """With no `place` the rank is kept waiting. `step` is 0 without a State."""
        if moved:
            self._settle(step)
        self._held = self._held.plus(Pace(1, int(place is None), passed_s, loading=loading))
        if place is None:
            self._waited_s += passed_s
        elif place in self._held_places or len(self._held_places) < _MAX_SPOTS:
            self._held_places[place] = self._held_places.get(place, 0) + 1
        self._samples += 1
        return None if self._samples % SAMPLES_PER_PACE else self._report()

    def _settle(self, step: int) -> None:
        self._moves += 1
        held, places = self._held, self._held_places
        self._held, self._held_places = Pace(), {}
        if held.seconds > config.SHORTEST_PAUSE_S:
            alike = [one for one in self._long if one.seconds >= held.seconds / 2]
            self._long.append(_Stillness(held.seconds, self._moves, step))
            moves = {one.move for one in alike if self._moves - one.move <= _RECENT_MOVES}
            steps = {one.step for one in alike if 0 < step - one.step <= _RECENT_STEPS}
            if max(len(moves), len(steps)) < 2:
                return
        self._pace = self._pace.plus(replace(held, moves=min(held.samples, 1)))
        self._weight += held.samples
        for place, count in places.items():
            self._places[place] = self._places.get(place, 0.0) + count

    def _report(self) -> Pace:
        sums: dict[Place, float] = {}
        for (what, _), count in self._places.items():
            if what:
                sums[what, ""] = sums.get((what, ""), 0.0) + count
        most = [*_most(self._places, _SPOTS), *_most(sums, _SPOTS)]
        spots = tuple(Spot(*place, round(100 * count / self._weight)) for place, count in most)
        pace = replace(self._pace, waited_s=self._waited_s, spots=spots)
        if pace.samples:
            self._places = {at: count * _FADE for at, count in _most(self._places, _MAX_SPOTS)}
            self._weight *= _FADE
        self._pace, self._waited_s = Pace(), 0.0
        return pace


def _most(counts: dict[Place, float], how_many: int) -> list[tuple[Place, float]]:
    return sorted(counts.items(), key=lambda item: -item[1])[:how_many]
