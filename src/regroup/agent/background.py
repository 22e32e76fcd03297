"""Work that may block for ever, on a full pipe or a dead file server, kept off the event loop."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Background:
    """Runs functions in order on one thread, and `idle` whenever none came for `idle_s`.

    Unlike a ThreadPoolExecutor's, the thread does not keep the process from ending.
    """

    def __init__(self, idle: Callable[[], None] | None = None, idle_s: float | None = None) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle, self._idle_s = idle, idle_s
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put(lambda: future.set_result(work()))
        return future

    def finish(self, timeout_s: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while True:
            try:
                work = self._queue.get(timeout=self._idle_s)
            except queue.Empty:
                work = self._idle
            if work is None:
                return
            work()
