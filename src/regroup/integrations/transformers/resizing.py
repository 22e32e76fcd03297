"""Going on from what another number of ranks has saved.

By the time of a restore the Trainer has counted its steps, and made its schedule, for the
accumulation that the script gives. So that is done again.
"""

import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DistributedSampler, IterableDataset

from regroup.core.errors import StateError
from regroup.core.snapshot import accumulation
from regroup.integrations.transformers.dispatching import is_dispatcher
from regroup.integrations.transformers.frames import Variables
from regroup.state.data.samplers import length_of
from regroup.state.ranks import say


def sizes_of(loop: Variables, loader: Any) -> dict[str, Any]:
    """As the script has set them. Those of a run's first attempt stay with it."""
    args = loop["self"].args
    splits = args.accelerator_config.split_batches  # A batch is then of all ranks together.
    return {
        "given": args.gradient_accumulation_steps,
        "per_step": args.gradient_accumulation_steps * (1 if splits else args.world_size),
        "batch_size": loop["self"]._train_batch_size,
        "examples": loop.get("num_examples") if length_of(loader) else None,
        "steps_in_epoch": loop["num_update_steps_per_epoch"],
    }


def fit(
    loop: Variables, loader: Any, saved: dict[str, Any], shadow: Callable[[Any, str, Any], None]
) -> int:
    """Gives the Trainer the run's global batch. Returns the batch at which its epoch goes on."""
    trainer, now = loop["self"], sizes_of(loop, loader)
    args, batch = trainer.args, int(saved["place"]["batch"]) if saved["place"] else 0
    splits = args.accelerator_config.split_batches
    first = saved.get("sizes") or now | {
        "given": saved["accumulation"],
        "per_step": saved["accumulation"] * (1 if splits else saved["ranks"]),
        "steps_in_epoch": math.ceil((saved["place"] or {}).get("of", 0) / saved["accumulation"]),
    }
    if first["given"] != now["given"] and first["per_step"] != now["per_step"]:
        raise StateError(
            f"cannot resume: the saved run has gradient_accumulation_steps={first['given']}, and"
            f" this one {now['given']}. Use the same, or another directory"
        )
    ranks = now["per_step"] // now["given"]
    same_ranks = saved["ranks"] == args.world_size
    if same_ranks and first["per_step"] == now["per_step"]:
        return batch
    if "sizes" not in saved and not first["steps_in_epoch"]:
        raise StateError(f"cannot resume: use the {saved['ranks']} ranks that saved this run")
    for name, words in (("batch_size", "a batch size of {}"), ("examples", "{} examples")):
        if first[name] != now[name]:
            raise StateError(
                f"cannot resume with another number of ranks: the saved run has"
                f" {words.format(first[name])}, and this one {now[name]}. Use the same, or another"
                " directory"
            )
    had = batch * (1 if splits else saved["ranks"])
    resized = accumulation.resize(first["per_step"], had, ranks)
    if not same_ranks:
        say(resized.words)
    shadow(args, "gradient_accumulation_steps", resized.accumulation)
    _count_steps(loop, length_of(loader), first["steps_in_epoch"], saved["epoch"], resized.batch)
    return resized.batch


def _count_steps(loop: Variables, length: int | None, first: int, epoch: int, batch: int) -> None:
    """The run has as many steps as with the `first` steps in an epoch that it began with."""
    trainer = loop["self"]
    args, state, each = trainer.args, trainer.state, trainer.args.gradient_accumulation_steps
    if length is None:
        loop.set(steps_in_epoch=state.max_steps * each)
        return
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * first)
    in_epoch = math.ceil(length / each)
    epochs = epoch + math.ceil((steps - state.global_step + batch // each) / in_epoch)
    loop.set(max_steps=steps, num_train_epochs=epochs, num_update_steps_per_epoch=in_epoch)
    if steps != state.max_steps:
        _reschedule(trainer, steps)
    state.max_steps, state.num_train_epochs = steps, epochs
    state.compute_steps(args, steps)


def _reschedule(trainer: Any, steps: int) -> None:
    """Any other kind of scheduler has its number of steps in its state."""
    old = trainer.lr_scheduler
    if not isinstance(old, LambdaLR):
        return
    if not trainer._created_lr_scheduler:
        say(f"the run has {steps} steps, as before; make sure that the script's schedule does too")
        return
    rates = [group["lr"] for group in trainer.optimizer.param_groups]
    trainer.lr_scheduler = None
    trainer.create_scheduler(num_training_steps=steps, optimizer=old.optimizer)
    old.lr_lambdas, trainer.lr_scheduler = trainer.lr_scheduler.lr_lambdas, old
    for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
        group["lr"] = rate


def has_one_order(loader: Any) -> bool:
    """Whether the ranks take turns at an order that does not depend on their number."""
    is_prepared = hasattr(loader, "base_dataloader")
    if not isinstance(loader.dataset, IterableDataset):
        return is_prepared or isinstance(loader.sampler, DistributedSampler)
    return is_dispatcher(loader) or type(loader.dataset).__name__ == "IterableDatasetShard"
