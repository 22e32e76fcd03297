"""Making a sampler draw again what it has drawn, whichever generators it uses and whenever."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from regroup.state.capture import rebuild, tree
from regroup.state.parts import generators

T = TypeVar("T")
States = dict[str, bytes]


def states_of(which: Mapping[str, Any]) -> States:
    return {name: tree.encode(generators.get(each), (), _no_tensor) for name, each in which.items()}


def set_states(which: Mapping[str, Any], states: Mapping[str, bytes]) -> None:
    for name in which.keys() & states.keys():
        generators.put(which[name], state_in(states[name]))


def state_in(encoded: bytes) -> Any:
    return rebuild.decode(encoded, _no_tensor)


def _no_tensor(*_: object) -> Any:
    raise TypeError("a generator's state holds no tensor")


class Draws:
    """One epoch's. A call that uses a generator is noted with that generator's state, unless it is
    as the last call left it. So most samplers cost one state an epoch.
    """

    def __init__(self, own: Mapping[str, Any], noted: dict[int, States]) -> None:
        self.noted = noted
        self.replaying = False
        self._own = own
        self._left: States = {}

    def generators(self) -> dict[str, Any]:
        return {**generators.shared(), **self._own}

    def run(self, number: int, call: Callable[[], T]) -> T:
        which = self.generators()
        if self.replaying:
            set_states(which, self.noted.get(number, {}))
            return call()
        before = states_of(which)
        try:
            return call()
        finally:
            used = {name: now for name, now in states_of(which).items() if now != before[name]}
            needed = {name: before[name] for name in used if before[name] != self._left.get(name)}
            self._left |= used
            if needed:
                self.noted[number] = needed
            else:
                self.noted.pop(number, None)
