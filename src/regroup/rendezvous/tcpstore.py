"""torch's TCPStore as a back end. It lives in one launcher's client, and goes with it."""

import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta

from torch.distributed import DistStoreError, TCPStore

from regroup.core import config
from regroup.core.spec import ClusterSpec
from regroup.process import sockets
from regroup.rendezvous.backend import LEASES, Gone, Refused, Unavailable, entry_key

_RETIRED = b"retired"


class TCPStoreBackend:
    """It has no leases. A lease is a value that keeps changing, as timed by whoever looks."""

    def __init__(self, cluster: ClusterSpec, local_address: str = "") -> None:
        self._cluster = cluster
        self._prefix = f"regroup/{cluster.job_id}/"
        self.local_address = local_address
        self._seen: dict[str, tuple[bytes, float]] = {}
        if not hasattr(TCPStore, "queue_pop"):
            raise Refused(
                "this torch's TCPStore has no queues; install torch 2.8 or newer, or use etcd"
            )
        try:
            # torch would retry by itself, at ever longer intervals and without saying why.
            if not local_address:
                with socket.create_connection(cluster.endpoints[0], cluster.node_timeout_s) as sock:
                    self.local_address = sock.getsockname()[0]
            self._store = TCPStore(
                *cluster.endpoints[0], timeout=timedelta(seconds=config.TCPSTORE_CONNECT_S)
            )
        except (OSError, RuntimeError) as error:
            raise Unavailable(getattr(error, "strerror", None) or str(error)) from error
        self._store.set_timeout(timedelta(seconds=config.TCPSTORE_WAIT_S))
        # The log's connection only listens, and would never learn that a firewall has forgotten it.
        for fd, _ in sockets.connected_to(cluster.endpoints[0][1]):
            sockets.keep_alive(fd, (config.OUT_OF_REACH + 1) * cluster.node_timeout_s)

    def another(self) -> "TCPStoreBackend":
        return TCPStoreBackend(self._cluster, self.local_address)

    def get(self, key: str) -> bytes | None:
        with self._talking():
            key = self._prefix + key
            return bytes(self._store.get(key)) if self._store.check([key]) else None

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        with self._talking():
            held = self._store.compare_set(self._prefix + key, expected or b"", value)  # type: ignore[arg-type]
        # For a key that is not there, torch answers with what was expected.
        return None if held == expected != value else held

    def create(self, values: Mapping[str, bytes]) -> bool:
        return all(self.compare_and_set(key, None, value) == value for key, value in values.items())

    def clear(self, prefix: str) -> None:
        with self._talking():
            self._store.delete_key(self._prefix + prefix)

    def follow(self, log: str, start: int) -> Iterator[bytes]:
        for number in itertools.count(start):
            yield self._await(self._store.get, entry_key(log, number))

    def post(self, box: str, values: Sequence[bytes]) -> None:
        with self._talking():
            for value in values:  # It does not wait for an answer.
                self._store.queue_push(self._prefix + box, value)

    def collect(self, box: str) -> Iterator[bytes]:
        while True:
            yield self._await(self._store.queue_pop, box)

    def renew(self, node: str) -> None:
        with self._talking():
            self._store.add(self._lease(node), 1)  # Unlike `set`, it waits for an answer.

    def retire(self, node: str) -> None:
        with self._talking():
            self._store.set(self._lease(node), _RETIRED)  # type: ignore[arg-type]
            self._store.check([self._lease(node)])

    def alive(self, nodes: Collection[str]) -> set[str]:
        asked_at = time.monotonic()
        with self._talking():
            if not self._store.check([self._lease(node) for node in nodes]):
                nodes = [node for node in nodes if self._store.check([self._lease(node)])]
            values = self._store.multi_get([self._lease(node) for node in nodes]) if nodes else []
        old, now = self._seen, time.monotonic()
        self._seen = {
            node: old[node] if node in old and old[node][0] == value else (value, now)
            for node, value in zip(nodes, values, strict=True)
        }
        return {
            node
            for node, (value, since) in self._seen.items()
            if value != _RETIRED and asked_at < since + self._cluster.node_timeout_s
        }

    def is_deserted(self) -> bool:
        return False

    def check_room(self) -> None:
        pass

    def _lease(self, node: str) -> str:
        return self._prefix + LEASES + node

    def _await(self, read: Callable[[str], bytes], key: str) -> bytes:
        while True:
            with self._talking(), contextlib.suppress(DistStoreError):  # The hour is over.
                return read(self._prefix + key)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise Gone(
                f"{self._cluster.where} is gone, with the launcher that hosted it or the way to it;"
                " for a job that outlives any one node, use --rdzv-backend etcd"
            ) from error
