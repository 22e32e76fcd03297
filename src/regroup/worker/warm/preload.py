"""What the template imports once, for all workers."""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Sequence

from regroup import torch_compat
from regroup.core.text import error_line
from regroup.worker.warm.libraries import Libraries, Library, import_library, set_environment
from regroup.worker.warm.sources import Sources


class Unloadable(Exception):
    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


def load(names: Sequence[str], ours: Sequence[str]) -> Libraries:
    """Import numpy if it is there, torch with `ours`, and then `names`."""
    environment = dict(os.environb)
    gc.disable()  # It would walk the growing heap again and again, and free next to nothing.
    sources = Sources()
    sources.note_start()
    with sources.noting():
        loaded, cold_reason = _import(names, ours)
    set_environment(environment)
    tempfile.tempdir = None
    libraries = Libraries(loaded, sources)
    libraries.cold_reason = cold_reason
    gc.freeze()  # Keeps the forks' collections from touching, and so copying, these pages.
    gc.enable()
    return libraries


def _import(names: Sequence[str], ours: Sequence[str]) -> tuple[list[Library], str]:
    loaded = []
    with contextlib.suppress(ImportError):
        loaded.append(import_library("numpy", "numpy.random"))
    try:
        loaded.append(import_library("torch", *ours))
    except Exception as error:
        raise Unloadable(
            f"torch cannot be imported by {sys.executable} ({error_line(error)});"
            " install it there with `pip install torch`",
            1,
        ) from error
    cold_reason = _why_forks_break("torch")
    for name in names:
        try:
            loaded.append(import_library(name))
        except (Exception, SystemExit) as error:
            raise Unloadable(
                f"--preload {name}: {error_line(error)}; only installed packages can be preloaded",
                2,
            ) from error
        cold_reason = cold_reason or _why_forks_break(name)
    return loaded, cold_reason


def _why_forks_break(name: str) -> str:
    """Now that `name` is imported. Empty if they would not."""
    pid = os.fork()
    if pid == 0:
        os._exit(torch_compat.forks.parent_used_cuda())
    if os.waitpid(pid, 0)[1]:
        return f"importing {name} initialises CUDA, which a fork cannot use"
    # Counted after a fork, because OpenBLAS ends its threads for one and can start them again.
    if len(os.listdir("/proc/self/task")) > 1:
        return f"importing {name} starts threads (as OpenMP and CUDA do), which a fork would lack"
    return ""
