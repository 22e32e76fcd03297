"""The directories of a node's States, and the locks on them. A file server may never answer."""

import os
import threading
from collections.abc import Callable

from msgspec.structs import replace

from regroup.agent.event_loop import EventLoop
from regroup.core.errors import StateError
from regroup.core.snapshot import coordinator
from regroup.core.text import one_line
from regroup.process import lock


class Directories:
    def __init__(self, board: EventLoop) -> None:
        self._board = board
        self._by_state: dict[str, bytes] = {}
        self._waiting: dict[bytes, list[Callable[[str], None]]] = {}
        self._locking = threading.Lock()
        self._locks: dict[bytes, int] = {}  # By real path.

    def claim(self, state: str, directory: bytes, job: str, then: Callable[[str], None]) -> None:
        """`then` is called on the loop, with the reason if the directory cannot be had."""

        def answer(refusal: str) -> None:
            if not refusal:
                self._by_state[state] = directory
            then(refusal)

        def answer_all(refusal: str) -> None:
            for waiting in self._waiting.pop(directory):
                waiting(refusal)

        if not directory:
            answer("")
        elif directory in self._waiting:
            self._waiting[directory].append(answer)
        else:
            self._waiting[directory] = [answer]
            self._board.aside(lambda: self._lock(directory, job), answer_all)

    def here(self, state: str, write: coordinator.Write) -> coordinator.Write:
        """Shared storage may be mounted elsewhere on each node."""
        return replace(write, directory=self._by_state.get(state) or write.directory)

    def _lock(self, directory: bytes, job: str) -> str:
        with self._locking:
            try:
                real = os.path.realpath(directory)
                held = self._locks.get(real) or lock.claim(os.fsdecode(real), job)
            except (StateError, OSError, ValueError) as error:
                return one_line(str(error))
            if held is not None:  # Else another node has it, and this one asks again next time.
                self._locks[real] = held
        return ""
