"""One call of `Trainer.train`: its counters, and bringing its loop back to where they say."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

from regroup.core.errors import StateError
from regroup.integrations import sampler
from regroup.integrations.callback import BaseCallback, refuse_version
from regroup.integrations.run import Run
from regroup.integrations.transformers import callbacks, dispatching, frames, resizing, trackers
from regroup.integrations.transformers.subclass import Subclass
from regroup.integrations.transformers.unkept import Unkept
from regroup.state.data.samplers import length_of
from regroup.state.ranks import say
from regroup.worker import identity

_OF_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
# The last two are of the checkpoint that the script has resumed from, and only in later versions.
_OF_TRAINER = (
    *("_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)


class TrainerRun(Run):
    """A resumed epoch begins as any other. Each step that is done is then handed no batches."""

    resizes = True

    def __init__(
        self,
        loop: frames.Variables,
        loader: Any,
        setting_up: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._trainer = trainer = loop["self"]
        super().__init__(trainer.args.world_size)
        self.has_saved = False  # The Trainer has, since the last step began.
        self.epoch_is_over = False
        self._variables, self._loader, self._setting_up = loop, loader, setting_up
        self._undo.callback(delattr, self, "_variables")  # Its frame holds this run.
        self._loss = getattr(trainer, "_tr_loss", loop.get("tr_loss"))
        self._sizes = resizing.sizes_of(loop, loader)
        self._subclass = Subclass(trainer)
        self._unkept, self._parts = Unkept(trainer.model), list[Any]()
        self._padding = dispatching.Padding(loader) if dispatching.is_dispatcher(loader) else None
        self._checkpoint = None  # The script's own, with the epoch and batch at which it goes on.
        if (path := loop["resume_from_checkpoint"]) is not None:
            at = loop["epochs_trained"], loop["steps_trained_in_current_epoch"]
            self._checkpoint = str(path), *at
        self._key = trackers.key_of(str(trainer.args.output_dir))
        self._epoch = 0
        self._batch = self._fetched = 0  # Of that epoch: before this step's batches, and after.
        self._stopped_early = self._stopped_by_evaluation = False
        self._begun_at: int | None = None  # The global step, when the last step began.
        self._seek: Callable[[], None] | None = None  # For the first epoch of a resumed run.
        self._to_skip = 0  # Steps.
        self._after_fetch: Callable[[], None] | None = None

    def begin(self, callback: BaseCallback) -> None:
        trainer, loader = self._trainer, self._loader
        self.attach(getattr(loader, "base_dataloader", loader), dispatching.stride(loader))
        parts, self._parts = {}, list(callback.parts.values())
        if not trainer.is_deepspeed_enabled:  # Its engine has them.
            parts = {"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}
            parts |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        elif trainer.model_wrapped.lr_scheduler is None:
            parts = {"scheduler": trainer.lr_scheduler}
        output = "" if trainer.args.output_dir == "trainer_output" else trainer.args.output_dir
        step = trainer.state.global_step
        self.restore(callback, output, step, model=trainer.model_wrapped, **parts)
        if self.saved and self.saved.get("checkpoint"):  # No step had followed it.
            if self.saved["state"]["global_step"] != step:
                self._checkpoint = self.saved["checkpoint"]
                self._load_counters(self.saved)
            self.saved = None
        if self.saved:
            self._resume(self.saved)
        elif self._checkpoint:
            self._resume_as_the_trainer_would(*self._checkpoint)
        trackers.join(trainer, self._key, self._loop.reached, self.shadow)
        if self._padding:
            self.shadow(loader, "slice_fn", self._padding)
        self._wrap(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
        self._wrap(trainer.callback_handler, "on_step_begin", self._on_step_begin)
        self._wrap(trainer, "get_batch_samples", self._get_batch_samples)
        self._wrap(trainer, "_maybe_log_save_evaluate", self._maybe_log_save_evaluate)
        widest = "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step"
        self._wrap(trainer, widest, lambda plain, *args, **kwargs: plain(*args, **kwargs))

    def counters(self) -> dict[str, Any]:
        trainer, subclass = self._trainer, self._subclass.state_dict()
        if self._begun_at is not None:
            self._look()
        kept = callbacks.exportable(trainer).items()
        return {
            "state": {name: getattr(trainer.state, name, None) for name in _OF_STATE},
            "own": {name: vars(trainer)[name] for name in _OF_TRAINER if name in vars(trainer)},
            "loss": self._loss,
            "callbacks": {name: each.state().get("attributes", {}) for name, each in kept},
            "subclass": subclass,
            "unkept": sorted(self._unkept.names),
            "evaluated": list(getattr(trainer, "_eval_dataloaders", ())),
            "checkpoint": self._checkpoint if self._begun_at is None else None,
            "epoch": self._epoch,
            "stopped_early": self._stopped_early,
            "paused_in": None if self._stopped_by_evaluation else identity.run_id(),
            "accumulation": trainer.args.gradient_accumulation_steps,
            "sizes": self._sizes,
            "padding": self._padding and self._padding.samples,
            "key": self._key,
        }

    def _look(self) -> None:
        of_callbacks = callbacks.unkept_attributes(self._trainer, self._parts)
        given = set(map(id, self._parts))
        self._unkept.look(of_callbacks | self._subclass.unkept_attributes(given))

    def _load_callbacks(self, saved: dict[str, Any]) -> None:
        for name, callback in callbacks.exportable(self._trainer).items():
            vars(callback).update(copy.deepcopy(saved["callbacks"].get(name, {})))

    def _goes_on(self, saved: dict[str, Any]) -> bool:
        """A later job may finish a run that a callback has stopped, as at a time limit."""
        job, state = saved.get("paused_in"), self._trainer.state
        if not job or (identity.attempt() and job == identity.run_id()):
            return False
        if not self._checkpoint:
            say(
                f"the saved run has stopped at step {state.global_step} of {state.max_steps}; to"
                " train on from there, give train() resume_from_checkpoint"
            )
            return False
        return True

    def _load_counters(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        state, own = vars(trainer.state), vars(trainer)
        state.update({name: value for name, value in saved["state"].items() if name in state})
        own.update({name: saved["own"].get(name, 0) for name in _OF_TRAINER if name in own})
        self._loss.copy_(saved["loss"])
        self._load_callbacks(saved)
        if "subclass" in saved:
            self._subclass.load_state_dict(saved["subclass"])

    def _resume(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        self._load_counters(saved)
        if unkept := saved.get("unkept"):
            self._unkept.names = set(unkept)
            say(
                f"training had changed {', '.join(unkept)}, which a resume does not bring back. If"
                " the result depends on that, give it in `parts` to a RegroupCallback of your own"
            )
        self._epoch = saved["epoch"]
        self._stopped_early = saved["stopped_early"] and not self._goes_on(saved)
        self._key = saved.get("key", self._key)
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else ()
        for name in saved["evaluated"]:
            if name in named or (not named and trainer.eval_dataset is not None):
                sampler.start_workers(trainer.get_eval_dataloader(name if named else None))
        batch = resizing.fit(self._variables, self._loader, saved, self.shadow)
        self._sizes = saved.get("sizes", self._sizes)

        def seek() -> None:
            if saved["ranks"] != self._ranks:
                self.sampler.skip_to(batch, saved["place"])
                generates = hasattr(trainer.args, "steps_per_generation")  # TRL's, for all ranks.
                if batch and (generates or not resizing.has_one_order(self._loader)):
                    say(
                        "the ranks do not share one order, so this epoch may repeat or miss samples"
                    )
                return
            self.sampler.load_state_dict(saved["place"])
            if self._padding:
                self._padding.begin_epoch(saved["padding"])

        over = self._stopped_early or trainer.state.global_step >= trainer.state.max_steps
        epoch = trainer.state.num_train_epochs if over else self._epoch
        self._begin_at(epoch, batch, seek if saved["place"] else None)
        if trainer.args.eval_on_start:
            calls = itertools.count()
            self._wrap(
                trainer, "_evaluate", lambda plain, *a, **k: plain(*a, **k) if next(calls) else None
            )

    def _resume_as_the_trainer_would(self, checkpoint: str, epoch: int, batch: int) -> None:
        """Its own way makes another loader, whose position would not be followed."""
        trainer = self._trainer
        load_generators = functools.partial(trainer._load_rng_state, checkpoint)

        def seek() -> None:
            if batch:
                self.sampler.skip_to(batch)
                self._after_fetch = load_generators
            else:
                load_generators()

        self._epoch = epoch
        self._begin_at(self._epoch, batch, seek)
        if identity.attempt():
            say(f"resuming from step {trainer.state.global_step} in {checkpoint}, which is newest")

    def _begin_at(self, epoch: int, batch: int, seek: Callable[[], None] | None) -> None:
        self._seek, self._fetched = seek, batch
        self._variables.set(
            epochs_trained=epoch, steps_trained_in_current_epoch=0, resume_from_checkpoint=None
        )

    def _wrap(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """`method` gets the plain one first."""
        plain = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(plain, *args, **kwargs)
            except BaseException:
                self.close()  # No callback hears of an exception.
                raise

        self.shadow(owner, name, call)

    def _on_epoch_begin(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._seek and self.saved:
            with callbacks.beginning_epoch_again(self._trainer):
                control = plain(*args, **kwargs)
            self._load_callbacks(self.saved)
        else:
            if self.saved:  # A finished run goes on with a new epoch.
                sampler.GENERATORS.load(self._generators)
            control = plain(*args, **kwargs)
        seek, self._seek = self._seek, None
        self._epoch, self._fetched = self._variables["epoch"], self._fetched if seek else 0
        self._to_skip = self._fetched // self._trainer.args.gradient_accumulation_steps
        self.sampler.in_epoch = self.epoch_is_over = False
        if self._padding:
            self._padding.begin_epoch(None)
        if seek:
            seek()
        return control

    def _get_batch_samples(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._to_skip:
            self._to_skip -= 1
            if not self._to_skip and (epoch := frames.epoch_loop()):
                epoch.set(step=self._fetched - 1)
            return [], None
        fetched = plain(*args, **kwargs)
        self._batch, self._fetched = self._fetched, self._fetched + len(fetched[0])
        if after_fetch := self._after_fetch:
            self._after_fetch = None
            after_fetch()
        return fetched

    def _on_step_begin(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Ahead of all callbacks, whose `on_step_begin` a resumed run will call again."""
        epoch = frames.epoch_loop()
        if epoch and epoch["step"] == self._batch < self._fetched:
            if self._begun_at is None:
                self._look()
            if self.saved and not self.saved["place"]:  # They are from before this epoch's draws.
                self._generators = sampler.GENERATORS.state()
            self._begun_at = self._trainer.state.global_step
            wanted, self.has_saved = self.has_saved, False
            self.step_begins(self._batch, wanted)  # Else a restart would prefer the Trainer's.
        elif self.saved:
            raise StateError(f"cannot resume with {frames.THIS_VERSION}; use the one that saved")
        else:
            with self._setting_up():
                refuse_version(frames.THIS_VERSION)
        return plain(*args, **kwargs)

    def _maybe_log_save_evaluate(
        self, plain: Callable[..., Any], tr_loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The run ends here: by on_train_end the best model has taken the last one's place."""
        control = self._trainer.control
        may_stop = control.should_evaluate and not control.should_training_stop
        result = plain(tr_loss, *args, **kwargs)
        self._loss = tr_loss
        state, control = self._trainer.state, self._trainer.control
        self._stopped_by_evaluation |= may_stop and control.should_training_stop
        last = control.should_training_stop or self._epoch + 1 == state.num_train_epochs
        if self.epoch_is_over and last:
            self._stopped_early = state.global_step < state.max_steps
            ended = getattr(self._loader, "end_of_dataloader", False)
            if control.should_training_stop and state.global_step == self._begun_at:
                self._fetched, ended = self._batch, False  # It was stopped inside an accumulation.
            length = length_of(self._loader)
            whole = self._fetched % self._trainer.args.gradient_accumulation_steps == 0
            inside = whole and (not ended if length is None else self._fetched < length)
            self._epoch += not inside
            self.finish(self._fetched if inside else None)
        return result
