"""Whether a snapshot's copy runs beside the next step, and what a snapshot then costs training."""

import statistics
from collections import deque
from typing import NamedTuple

from regroup.core.errors import StateError

VARIABLE = "REGROUP_OVERLAP"
_NEVER, _ALWAYS = ("0", "false", "no", "off"), ("1", "true", "yes", "on")
LEAST_BYTES = 8 << 20  # Less is copied in about the time that it takes to hand the work over.
# A step that runs beside a copy shares the memory bus and the GIL with it. So this part of the
# copy's time is counted as if training had stood still.
_SHARED = 0.1
_REMEMBERED = 16


class Overlap(NamedTuple):
    """What of a snapshot may be copied later."""

    least_bytes: int
    on_cpu: bool


def wish_of(value: str) -> bool | None:
    """What the variable asks for: never, or whatever the state's size and with no spare core."""
    word = value.strip().lower()
    if word and word not in (*_NEVER, *_ALWAYS):
        raise StateError(f"{VARIABLE} is {value!r}; set it to 0 or 1, or unset it")
    return word in _ALWAYS if word else None


def allowed(
    wish: bool | None, stepped: bool, cores: float, ranks: int, threads: int
) -> Overlap | None:
    """Unless an optimizer has `stepped` since the last snapshot, nothing may wait for the copy
    before the weights are written to. Each of the node's `ranks` needs a core beside its `threads`.
    """
    if wish is False or not stepped:
        return None
    if wish:
        return Overlap(0, on_cpu=True)
    return Overlap(LEAST_BYTES, on_cpu=cores >= ranks * (threads + 1))


class Costs:
    """Of a loop's recent snapshots. The default interval follows from their mean."""

    def __init__(self) -> None:
        self._recent_s: deque[float] = deque(maxlen=_REMEMBERED)
        self._unusual_s = 0.0
        self._overlapped = False

    def note(self, pause_s: float, copy_s: float = 0.0, unusual: bool = False) -> None:
        """`copy_s` is how long its copy ran beside training. An unusual snapshot, such as the
        first, counts only while no other is known.
        """
        if unusual:
            self._unusual_s = self._unusual_s or pause_s
            return
        if copy_s and not self._overlapped:
            self._recent_s.clear()  # Those were of whole copies.
            self._overlapped = True
        self._recent_s.append(pause_s + _SHARED * copy_s)

    @property
    def mean_s(self) -> float:
        return statistics.fmean(self._recent_s or [self._unusual_s])
