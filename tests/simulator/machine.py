import math
import signal
from collections import Counter

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core import config
from regroup.core import events as e
from regroup.core.diagnosis.evidence import Death
from regroup.core.job.assigning import Member
from regroup.core.launcher import Launcher, new_parts
from regroup.core.wire import messages as m
from regroup.core.wire import rendezvous as r
from regroup.core.wire import snapshots as w
from simulator.backend import Client
from simulator.buffers import Buffers
from simulator.clock import Process
from simulator.network import Connection, Watch, link
from simulator.worker import Worker
from simulator.writer import Writer


class Machine(Process):
    """As a process it is the agent, which does for a real Launcher what `regroup.agent` does."""

    def __init__(self, cluster, number):
        super().__init__(cluster.clock)
        self.cluster, self.host, spec = cluster, f"host{number}", cluster.spec
        member = Member(
            f"n{number}", self.host, number, spec.nproc, self.host, terms=spec.terms, has_hook=True
        )
        self.launcher = Launcher(new_parts(spec, member, self.clock.now))
        self.processes, self.workers, self.buffers = [], {}, Buffers(self)
        self.client = self.status = None
        self.writers = {}
        self.connections, self.watches, self.attempt = {}, {}, -1
        self.rejects = Counter()  # By machine. None stands for all.
        self.powerless = False
        self.cut = self.partitioned = self.entries = 0
        self.behind_s = self.frozen_at = self.renewed_at = 0.0
        self.pauses = []  # From when to when nothing on it could kill a rank.
        self.were_frozen = set()
        self.wake_at = math.inf
        self.start_template()
        self.after(0, self.handle, e.StoreBound(1))

    @property
    def name(self):
        return self.launcher.membership.name

    def spawn(self):
        self.processes.append(Process(self.clock))
        return self.processes[-1]

    def end(self, status):
        self.status, self.alive = status, False
        for worker in self.workers.values():
            worker.die(-signal.SIGKILL)
        for process in self.processes:
            process.alive = False
        self.cluster.ended(self)

    def freeze(self):
        self.frozen_at = self.frozen_at if self.frozen else self.clock.now
        super().freeze()

    def thaw(self):
        slept_s = self.clock.now - self.frozen_at
        if self.frozen == 1 and slept_s > config.AGENT_WAKE_S:
            self.behind_s += slept_s
            self.backlog.insert(0, (self.handle, [e.Suspended()]))
        super().thaw()

    def handle(self, event):
        launcher, now = self.launcher, self.clock.now - self.behind_s
        before = launcher.parts if self.cluster.tracing else None
        actions = launcher.handle(event, now)
        self.cluster.history.append((self.clock.now, self.host, event, actions, before, now))
        for action in actions:
            self.carry_out(action)
        if type(event) is r.Entry:
            self.cluster.invariants.followed(self)
        if type(event) is e.Tick and self.alive:
            assert launcher.deadline > now, "a deadline does not move on"
        self.set_timer()

    def set_timer(self):
        wake_at = max(self.launcher.deadline + self.behind_s + 1e-9, self.clock.now)
        if wake_at < self.wake_at:
            self.wake_at = wake_at
            self.clock.at(wake_at, self, self.wake, wake_at)

    def wake(self, wake_at):
        if wake_at == self.wake_at:
            self.wake_at = math.inf
            due = self.launcher.deadline <= self.clock.now - self.behind_s
            self.handle(e.Tick()) if due else self.set_timer()

    def from_client(self, client, message):
        if client is self.client:
            renewed = type(message) is r.Renewed
            self.handle(replace(message, at=message.at - self.behind_s) if renewed else message)

    def from_worker(self, worker, message):
        if worker.number in self.workers:
            worker.told_death |= isinstance(message, m.Died)
            if isinstance(message, m.Swept):
                del self.workers[worker.number]
            self.handle(e.FromWorker(worker.number, message))

    def carry_out(self, action):
        worker = self.workers.get(getattr(action, "worker", None))
        match action:
            case _ if isinstance(action, r.ToClient):
                self.echo(action) if self.cluster.spec.cluster.alone else self.to_client(action)
            case a.TellKeeper(message=order) if worker:
                if isinstance(order, m.Fence):
                    order = m.Fence(order.until + self.behind_s)
                    worker.fence_at = order.until
                worker.doomed |= isinstance(order, m.Kill)
                worker.keeper.send(self, worker.to_keeper, order)
            case a.TellProbes() if worker and worker.script:
                worker.process.send(self, worker.to_probe, action.message)
            case a.SendToPeer():
                self.to_peer(action)
            case a.SendToMember(node=node, address=(host, _), message=message):
                self.cluster.invariants.told_member(self, message)
                peer = self.cluster.by_host[host]
                if link(self, peer) == "arrives" and peer.name == node:
                    slow_s = self.cluster.latency_s * self.clock.chance.random() ** 8
                    peer.send((self, "polls"), peer.handle, message, delay=slow_s)
            case _ if isinstance(action, a.ForBuffers):
                self.buffers.carry_out(action)
            case a.ResetPeers():
                self.connections, self.attempt = {}, action.attempt
            case a.Watch(node=node, address=(host, _)):
                self.watches[node] = Watch(self, node, self.cluster.by_host[host])
            case a.Unwatch():
                self.watches.pop(action.node, None)
            case a.LockDirectory():
                self.cluster.disk.send(self, self.lock, action)
            case a.TellWriter():
                state = action.write.whole.name.state
                writer = self.writers[state] = self.writers.get(state) or Writer(self, state)
                writer.send(self, writer.take, action)
            case a.KillWriter() if action.state in self.writers:
                self.writers.pop(action.state).alive = False
            case a.Fork():
                worker = self.workers[action.worker] = Worker(self, action.worker)
                self.fork(worker.fork, lambda: self.lose_keeper(worker, "killed"))
            case a.StartWorker() if worker:
                place = self.launcher.node.place
                self.cluster.invariants.starting(self, worker, place, action)
                worker.place = place
                start = self, worker.start, place, action.local_rank
                if action.in_place:
                    worker.process.send(*start)
                else:
                    worker.keeper.send(self, worker.process.send, *start)
            case a.KillKeeper() if worker:
                self.lose_keeper(worker, "stuck")
            case a.ReadExaminations():
                self.after(0, self.handle, e.Examinations({}))
            case a.Template(do="ping"):
                self.template.send(self, self.send, self.template, self.handle, m.Pong())
            case a.Template(do="reload"):
                self.template.send(
                    self, self.send, self.template, self.handle, m.Loaded(), delay=0.2
                )
            case a.Template(do="kill"):
                self.kill_template()
            case a.Template(do="start") if not self.template.alive:
                self.start_template()
            case a.CheckHealth() | a.RunHook() | a.Reply() | a.SetAside():
                self.cluster.on_call.carry_out(self, action)
            case a.Exit():
                self.end(action.status)

    def lock(self, order):
        if self.alive:
            self.cluster.mark(order.directory, order.generation)
            self.send("disk", self.handle, e.DirectoryLocked(order.directory, "", order.generation))

    def lose_keeper(self, worker, why):
        worker.keeper.alive = False
        worker.die(-signal.SIGKILL)
        if not worker.told_death:
            worker.tell(m.Died(Death(-signal.SIGKILL, self.clock.now, keeper=why)))
        worker.tell(m.Swept())

    def start_template(self):
        self.template, self.forks = self.spawn(), []
        self.template.send(self, self.send, self.template, self.handle, m.Loaded(), delay=0.2)

    def kill_template(self):
        """Its writer goes with it, and so do the forks that it had yet to make."""
        if self.template.alive:
            self.template.alive = False
            for _, failed in self.forks:
                failed()
            self.cluster.hurt_writes |= any(writer.alive for writer in self.writers.values())
            self.kill_writer()
            self.send(self.template, self.handle, e.TemplateDied())

    def fork(self, then, failed):
        if not self.template.alive:
            self.start_template()
        self.forks.append((then, failed))
        self.template.send(self, lambda: self.forks.pop(0)[0]())

    def kill_writer(self):
        for writer in self.writers.values():
            writer.alive = False
            writer.tell(w.WriterLost())

    def kill_client(self):
        if (client := self.client) and client.alive:
            client.alive = False
            self.after(0.31, self.from_client, client, e.ClientDied())

    def to_client(self, order):
        assert self not in self.cluster.invariants.left, "it uses the back end after its farewell"
        if isinstance(order, r.Join):
            if self.client:
                self.client.alive = False
            self.client = client = Client(self)
            self.processes.append(client)
            client.frozen = 1 + bool(self.cut)
            self.fork(client.thaw, lambda: client is self.client and self.kill_client())
        self.client.take(order)

    def echo(self, order):
        match order:
            case r.Join():
                self.after(0, self.handle, r.Connected("nonce", True, self.host))
            case r.Post():
                self.after(0, self.handle, r.Heard(order.term, order.node, order.fact))
            case r.Publish():
                self.cluster.backend.append(order.decisions)
                self.after(0, self.handle, self.cluster.backend.log[-1])

    def to_peer(self, send):
        message, peer = self.buffers.attached(send), self.cluster.by_host[send.address[0]]
        connection = self.connections.setdefault(peer, Connection(self, peer))
        peer.send(connection, connection.deliver, message)
        if link(self, peer) != "arrives":
            connection.drop()
