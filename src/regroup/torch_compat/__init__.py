"""Stores, groups and their evidence, and what State has to know of torch's own classes.

Some callers must not be the ones to import torch: the probe's thread, which would wait for the
import lock, and a worker whose script has not imported it yet. They write `torch_compat.cuda`,
which imports nothing. The modules below are there once `notes.hooked` is set, but `forks` and
`server` only in the template and its forks.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import (  # noqa: F401
        cuda,
        device_groups,
        device_waits,
        forks,
        groups,
        recorder,
        server,
        spoiled,
        transfers,
        waits,
    )
