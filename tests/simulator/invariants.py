"""Each is checked from what the models have seen happen, not from what a launcher believes."""

import math

from msgspec.structs import replace

from regroup.core.actions import Say, Show
from regroup.core.job import abridging
from regroup.core.job.state import Job, Over, apply
from regroup.core.wire import protocol as p
from regroup.core.wire.polls import Farewell
from simulator import accounts
from simulator.script import Run
from simulator.snapshot_invariants import SnapshotInvariants


class Invariants(SnapshotInvariants):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.term = self.restarts = 0
        self.job, self.over = Job(), False
        self.first_steps, self.resumes = {}, []
        self.back_at_bad_batch = set()  # Attempts that begin before it, with the job past it.
        self.early_drops, self.wrong_drops = {}, 0
        self.drops, self.steps_without_lease = {}, 0
        self.left = set()

    def published(self, decisions):
        for short in decisions:
            decision = abridging.in_full(short, self.job)
            self.job = apply(self.cluster.spec, self.job, decision, 0.0)
            assert not self.over, "the log goes on after its end"
            self.cluster.on_call.published(decision)
            match decision:
                case p.Lead():
                    self.term += 1
                    assert decision.term == self.term, "a term has two leaders"
                case p.StartAttempt():
                    self.started(decision)
                case p.EndAttempt(verdict=p.Verdict(then="restart") as verdict):
                    self.restarts += verdict.incident.kind != "unhealthy"
                    assert verdict.restarts == self.restarts, "more than faults spend the budget"
                    assert self.restarts <= self.cluster.spec.max_restarts, (
                        "the budget is overspent"
                    )
                case p.Dropped(early=True, member=member):
                    self.dropped_early(member)
                case p.Admitted(members=members):
                    launchers = {member.launcher for member in members}
                    self.wrong_drops += any(n.split("+")[0] in launchers for n in self.early_drops)
                case p.Dropped(is_lost=True, member=member):
                    self.drops[member.name] = self.cluster.clock.now
                    broken = self.cluster.by_host[member.host].launcher.node.template.tries < 0
                    leased = self.cluster.backend.leases[member.name] > self.cluster.clock.now
                    lapsed = member.host in self.cluster.troubled
                    assert broken or lapsed or not leased, "a healthy node is dropped"
                case p.Finish():
                    self.over = True

    def dropped_early(self, member):
        cluster = self.cluster
        gone = not cluster.by_host[member.host].alive
        assert gone or cluster.firewalls, "a node is dropped early for its silence"
        assert not self.wrong_drops, "a firewall has nodes dropped again and again"
        self.early_drops[member.name] = cluster.clock.now

    def told_member(self, machine, message):
        if isinstance(message, Farewell):
            self.left.add(machine)

    def started(self, start):
        runs = self.cluster.runs
        assert start.attempt == len(runs), "an attempt's number is not the next"
        nodes = start.assignments
        self.cluster.on_call.started(nodes)
        self.resumes_rightly(start, nodes)
        self.counts_rightly(start)
        runs.append(Run(self.cluster, start, nodes))

    def counts_rightly(self, start):
        """Of TORCHELASTIC_RESTART_COUNT."""
        count, runs = start.attempt - start.repeats.starts, self.cluster.runs
        faults = sum(bool(over.verdict) for over in self.cluster.backend.decisions(p.AttemptOver))
        assert count >= faults, "the script is not told of a restart"
        if not self.job.requests and all(run.nodes == start.assignments for run in runs):
            assert count <= faults + start.repeats.trained, "a repeated start counts as a restart"

    def starting(self, machine, worker, place, action):
        others = [w for w in machine.workers.values() if w.running and not w.parked]
        assert all(w.place is place for w in others), "two attempts overlap on a node"
        if "launcher" not in machine.were_frozen and not machine.pauses:
            left_s = worker.fence_at - self.cluster.clock.now
            enough_s = self.cluster.spec.cluster.node_timeout_s / 2
            assert left_s >= enough_s, "a rank starts with little of its node's lease left"
        if action.in_place:
            was, now = worker.place, place
            assert worker.parked, "a rank is resumed that has not parked"
            assert (was.first, was.world_size) == (now.first, now.world_size), (
                "a parked rank is resumed as another"
            )

    def followed(self, machine):
        job = machine.launcher.membership.job
        for worker in machine.workers.values():
            if worker.running and not (worker.doomed or worker.parked):
                old = worker.place.attempt < job.attempt.number
                assert not old, "a node keeps ranks that the job has gone on without"

    def trained(self, script):
        accounts.stepped(script)
        cluster, machine = self.cluster, script.machine
        if cluster.spec.cluster.alone or machine.were_frozen == {"launcher", "keeper"}:
            return
        [node] = [node for node in script.run.nodes if node.member.host == machine.host]
        paused_s = sum(end - begin for begin, end in machine.pauses if end > machine.renewed_at)
        lease_end = cluster.backend.leases[node.name] + paused_s
        if cluster.clock.now >= lease_end and node.name not in self.early_drops:
            self.steps_without_lease += 1
            dropped_at = self.drops.get(node.name, math.inf)
            since = dropped_at - cluster.spec.cluster.node_timeout_s
            paused_s = sum(end - begin for begin, end in machine.pauses if end > since)
            assert cluster.clock.now < dropped_at + paused_s, "a rank trains past its node's drop"
        if dropped_at := self.early_drops.get(node.name):
            dead_by = dropped_at + cluster.spec.cluster.node_timeout_s
            paused_s = sum(end - begin for begin, end in machine.pauses)
            assert cluster.clock.now < dead_by + paused_s, "a dropped node goes on training"

    def began(self, script):
        accounts.began(script)
        step = self.first_steps.setdefault((script.attempt, script.fold), script.step)
        assert step == script.step, "ranks resume from different steps"
        self.cluster.on_call.began(script)
        bad = self.cluster.bad_batch
        if self.past_bad_batch and script.fold == bad[0] and step <= bad[1]:
            self.back_at_bad_batch.add(script.attempt)
            self.past_bad_batch = False
        if script.rank == 0 and step:
            self.resumes.append((script.attempt, step, script.machine.host))

    def refused(self):
        cluster = self.cluster
        twins = cluster.folds > 1 and not (cluster.named or cluster.directory)
        assert twins, "a loop that can be told from the others is refused"

    def ended(self, script):
        written = [*self.cluster.checkpoints, *self.cluster.on_call.set_aside]
        saved = (script.directory, script.step) in written
        assert saved or not script.directory, "a loop ends without its last checkpoint"

    def at_the_end(self):
        cluster, backend = self.cluster, self.cluster.backend
        left = [machine.host for machine in cluster.machines if machine.alive]
        assert not left, f"the faults have stopped, and {left} neither go on nor end"
        finish = next(iter(backend.decisions(p.Finish)), None)
        readers = [m for m in cluster.machines if isinstance(m.launcher.membership.job.phase, Over)]
        reports = {replace(m.launcher.report, ignored_records=0) for m in readers}
        assert len(reports) <= 1, "the reports differ"
        if finish is None:
            silent = [m.host for m in cluster.machines if not self.gives_a_reason(m)]
            assert not silent, f"the job has no end, and {silent} leave with no word"
        elif finish.outcome == "stopped":
            assert cluster.stopped, "the job stops unasked"
        elif finish.outcome == "failed":
            verdicts = [over.verdict for over in backend.decisions(p.AttemptOver) if over.verdict]
            spent = verdicts and verdicts[-1].then == "budget-spent"
            too_few = (cluster.troubled or cluster.on_call.found) and backend.decisions(p.GiveUp)
            repeats = verdicts and verdicts[-1].then == "would-repeat"
            broken = cluster.said("imports torch died")
            broken = broken or (verdicts and verdicts[-1].then == "unfit")
            assert spent or too_few or repeats or broken, "it fails for nothing"
            assert not spent or self.restarts == cluster.spec.max_restarts, "the budget is not used"
        else:
            assert len(cluster.done) == cluster.folds, "the job succeeds with work left to do"
            assert not cluster.bad_batch or cluster.on_nan == "skip", "it trains on through NaN"
        cluster.on_call.at_the_end(next(iter(reports), None))
        for report in reports:
            self.is_true(report)

    def is_true(self, report):
        accounts.check(self.cluster, report)
        cluster = self.cluster
        for last in report.last_checkpoints:
            saved = (last.directory.encode(), last.step) in cluster.checkpoints
            assert saved or last.error, "the report names a checkpoint that is not on disk"
            undisturbed = not (cluster.full_until or cluster.hurt_writes or cluster.sharded)
            lone = (
                len(cluster.troubled) == 1
                and len(cluster.runs[-1].nodes) > 1
                and not cluster.stopped
            )
            assert saved or not (undisturbed and lone), "what the nodes still hold is not written"
        said = [(resume.attempt, resume.step) for resume in report.resumes if resume.step]
        assert len(said) <= len(self.resumes), "a resume is told twice"
        for attempt, step, host in self.resumes:
            assert (attempt, step) in said or host in cluster.troubled, "a resume is not told"
        divergences = [one.divergence for one in report.incidents if one.divergence]
        if cluster.bad_batch and not cluster.troubled:
            bad = [one for one in divergences if one.step == cluster.bad_batch[1] + 1]
            # A rollback to before the batch meets it anew, as does a loop that has lost its steps.
            backs = cluster.on_call.rolled_back.items()
            anew = {attempt for attempt, back in backs if back.from_step <= cluster.bad_batch[1]}
            meetings = 1 + len(anew | self.back_at_bad_batch)
            assert len(bad) <= 2 * meetings + cluster.spoils, (
                "a divergence that repeats is tried again"
            )

    def gives_a_reason(self, machine):
        if machine.status == 0 and machine.host not in self.cluster.on_call.drained:
            return any(over.succeeded for over in self.cluster.backend.decisions(p.AttemptOver))
        if machine.status != 1:
            return True
        last = [actions for _, host, _, actions, *_ in self.cluster.history if host == machine.host]
        return any(
            type(action) in (Say, Show)
            for actions in [*filter(None, last)][-6:]
            for action in actions
        )
