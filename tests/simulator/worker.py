import math
import signal
from typing import NamedTuple

from regroup.core import events as e
from regroup.core.diagnosis.evidence import Death, Diagnostics, Raised
from regroup.core.member.fence import Countdown
from regroup.core.snapshot.placement import BufferId
from regroup.core.wire import messages as m
from regroup.core.wire import snapshots as w
from simulator.clock import Process

STATE = "0/0"


class Share(NamedTuple):
    """What a buffer holds."""

    name: w.SnapshotName
    rank: int
    full: bool = True


class Worker:
    """A keeper, its worker's process, and the script that runs in that."""

    def __init__(self, machine, number):
        self.machine, self.number, self.clock = machine, number, machine.clock
        self.keeper, self.process = machine.spawn(), machine.spawn()
        self.keeper.freeze()  # Until it is forked.
        self.script = self.place = self.said = None
        self.countdown = Countdown()
        self.parked = self.doomed = self.told_death = self.forked = False

    @property
    def running(self):
        return self.process.alive and self.script is not None

    def tell(self, message):
        self.machine.send(self, self.machine.from_worker, self, message)

    def fork(self):
        self.forked = True
        self.tell(m.Forked(100 + self.number))
        self.keeper.thaw()

    def to_keeper(self, order):
        match order:
            case m.Ping():
                self.tell(m.Pong())
            case m.Fence():
                first = self.countdown.until == math.inf
                self.countdown = self.countdown.renewed(order.until, self.clock.now)
                if first:
                    self.count_down()
            case m.Kill():
                self.die(-signal.SIGKILL)
            case m.Signal() if order.signum != signal.SIGCONT:
                self.process.send("signals", self.die, -order.signum)

    def count_down(self):
        self.countdown = self.countdown.at(self.clock.now, paused=False)
        if self.clock.now >= self.countdown.until:
            self.die(-signal.SIGKILL, fenced=True)
        elif self.process.alive:
            self.clock.at(self.countdown.wake_at(paused=False), self.keeper, self.count_down)

    def die(self, status, fenced=False):
        if not self.process.alive:
            return
        self.process.alive = False
        if self.script:
            self.script.alive = False
            self.script.run.broken()
            self.tell(e.Detached(100 + self.number))
        self.keeper.after(
            self.clock.delay(), self.sweep, Death(status, self.clock.now, fenced=fenced)
        )

    def sweep(self, death):
        self.tell(m.Died(death))
        self.keeper.after(self.clock.delay(), self.tell, m.Swept())

    def start(self, place, local_rank):
        if self.script is None:
            self.tell(m.Attached(self.number, 100 + self.number, own=True, warm=True))
            if self.machine.cluster.restartable:
                self.tell(m.Entered(0, abort_timeout_s=2.0))
        self.parked, self.said = False, None
        self.script = Script(self, place, local_rank)

    def to_probe(self, order):
        script, restartable = self.script, self.machine.cluster.restartable
        match order:
            case m.Ask():
                self.tell(
                    m.Reported(self.said or Diagnostics(waiting=True, restartable=restartable))
                )
            case m.Granted() if script.alive:
                script.granted(order.grant, order.refusal)
            case m.Abort():
                script.alive = False
                script.run.broken()
                stuck = self.clock.chance.random() < 0.05
                if order.in_place and not stuck:
                    self.parked = True
                    self.tell(m.Parked())
                elif not stuck:
                    self.process.after(self.clock.delay(), self.die, 1)
            case m.Dismiss() if not script.alive:
                self.die(1)

    def raises(self, summary, nature="own"):
        restartable, now = self.machine.cluster.restartable, self.clock.now
        raised = Raised(summary, "", nature, now)
        self.script.alive = False
        self.said = Diagnostics(raised=raised, ended_at=now, status=1, restartable=restartable)
        self.tell(m.Reported(self.said))
        if not restartable:
            self.process.after(self.clock.delay(), self.die, 1)


