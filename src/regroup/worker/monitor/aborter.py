"""Getting a rank's main thread out of an attempt that has ended. It runs on the probe's thread.

The abort flag is raised and the waits are freed at once. The main thread is then asked again and
again to take the exception. What does not help is followed by something harder: an abort of NCCL,
SIGTERM for a script that swallows the exception, or SIGKILL for one that is lost in Gloo.
"""

import math
import os
import signal
import time
from collections.abc import Callable

from regroup import torch_compat
from regroup.core import config
from regroup.core.errors import Aborted
from regroup.core.node.freeing import Kill
from regroup.core.wire import messages as m
from regroup.torch_compat import aborting, flag
from regroup.torch_compat.notes import notes
from regroup.worker.monitor.freeing import Freeing
from regroup.worker.monitor.interrupt import Interrupter
from regroup.worker.monitor.stall_sampler import StallSampler


class Aborter:
    def __init__(
        self, interrupter: Interrupter, main_thread: int, send: Callable[[m.FromProbe], None]
    ) -> None:
        self._interrupter = interrupter
        self._main = main_thread
        self._send = send
        self._freeing: Freeing | None = None
        self._in_place_at = math.inf  # When an abort for a restart in place began.
        self._ending_at: float | None = None  # When one that is to end the process did.
        self._unwinding_told = False

    @property
    def is_busy(self) -> bool:
        """Whether `insist` has anything to do."""
        return bool(self._interrupter.pending or self._ending_at is not None or self._freeing)

    def abort(self, order: m.Abort) -> None:
        flag.raise_flag(order.reason, ends_attempt=True)
        if notes.hooked and torch_compat.device_groups.live():
            torch_compat.spoiled.expect_aborts(order.spoils)
            if order.spoils:
                torch_compat.spoiled.note_abort()
            self._freeing = Freeing(self._interrupter, self._main, order.in_place)
        if order.in_place:
            self._in_place_at = time.monotonic()
            self._interrupter.request(Aborted(order.reason))
        elif callable(signal.getsignal(signal.SIGTERM)):
            # The script has its own way to end. The signal is pending before it is freed.
            self._interrupter.send(signal.SIGTERM)
            self._tell_unwinding()
        else:
            self._ending_at = time.monotonic()
            self._interrupter.request(Aborted(order.reason))
        aborting.free_waits()

    def insist(self, sampler: StallSampler) -> None:
        interrupter = self._interrupter
        if interrupter.off:
            # Just after a restart the function has not been called yet; it checks the flag itself.
            interrupter.pending = self._ending_at = self._freeing = None
            return
        if self._freeing and (decision := self._freeing.look()):
            self._freeing = None
            if isinstance(decision, Kill):
                self._send(m.CannotStay(decision.reason, stuck=True))
        overdue = time.monotonic() > self._in_place_at + config.ABORT_LOST_S
        if overdue and not interrupter.answered and sampler.is_lost_in_gloo():
            os.kill(os.getpid(), signal.SIGKILL)  # It will never answer; the peers need not wait.
        if self._ending_at is not None and interrupter.answered:
            self._tell_unwinding()
            swallowed = time.monotonic() > self._ending_at + config.SWALLOWED_S
            if swallowed and not interrupter.unwinding:
                self._ending_at = None
                interrupter.send(signal.SIGTERM)
        interrupter.knock()

    def forget_attempt(self) -> None:
        self._interrupter.pending, self._interrupter.hang = None, False
        self._in_place_at, self._freeing = math.inf, None

    def _tell_unwinding(self) -> None:
        if not self._unwinding_told:
            self._unwinding_told = True
            self._send(m.Unwinding())
