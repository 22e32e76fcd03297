"""`RegroupCallback` for the transformers Trainer."""

from typing import Any

from regroup.core.text import install_extra

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("accelerate", "transformers"):
        raise
    raise ImportError(
        f"this callback needs transformers and accelerate: {install_extra('transformers')}"
    ) from error

from regroup.integrations.callback import BaseCallback, refuse
from regroup.integrations.transformers import frames, obstacles
from regroup.integrations.transformers.run import TrainerRun


class RegroupCallback(BaseCallback, TrainerCallback):
    """Makes `trainer.train()` resume from regroup's memory, at the same sample.

    `every` is the optimizer steps between snapshots; by default, what costs about 2% of the time.
    With `directory`, checkpoints are kept there too, and a later job resumes from them.
    """

    _run: TrainerRun | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        with self._setting_up():
            loop, loader = frames.loop_of(state), kwargs["train_dataloader"]
            if obstacle := obstacles.first(loop, loader):
                refuse(obstacle)
            self._run = TrainerRun(loop, loader, self._setting_up)
            self._run.begin(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.step_ends()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.has_saved = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.epoch_is_over = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            if self._run and self._run.saved:
                self._run.finish(None)
        finally:
            self._close()
