"""A node's client of the rendezvous back end, in a process of its own, where calls may block.

Leases, writes, the log and the leader's queue of facts each have a thread and a connection, so
that none waits behind another. The client decides nothing: the launcher does.
"""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.evidence import shifted
from regroup.core.spec import ClusterSpec
from regroup.core.text import error_line
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r
from regroup.core.wire.signing import job_key
from regroup.process import linux
from regroup.process.channel import Channel
from regroup.rendezvous import records, tcpstore
from regroup.rendezvous.backend import JOB_KEY, Backend, Gone, Refused, entry_key
from regroup.rendezvous.retrying import Retrier
from regroup.rendezvous.writing import Write, Writer
from regroup.torch_compat import server


def serve(agent: Channel, listener: int | None) -> None:
    """Until the agent closes our channel."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch logs a C++ stack for each lost connection.
    linux.allow_all_descriptors()
    store = None if listener is None else server.host(listener)
    sending = threading.Lock()

    def send(message: r.FromClient) -> None:
        with sending:
            agent.send(message)

    client = Client(send, hosts=store is not None)
    while taken := agent.take():
        client.take(taken[0])
    os._exit(0)


def connect(cluster: ClusterSpec) -> Backend:
    if cluster.backend == "tcpstore":
        return tcpstore.TCPStoreBackend(cluster)
    from regroup.rendezvous.etcd import EtcdBackend  # It needs the extra.

    return EtcdBackend(cluster)


class Client:
    def __init__(
        self,
        send: Callable[[r.FromClient], None],
        hosts: bool = False,
        connect: Callable[[ClusterSpec], Backend] = connect,
    ) -> None:
        self._send = send
        self._hosts = hosts
        self._connect = connect
        self._leases: queue.SimpleQueue[r.Renew | r.Check | r.Retire] = queue.SimpleQueue()
        self._writes: queue.SimpleQueue[Write] = queue.SimpleQueue()
        self._cluster = ClusterSpec()
        self._retrier = Retrier(self._cluster, send)
        self._job_record, self._nonce, self._key = b"", "", b""
        self._began_at = self._renewed_at = 0.0
        self._reading = threading.Lock()
        self._read: int | None = None  # The entry to pass on next.

    def take(self, order: r.ToClient) -> None:
        if isinstance(order, r.Join):
            self._cluster, self._retrier = order.cluster, Retrier(order.cluster, self._send)
            self._retrier.has_joined, self._began_at = bool(order.resume), time.monotonic()
            self._start(lambda: self._connect(order.cluster), lambda one: self._join(one, order))
        elif isinstance(order, Write):
            self._writes.put(order)
        else:
            self._leases.put(order)

    def _start(self, connect: Callable[[], Backend], work: Callable[[Backend], None]) -> None:
        def run() -> None:
            try:
                work(self._retrier.insist(connect))
            except Gone as error:
                self._send(r.Severed(str(error)))
            except Refused as error:
                self._send(r.Severed(str(error), refusal=True))
            except Exception as error:
                words = error_line(error)
                self._send(r.Severed(f"cannot use {self._cluster.where}: {words}", refusal=True))

        threading.Thread(target=run, daemon=True).start()

    def _join(self, backend: Backend, join: r.Join) -> None:
        ours = records.new_job_record(self._cluster)
        raw = self._retrier.insist(lambda: self._find(backend, join, ours))
        job_record = records.read_job_record(raw)
        if join.resume and (job_record is None or job_record.nonce != join.resume):
            raise _over()
        if (objection := records.objection(self._cluster, job_record)) or not (raw and job_record):
            raise Refused(objection)
        self._job_record, self._nonce, self._renewed_at = raw, job_record.nonce, time.monotonic()
        self._key = job_key(self._cluster.secret, self._cluster.job_id, self._nonce)
        self._start(backend.another, self._write)
        # Only once this works is there a point in taking a lease.
        self._start(backend.another, lambda other: self._follow(other, join.start, raw == ours))
        while True:
            order = self._leases.get()
            self._send(self._retrier.insist(functools.partial(self._answer, backend, order)))

    def _find(self, backend: Backend, join: r.Join, ours: bytes) -> bytes | None:
        """The record of the job that has our id. Ours, if there is no such job."""
        wait_s = config.HOST_FIRST_S * (self._cluster.backend == "tcpstore" and not self._hosts)
        deadline = time.monotonic() + wait_s
        while (raw := backend.get(JOB_KEY)) is None and time.monotonic() < deadline:
            time.sleep(config.BACKEND_AGAIN_S / 10)
        old = records.read_job_record(raw)
        forsaken = old is not None and old.nonce == join.forsaken
        if join.resume or not (raw is None or forsaken or backend.is_deserted()):
            return raw
        if raw is not None and not forsaken:
            held_up = time.monotonic() > self._began_at + config.DESERTED_S
            time.sleep(max(config.DESERTED_S, self._cluster.node_timeout_s * held_up))
            if not backend.is_deserted():
                return self._find(backend, join, ours)
        backend.renew(join.node)
        raw = backend.compare_and_set(JOB_KEY, raw, ours)
        if raw == ours and old:
            backend.clear(f"{old.nonce}/")
        return raw if raw is not None else self._find(backend, join, ours)

    def _confirm(self, backend: Backend) -> None:
        """After a long silence of ours, the job may have ended and taken its log away."""
        silent = time.monotonic() > self._renewed_at + self._cluster.node_timeout_s / 2
        if silent and backend.get(JOB_KEY) != self._job_record:
            raise _over()

    def _answer(self, backend: Backend, order: r.Renew | r.Check | r.Retire) -> r.FromClient:
        """An answer counts from before it was asked for, so one that was held up is stale."""
        stale_at = time.monotonic() + config.RENEW_EVERY * self._cluster.node_timeout_s
        answer = self._lease(backend, order)
        return answer if time.monotonic() < stale_at else self._lease(backend, order)

    def _lease(self, backend: Backend, order: r.Renew | r.Check | r.Retire) -> r.FromClient:
        at = time.monotonic()
        self._confirm(backend)
        if isinstance(order, r.Check):
            alive = backend.alive(order.nodes) if order.nodes else set()
            return r.Checked(tuple(node for node in order.nodes if node not in alive), at)
        if isinstance(order, r.Renew):
            backend.renew(order.node)
            self._renewed_at, self._retrier.has_joined = at, True
            self._catch_up(backend)
            return r.Renewed(order.node, at)
        if order.clear and backend.get(JOB_KEY) == self._job_record:
            backend.clear(JOB_KEY)
            backend.clear(f"{self._nonce}/")
        backend.retire(order.node)
        return r.Retired()

    def _follow(self, backend: Backend, number: int, founded: bool) -> None:
        log, key = f"{self._nonce}/log", f"{self._nonce}/summary"
        raw = None if number else self._retrier.insist(lambda: backend.get(key))
        summary = records.unpack(self._key, key, raw, r.Summary) if raw else None
        with self._reading:
            self._read = number = summary.read if summary else number
            self._send(r.Connected(self._nonce, founded, backend.local_address))
            if summary:
                self._send(summary)

        def read() -> None:
            nonlocal number
            for raw in backend.follow(log, number):
                self._pass_on(number, raw)
                number += 1

        self._retrier.insist(read, quietly=True)

    def _catch_up(self, backend: Backend) -> None:
        """Or a dropped node whose log is stuck would keep moving its fence."""
        while (number := self._read) is not None:
            if (raw := backend.get(entry_key(f"{self._nonce}/log", number))) is None:
                return
            self._pass_on(number, raw)

    def _pass_on(self, number: int, raw: bytes) -> None:
        with self._reading:
            if number == self._read:
                key = entry_key(f"{self._nonce}/log", number)
                entry = records.unpack(self._key, key, raw, records.StoredEntry)
                self._send(r.Entry(number, entry.decisions, entry.date) if entry else r.Ignored())
                self._read = number + 1

    def _write(self, backend: Backend) -> None:
        def lead(writer: Writer) -> None:
            self._start(backend.another, functools.partial(self._collect, writer, writer.term))

        Writer(backend, self._retrier, self._nonce, self._key, self._confirm, lead).run(
            self._writes
        )

    def _collect(self, writer: Writer, term: int, backend: Backend) -> None:
        box, heard = f"{self._nonce}/facts/{term}", dict[str, int]()

        def read() -> None:
            for raw in backend.collect(box):
                told = records.unpack(self._key, box, raw, records.Told)
                if told is None:
                    self._send(r.Ignored())
                elif told.number > heard.get(told.node, -1):
                    heard[told.node] = told.number
                    self._send(r.Heard(term, told.node, _on_our_clock(told)))
                if writer.term != term:
                    return

        self._retrier.insist(read, quietly=True)


def _over() -> Exception:
    return Refused("the job ended, or another took its id, while this node was silent")


def _on_our_clock(told: records.Told) -> p.Fact:
    """Right to within the time that the fact was under way, whatever the two clocks say."""
    if not isinstance(told.fact, p.Collected | p.Cleared):
        return told.fact
    by_s = time.monotonic() - told.at
    return replace(told.fact, ranks=tuple(shifted(rank, by_s) for rank in told.fact.ranks))
