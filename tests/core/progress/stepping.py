"""A scripted job whose ranks tell of their steps and collectives."""

from msgspec.structs import asdict
from simulator.scripted import Scripted

from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.diagnosis.evidence import Diagnostics
from regroup.core.diagnosis.stacks import Frame
from regroup.core.diagnosis.wait_snapshot import WaitSnapshot
from regroup.core.progress import node_progress
from regroup.core.wire import messages as m
from regroup.core.wire.progress import Progress, Stretch
from regroup.core.wire.rendezvous import Post

IN_LOADER = WaitSnapshot(stack=(Frame("train.py", 7, "main", "next(batches)"),))


class Job(Scripted):
    """Both ranks do the same. Their clock runs on while the launcher's is suspended."""

    ahead_s, loop, step, found = 1000.0, "a", None, (IN_LOADER, IN_LOADER)

    def __init__(self, **spec):
        self.facts = []
        super().__init__(**{"max_restarts": 9, **spec})
        self.train()

    def answer(self, action):
        if isinstance(action, Post):
            self.facts.append(action.fact)
        if isinstance(action, a.TellProbes) and isinstance(action.message, m.Ask):
            rank = [one.worker for one in self.node.ranks].index(action.worker)
            said = Diagnostics(step=self.step, wait_snapshot=self.found[rank])
            return [e.FromWorker(action.worker, m.Reported(said))]
        return super().answer(action)

    @property
    def clock(self):
        return self.now + self.ahead_s

    def begin(self, step=0, loop="a", state=None, place=""):
        self.loop, self.state, self.step, at = loop, state or loop, step, self.clock
        begun = Stretch(loop, self.state, step, step, place=place)
        self.all_tell(Progress(at, "looping", (begun,), at, at))

    def finish_loop(self):
        done = Stretch(self.loop, self.state, self.step, self.step, finished=True)
        self.all_tell(Progress(self.clock, "outside", (done,), None, self.clock))

    def steps(self, count, step_s=1.0, snapshot_s=0.0, suspended_s=0.0):
        for _ in range(count):
            if suspended_s:
                self.ahead_s += suspended_s
                self.feed(e.Suspended())
            self.wait(step_s + snapshot_s)
            done = Stretch(self.loop, self.state, self.step, self.step + 1, step_s + suspended_s)
            self.step += 1
            self.all_tell(Progress(self.clock, "looping", (done,), None, self.clock, snapshot_s))

    def collectives(self, *gaps_s, phase="outside"):
        for gap_s in gaps_s:
            self.wait(gap_s)
            self.all_tell(Progress(self.clock, phase, collective_at=self.clock))

    def enter(self, phase):
        self.all_tell(Progress(self.clock, phase))

    def crash(self):
        self.raises(0, f"E: {self.now}")
        self.end(1)
        self.train()

    def end(self, status=0):
        for rank in range(2):
            self.exit(rank, status)

    @property
    def time(self):
        return known(node_progress.up_to(self.report, self.launcher.progress, self.now))

    @property
    def losses(self):
        return [incident.lost_s for incident in self.report.incidents]

    def moments(self, kind):
        return [at for at, _ in self.seen(kind)]

    def told(self, kind):
        return [fact for fact in self.facts if isinstance(fact, kind)]


def known(report):
    return {key[:-2]: seconds for key, seconds in asdict(report.time).items() if seconds}