class Script(Process):
    """One attempt of one rank: it restores, and then takes a snapshot after every step."""

    def __init__(self, worker, place, local_rank):
        super().__init__(worker.clock)
        self.worker, self.machine, self.cluster = worker, worker.machine, worker.machine.cluster
        self.attempt, self.rank, self.local_rank = (
            place.attempt,
            place.first + local_rank,
            local_rank,
        )
        self.run = self.cluster.runs[place.attempt]
        self.step = self.then = self.shares = None
        self.machine.processes.append(self)
        worker.tell(m.Joining())
        self.run.collective(self, "init", self.joined)

    def say(self, message, then):
        self.then = then
        self.worker.tell(m.AboutState(STATE, message))

    def granted(self, grant, refusal):
        if refusal:
            self.worker.raises(f"StateError: {refusal}")
        else:
            self.cluster.invariants.granted(self, grant)
            self.then(grant)

    def joined(self):
        self.worker.tell(m.Joined())
        self.say(w.Open(1, self.cluster.directory, timed_saves=False), self.opened)

    def opened(self, grant):
        self.after(self.clock.delay(), self.restore, grant)

    def restore(self, grant):
        whole, buffers = grant.whole, self.machine.buffers
        read = [(rank, buffers.get(buffer), full) for rank, buffer, full in self.shares]
        self.cluster.invariants.restored(self, whole, read)
        self.step = whole.name.step if whole else self.run.from_disk()
        if whole is None or whole.foreign:
            self.snapshot(grant, saved=whole is None)
        else:
            self.go_on(grant)

    def go_on(self, grant):
        if self.step < self.cluster.steps:
            step_s = self.cluster.step_s * (0.5 + self.clock.chance.random())
            self.after(step_s, self.run.collective, self, self.step, self.stepped, grant)
            return
        self.worker.tell(m.AboutState(STATE, w.Close()))
        self.worker.tell(m.Left())
        self.after(self.clock.delay(), self.worker.die, 0)

    def stepped(self, grant):
        self.step += 1
        self.cluster.invariants.trained(self)
        self.snapshot(grant)

    def snapshot(self, grant, saved=False):
        if grant.buffer is None:
            self.go_on(grant)
            return
        buffer = BufferId(STATE, "own", self.local_rank, grant.buffer)
        self.machine.fill(buffer, "half written", self.attempt)
        self.after(self.clock.delay(), self.vote, buffer, saved)

    def vote(self, buffer, saved):
        name, last = w.SnapshotName(STATE, self.attempt, self.step), self.step == self.cluster.steps
        self.machine.buffers[buffer] = Share(name, self.rank)
        self.cluster.invariants.voted(self, name)
        save = self.step % self.cluster.save_every == 0
        vote = w.Vote(name, save=save, last=last, saved=saved, bound=self.cluster.sharded)
        self.say(vote, self.go_on)


class Run:
    """The ranks of one attempt, as far as they meet outside regroup."""

    def __init__(self, cluster, start, nodes):
        self.cluster, self.start, self.nodes = cluster, start, nodes
        self.size = nodes[-1].ranks.stop
        self.waiting, self.is_broken, self.disk_step = {}, False, None

    def collective(self, script, key, then, *arguments):
        arrived = self.waiting.setdefault(key, [])
        arrived.append((script, then, arguments))
        if len(arrived) == self.size and not self.is_broken:
            for one, work, its in self.waiting.pop(key):
                one.send("collective", work, *its)
        elif self.is_broken:
            self.fail_waiters()

    def broken(self):
        self.is_broken = True
        self.fail_waiters()

    def fail_waiters(self):
        """Gloo raises when a peer has gone. NCCL waits for ever."""
        while self.cluster.gloo and self.waiting:
            for script, _, _ in self.waiting.popitem()[1]:
                script.send("collective", script.worker.raises, "Connection reset", "lost-contact")

    def from_disk(self):
        """The launcher has no part in this, so here all ranks read the disk at one moment."""
        if self.disk_step is None:
            self.disk_step = max((name.step for name in self.cluster.checkpoints), default=0)
        return self.disk_step
