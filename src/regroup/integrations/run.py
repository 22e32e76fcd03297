"""One call of a library's training loop, with State's `Loop` driven from inside it.

A snapshot is taken when a step's data has been fetched and nothing has been done with it. The step
before is over then, with its logging, its evaluation and any end of an epoch, so there is one way
to resume: fetch that data again, and put the generators back.
"""

import abc
import contextlib
from typing import Any

from regroup.core.errors import StateError
from regroup.core.snapshot.identity import MEND
from regroup.integrations.callback import BaseCallback, Unsupported
from regroup.integrations.sampler import GENERATORS, ResumableSampler, can_skip
from regroup.integrations.stream import ResumableStream
from regroup.state.loop import Loop
from regroup.state.settings import settings_of


class Run(abc.ABC):
    """It is also the part of the state that holds the library's counters."""

    resizes = False  # It can go on from what another number of ranks has saved.

    def __init__(self, ranks: int) -> None:
        self.sampler: ResumableSampler | ResumableStream
        self.saved: dict[str, Any] | None = None  # From a restore until the loop is back there.
        self._ranks = ranks
        self._generators: Any = None
        self._in_step = False
        self._loop: Loop
        self._open_loop = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        self._attached = self._undo.enter_context(contextlib.ExitStack())

    @abc.abstractmethod
    def counters(self) -> dict[str, Any]: ...

    def state_dict(self) -> dict[str, Any]:
        if self.saved:
            return self.saved
        place = self.sampler.state_dict() if self._in_step else None
        return {**self.counters(), "ranks": self._ranks, "place": place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ranks"] != self._ranks and not self.resizes:
            raise StateError(
                f"it is of {state['ranks']} ranks, and RegroupCallback cannot find its place in the"
                f" data with {self._ranks}; use the same number, or another directory"
            )
        self.saved = state

    def attach(self, loader: Any, stride: int = 1) -> None:
        """In place of any earlier loader. `stride` of its batches make one of the library's."""
        self._attached.close()
        indexed = can_skip(loader) and stride == 1
        self.sampler = ResumableSampler(loader) if indexed else ResumableStream(loader, stride)
        self._attached.callback(self.sampler.detach)

    def restore(
        self, callback: BaseCallback, output: object, step: int = 0, /, **parts: Any
    ) -> None:
        """`output` is the library's own folder for this run, if the script has chosen one.

        `step` is that of a checkpoint which the library has loaded. An older state is left alone.
        """
        if (site := callback.site) and site.variables:
            output = f"{output} {site.variables}".strip()
        try:
            self._loop = Loop({**parts, **callback.parts, "trainer": self}, str(output), step)
        except StateError as error:
            raise Unsupported(str(error), f"this state: {error}") from error
        self._undo.callback(delattr, self, "_loop")  # A cycle would keep the model alive.
        self._undo.enter_context(self._open_loop)
        if site and site.variables and not site.is_vague:  # It cannot be another pass of a `for`.
            self._loop.place = self._loop.place._replace(repeated="maybe")
        try:
            self._open_loop.enter_context(self._loop.open(settings_of(**callback.options)))
        except StateError as error:
            if not (callback.is_automatic and str(error).endswith(MEND)):
                raise
            twins = f"Trainers at {self._loop.place.line} that have nothing to tell them apart"
            raise Unsupported(str(error), twins, always_said=True) from error
        self._loop.begin()
        if self._loop.step == 0:
            self.saved = None
        self._generators = GENERATORS.state() if self.saved else None

    def step_begins(self, batch: int, wanted: bool) -> None:
        """With `wanted`, a snapshot is taken even if none is due."""
        self.sampler.move_to(batch)
        if self._in_step:
            self._loop.step_done(wanted=wanted)
        elif self.saved:
            GENERATORS.load(self._generators)
        self._in_step, self.saved = True, None
        self._loop.begin_step()

    def step_ends(self) -> None:
        if self._in_step:
            self._loop.note_step_over()

    def finish(self, batch: int | None) -> None:
        """`batch` is where a longer run would go on, if that is inside an epoch."""
        if self._in_step:
            self._in_step = batch is not None
            self.sampler.move_to(batch or 0)
            with self._open_loop:
                self._loop.step_done(last=True)
        elif self.saved:
            with self._open_loop:
                self._loop.end_without_steps("step", self._loop.step, None)

    def close(self) -> None:
        self._undo.close()

    def shadow(self, owner: Any, name: str, method: Any) -> None:
        """Stand in for one object's method or attribute until the run is closed."""
        own = vars(owner)
        if name in own:
            self._undo.callback(own.__setitem__, name, own[name])
        else:
            self._undo.callback(own.pop, name, None)
        own[name] = method
