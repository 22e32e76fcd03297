"""One call of `trainer.fit()`. It stands in for the methods of Lightning's loops that have no hook.

A resumed run goes through `on_train_start` and `on_train_epoch_start` a second time. So the state
is restored after the first, and whatever the second may have changed is put back once more.
"""

import copy
import itertools
import os
from collections.abc import Callable
from typing import Any

from regroup.integrations import sampler
from regroup.integrations.callback import BaseCallback, refuse
from regroup.integrations.fit import progress, trackers
from regroup.integrations.fit.files import Files
from regroup.integrations.fit.holders import Holders
from regroup.integrations.fit.metrics import Metrics
from regroup.integrations.fit.resizing import Resizing
from regroup.integrations.fit.support import is_a
from regroup.integrations.run import Run


class _Fetcher:
    """Tells of each batch as it is handed out, which may be later than it was loaded."""

    def __init__(self, fetcher: Any, fetched: Callable[[], None]) -> None:
        self._fetcher, self._fetched = fetcher, fetched

    def __next__(self) -> Any:
        batch = next(self._fetcher)
        self._fetched()
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)


class FitRun(Run):
    resizes = True

    def __init__(self, trainer: Any, callback: BaseCallback) -> None:
        super().__init__(trainer.world_size)
        self._trainer, self._callback = trainer, callback
        self._fit_loop = fit_loop = trainer.fit_loop
        self._metrics, self._holders = Metrics(trainer), Holders(trainer)
        self._resizing: Resizing
        self._files: Files
        self._loaded: dict[str, Any] | None = None  # Also of step 0, which leaves nothing `saved`.
        self._settings: list[dict[str, Any]] = []  # Of the optimizers' groups, as restored.
        self._resized_batch: int | None = None
        self._taken = 0  # Of this pass. After `ckpt_path` Lightning's own count is ahead of it.
        self._has_trained = self._is_stepping = False
        self._plain_load_states = fit_loop._load_combined_loader_states
        self._plain_start, self._plain_end = fit_loop.on_run_start, fit_loop.on_run_end
        self._plain_epoch_start = fit_loop.epoch_loop.on_run_start
        self._plain_advance = fit_loop.epoch_loop.advance
        # No hook comes between the making of a loader and of its first iterator, but this call.
        self.shadow(fit_loop, "_load_combined_loader_states", self._loader_made)
        self.shadow(fit_loop, "on_run_start", self._train_starts)
        self.shadow(fit_loop, "on_run_end", self._train_ends)
        self.shadow(fit_loop.epoch_loop, "on_run_start", self._epoch_begins)
        self.shadow(fit_loop.epoch_loop, "advance", self._advance)

    def counters(self) -> dict[str, Any]:
        return {
            "loop": progress.state_of(self._fit_loop),
            "has_trained": self._has_trained,
            "should_stop": bool(self._trainer.should_stop),
            "validated": [sampler.has_workers(each) for each in self._validation_loaders()],
            "validation_steps": dict(self._val_loop._seen_batches_per_dataloader),
            "batching": self._resizing.state_dict(),
            "files": self._files.state_dict(),
            **self._metrics.state_dict(),
            **self._holders.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._loaded = state

    def batch_ends(self) -> None:
        self._metrics.add_saved_sums()

    def epoch_ends(self) -> None:
        self._metrics.end_epoch()
        self.sampler.in_epoch = False

    @property
    def _val_loop(self) -> Any:
        return self._fit_loop.epoch_loop.val_loop

    def _validation_loaders(self) -> list[Any]:
        combined = self._val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._trainer.optimizers for group in each.param_groups]

    def _loader_made(self) -> None:
        self._plain_load_states()
        loaders = self._fit_loop._combined_loader.flattened
        with self._callback._setting_up():
            if what := "several training loaders" if loaders[1:] else sampler.obstacle(loaders[0]):
                refuse(what)
            self.attach(loaders[0])

    def _train_starts(self) -> None:
        self._resizing = Resizing(self._trainer)
        self._plain_start()
        with self._callback._setting_up():
            if not is_a(self._fit_loop._data_fetcher, "_PrefetchDataFetcher"):
                refuse("a training_step that takes dataloader_iter")
            self._begin()

    def _begin(self) -> None:
        trainer = self._trainer
        self._files = Files(trainer, self.shadow)
        output = "" if trainer.default_root_dir == os.getcwd() else trainer.default_root_dir
        step = progress.steps_done(trainer) if trainer.ckpt_path else 0
        self.restore(self._callback, output, step, **self._parts())
        loaded, self._loaded = self._loaded, None
        if self._loop.reached:
            trackers.hold_back(trainer, self._was_logged, self.shadow)
        if not loaded:
            self._files.begin({}, is_over=False)
            return
        self._has_trained = loaded.get("has_trained", True)
        self._files.begin(loaded.get("files", {}), self._has_trained and not loaded["place"])
        if not self._has_trained and self._loop.step == step:
            self.saved = None  # It is that checkpoint's state, from which Lightning knows its way.
        if self.saved:
            self._resume(self.saved)

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        parts = {"model": trainer.strategy.model}
        parts |= {f"optimizer{at or ''}": each for at, each in enumerate(trainer.optimizers)}
        parts["precision"] = trainer.precision_plugin
        for at, config in enumerate(trainer.lr_scheduler_configs):
            parts[f"scheduler{at or ''}"] = config.scheduler
        return parts | self._holders.parts()

    def _resume(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        self._resized_batch = self._resizing.resume(saved)
        self._put_back(saved)
        trainer.should_stop = saved["should_stop"]
        settings = ({k: v for k, v in group.items() if k != "params"} for group in self._groups())
        self._settings = copy.deepcopy(list(settings))
        if any(saved["validated"]) or saved.get("validation_steps"):
            trainer.validating = True
            self._val_loop.setup_data()
            trainer.training = True
            for loader in itertools.compress(self._validation_loaders(), saved["validated"]):
                sampler.start_workers(loader)
            self._val_loop._seen_batches_per_dataloader.update(saved.get("validation_steps", {}))

    def _put_back(self, saved: dict[str, Any]) -> None:
        progress.load(self._fit_loop, saved["loop"])
        self._holders.load_state_dict(saved)
        self._metrics.load_state_dict(saved)
        self._files.forget_removed()

    def _epoch_begins(self, fetcher: Any) -> None:
        self._taken = 0
        if self.saved and (place := self.saved["place"]):
            self._resume_epoch(self.saved, place)
            if self._trainer.current_epoch == 0:  # Lightning makes the later epochs' iterators.
                iter(fetcher)
        self._plain_epoch_start(fetcher)

    def _resume_epoch(self, saved: dict[str, Any], place: dict[str, Any]) -> None:
        if self._resized_batch is None:
            self._taken = place["batch"]
            self.sampler.load_state_dict(place)
        else:
            self._taken = self._resized_batch
            self.sampler.skip_to(self._taken, place)
        self._resizing.put_back(saved)
        self._metrics.resume_epoch(saved, self._taken)
        self._put_back(saved)
        if self._resized_batch is not None:
            progress.move_to(self._fit_loop, self._taken)
        for group, settings in zip(self._groups(), self._settings, strict=False):
            group.update(settings)

    def _advance(self, fetcher: Any) -> None:
        self._plain_advance(_Fetcher(fetcher, self._fetched))
        if self._is_stepping and progress.is_between_steps(self._trainer, after_batch=True):
            self._is_stepping = False
            self.step_ends()

    def _was_logged(self) -> bool:
        """A step counts as reached once it is logged. The validation after it may not be."""
        if self.saved:  # It is on its way back to the snapshot.
            return bool(self.saved["place"])
        return self._loop.step + (1 if self._is_stepping else 2) <= self._loop.reached

    def _fetched(self) -> None:
        """on_train_batch_start would be too late: the batch's transfer may draw random numbers."""
        if progress.is_between_steps(self._trainer):
            # With a snapshot after each checkpoint, `ckpt_path` is seldom the newer of the two.
            self.step_begins(self._taken, wanted=self._files.have_new_checkpoint())
            self._has_trained = self._is_stepping = True
        self._taken += 1

    def _train_ends(self) -> None:
        """Ahead of `on_train_end`, which a run that resumes from here goes through again."""
        self.finish(None)
        self._plain_end()
