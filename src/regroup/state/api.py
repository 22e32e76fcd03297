"""`regroup.State`."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from regroup.core.errors import StateError
from regroup.core.wire.snapshots import OnNan
from regroup.state.loop import Loop
from regroup.state.settings import Directory, Frozen, Settings, settings_of, whole_number

T = TypeVar("T")


class _Epoch(Iterator[T]):
    """Has the length of the whole epoch, as the loader does, for a progress bar or a mean."""

    def __init__(self, batches: Iterator[T], loader: Any) -> None:
        self._batches, self._loader = batches, loader

    def __next__(self) -> T:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


class State:
    """Keeps the last good step where it outlives the workers, and resumes from it.

    A part is anything with `state_dict` and `load_state_dict`, or a plain dict, which is restored
    in place. The random generators of Python, numpy and torch are always kept. Pass a model as it
    is trained, after wrapping it.
    """

    def __init__(self, **parts: Any) -> None:
        self._loop = Loop(parts)
        self._calls: int | None = None  # Of `batches`, in the epoch that is under way.

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._loop.step

    @property
    def batch(self) -> int:
        """Inside `batches`, the number of the batch within its epoch, from 0."""
        return self._loop.epochs.loader(self._calls - 1).taken - 1 if self._calls else 0

    def restore(
        self, directory: Directory = None, name: str | None = None, *, frozen: Frozen = "keep"
    ) -> int:
        """Restore now, rather than when the loop begins, and return the step.

        What the script changes after this stays. Give the loop's own `directory`, `name` and
        `frozen`.
        """
        self._loop.restore(settings_of(directory=directory, name=name, frozen=frozen))
        return self._loop.step

    def steps(
        self,
        stop: int,
        every: int | None = None,
        directory: Directory = None,
        *,
        save_every: int | None = None,
        keep: int = 3,
        keep_every: int | None = None,
        name: str | None = None,
        on_nan: OnNan = "restart",
        frozen: Frozen = "keep",
    ) -> Iterator[int]:
        """Restore, then yield the steps below `stop` that are still to do.

        A step is done when the loop asks for the next. `every` is the steps between snapshots; by
        default, what costs about 2% of the time. With `directory`, the last `keep` checkpoints are
        kept there, written every `save_every` steps or by default as time goes by, and at the end;
        `keep_every` keeps one more for every so many steps. `name` says which loop this is, where
        a script has several. `on_nan` is what follows when a weight stops being finite: "restart"
        from the last finite snapshot, "skip" those steps' data if that does not help, or "ignore".
        With `frozen="omit"`, large frozen weights are not kept, and a resume needs the same ones.
        """
        settings = settings_of(every, directory, save_every, keep, keep_every, name, on_nan, frozen)
        return self._steps(whole_number("stop", stop, least=0), settings)

    def epochs(
        self,
        stop: int,
        every: int | None = None,
        directory: Directory = None,
        *,
        save_every: int | None = None,
        keep: int = 3,
        keep_every: int | None = None,
        name: str | None = None,
        on_nan: OnNan = "restart",
        frozen: Frozen = "keep",
    ) -> Iterator[int]:
        """Restore, then yield the epochs below `stop` that are still to do. See `batches`.

        An epoch is done when the loop asks for the next. The other arguments are those of `steps`.
        """
        settings = settings_of(every, directory, save_every, keep, keep_every, name, on_nan, frozen)
        return self._epochs(whole_number("stop", stop, least=0), settings)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Inside `epochs`: the rest of this epoch's batches. Each is a step."""
        if self._calls is None:
            raise StateError("state.batches belongs inside `for epoch in state.epochs(...)`")
        if isinstance(loader, Iterator):
            raise StateError(
                f"state.batches cannot begin a {type(loader).__name__} again after a restart; give"
                " it the loader itself, and take a batch's number from state.batch"
            )
        return _Epoch(self._batches(loader), loader)

    def _steps(self, stop: int, settings: Settings) -> Iterator[int]:
        loop = self._loop
        with loop.open(settings):
            loop.begin()
            if loop.step >= stop:
                loop.end_without_steps("step", loop.step, stop)
            while loop.step < stop:
                loop.begin_step()
                yield loop.step
                loop.step_done(last=loop.step + 1 == stop)

    def _epochs(self, stop: int, settings: Settings) -> Iterator[int]:
        loop, restored = self._loop, self._loop.is_restored
        with loop.open(settings):
            loop.begin_epochs(restored)
            if loop.epochs.epoch >= stop:
                loop.end_without_steps("epoch", loop.epochs.epoch, stop)
            try:
                while loop.epochs.epoch < stop:
                    loop.epochs.begin_epoch(loop.parts)
                    self._calls = 0
                    yield loop.epochs.epoch
                    loop.epoch_done(last=loop.epochs.epoch + 1 == stop)
            finally:
                self._calls = None

    def _batches(self, loader: Iterable[T]) -> Iterator[T]:
        number = self._calls or 0
        self._calls = number + 1
        yield from self._loop.batches(number, loader)
