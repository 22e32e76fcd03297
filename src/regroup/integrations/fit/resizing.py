"""A saved run's global batch, and its place for another number of ranks."""

from typing import Any

from torch.utils.data import DistributedSampler

from regroup.core.errors import StateError
from regroup.core.snapshot import accumulation
from regroup.integrations import sampler
from regroup.integrations.fit.support import is_a
from regroup.state.ranks import say


class Resizing:
    def __init__(self, trainer: Any) -> None:
        """Ahead of `on_train_start`, from which on callbacks may change the accumulation."""
        self._trainer = trainer
        is_scheduled = self._has("GradientAccumulationScheduler")
        self._given: int | None = None if is_scheduled else trainer.accumulate_grad_batches
        self._per_step: int | None = None  # Batches on all ranks, once the job has been resized.

    def state_dict(self) -> dict[str, Any]:
        loader = self._trainer.fit_loop._combined_loader.flattened[0]
        options = getattr(self._trainer.strategy, "distributed_sampler_kwargs", None) or {}
        return {
            # Fewer than the ranks, if tensors are split.
            "replicas": options.get("num_replicas", 1),
            "given": self._given,
            "accumulation": self._trainer.accumulate_grad_batches,
            "per_step": self._per_step,
            "batch_size": loader.batch_size,
            "strided": type(loader.sampler) is DistributedSampler,
        }

    def resume(self, saved: dict[str, Any]) -> int | None:
        """The batch at which this rank goes on, if that is not the saved one."""
        trainer, old, now = self._trainer, saved.get("batching"), self.state_dict()
        if saved["ranks"] == trainer.world_size:
            if old:
                self._check_given(old)
                self._per_step = old["per_step"]
                # Its last epoch has an accumulation of its own, and needs to find the script's.
                if self._per_step or not self._has("StochasticWeightAveraging"):
                    self.put_back(saved)
            return None
        if obstacle := self._obstacle(old, now):
            raise StateError(
                f"cannot resume: the saved state is of {saved['ranks']} ranks, and RegroupCallback"
                f" cannot go on with {trainer.world_size} {obstacle}; use the same number, or"
                " another directory"
            )
        assert old
        had = saved["place"]["batch"] * old["replicas"] if saved["place"] else 0
        self._per_step = old["per_step"] or old["accumulation"] * old["replicas"]
        resized = accumulation.resize(self._per_step, had, now["replicas"])
        trainer.accumulate_grad_batches = resized.accumulation
        say(resized.words)
        if had and not (old["strided"] and now["strided"]):
            say("the sampler's order may depend on the ranks, so this epoch may repeat samples")
        last = (trainer.num_training_batches - 1) // resized.accumulation * resized.accumulation
        return int(min(resized.batch, last))

    def put_back(self, saved: dict[str, Any]) -> None:
        """The saved place is the first batch of a step only under the saved accumulation."""
        if saved["ranks"] == self._trainer.world_size and (old := saved.get("batching")):
            self._trainer.accumulate_grad_batches = old["accumulation"]

    def _check_given(self, old: dict[str, Any]) -> None:
        had = old.get("given") or old["accumulation"]
        if self._given in (None, had, old["accumulation"]):
            return
        # In a state without "given", the difference may be a callback's doing, or a resize's.
        if "given" in old or is_a(self._trainer.strategy, "DeepSpeedStrategy"):
            raise StateError(
                f"cannot resume: the saved run has accumulate_grad_batches={had}, and this one"
                f" {self._given}. Use the same, or another directory"
            )
        say(f"the run goes on with the saved accumulate_grad_batches={had}, not {self._given}")

    def _has(self, callback: str) -> bool:
        return any(is_a(each, callback) for each in self._trainer.callbacks)

    def _obstacle(self, old: dict[str, Any] | None, now: dict[str, Any]) -> str | None:
        trainer = self._trainer
        if not old:
            return "from a state that does not give its global batch"
        loader = trainer.fit_loop._combined_loader.flattened[0]
        obstacles = {
            "in a stream, which it cannot split anew": not sampler.can_skip(loader),
            "and another batch size": old["batch_size"] != now["batch_size"],
            "under manual optimization": not trainer.lightning_module.automatic_optimization,
            "under a GradientAccumulationScheduler": self._given is None,
            "under DeepSpeed": is_a(trainer.strategy, "DeepSpeedStrategy"),
        }
        return next((what for what, holds in obstacles.items() if holds), None)
