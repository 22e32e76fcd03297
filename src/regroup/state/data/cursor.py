"""One pass over a batch sampler, or any other iterable, that can go on from a saved position.

A sampler may shuffle with any generator, at any time. So a cursor records the state of each
generator that a call of the sampler uses. A resumed one replays the calls from the start of the
epoch with those states, and drops the items that were already taken.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from regroup.state.capture import rebuild, tree
from regroup.state.data.checksum import checksum_of
from regroup.state.parts import generators
from regroup.state.ranks import say

T = TypeVar("T")
States = dict[str, bytes]

_MAX_ELEMENTS = 4096  # Of a tensor that is read. One batch may be the whole dataset.


@dataclasses.dataclass
class Position:
    """In an epoch. Checkpoints hold these fields by name."""

    taken: int = 0  # Counted by the cursor's user, since a loader draws ahead.
    begun: bool = False
    noted: dict[int, States] = dataclasses.field(default_factory=dict)  # Generators, by call.
    orders: dict[int, int] = dataclasses.field(default_factory=dict)  # Hashes, by batches drawn.
    seen: int | None = None  # If the rest was split anew among the ranks: the samples before that.
    seeds: list[int] | None = None  # If it was begun under format 1.


class Cursor(Iterator[Any]):
    """Call `start`, iterate, and call `end_replay` once the loader has drawn what it had before."""

    def __init__(
        self, source: Any, own: Mapping[str, Any], position: Position, loads: bool = False
    ) -> None:
        """`own` are the generators that the source may use beside the global ones. If it `loads`
        batches, the first one stands for their order: to read them all would cost too much.
        """
        self._loads = loads
        self.position = position
        self.replaying = position.begun
        self.starts = 0
        self._source, self._own = source, own
        self._rest: Iterator[Any] = iter(())
        self._skip = position.taken
        self._drawn = 0
        self._order = 0  # A hash of the indices so far.
        self._order_differs = False
        self._left: States = {}  # Each generator, as the last call that used it left it.

    def generators(self) -> dict[str, Any]:
        return {**generators.shared(), **self._own}

    def start(self) -> None:
        """Calls `iter` on the source, which a loader with workers does twice."""
        self.starts += 1
        self._rest = self._call(-self.starts, lambda: iter(self._source))

    def __next__(self) -> Any:
        self.skip_taken()
        return self._draw()

    def skip_taken(self) -> None:
        """The first `next` does this too."""
        count, self._skip = self._skip, 0
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                self._draw()

    def jump(self) -> None:
        """In place of `skip_taken`, for a source that has been put there by its own state."""
        self._drawn, self._skip = self._skip, 0

    def end_replay(self) -> None:
        if self.replaying and self._order_differs:
            who = "loader" if self._loads else "sampler"
            say(
                f"the {who} does not give this epoch's order again, so the epoch will repeat and"
                " miss samples. Has the data changed, or is its generator made with no seed?"
            )
        self.replaying, self.position.begun = False, True

    def _draw(self) -> Any:
        self._drawn += 1
        indices = self._call(self._drawn - 1, self._rest.__next__)
        if isinstance(indices, list | tuple) and all(type(index) is int for index in indices):
            self._order = hash((self._order, *indices))
        elif self._loads and self._drawn == 1:
            with contextlib.suppress(Exception):  # Not every subclass of Tensor can be read.
                self._order = hash(int(checksum_of(indices, _MAX_ELEMENTS), 16))
        if not self.replaying:
            if self._drawn >= self.position.taken:
                self.position.orders[self._drawn] = self._order
        elif self.position.orders.get(self._drawn, 0) not in (0, self._order):  # 0 is unknown.
            self._order_differs = True
        return indices

    def _call(self, number: int, call: Callable[[], T]) -> T:
        """A generator that is as the last call left it needs no record. So most samplers cost one
        state an epoch.
        """
        which, noted = self.generators(), self.position.noted
        if self.replaying:
            set_states(which, noted.get(number, {}))
            return call()
        before = states_of(which)
        try:
            return call()
        finally:
            used = {name: now for name, now in states_of(which).items() if now != before[name]}
            needed = {name: before[name] for name in used if before[name] != self._left.get(name)}
            self._left |= used
            if needed:
                noted[number] = needed
            else:
                noted.pop(number, None)


def states_of(which: Mapping[str, Any]) -> States:
    return {name: tree.encode(generators.get(each))[0] for name, each in which.items()}


def set_states(which: Mapping[str, Any], states: Mapping[str, bytes]) -> None:
    for name in which.keys() & states.keys():
        generators.put(which[name], rebuild.decode(states[name]))


@contextlib.contextmanager
def preserving(which: Mapping[str, Any]) -> Iterator[None]:
    states = states_of(which)
    yield
    set_states(which, states)
