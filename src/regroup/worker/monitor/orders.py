"""The agent's orders for a restartable function, on their way from the probe to the main thread."""

import queue

from regroup.core.wire import messages as m

Order = m.Abort | m.Release | m.Resume | m.Dismiss


class Orders:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._abort: m.Abort | None = None  # Of this attempt, once the main thread has taken it.
        self._dismissed = False

    def put(self, order: Order) -> None:
        """On the probe's thread, once it has done its own part."""
        if isinstance(order, m.Dismiss):
            self._dismissed = True
        self._queue.put(order)

    def await_release(self) -> bool:
        """False if the attempt is aborted instead."""
        while not self._dismissed and not self._abort:
            if isinstance(self._next(), m.Release):
                return True
        return not self._abort

    def await_abort(self) -> bool:
        """True if this process is to take part in the next attempt."""
        while not self._dismissed and not self._abort:
            self._next()
        return not self._dismissed and self._abort is not None and self._abort.in_place

    def await_resume(self) -> m.Start | None:
        """None if this process is dismissed instead."""
        while not self._dismissed:
            if isinstance(order := self._next(), m.Resume):
                return order.start
        return None

    def _next(self) -> Order:
        order = self._queue.get()
        if isinstance(order, m.Abort):
            self._abort = order
        elif isinstance(order, m.Resume):
            self._abort = None
        return order
