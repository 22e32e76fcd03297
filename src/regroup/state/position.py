"""Where a loop over epochs stands."""

from collections.abc import Sequence
from typing import Any

from regroup.state.feed import Feed
from regroup.state.optimizers import Optimizer


class Position:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.used = False  # The State has had such a loop.
        self.epoch = 0  # How many are done.
        self.turn = 0  # Counts the snapshots that follow no step, to tell them from one that does.
        self.feeds: list[Feed] = []  # One for each call of `batches` in an epoch.
        self._optimizers = optimizers
        self._groups: list[int] = []

    @property
    def open_feed(self) -> int | None:
        return next((number for number, feed in enumerate(self.feeds) if feed.is_open), None)

    def feed(self, number: int) -> Feed:
        self.feeds += [Feed() for _ in range(len(self.feeds), number + 1)]
        return self.feeds[number]

    def begin_epoch(self) -> None:
        """The top of a resumed epoch runs again, and torch refuses to add a group twice."""
        groups = [optimizer.thing.param_groups for optimizer in self._optimizers]
        if self.open_feed is None:
            self._groups = [len(each) for each in groups]
        for each, count in zip(groups, self._groups, strict=False):
            del each[count:]

    def end_epoch(self) -> None:
        for feed in self.feeds:
            feed.close()
        self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        if not self.used:
            return {}
        feeds = [feed.state_dict() for feed in self.feeds]
        return {"epoch": self.epoch, "turn": self.turn, "groups": self._groups, "feeds": feeds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.used, self.epoch, self.turn = bool(state), state.get("epoch", 0), state.get("turn", 0)
        self._groups, saved = state.get("groups", []), state.get("feeds", [])
        self.feeds = []
        for number, each in enumerate(saved):
            self.feed(number).load_state_dict(each)
