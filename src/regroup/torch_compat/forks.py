"""What torch needs after a fork, and before a quick exit."""

import weakref

import torch

from regroup.torch_compat import private


def parent_used_cuda() -> bool:
    """In a forked child, which then cannot use it."""
    return not private.lacks("forks") and bool(torch.cuda._is_in_bad_fork())


def reseed() -> None:
    """Not `torch.seed`, which would also queue a seeding of every device."""
    torch.default_generator.seed()


def skip_library_teardown() -> None:
    """At exit torch unregisters its operators one by one, which takes most of a restart's time.

    That only matters to an interpreter that goes on to finalise itself.
    """
    if private.lacks("teardown"):
        return
    for finaliser, entry in list(weakref.finalize._registry.items()):
        if entry.func is torch.library._del_library:
            finaliser.atexit = False
