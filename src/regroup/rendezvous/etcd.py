"""etcd as a backend, through its v3 API's JSON gateway. A node holds a key under a lease."""

import base64
import collections
import contextlib
import json
import math
import re
import socket
import urllib.parse
import uuid
from collections.abc import Collection, Iterator
from typing import Any

import requests

from regroup.core import config
from regroup.core.spec import ClusterSpec
from regroup.rendezvous.backend import JOB_KEY, LEASES, Unavailable, entry_key

_PAGE = 128  # Also the most operations that etcd allows in a transaction by default.
_ERRORS = (requests.RequestException, OSError, ValueError, KeyError)


class EtcdBackend:
    def __init__(self, cluster: ClusterSpec) -> None:
        self._cluster = cluster
        self._prefix = f"/regroup/{urllib.parse.quote(cluster.job_id, safe='')}/"
        self._endpoints = collections.deque(cluster.endpoints)
        self._session = requests.Session()
        self._session.trust_env = False  # A proxy for the internet is no way to the cluster's etcd.
        self._session.verify = cluster.ca_cert or True
        if cluster.cert and cluster.key:
            self._session.cert = cluster.cert, cluster.key
        self._timeout_s = self._base_timeout_s = max(config.ETCD_CALL * cluster.node_timeout_s, 1.0)
        self._lease: tuple[str, str] | None = None  # Whose it is, and its id.
        self.get(JOB_KEY)
        try:
            with socket.create_connection(self._endpoints[0], cluster.node_timeout_s) as probe:
                self.local_address: str = probe.getsockname()[0]
        except OSError as error:
            raise Unavailable(_reason(error)) from error

    def get(self, key: str) -> bytes | None:
        return _first(self._ask("kv/range", key=self._key(key)))

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        name = self._key(key)
        absent = {"target": "CREATE", "create_revision": 0}
        test = absent if expected is None else {"target": "VALUE", "value": _text(expected)}
        answer = self._ask(
            "kv/txn",
            compare=[{"key": name, "result": "EQUAL", **test}],
            success=[{"request_put": {"key": name, "value": _text(value)}}],
            failure=[{"request_range": {"key": name}}],
        )
        return (
            value if answer.get("succeeded") else _first(answer["responses"][0]["response_range"])
        )

    def clear(self, prefix: str) -> None:
        self._ask("kv/deleterange", **self._span(prefix))

    def follow(self, log: str, start: int) -> Iterator[bytes]:
        found: dict[str, bytes] = {}
        while True:
            span = self._span(f"{log}/") | {"key": self._key(entry_key(log, start))}
            for pairs in self._watch(span):
                found |= {pair["key"]: _value(pair) for pair in pairs}
                while (value := found.pop(self._key(entry_key(log, start)), None)) is not None:
                    start += 1
                    yield value

    def post(self, box: str, value: bytes) -> None:
        self._ask("kv/put", key=self._key(f"{box}/{uuid.uuid4().hex}"), value=_text(value))

    def collect(self, box: str) -> Iterator[bytes]:
        while True:
            for pairs in self._watch(self._span(f"{box}/")):
                pairs.sort(key=lambda pair: int(pair["mod_revision"]))
                yield from map(_value, pairs)
                deletes = [{"request_delete_range": {"key": pair["key"]}} for pair in pairs]
                for at in range(0, len(deletes), _PAGE):
                    self._ask("kv/txn", success=deletes[at : at + _PAGE])

    def renew(self, node: str) -> None:
        if self._lease and self._lease[0] == node:
            answer = self._ask("lease/keepalive", ID=self._lease[1])
            if "result" not in answer:
                raise Unavailable(str(answer.get("error", "etcd did not renew the lease")))
            if int(answer["result"].get("TTL", 0)) > 0:
                return
        lease = self._ask("lease/grant", TTL=math.ceil(self._cluster.node_timeout_s))["ID"]
        self._ask("kv/put", key=self._key(LEASES + node), lease=lease)
        self._lease = node, lease

    def retire(self, node: str) -> None:
        self._ask("kv/deleterange", key=self._key(LEASES + node))
        self._lease = None

    def alive(self, nodes: Collection[str]) -> set[str]:
        keys = {self._key(LEASES + node): node for node in nodes}
        span = {"key": next(iter(keys))} if len(keys) == 1 else self._span(LEASES)
        pairs = self._ask("kv/range", keys_only=True, **span).get("kvs", ())
        return {keys[pair["key"]] for pair in pairs if pair["key"] in keys}

    def is_deserted(self) -> bool:
        return not int(self._ask("kv/range", count_only=True, **self._span(LEASES)).get("count", 0))

    def _key(self, key: str) -> str:
        return _text((self._prefix + key).encode())

    def _span(self, prefix: str) -> dict[str, str]:
        return {"key": self._key(prefix), "range_end": self._key(prefix + "\x7f")}

    def _ask(self, path: str, **request: Any) -> Any:
        """Of the member that last answered, and failing that of each other in turn."""
        for _ in self._cluster.endpoints:
            try:
                answer = self._send(path, request, self._timeout_s).json()
            except _ERRORS as error:
                failure = error
                self._endpoints.rotate(-1)
            else:
                self._timeout_s = self._base_timeout_s
                return answer
        # Or a large record, or a slow etcd, would never get through.
        self._timeout_s = min(2 * self._timeout_s, 8 * self._base_timeout_s)
        raise Unavailable(_reason(failure)) from failure

    def _watch(self, span: dict[str, str]) -> Iterator[list[Any]]:
        """What is there, and then what is put. Ends when the member may have stopped telling."""
        answer = self._ask("kv/range", **span)
        yield answer.get("kvs", [])
        since = int(answer["header"]["revision"]) + 1
        request = {"create_request": {**span, "start_revision": since, "filters": ["NODELETE"]}}
        quiet_s = config.ETCD_WATCH * self._cluster.node_timeout_s
        with contextlib.suppress(*_ERRORS), self._send("watch", request, quiet_s) as stream:
            for line in stream.iter_lines(chunk_size=None):
                result = json.loads(line)["result"] if line else {}
                if result.get("canceled"):
                    return
                yield [event["kv"] for event in result.get("events", ())]

    def _send(self, path: str, request: Any, timeout_s: float) -> requests.Response:
        scheme, (host, port) = "https" if self._cluster.tls else "http", self._endpoints[0]
        url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}/v3/{path}"
        response = self._session.post(url, json=request, timeout=timeout_s, stream=path == "watch")
        if response.status_code != requests.codes.ok:
            raise requests.HTTPError(response.text or response.reason)
        return response


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _value(pair: dict[str, str]) -> bytes:
    return base64.b64decode(pair.get("value", ""))


def _first(answer: Any) -> bytes | None:
    return _value(answer["kvs"][0]) if answer.get("kvs") else None


def _reason(error: Exception) -> str:
    """The innermost reason, without the layers that the HTTP libraries put around it."""
    text = str(error)
    inner = re.search(r"\[(?:Errno -?\d+|SSL[^\]]*)\] ([^'\"(]+)|(timed out)", text)
    return (inner[1] or inner[2]).strip() if inner else text[:200]
