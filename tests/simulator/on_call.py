"""Health checks, the person on call, and the invariants of both."""

from collections import Counter

from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.intervention import Reply, Request
from regroup.core.snapshot.state import current_directories
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p


class OnCall:
    def __init__(self, cluster):
        self.cluster = cluster
        self.broken, self.found, self.passed = set(), set(), set()  # Hosts.
        self.unfit, self.drained = set(), set()  # Launchers' names, as the log has them.
        self.requests, self.replies = {}, {}  # By id.
        self.hooks = Counter()
        self.stopped_at = None  # The attempt and step of the last pause that ended one.
        self.set_aside, self.rolled_back = [], {}

    def ask(self, machine, kind, wait_s=5.0, back=False):
        id_ = f"r{len(self.requests)}"
        request = Request(id_, kind, wait_s)
        if back:
            directories = current_directories(machine.launcher.snapshots)
            steps = [at for where, at in self.cluster.checkpoints if where in directories.values()]
            if len(directories) != 1 or not steps:
                return None
            request = Request(id_, kind, None, min(steps), *next(iter(directories.items())))
        self.requests[id_], self.replies[id_] = (machine, request), []
        machine.after(0, machine.handle, e.Requested(request))
        return self.replies[id_]

    def carry_out(self, machine, action):
        match action:
            case a.CheckHealth():
                machine.after(self.cluster.check_s, self.checked, machine)
            case a.RunHook(incident=incident):
                self.hooks[incident.attempt, incident.summary] += 1
            case Reply():
                earlier = self.replies[action.id]
                assert all(one.status is None for one in earlier), "a request is answered twice"
                earlier.append(action)
            case a.SetAside():
                self.cluster.disk.send(machine, self.move, machine, action)

    def checked(self, machine):
        broken = machine.host in self.broken
        (self.found if broken else self.passed).add(machine.host)
        machine.handle(e.HealthChecked("a card has fallen off the bus" * broken))

    def later(self, request):
        return [
            (where, step)
            for where, step in self.cluster.checkpoints
            if where == request.directory and step > request.from_step
        ]

    def move(self, machine, action):
        cluster, request = self.cluster, action.request
        if machine.alive:
            cluster.mark(request.directory, action.generation)
            later = self.later(request)
            cluster.checkpoints[:] = [one for one in cluster.checkpoints if one not in later]
            self.set_aside += later
            done = i.SetAside(action.attempt, request.id, tuple(map(str, later)))
            machine.send("disk", machine.handle, done)

    def published(self, decision):
        attempt = len(self.cluster.runs) - 1
        match decision:
            case p.Unfit(node=name):
                assert name not in self.unfit, "one failed check is two incidents"
                self.unfit.add(name)
            case i.Intervened(intervention=done, id=id_):
                if done.kind == "drain":
                    self.drained.add(self.requests[id_][0].host)
                if done.step is not None and done.from_step is None:
                    self.stopped_at = attempt, done.step
            case i.Declined(id=id_, late=True):
                self.drained.discard(self.requests[id_][0].host)
            case i.RolledBack(outcome=i.SetAside(id=id_, error="")):
                request = self.rolled_back[attempt + 1] = self.requests[id_][1]
                assert not self.later(request), "a rollback leaves a later checkpoint"
            case p.Dropped(is_lost=False, signum=None, member=member):
                assert member.host in self.found | self.drained, "a node is sent away for nothing"

    def started(self, nodes):
        for node in nodes:
            assert node.member.host in self.passed, "a node takes ranks before it is checked"
            assert node.name not in self.unfit, "a node that has failed its check takes ranks"
            assert node.member.host not in self.drained or "+" in node.name, (
                "a node that was drained takes ranks"
            )

    def began(self, script):
        cluster = self.cluster
        if (back := self.rolled_back.get(script.attempt)) and back.state == script.state:
            assert script.step <= back.from_step, "a rollback resumes from a later step"
        undisturbed = not (cluster.troubled or cluster.damages or self.found)
        if self.stopped_at and undisturbed and cluster.folds == 1:
            attempt, step = self.stopped_at
            next_one = script.attempt == attempt + 1 and not back
            kept = script.step >= step or step in script.run.unreadable
            assert kept or not next_one, "a restart on purpose loses a step"

    def at_the_end(self, report):
        cluster = self.cluster
        for id_, (machine, _) in self.requests.items():
            answered = self.replies[id_] and self.replies[id_][-1].status is not None
            assert answered or machine.host in cluster.troubled, "a request gets no answer"
        for machine in cluster.machines:
            told = any(name.split("+")[0] == machine.name.split("+")[0] for name in self.unfit)
            assert machine.status != 0 or not told, "a node that failed its check exits with 0"
        if report and not cluster.troubled:
            incidents = Counter((one.attempt, one.summary) for one in report.incidents)
            assert self.hooks == incidents, "the hook does not run once for each incident"
