"""A client's writes: facts for the leader, and the leader's log. Those that wait go together."""

import contextlib
import functools
import itertools
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from regroup.core import config
from regroup.core.wire import rendezvous as r
from regroup.rendezvous import records
from regroup.rendezvous.backend import Backend, Denied, Full, Unavailable, entry_key
from regroup.rendezvous.retrying import Retrier

MAX_BATCH = 128  # The operations that etcd allows in a transaction by default.

Write = r.Post | r.Publish | r.Summarise


class Writer:
    def __init__(
        self,
        backend: Backend,
        retrier: Retrier,
        nonce: str,
        key: bytes,
        confirm: Callable[[Backend], None],
        lead: Callable[["Writer"], None],
    ) -> None:
        self.term = 0  # In which we lead.
        self._next = 0  # The entry to write next.
        self._backend = backend
        self._retrier = retrier
        self._nonce, self._key = nonce, key
        self._confirm = confirm
        self._lead = lead

    def run(self, orders: queue.SimpleQueue[Write]) -> None:
        while True:
            looks = self.term or self._retrier.unwritable
            try:
                waiting = [orders.get(timeout=config.CHECK_ROOM_S if looks else None)]
            except queue.Empty:
                self._check_room()
                continue
            waiting += [orders.get() for _ in range(orders.qsize())]
            for _, alike in itertools.groupby(waiting, _kind):
                self._write(list(alike))

    def _write(self, orders: list[Any]) -> None:
        first = orders[0]
        if isinstance(first, r.Post):
            self._post(orders)
        elif isinstance(first, r.Summarise):
            self._summarise(orders[-1].summary)
        elif first.after is not None:
            self._next = first.after
            self.term = first.term if self._publish(orders) else 0
            if self.term:
                self._lead(self)
        elif first.term == self.term and not self._publish(orders):
            self.term = 0

    def _check_room(self) -> None:
        with contextlib.suppress(Unavailable, Denied):
            try:
                self._backend.check_room()
            except Full as error:
                self._retrier.tell_unwritable(str(error))
            else:
                self._retrier.tell_unwritable("")

    def _post(self, posts: Sequence[r.Post]) -> None:
        box = f"{self._nonce}/facts/{posts[0].term}"

        def put() -> int:
            """Packed anew for each try, since the leader takes `at` for the moment of sending."""
            told = (records.Told(p.node, p.number, time.monotonic(), p.fact) for p in posts)
            values = list(_batch(records.pack(self._key, box, one) for one in told))
            self._backend.post(box, values)
            return len(values)

        while posts:
            posts = posts[self._retrier.insist(put) :]

    def _summarise(self, summary: r.Summary) -> None:
        """Any summary is true of its part of the log. If this one fails, the last one stays."""
        key, backend = f"{self._nonce}/summary", self._backend
        with contextlib.suppress(Unavailable, Denied, records.TooLarge):
            backend.compare_and_set(key, backend.get(key), records.pack(self._key, key, summary))

    def _publish(self, orders: Sequence[r.Publish]) -> bool:
        """False if another leader has taken an entry."""
        entries = [records.StoredEntry(order.decisions, time.time()) for order in orders]
        while entries:
            keys = [self._entry_key(number) for number in range(self._next, self._next + MAX_BATCH)]
            packed = map(functools.partial(records.pack, self._key), keys, entries)
            batch = dict(zip(keys, _batch(packed), strict=False))
            taken, entries = entries[: len(batch)], entries[len(batch) :]
            if self._retrier.insist(functools.partial(self._create, batch)):
                self._next += len(batch)
            elif not all(map(self._append, taken)):  # An earlier try may have been what took them.
                return False
        return True

    def _create(self, batch: dict[str, bytes]) -> bool:
        self._confirm(self._backend)
        return self._backend.create(batch)

    def _append(self, entry: records.StoredEntry) -> bool:
        """An entry that a stranger has taken is passed over."""
        while True:
            key = self._entry_key(self._next)
            ours = records.pack(self._key, key, entry)
            write = functools.partial(self._backend.compare_and_set, key, None, ours)
            held = self._retrier.insist(write)
            self._next += 1
            if records.unpack(self._key, key, held or b"", records.StoredEntry) is not None:
                return held == ours

    def _entry_key(self, number: int) -> str:
        return entry_key(f"{self._nonce}/log", number)


def _kind(order: Write) -> object:
    """Equal for orders that can go together. A bid goes alone."""
    if isinstance(order, r.Publish) and order.after is not None:
        return object()
    return type(order), getattr(order, "term", None)


def _batch(values: Iterable[bytes]) -> Iterator[bytes]:
    """The first of them, as many as one request can hold."""
    size = 0
    for value in itertools.islice(values, MAX_BATCH):
        if (size := size + len(value)) > records.MAX_RECORD:
            return
        yield value
