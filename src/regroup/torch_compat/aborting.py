"""`regroup.abort`."""

import sys
import time
import traceback

from regroup import torch_compat
from regroup.core import config
from regroup.core.diagnosis import stacks
from regroup.core.diagnosis.evidence import Raised
from regroup.core.text import MAX_TRACEBACK, clip, one_line
from regroup.torch_compat import flag
from regroup.torch_compat.notes import notes
from regroup.torch_compat.threads import Call


def abort(reason: str = "aborted") -> None:
    """Void the step: free every wait of this rank's, and the peers that wait for it.

    It may be called from any thread or a signal handler, any number of times. It returns to its
    caller, and never waits for a peer. Under `regroup run` it ends the attempt on every rank.
    """
    reason = str(reason)
    if not flag.abort_flag().is_set():
        stack = stacks.from_summaries(traceback.extract_stack(sys._getframe(1)))
        where = clip(stacks.show(stack), MAX_TRACEBACK)
        notes.aborted = Raised(one_line(reason), where, at=time.monotonic())
    flag.raise_flag(reason, ends_attempt=notes.supervised)
    # On another thread, since a signal handler may have stopped this one while it held a lock.
    Call(_tell_and_free).wait(config.ABORT_CALL_S)


def free_waits() -> None:
    """The flag is set; now end the waits that do not look at it."""
    if notes.hooked:
        # Under `regroup run`, the probe decides what becomes of NCCL's work.
        torch_compat.groups.abort_all(nccl=not notes.supervised)


def _tell_and_free() -> None:
    try:
        notes.on_abort()
    finally:
        free_waits()
