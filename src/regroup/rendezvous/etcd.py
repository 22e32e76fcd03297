"""etcd as a back end. A node holds a key under a lease."""

import base64
import contextlib
import math
import urllib.parse
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from regroup.core import config
from regroup.core.spec import ClusterSpec
from regroup.rendezvous.backend import JOB_KEY, LEASES, Denied, entry_key
from regroup.rendezvous.gateway import Connection, Gateway, full

_FEW_NODES = 8  # Their leases are asked for by name.
_MANY_FACTS = 1024  # So many are deleted without waiting for a quiet moment.


class EtcdBackend:
    def __init__(self, cluster: ClusterSpec, first: "EtcdBackend | None" = None) -> None:
        self._cluster = cluster
        self._prefix = f"{cluster.key_prefix}/{urllib.parse.quote(cluster.job_id, safe='')}/"
        self.gateway: Gateway = first.gateway if first else Gateway(cluster)
        self._connection = Connection(self.gateway)
        self._ask = self._connection.ask
        self._lease: tuple[str, str] | None = None  # Whose it is, and its id.
        self._has_key = False  # Under that lease.
        self._leased: set[str] = set()  # The nodes that had a lease at this revision:
        self._leased_at = 0
        self._may_ask_status = True
        if not first:
            self.get(JOB_KEY)
        self.local_address: str = first.local_address if first else self._connection.local_address()

    def another(self) -> "EtcdBackend":
        return EtcdBackend(self._cluster, self)

    def get(self, key: str) -> bytes | None:
        return _first(self._ask("kv/range", key=self._key(key)))

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        name = self._key(key)
        test = _absent(name)
        if expected is not None:
            test = {"key": name, "result": "EQUAL", "target": "VALUE", "value": _text(expected)}
        answer = self._ask(
            "kv/txn",
            compare=[test],
            success=[_put(name, value)],
            failure=[{"request_range": {"key": name}}],
        )
        return (
            value if answer.get("succeeded") else _first(answer["responses"][0]["response_range"])
        )

    def create(self, values: Mapping[str, bytes]) -> bool:
        named = {self._key(key): value for key, value in values.items()}
        puts = [_put(name, value) for name, value in named.items()]
        return bool(
            self._ask("kv/txn", compare=list(map(_absent, named)), success=puts).get("succeeded")
        )

    def clear(self, prefix: str) -> None:
        self._ask("kv/deleterange", **self._span(prefix))

    def follow(self, log: str, start: int) -> Iterator[bytes]:
        found: dict[str, bytes] = {}
        while True:
            span = self._span(f"{log}/") | {"key": self._key(entry_key(log, start))}
            for pairs in self._watch(span, 0, config.LOG_WATCH_S):
                found |= {pair["key"]: _value(pair) for pair in pairs}
                while (value := found.pop(self._key(entry_key(log, start)), None)) is not None:
                    start += 1
                    yield value

    def post(self, box: str, values: Sequence[bytes]) -> None:
        name = f"{box}/{uuid.uuid4().hex}"
        puts = [_put(self._key(f"{name}{n:03}"), value) for n, value in enumerate(values)]
        self._ask("kv/txn", success=puts)

    def collect(self, box: str) -> Iterator[bytes]:
        span, quiet_s = self._span(f"{box}/"), config.ETCD_WATCH * self._cluster.node_timeout_s
        revision, taken, many = 0, 0, _MANY_FACTS
        while True:
            for pairs in self._watch(span, revision, quiet_s):
                pairs.sort(key=lambda pair: (int(pair["mod_revision"]), _bytes(pair["key"])))
                yield from map(_value, pairs)
                revision = int(pairs[-1]["mod_revision"]) if pairs else revision
                if (taken := taken + len(pairs)) >= many:
                    emptied = self._empty(span, revision)
                    taken, many = (0, _MANY_FACTS) if emptied else (taken, 2 * taken)
            if taken and self._empty(span, revision):
                taken, many = 0, _MANY_FACTS

    def renew(self, node: str) -> None:
        if self._lease and self._lease[0] == node:
            answer = self._ask("lease/keepalive", ID=self._lease[1])
            if int(answer["result"].get("TTL", 0)) <= 0:
                self._lease = None
        if not (self._lease and self._lease[0] == node):
            answer = self._ask("lease/grant", TTL=math.ceil(self._cluster.node_timeout_s))
            self._lease, self._has_key = (node, answer["ID"]), False
        # A put that timed out may yet arrive, so the next must not name another lease.
        if not self._has_key:
            self._ask("kv/put", key=self._key(LEASES + node), lease=self._lease[1])
            self._has_key = True
        self.gateway.has_lease = True

    def retire(self, node: str) -> None:
        self._ask("kv/deleterange", key=self._key(LEASES + node))
        self._lease = None

    def alive(self, nodes: Collection[str]) -> set[str]:
        if len(nodes) <= _FEW_NODES:
            reads = [{"request_range": {"key": self._key(LEASES + node)}} for node in nodes]
            answers = self._ask("kv/txn", success=reads)["responses"]
            pairs = zip(nodes, answers, strict=True)
            return {node for node, answer in pairs if answer["response_range"].get("kvs")}
        if not self._read_leases():
            self._leased, self._leased_at = set(), 0
            self._read_leases()
        return self._leased.intersection(nodes)

    def is_deserted(self) -> bool:
        return not int(self._ask("kv/range", count_only=True, **self._span(LEASES)).get("count", 0))

    def check_room(self) -> None:
        if self._may_ask_status:
            with contextlib.suppress(Denied):  # Some versions tell only root.
                if "NOSPACE" in str(self._ask("maintenance/status").get("errors")):
                    raise full(self._cluster)
                return
        # A full etcd refuses this. Any other stores nothing, since no version is negative.
        name = self._key(JOB_KEY)
        never = {"key": name, "result": "LESS", "target": "VERSION", "version": 0}
        self._ask("kv/txn", compare=[never], success=[_put(name, b"")])
        self._may_ask_status = False

    def _read_leases(self) -> bool:
        """Only the new ones are sent. False if the count, which is of all, shows that one went."""
        known_at, span = self._leased_at, self._span(LEASES)
        answer = self._ask("kv/range", keys_only=True, min_mod_revision=known_at + 1, **span)
        skip = len((self._prefix + LEASES).encode())
        names = (_bytes(pair["key"])[skip:] for pair in answer.get("kvs", ()))
        self._leased.update(name.decode(errors="replace") for name in names)
        self._leased_at = int(answer["header"]["revision"])
        return len(self._leased) == int(answer.get("count", 0)) and self._leased_at >= known_at

    def _empty(self, span: dict[str, str], revision: int) -> bool:
        """Unless something has been put there since that revision."""
        test = {**span, "result": "LESS", "target": "MOD", "mod_revision": revision + 1}
        delete = {"request_delete_range": span}
        return bool(self._ask("kv/txn", compare=[test], success=[delete]).get("succeeded"))

    def _watch(self, span: dict[str, str], after: int, quiet_s: float) -> Iterator[list[Any]]:
        """What is there from after that revision, and then what is put, for a while."""
        answer = self._ask("kv/range", min_mod_revision=after + 1, **span)
        yield answer.get("kvs", [])
        since = int(answer["header"]["revision"]) + 1
        request = {**span, "start_revision": since, "filters": ["NODELETE"]}
        yield from self._connection.watch(request, quiet_s)

    def _key(self, key: str) -> str:
        return _text((self._prefix + key).encode())

    def _span(self, prefix: str) -> dict[str, str]:
        return {"key": self._key(prefix), "range_end": self._key(prefix + "\x7f")}


def _absent(name: str) -> dict[str, Any]:
    return {"key": name, "result": "EQUAL", "target": "CREATE", "create_revision": 0}


def _put(name: str, value: bytes) -> dict[str, Any]:
    return {"request_put": {"key": name, "value": _text(value)}}


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text)


def _value(pair: dict[str, str]) -> bytes:
    return _bytes(pair.get("value", ""))


def _first(answer: Any) -> bytes | None:
    return _value(answer["kvs"][0]) if answer.get("kvs") else None
