"""`RegroupCallback` for the Trainer of `lightning.pytorch`."""

from regroup.core.text import install_extra

try:
    from lightning.pytorch import Callback
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lightning":
        raise
    raise ImportError(f"this callback needs lightning: {install_extra('lightning')}") from error

from regroup.integrations.fit.callback import FitCallback


class RegroupCallback(FitCallback, Callback):
    """Makes `trainer.fit()` resume from regroup's memory, at the same sample.

    `every` is the optimizer steps between snapshots; by default, what costs about 2% of the time.
    With `directory`, checkpoints are kept there too, and a later job resumes from them.
    """
