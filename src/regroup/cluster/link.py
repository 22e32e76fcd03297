"""The link: a node's client of the engine, in a process of its own, where calls may block.

Claims, writes, the log and the leader's box each have a thread and a connection, so that none
waits behind another. The link decides nothing: `core.presence` does, in the agent.
"""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from regroup.cluster import records, tcpstore
from regroup.cluster.engine import Engine, Gone, Refused, Unavailable, entry_key
from regroup.comm import server
from regroup.core import linkage as k
from regroup.core import protocol as p
from regroup.core.evidence import shifted
from regroup.core.seal import job_key
from regroup.core.spec import ClusterSpec
from regroup.core.text import error_line, one_line
from regroup.process import linux
from regroup.process.channel import Channel

T = TypeVar("T")

_AGAIN_S = 0.1
_QUIET_S = 3.0  # A store that is not up yet, or etcd choosing a leader, is worth no word.
_HOST_FIRST_S = 1.0
_CHARTER = "charter"


def serve(agent: Channel, listener: int | None) -> None:
    """Until the agent closes our channel."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch logs a C++ stack for each lost connection.
    linux.allow_all_descriptors()
    store = None if listener is None else server.host(listener)
    sending = threading.Lock()

    def send(message: k.FromLink) -> None:
        with sending:
            agent.send(message)

    link = Link(send, hosts=store is not None)
    while taken := agent.take():
        link.take(taken[0])
    os._exit(0)


def connect(cluster: ClusterSpec) -> Engine:
    if cluster.engine == "tcpstore":
        return tcpstore.TCPStoreEngine(cluster)
    from regroup.cluster.etcd import EtcdEngine  # It needs the extra.

    return EtcdEngine(cluster)


class Link:
    def __init__(
        self,
        send: Callable[[k.FromLink], None],
        hosts: bool = False,
        connect: Callable[[ClusterSpec], Engine] = connect,
    ) -> None:
        self._send = send
        self._hosts = hosts
        self._connect = connect
        self._claims: queue.SimpleQueue[k.Renew | k.Check | k.Retire] = queue.SimpleQueue()
        self._writes: queue.SimpleQueue[k.Post | k.Publish] = queue.SimpleQueue()
        self._cluster = ClusterSpec()
        self._charter, self._nonce, self._key = b"", "", b""
        self._renewed_at = 0.0
        self._term = self._next = 0  # In which we lead, and the entry to write next.

    def take(self, order: k.ToLink) -> None:
        if isinstance(order, k.Join):
            self._cluster = order.cluster
            self._start(lambda engine: self._join(engine, order))
        elif isinstance(order, k.Post | k.Publish):
            self._writes.put(order)
        else:
            self._claims.put(order)

    def _start(self, work: Callable[[Engine], None]) -> None:
        def run() -> None:
            try:
                work(self._insist(lambda: self._connect(self._cluster)))
            except Gone as error:
                self._send(k.Severed(str(error)))
            except Refused as error:
                self._send(k.Severed(str(error), refusal=True))
            except Exception as error:
                words = error_line(error)
                self._send(k.Severed(f"cannot use {self._cluster.where}: {words}", refusal=True))

        threading.Thread(target=run, daemon=True).start()

    def _insist(self, call: Callable[[], T]) -> T:
        complain_at = time.monotonic() + min(_QUIET_S, self._cluster.join_timeout_s / 4)
        while True:
            try:
                return call()
            except Unavailable as error:
                if time.monotonic() >= complain_at:
                    complain_at = time.monotonic() + _QUIET_S
                    self._send(k.Unreachable(one_line(str(error))))
                time.sleep(_AGAIN_S)

    def _join(self, engine: Engine, join: k.Join) -> None:
        ours = records.new_charter(self._cluster)
        raw = self._insist(lambda: self._find(engine, join, ours))
        charter = records.read_charter(raw)
        if join.resume and (charter is None or charter.nonce != join.resume):
            raise _over()
        if (objection := records.objection(self._cluster, charter)) or not (raw and charter):
            raise Refused(objection)
        self._charter, self._nonce, self._renewed_at = raw, charter.nonce, time.monotonic()
        self._key = job_key(self._cluster.secret, self._cluster.job_id, self._nonce)
        self._start(self._write)
        # Only once this works is there a point in claiming to be alive.
        self._start(lambda other: self._follow(other, join.start, raw == ours))
        while True:
            order = self._claims.get()
            self._send(self._insist(functools.partial(self._claim, engine, order)))

    def _find(self, engine: Engine, join: k.Join, ours: bytes) -> bytes | None:
        """The charter of the job that has our id. Ours, if there is no such job."""
        wait_s = _HOST_FIRST_S * (self._cluster.engine == "tcpstore" and not self._hosts)
        deadline = time.monotonic() + wait_s
        while (raw := engine.get(_CHARTER)) is None and time.monotonic() < deadline:
            time.sleep(_AGAIN_S / 10)
        old = records.read_charter(raw)
        forsaken = old is not None and old.nonce == join.forsaken
        if join.resume or not (raw is None or forsaken or engine.is_deserted()):
            return raw
        engine.renew(join.node)
        raw = engine.compare_and_set(_CHARTER, raw, ours)
        if raw == ours and old:
            engine.clear(f"{old.nonce}/")
        return raw if raw is not None else self._find(engine, join, ours)

    def _confirm(self, engine: Engine) -> None:
        """After a long silence of ours, the job may have ended and taken its log away."""
        silent = time.monotonic() > self._renewed_at + self._cluster.node_timeout_s / 2
        if silent and engine.get(_CHARTER) != self._charter:
            raise _over()

    def _claim(self, engine: Engine, order: k.Renew | k.Check | k.Retire) -> k.FromLink:
        at = time.monotonic()
        self._confirm(engine)
        if isinstance(order, k.Check):
            alive = engine.alive(order.nodes) if order.nodes else set()
            return k.Checked(tuple(node for node in order.nodes if node not in alive), at)
        if isinstance(order, k.Renew):
            engine.renew(order.node)
            self._renewed_at = at
            return k.Renewed(order.node, at)
        if order.clear and engine.get(_CHARTER) == self._charter:
            engine.clear(_CHARTER)
            engine.clear(f"{self._nonce}/")
        engine.retire(order.node)
        return k.Retired()

    def _follow(self, engine: Engine, number: int, founded: bool) -> None:
        self._send(k.Connected(self._nonce, founded, engine.local_address))
        log = f"{self._nonce}/log"

        def read() -> None:
            nonlocal number
            for raw in engine.follow(log, number):
                page = records.unpack(self._key, entry_key(log, number), raw, records.Page)
                self._send(k.Entry(number, page.decisions, page.date) if page else k.Ignored())
                number += 1

        self._insist(read)

    def _collect(self, engine: Engine, term: int) -> None:
        box, heard = f"{self._nonce}/facts/{term}", dict[str, int]()

        def read() -> None:
            for raw in engine.collect(box):
                told = records.unpack(self._key, box, raw, records.Told)
                if told is None:
                    self._send(k.Ignored())
                elif told.number > heard.get(told.node, -1):
                    heard[told.node] = told.number
                    self._send(k.Heard(term, told.node, _on_our_clock(told)))
                if self._term != term:
                    return

        self._insist(read)

    def _write(self, engine: Engine) -> None:
        while True:
            order = self._writes.get()
            if isinstance(order, k.Post):
                self._post(engine, order)
            elif order.after is not None:
                self._next = order.after
                if self._publish(engine, order):
                    self._start(functools.partial(self._collect, term=order.term))
            elif order.term == self._term:
                self._publish(engine, order)

    def _post(self, engine: Engine, post: k.Post) -> None:
        box = f"{self._nonce}/facts/{post.term}"

        def put() -> None:
            told = records.Told(post.node, post.number, time.monotonic(), post.fact)
            engine.post(box, records.pack(self._key, box, told))

        self._insist(put)

    def _publish(self, engine: Engine, publish: k.Publish) -> bool:
        """False if another leader has taken the entry. What a stranger has taken is passed over."""
        self._insist(lambda: self._confirm(engine))
        while True:
            key = entry_key(f"{self._nonce}/log", self._next)
            ours = records.pack(self._key, key, records.Page(publish.decisions, time.time()))
            held = self._insist(functools.partial(engine.compare_and_set, key, None, ours))
            self._next += 1
            page = records.unpack(self._key, key, held or b"", records.Page)
            if page is not None:
                self._term = publish.term if held == ours else 0
                return held == ours


def _over() -> Exception:
    return Refused("the job ended, or another took its id, while this node was silent")


def _on_our_clock(told: records.Told) -> p.Fact:
    """Right to within the time that the fact was under way, whatever the two clocks say."""
    if not isinstance(told.fact, p.Account | p.Cleared):
        return told.fact
    by_s = time.monotonic() - told.at
    return replace(told.fact, ranks=tuple(shifted(rank, by_s) for rank in told.fact.ranks))
