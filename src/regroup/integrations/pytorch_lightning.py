"""`RegroupCallback` for the Trainer of `pytorch_lightning`."""

try:
    from pytorch_lightning import Callback
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "pytorch_lightning":
        raise
    raise ImportError(
        "this callback needs pytorch_lightning: pip install pytorch-lightning"
    ) from error

from regroup.integrations.fit.callback import FitCallback


class RegroupCallback(FitCallback, Callback):
    """Makes `trainer.fit()` resume from regroup's memory, at the same sample.

    `every` is the optimizer steps between snapshots; by default, what costs about 2% of the time.
    With `directory`, checkpoints are kept there too, and a later job resumes from them.
    """
