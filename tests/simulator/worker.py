import math
import signal

from regroup.core import events as e
from regroup.core.diagnosis.evidence import Death, Diagnostics, Raised
from regroup.core.member.fence import Countdown
from regroup.core.wire import messages as m
from simulator.script import Script


class Worker:
    """A keeper, its worker's process, and the script that runs in that."""

    def __init__(self, machine, number):
        self.machine, self.number, self.clock = machine, number, machine.clock
        self.keeper, self.process = machine.spawn(), machine.spawn()
        self.keeper.freeze()  # Until it is forked.
        self.script = self.place = self.said = None
        self.countdown = Countdown()
        self.fence_at = math.inf  # The last that the launcher has sent its keeper.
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
                script.granted(order)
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

    def raises(self, summary, nature="own", repeats=False):
        restartable, now = self.machine.cluster.restartable, self.clock.now
        raised = Raised(summary, summary, nature, now, repeats=repeats)
        self.script.alive = False
        self.said = Diagnostics(raised=raised, ended_at=now, status=1, restartable=restartable)
        self.tell(m.Reported(self.said))
        if not restartable:
            self.process.after(self.clock.delay(), self.die, 1)
