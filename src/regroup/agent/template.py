"""The agent's handle on its template."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence

from regroup.agent.event_loop import EventLoop
from regroup.core.spec import JobSpec
from regroup.core.wire import messages as m
from regroup.process.signals import SHIELDED

_TRIES = 3  # To replace one that had loaded.
# `-c` puts the current folder first on the path, where a script's own modules may lie.
_PROGRAM = (
    "import sys; sys.path[:1] = sys.path[:1] if sys.path[0] else [];"
    " import regroup.worker.boot; regroup.worker.boot.main()"
)


class Template:
    """Starts the process, and starts it anew if it has died."""

    def __init__(
        self,
        spec: JobSpec,
        address: str,
        board: EventLoop,
        post: Callable[[m.FromTemplate], None],
    ) -> None:
        self._spec = spec
        self._board = board
        self._post = post
        preload = () if spec.cold else spec.preload
        restarts = spec.max_restarts > 0
        learn = spec.learn and restarts
        load = m.Load(address, spec.mode, spec.python, preload, learn, spec.unkillable_s, restarts)
        self._standing: list[m.ToTemplate] = [load]  # For every template.
        self._tries = 0
        self._start()

    def order(self, message: m.ToTemplate, descriptors: Sequence[int] = ()) -> None:
        self._board.drain(self._channel)
        if isinstance(message, m.RemoveAtEnd):
            self._standing.append(message)
        self._board.send(self._channel, message, tuple(descriptors))

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._answered = False
        command = [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid())]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)  # It inherits the shield.
        try:
            self.process = subprocess.Popen(
                [*command, *self._spec.command],
                env={**os.environ, **self._spec.environment},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._channel = self._board.connect(ours, m.FromTemplate, self._heard, self._ended)
        for message in self._standing:
            self._board.send(self._channel, message)

    def _heard(self, message: m.FromTemplate, descriptors: list[int]) -> None:
        self._tries = _TRIES if isinstance(message, m.Loaded) else 0
        self._answered = True
        self._post(message)

    def _ended(self) -> None:
        if self._tries:
            self._tries -= 1
            self._start()  # Now, so that the next restart need not wait for its import.
        elif not self._answered:
            reason = "the process that imports torch died; does `python -c 'import torch'` work?"
            self._post(m.LoadFailed(reason, 1))
