"""Work that may block for ever, on a full pipe or a dead file server, kept off the loop."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Errands:
    """Runs functions in order on one thread, and `idle` whenever none came for `idle_s`."""

    def __init__(self, idle: Callable[[], None] | None = None, idle_s: float | None = None) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle, self._idle_s = idle, idle_s
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, errand: Callable[[], None]) -> None:
        self._queue.put(errand)

    def finish(self, timeout_s: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while True:
            try:
                errand = self._queue.get(timeout=self._idle_s)
            except queue.Empty:
                errand = self._idle
            if errand is None:
                return
            errand()


def within(timeout_s: float, errand: Callable[[], T]) -> T | None:
    """Its result, or None if that takes longer."""
    results: list[T] = []
    thread = threading.Thread(target=lambda: results.append(errand()), daemon=True)
    with contextlib.suppress(RuntimeError):  # The user has no thread left.
        thread.start()
        thread.join(timeout_s)
    return next(iter(results), None)
