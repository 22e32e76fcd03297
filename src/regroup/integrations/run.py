"""One call of a library's training loop, with `State.steps` driven from inside it.

A snapshot is taken when a step's data has been fetched and nothing has been done with it. The step
before is over then, with its logging, its evaluation and any end of an epoch, so there is one way
to resume: fetch that data again, and put the generators back.
"""

import abc
import contextlib
import os
import sys
from collections.abc import Callable, Generator
from typing import Any, NoReturn, cast

from regroup.core.errors import StateError
from regroup.integrations.cursor import GENERATORS, Cursor
from regroup.state.loop import State, check_counts


class Options:
    """The arguments of both callbacks, which are those of `State.steps`."""

    def __init__(
        self,
        every: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        save_every: int | None = None,
        keep: int = 3,
    ) -> None:
        check_counts(every=every, save_every=save_every, keep=keep)
        self.options: dict[str, Any] = {"every": every, "save_every": save_every, "keep": keep}
        self.options["directory"] = None if directory is None else os.fspath(directory)


def refuse(what: str) -> NoReturn:
    raise StateError(
        f"RegroupCallback cannot resume a run with {what}. Do without that, or remove the callback"
        " and resume from the library's own checkpoints"
    )


class Run(abc.ABC):
    """It is also the part of the state that holds the library's counters."""

    def __init__(self, ranks: int) -> None:
        self.cursor = Cursor()
        self.saved: dict[str, Any] | None = None  # From a restore until the loop is back there.
        self._ranks = ranks
        self._generators: Any = None
        self._in_step = False
        self._steps: Generator[int, bool | None, None]
        self._undo = contextlib.ExitStack()
        self._undo.callback(self.cursor.detach)

    @abc.abstractmethod
    def counters(self) -> dict[str, Any]: ...

    def state_dict(self) -> dict[str, Any]:
        if self.saved:
            return self.saved
        place = self.cursor.state() if self._in_step else None
        return {**self.counters(), "ranks": self._ranks, "place": place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ranks"] != self._ranks:
            raise StateError(
                f"it is of {state['ranks']} ranks, and RegroupCallback cannot find its place in the"
                f" data with {self._ranks}; use the same number, or another directory"
            )
        self.saved = state

    def restore(self, options: Options, **parts: Any) -> None:
        steps = State(**parts, trainer=self).steps(sys.maxsize, **options.options)
        self._steps = cast("Generator[int, bool | None, None]", steps)
        self._undo.callback(self._steps.close)
        if next(self._steps) == 0:
            self.saved = None
        self._generators = GENERATORS.state() if self.saved else None

    def step_begins(self, batch: int) -> None:
        self.cursor.move_to(batch)
        if self._in_step:
            next(self._steps)
        elif self.saved:
            GENERATORS.load(self._generators)
        self._in_step, self.saved = True, None

    def finish(self, batch: int | None) -> None:
        """`batch` is where a longer run would go on, if that is inside an epoch."""
        if self._in_step:
            self._in_step = batch is not None
            self.cursor.move_to(batch or 0)
            with contextlib.suppress(StopIteration):
                self._steps.send(True)

    def close(self) -> None:
        self._undo.close()

    def shadow(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """Stand in for one object's method until the run is closed."""
        own = vars(owner)
        if name in own:
            self._undo.callback(own.__setitem__, name, own[name])
        else:
            self._undo.callback(own.pop, name, None)
        own[name] = method
