"""Simulated nodes, many to a process: the real presence and link, with imaginary ranks."""

import heapq
import math
import queue
import resource
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from regroup.cluster import link
from regroup.comm import server
from regroup.core import membership, presence
from regroup.core import presence_state as s
from regroup.core import protocol as p
from regroup.core.evidence import Death, RankEvidence
from regroup.core.spec import ClusterSpec, JobSpec

CLAIM_CALLS = ("renew", "alive")


class Counted:
    """An engine that counts its operations. Each value that a stream yields is one."""

    def __init__(self, cluster: ClusterSpec) -> None:
        self._engine = link.connect(cluster)
        self._purpose = "restart"
        self.local_address = self._engine.local_address
        self.counts: Counter[str] = Counter()
        for client in getattr(self._engine, "_clients", ()):
            client.session.hooks["response"].append(self._note_request)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._purpose = "claim" if name in CLAIM_CALLS else "restart"
            result = getattr(self._engine, name)(*arguments)
            if isinstance(result, Iterator):
                return map(self._note, result)
            self._note(*arguments)
            return result

        return call

    def _note(self, *values: Any) -> Any:
        self.counts[f"{self._purpose} operations"] += 1
        self.counts[f"{self._purpose} bytes"] += sum(len(v) for v in values if isinstance(v, bytes))
        return values[0] if values else None

    def _note_request(self, *_: Any, **__: Any) -> None:
        self.counts[f"{self._purpose} requests"] += 1


class Node:
    def __init__(self, spec: JobSpec, number: int, crowd: "Crowd") -> None:
        hosts = number == 0 and spec.cluster.engine == "tcpstore"
        name, host = f"{100_000 + number}-{number:012x}", f"node-{number:04}"  # Of usual lengths.
        member = membership.Member(
            name, host, number, spec.nproc, hosts_engine=hosts, terms=spec.terms, arguments="0" * 16
        )
        self.presence = s.new_presence(spec, member, time.monotonic())
        self.wake_at = math.inf
        self._crowd = crowd
        self._link = link.Link(lambda news: crowd.inbox.put((number, news)), hosts, crowd.connect)
        self._ranks = range(0)
        self._failed = False

    def fail(self) -> None:
        self._failed = True
        self.take(s.Tell(p.Trouble(self.presence.view.attempt, explained=True)))

    def take(self, *events: s.Event) -> None:
        news = deque(events)
        while news:
            self.presence, actions = presence.decide(
                self.presence, news.popleft(), time.monotonic()
            )
            for action in actions:
                match action:
                    case s.Obey():
                        news += self._answer(action.decision)
                    case s.Show(decision=p.Dropped()) | s.Exit():
                        raise SystemExit(f"a simulated node is out of the job: {action}")
                    case s.Say():
                        print(f"a simulated node says: {action.text}")
                    case s.Show() | s.Spare() | s.Evict():
                        pass
                    case _:
                        self._link.take(action)

    def _answer(self, decision: p.Decision) -> list[s.Event]:
        match decision:
            case p.StartAttempt(attempt=attempt, seats=seats):
                index = membership.index_of(seats, self.presence.name)
                assert index is not None
                self._ranks, self._failed = seats[index].ranks, False
                if attempt == 0:
                    self._crowd.arrive()
                offer = [s.Offer(decision.store_port + 1)] if index == 0 else []
                return [*offer, s.Tell(p.Training(attempt, "warm"))]
            case p.Testify():
                return [s.Tell(p.Account(decision.attempt, self._evidence()))]
            case p.EndAttempt():
                return [s.Tell(p.Cleared(decision.attempt, self._evidence()))]
            case p.Settle():
                return [s.Tell(p.Settled(decision.attempt, decision.save))]
            case p.Recovered():
                self._crowd.arrive()
        return []

    def _evidence(self) -> tuple[RankEvidence, ...]:
        # Another status each time: a failure that repeats is backed off.
        death = Death(1 + self.presence.view.attempt % 100) if self._failed else None
        host, first = self.presence.member.host, self._ranks.start
        return tuple(
            RankEvidence(rank, host, rank, death=death if rank == first else None)
            for rank in self._ranks
        )


class Crowd:
    """One process's nodes. It sends the time whenever all have started, or recovered."""

    def __init__(self, spec: JobSpec, numbers: range, parent: Connection) -> None:
        self.inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._parent = parent
        self._engines: list[Counted] = []
        self._arrivals = 0
        self._timers: list[tuple[float, int]] = []
        self._nodes = {number: Node(spec, number, self) for number in numbers}

    def connect(self, cluster: ClusterSpec) -> Any:
        self._engines.append(engine := Counted(cluster))
        return engine

    def arrive(self) -> None:
        self._arrivals += 1
        if self._arrivals % len(self._nodes) == 0:
            self._parent.send(time.monotonic())

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        for number in self._nodes:
            self.inbox.put((number, s.Offer(30_000)))
            self.inbox.put((number, s.Available()))
        while True:
            number, news = self._next()
            node = self._nodes[number]
            match news:
                case "end":
                    return
                case "count":
                    counts = (Counter(dict(engine.counts)) for engine in self._engines)
                    self._parent.send(sum(counts, Counter()))
                case "fail":
                    node.fail()
                case _:
                    node.take(news)
            if (wake_at := presence.deadline(node.presence)) < node.wake_at:
                node.wake_at = wake_at
                heapq.heappush(self._timers, (wake_at, number))

    def _next(self) -> tuple[int, Any]:
        while True:
            wait_s = self._timers[0][0] - time.monotonic() if self._timers else None
            if wait_s is None or wait_s > 0:
                try:
                    return self.inbox.get(timeout=wait_s)
                except queue.Empty:
                    continue
            at, number = heapq.heappop(self._timers)
            if at == self._nodes[number].wake_at:
                self._nodes[number].wake_at = math.inf
                return number, s.Tick()

    def _listen(self) -> None:
        last = max(self._nodes)
        try:
            while True:
                self.inbox.put((last, self._parent.recv()))
        except (EOFError, OSError):
            self.inbox.put((last, "end"))


def simulate(spec: JobSpec, numbers: range, parent: Connection) -> None:
    """Node 0 hosts the TCPStore, if that is the engine."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    stores = []
    if 0 in numbers and spec.cluster.engine == "tcpstore":
        listener = socket.create_server(spec.cluster.endpoints[0], backlog=socket.SOMAXCONN)
        stores.append(server.host(listener.detach()))
    Crowd(spec, numbers, parent).run()
