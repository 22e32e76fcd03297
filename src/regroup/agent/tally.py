"""The coordinators of an attempt, which its first assignment keeps. `core.coordinator` decides."""

import bisect
from collections.abc import Callable, Mapping

from regroup.core.job.assigning import Assignments, world_size
from regroup.core.snapshot import coordinator
from regroup.core.wire.peers import Body


class Tally:
    def __init__(
        self,
        send: Callable[[str, str, Body], None],
        commit: Callable[[str, coordinator.Commit], None],
        on_whole: Callable[[str, coordinator.Whole], None],
        say: Callable[[str], None],
        now: Callable[[], float],
    ) -> None:
        self._send = send
        self._commit = commit
        self._on_whole = on_whole
        self._say = say
        self._now = now
        self._coordinators: dict[str, coordinator.Coordinator] = {}
        self._assignments: Assignments = ()
        self._gone: list[coordinator.Gone] = []

    @property
    def writing(self) -> bool:
        return any(book.writing for book in self._coordinators.values())

    def begin(
        self, assignments: Assignments, wholes: Mapping[str, coordinator.Whole], anew: bool
    ) -> None:
        """With no assignments, this node is not the first any more."""
        self._assignments, self._gone = assignments, []
        if not assignments:
            self._coordinators = {}
            return
        for state in {*self._coordinators, *wholes}:
            whole = wholes.get(state)
            self._feed(
                state,
                coordinator.NewAttempt(world_size(assignments), len(assignments), whole, anew),
            )

    def hear(self, state: str, event: coordinator.Event) -> None:
        """With no state, it is about all of them."""
        if isinstance(event, coordinator.Gone):
            self._gone.append(event)
        for name in [state] if state else list(self._coordinators):
            self._feed(name, event)

    def _feed(self, state: str, event: coordinator.Event) -> None:
        if state not in self._coordinators:
            self._coordinators[state] = coordinator.Coordinator(
                world_size(self._assignments), len(self._assignments)
            )
            for gone in self._gone:
                self._feed(state, gone)
        book, actions = coordinator.decide(self._coordinators[state], event, self._now())
        self._coordinators[state] = book
        if book.whole:
            self._on_whole(state, book.whole)
        for action in actions:
            match action:
                case coordinator.Tell():
                    after = bisect.bisect(
                        self._assignments, action.rank, key=lambda assignment: assignment.first
                    )
                    self._send(self._assignments[after - 1].name, state, action)
                case coordinator.Write():
                    for assignment in self._assignments:
                        self._send(assignment.name, state, action)
                case coordinator.Commit():
                    self._commit(state, action)
                case coordinator.Say():
                    self._say(action.text)
