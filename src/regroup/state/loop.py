"""The `Loop` behind `regroup.State`, which the framework callbacks use too."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from regroup.core.errors import StateError
from regroup.core.snapshot import divergence
from regroup.core.snapshot.identity import MEND, without_stamps
from regroup.core.snapshot.manifest import Sharing
from regroup.core.wire.snapshots import Left, Resume, Resumed
from regroup.state import callers, directories, resuming
from regroup.state.alone import Alone
from regroup.state.capture import leftovers
from regroup.state.capture.baseline import Baseline, FiniteCount
from regroup.state.capture.parts import Parts
from regroup.state.capture.placing import Snapshot
from regroup.state.capture.restore import copy_of, restore
from regroup.state.capture.taking import Capture
from regroup.state.data import samplers
from regroup.state.data.epochs import Epochs
from regroup.state.drilling import Drill
from regroup.state.parts import accelerators, gradients
from regroup.state.parts.choose import parts_of
from regroup.state.parts.given import Given
from regroup.state.parts.kinds import Generators, Part
from regroup.state.parts.optimizers import Optimizer
from regroup.state.ranks import rank_and_size, say
from regroup.state.settings import Settings, folder_name
from regroup.state.skipping import Skipping
from regroup.state.supervised import Supervised
from regroup.worker import identity
from regroup.worker.monitor import probe, progress

T = TypeVar("T")

_finished: set[tuple[object, ...]] = set()  # The loops that this process has trained to their end.


class Loop:
    """Restores a State's parts, counts its steps, and has snapshots taken.

    Inside `with loop.open(settings)`, call `begin`, and then `begin_step` and `step_done` around
    each step. A later loop with another name or directory has snapshots of its own, and takes up
    the step where it stands unless they are further on.
    """

    def __init__(self, parts: Mapping[str, Any], output: str = "", first: int = 0) -> None:
        """`output` is a Trainer's own folder, which helps to tell its loop from others. `first` is
        the step that its own checkpoint has brought the parts to.
        """
        self._first = first
        own = parts_of(parts)
        self.step = 0  # How many are done.
        self.epochs = Epochs([part for part in own if isinstance(part, Optimizer)])
        self._given = Given(own)
        self.parts = Parts([*own, Part("_epochs", self.epochs), self._given])
        self._finite = FiniteCount("_finite", weakref.proxy(self.parts))
        self.parts.all.append(self._finite)
        self.parts.all.append(Generators("_generators", self.parts.gpu))  # Loading may draw.
        # Refuse now what could not be kept later.
        Capture(self.parts, Sharing(*rank_and_size())).survey()
        self.place, self._output = callers.place(), os.fsencode(output)
        self._attempt: int | None = None
        self._sink: resuming.Sink
        self._drill: Drill
        self._steps: progress.Steps | None = None
        self._states: dict[tuple[str, bytes], tuple[int, str]] = {}  # By name and directory.
        self._name = ""
        self._directory: Path | None = None  # The last that was given.
        self._source: Snapshot | None = None  # Of the restore, until the loop is back there.
        self._loaded_from: Path | None = None
        self._unsaid: Resume | None = None  # Until it is known which settings that has overridden.
        self._skipping: Skipping | None = None
        self._begun = False  # Some loop has, in this attempt.
        self._checks = self._renamed = self._trained = False
        self._sink_begun = self._resumed = self._ended = self._said_over = False
        self._owed = False  # A snapshot could not be taken, and may have been due.

    @property
    def is_restored(self) -> bool:
        return self._attempt == identity.attempt()

    @property
    def reached(self) -> int:
        """The most steps that an earlier attempt has done."""
        return self._sink.reached or 0

    def restore(self, settings: Settings) -> None:
        if not self.is_restored or (self._begun and self._is_another(self._located(settings))):
            with self.open(settings):
                self._finite.saved = 0  # The script may change its tensors before the loop.
                self._say_resumed([])

    @contextlib.contextmanager
    def open(self, settings: Settings) -> Iterator[None]:
        """Restores, the first time in each attempt."""
        fresh = not self.is_restored
        if fresh:
            supervisor = probe.current()
            order = supervisor.loops.next_order(supervisor.calls) if supervisor else None
            self._drill = Drill(self.parts.all, order)
            self._name, self._directory, self._begun = "", None, False
        settings = self._located(settings)
        another = fresh or self._is_another(settings)
        self._check_frozen(settings)
        if identity.attempt() == 0:  # Before the lock is put there. A restart may need no disk.
            directories.check(settings)
        if another:
            self._sink, self._sink_begun = self._new_sink(settings), False
        sink, before, self._ended = self._sink, self._directory, False
        self._name, self._directory = settings.name, settings.directory or before
        left: Left = ""
        self._finite.saved = 0
        try:
            in_memory = sink.open(settings)
            if identity.attempt() and not in_memory:
                directories.check(settings)
            if another:
                if self._attempt is None:
                    self.parts.begin(omit_frozen=settings.frozen == "omit")
                self._resume(in_memory, settings.directory, fresh)
                self._attempt = identity.attempt()
                self._drill.resumed(self.step)
            elif not self._begun and settings.directory not in (None, before):
                from_memory = self._resumed and self._loaded_from is None
                if self._directory and not from_memory:
                    directories.check_none_newer(self._directory, self.step)
            del in_memory
            leftovers.drop()
            self._checks = settings.on_nan != "ignore"
            with gradients.watching():
                yield
        except GeneratorExit:
            left = "break" if callers.is_breaking() else ""
            raise
        finally:
            if self._steps:
                if left == "break":
                    self._steps.finish()
                self._steps.phase = "outside"
            sink.close("end" if self._ended else left)

    def begin(self) -> None:
        anew = self._resumed and not self._sink_begun
        self._drill.begin(self.parts, self._checks)
        if not self._checks:
            self.parts.baseline = Baseline()
        elif key := self.parts.note_finite(anew, self._finite.saved):
            say(f"{key} holds NaN as the loop begins, so it is not checked")
        self._finite.saved = 0
        if self._sink_begun:
            self._count_steps()
            return
        self._begun = self._sink_begun = True
        if self._directory and not self._resumed:
            directories.warn_if_dated(self._directory)
        first = self._resumed and self.step and rank_and_size()[0] == 0
        overridden = self._given.overridden() if first else []
        self._say_resumed(overridden)
        for line in overridden:
            say(line)
        earlier = self._sink.divergence
        self._skipping = Skipping(self.parts, earlier) if earlier and earlier.skipped else None
        saved = not self.step or (
            self._loaded_from is not None and self._loaded_from == self._directory
        )
        self._sink.begin(self.step, self.epochs.epoch, saved)
        self._count_steps()
        if self._skipping:
            self._skipping.at(self.step)

    def end_without_steps(self, unit: str, at: int, stop: int | None) -> None:
        """In place of the steps of a loop that has none to do."""
        if self._renamed and not self._resumed and at:
            raise StateError(
                f"the loop {self._name!r} has no step to do: its State is at {unit} {at}, from the"
                f" loop before, and stop is {stop}; make a State for each loop"
            )
        same_again = self._twin in _finished and stop in (None, at) and not self._trained
        if same_again and self.place.repeated == "for":
            raise StateError(
                f"the loop at {self.place.line} would load what the one before it has trained into"
                f" {self._directory}, and train nothing; {MEND}",
                certain=True,
            )
        if at and not self._said_over:
            whose = f"the saved {unit} is" if self._resumed else f"its State is at {unit}"
            end = "the run's end" if stop is None else f"stop={stop}"
            loop = f"the loop {self._name}" if self._name else "the loop"
            say(f"{loop} has nothing to do: {whose} {at}, already at or past {end}")
            self._said_over = True
        if self._steps:
            self._steps.phase = "saving"
        self._sink.finish(self.step, self.epochs.epoch)
        self._ended = True

    def note_step_over(self) -> None:
        """For a caller whose `step_done` comes later. A fault from now on costs this step too."""
        self._sink.note_step(self.step + 1)

    def begin_step(self) -> None:
        gradients.begin_step()

    def step_done(
        self, last: bool = False, may_snapshot: bool = True, wanted: bool = False
    ) -> None:
        self.step += 1
        self._sink.note_step(self.step)
        if self._steps:
            self._steps.step_done(self.step)
        wanted = wanted or self._drill.wants_snapshot(self.step)
        if self._skipping:
            self._skipping.at(self.step)
            may_snapshot &= last or not self._skipping.is_under_way
        if earlier := self._sink.divergence:
            wanted = wanted or divergence.wants_snapshot(earlier, self.step)
        if not last and self.parts.hides_gradients():
            self._owed |= wanted or self._sink.is_due(self.step)
        elif may_snapshot:
            wanted, self._owed = wanted or self._owed, False
            self._offer(last, wanted)
        self._drill.step_done(self.step)

    def begin_epochs(self, restored_earlier: bool) -> None:
        """`begin`, for a loop over epochs. What the script changed since `restore` has to stay."""
        if self.step and not self.epochs.used and not self._begun:
            raise StateError(
                "the saved state is of a loop over steps, and does not say which epoch it is"
                " in; resume it with state.steps, or give another directory"
            )
        self.epochs.used = True
        if restored_earlier and self._source:
            self._source = copy_of(self.parts, self.step, *rank_and_size())
        self.begin()

    def batches(self, number: int, loader: Iterable[T]) -> Iterator[T]:
        """The steps that are left of the epoch's loader with this number."""
        if self._source:
            if number != self.epochs.open_loader:
                return
            # The code at the top of the epoch has run a second time; undo what it did.
            restore(self.parts, self._source, *rank_and_size())
            self._source = None
        for earlier in self.epochs.loaders[:number]:
            earlier.close()
        batches = self.epochs.loader(number)
        batches.open(loader)
        if not self.step and accelerators.is_missing(loader, self.parts.all):
            say(f"a resume may not accumulate over the same batches; {accelerators.MEND}")
        # A snapshot from between the epochs has to be matched with a loader that it has not seen,
        # so it is replaced after one step. Sooner, a rank would wait here for a peer's validation.
        soon = samplers.may_have_state(loader)
        # So is one by which ranks can learn, while all still train, that their epochs differ.
        soon |= batches.length != self._sink.length
        self._sink.length = batches.length
        for batch in batches:
            self.begin_step()
            yield batch
            # A resume then always has a batch to do, and the code after the loop finds its `loss`.
            self.step_done(may_snapshot=not batches.is_at_end, wanted=soon and batches.taken == 1)
        batches.close()

    def epoch_done(self, last: bool) -> None:
        self.epochs.end_epoch()
        if self._steps:
            self._steps.step_done(self.step)
        self._source = None
        skipping = self._skipping is not None and self._skipping.is_under_way
        self._owed = not last and (skipping or self.parts.hides_gradients())
        if not self._owed:
            self._offer(last, wanted=True)

    @property
    def _twin(self) -> tuple[object, ...]:
        return identity.attempt(), self.place.digest, self._directory

    def _offer(self, last: bool, wanted: bool) -> None:
        """A snapshot may be taken now."""
        if self._steps and last:
            self._steps.phase = "saving"
        self._sink.step_done(self.step, self.epochs.epoch, last, wanted)
        if self._steps:
            self._steps.snapshot_done()
        self._ended, self._trained = last, True
        if last and self._directory:
            _finished.add(self._twin)

    def _say_resumed(self, overridden: list[str]) -> None:
        if resume := self._unsaid:
            self._unsaid = None
            self._sink.resumed(Resumed(resume, tuple(overridden)))

    def _count_steps(self) -> None:
        if isinstance(self._sink, Supervised):
            name = self._name.encode() or without_stamps(os.fsencode(self._directory or ""))
            self._steps = progress.begin_loop(self._sink.state, name, self.place.digest, self.step)

    def _located(self, settings: Settings) -> Settings:
        """With the State's name, if it has none, and the very folder of its checkpoints."""
        name, directory = settings.name or self._name, self._drill.directory(settings.directory)
        directory = directory / folder_name(name) if name and directory else directory
        return settings._replace(name=name, directory=directory)

    def _is_another(self, settings: Settings) -> bool:
        if settings.name != self._name and not self._begun:
            raise StateError(f"give state.restore the loop's name too: name={settings.name!r}")
        moved = self._begun and settings.directory not in (None, self._directory)
        return moved or settings.name != self._name

    def _check_frozen(self, settings: Settings) -> None:
        first = "omit" if self.parts.fingerprint else "keep"
        if self._attempt is not None and settings.frozen != first:
            raise StateError(
                f"this State began with frozen={first!r}; give state.restore and all its loops the"
                " same `frozen`"
            )

    def _new_sink(self, settings: Settings) -> resuming.Sink:
        self._renamed = self._begun and settings.name != self._name
        if not (supervisor := probe.current()):
            return Alone(self.parts, *rank_and_size())
        directory = os.fsencode(settings.directory or "")
        at, state = self._states.get((settings.name, directory), (0, ""))
        earlier = state if at < identity.attempt() else ""
        mine = self.place.identity(settings.name, directory, self._output, earlier)
        sink = Supervised(supervisor, self.parts, mine, self._sink if self._begun else None)
        self._states[settings.name, directory] = identity.attempt(), sink.state
        return sink

    def _resume(self, in_memory: Snapshot | None, directory: Path | None, fresh: bool) -> None:
        """Until it succeeds, `step` goes on telling whether the parts have been trained."""
        self._loaded_from, self._unsaid = None, None
        if fresh:
            self._source = None
            self.epochs.load_state_dict({})
            chosen = resuming.choose_first(self._sink, in_memory, directory, self._first)
        else:
            chosen = resuming.choose(self._sink, in_memory, directory, self.step)
        self._resumed, self._said_over = chosen.snapshot is not None, False
        if chosen.snapshot:
            self._load(chosen.snapshot, chosen.folder)
        elif fresh and self.step:  # By this very State, before a restart in place.
            raise StateError(
                f"this State was trained for {self.step} steps before the restart, and there is no"
                " snapshot to go back to; make it, and its parts, inside the restartable function",
                repeats=False,
            )
        elif self.step and self._renamed:
            say(f"the loop {self._name} goes on from step {self.step}, where the one before ended")
        self.step = chosen.step
        self._unsaid = resuming.for_report(chosen, self._name, self._sink.reached)

    def _load(self, snapshot: Snapshot, folder: Path | None) -> None:
        rank, ranks = rank_and_size()
        try:
            resuming.load(self.parts, snapshot, folder)
        except StateError:
            raise
        except BaseException:
            self.step = max(self.step, snapshot.step)  # Half loaded, it is not untrained.
            raise
        self.step, self._loaded_from = snapshot.step, folder and folder.parent
        self._source = None if self.epochs.open_loader is None else snapshot
        if self._source and snapshot.fleeting:
            self._source = copy_of(self.parts, self.step, rank, ranks)
        if folder or snapshot.world_size != ranks:
            self._finite.saved = 0
