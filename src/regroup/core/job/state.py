"""What every node knows of the job, and how each decision in the log changes that.

    Waiting --enough nodes, back-off over--> Running --Trouble--> Judging
     |  ^                                     |    |                 | every node's diagnostics
     |  +------------- all Cleared -----------+    | a hang, a stop, v
     v  +------------- all Cleared ------------    +-- a node ---> Ending
    Over                                               lost or come

Every node follows the log with `apply`, so any of them can go on as the leader. Whatever has to
survive a leader therefore belongs in a decision. Moments are on the clock of the node that reads.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from regroup.core.diagnosis.incident import Incident
from regroup.core.intervention import Request
from regroup.core.job.assigning import STRIKES, Assignment, Assignments, Member
from regroup.core.job.early_drops import EarlyDrops
from regroup.core.snapshot.placement import Kept
from regroup.core.spec import JobSpec, Repeats
from regroup.core.wire import interventions as i
from regroup.core.wire import protocol as p
from regroup.core.wire.record import Record, without
from regroup.core.wire.snapshots import Whole

_DRAINED = "it was drained"
_REQUESTS = 8  # A node that reconnects may ask again, before it has read the answer.


class Waiting(Record, frozen=True, tag="job.waiting"):
    since: float = 0.0
    delay_s: float = 0.0  # The back-off.
    down_since: float | None = None  # If the next attempt recovers from an incident.
    settle: p.Settle | None = None
    settle_since: float = 0.0


class Running(Record, frozen=True, tag="job.running"):
    down_since: float | None = None  # Until it trains again after an incident,
    on_purpose: bool = False  # or an intervention.


class Judging(Record, frozen=True, tag="job.judging"):
    down_since: float


class Ending(Record, frozen=True, tag="job.ending"):
    down_since: float
    verdict: p.Verdict | None = None


class Over(Record, frozen=True, tag="job.over"):
    pass


class Attempt(Record, frozen=True):
    number: int = -1
    assignments: Assignments = ()
    present: frozenset[str] = frozenset()  # Those of its nodes that are still on the roster.
    done: frozenset[str] = frozenset()  # Those that went once their ranks had ended.
    kept: Mapping[str, Kept] = {}  # The snapshots that it began with.
    started_at: float = 0.0
    replicated: Mapping[str, Whole] | None = None  # After its end, for nodes that leave.
    refusing: frozenset[str] = frozenset()  # Those of its nodes that were dropped early.
    generation: int = 0  # The first attempt of those in a row with these nodes and no rollback.
    saved: bool = False  # As in its AttemptOver.
    repeats: Repeats = Repeats()  # As in its StartAttempt.

    def all_in(self, answers: Collection[str]) -> bool:
        """Whether each of its nodes has answered or been dropped."""
        return len(answers) >= len(self.present) and all(name in answers for name in self.present)

    @property
    def lost(self) -> list[Assignment]:
        """The nodes that went before their ranks were done."""
        if len(self.present) == len(self.assignments):
            return []
        accounted = self.present | self.done
        return [node for node in self.assignments if node.name not in accounted]

    @property
    def silent(self) -> list[Assignment]:
        """Those of them whose leases ran out."""
        return [node for node in self.lost if node.name not in self.refusing]


class Intervening(Record, frozen=True):
    """A request that has been taken up, until the next attempt starts."""

    node: str
    request: Request
    since: float  # Of what it waits for: a step's end, and then the disk.
    chosen: bool = False  # The step's end has been.
    done: bool = False  # The attempt is ended for it.
    rolling_back: bool = False
    rolled_back: i.SetAside | None = None


class Job(Record, frozen=True):
    phase: Waiting | Running | Judging | Ending | Over = Waiting()
    attempt: Attempt = Attempt()  # The newest.
    lead: p.Lead = p.Lead("", 0, "")
    roster: Mapping[str, Member] = {}
    joined_at: float = 0.0  # When its newest member was admitted.
    gone: frozenset[str] = frozenset()
    leaving: Mapping[str, p.Dropped] = {}  # With how each will be dropped.
    unfit: frozenset[str] = frozenset()  # Those on the roster that have failed a check.
    slow: frozenset[str] = frozenset()  # Those that were swapped out for a straggler.
    intervening: Intervening | None = None
    requests: tuple[str, ...] = ()  # The ids of the last few that were answered.
    restarts: int = 0
    last: Incident | None = None  # The newest incident that a restart followed.
    culprits: tuple[str, ...] = ()
    stragglers: frozenset[int] = frozenset()  # Those that have been named.
    stop: int | None = None
    result: p.Finish | None = None  # Once it is certain.
    early: EarlyDrops = EarlyDrops()

    @property
    def usable(self) -> Mapping[str, Member]:
        """The members that may be given ranks."""
        if not (self.unfit or self.leaving):
            return self.roster
        out = self.unfit.union(self.leaving)
        return without(self.roster, *out)

    @property
    def usable_count(self) -> int:
        return len(self.roster) - len(self.leaving) - len(self.unfit.difference(self.leaving))

    def is_usable(self, name: str) -> bool:
        return name in self.roster and name not in self.unfit and name not in self.leaving

    def is_last(self, name: str) -> bool:
        """Before the first attempt, a leader that is not on the roster yet is still to come."""
        return self.roster.keys() == {name} and (self.attempt.number >= 0 or self.lead.node == name)

    @property
    def draining(self) -> str | None:
        """The node that is about to leave for no other reason than a request."""
        how = self.leaving.get(self.intervening.node) if self.intervening else None
        return how.member.name if how and how.why == _DRAINED else None

    @property
    def deputy(self) -> str | None:
        """The node that would be the first to take over from the leader."""
        return next((name for name in self.roster if name != self.lead.node), None)


def apply(spec: JobSpec, job: Job, decision: p.Decision, now: float) -> Job:
    match decision, job.phase:
        case p.Lead(), _:
            phase = Waiting(now) if job.attempt.number < 0 else job.phase
            return replace(job, lead=decision, phase=phase)
        case p.Admitted(members=members), _:
            roster = {**job.roster, **{member.name: member for member in members}}
            early = job.early.admitted(members, now)
            return replace(job, roster=roster, joined_at=now, early=early)
        case p.Refused(node=name), _:
            return replace(job, gone=job.gone | {name})
        case p.Dropped(member=member, done=done, early=True), _:
            early = job.early.dropped(member, spec.cluster.node_timeout_s, now)
            attempt = replace(job.attempt, refusing=job.attempt.refusing | {member.name})
            return _dropped(replace(job, early=early, attempt=attempt), member.name, done)
        case p.Dropped() as dropped, _:
            return _dropped(job, dropped.member.name, dropped.done)
        case p.StartAttempt() as start, Waiting(down_since=down_since):
            nodes = start.assignments
            names = frozenset(node.name for node in nodes)
            kept = {**start.kept, **{s: one for s, one in start.given_up.items() if one.back_to}}
            attempt = Attempt(start.attempt, nodes, names, kept=kept, started_at=now)
            attempt = replace(attempt, repeats=start.repeats)
            same = nodes == job.attempt.assignments
            attempt = replace(attempt, generation=job.attempt.generation if same else start.attempt)
            culprits = job.culprits if same else ()
            after_fault = job.last is not None and job.last.attempt == job.attempt.number
            running = Running(down_since, job.intervening is not None and not after_fault)
            return replace(job, phase=running, attempt=attempt, culprits=culprits, intervening=None)
        case p.Earned(), _:
            return replace(job, restarts=decision.restarts)
        case p.Unfit(node=name), _:
            return _unfit(job, job.roster[name])
        case _ if isinstance(decision, i.Decision):
            return _intervention(job, decision, now)
        case p.Recovered(), _:
            return replace(job, phase=Running())
        case p.Collect(purpose="verdict"), _:
            return replace(job, phase=Judging(now))
        case p.EndAttempt(verdict=verdict), phase:
            silent_s = spec.cluster.node_timeout_s if job.attempt.silent else 0.0
            down_since = phase.down_since if isinstance(phase, Judging) else now - silent_s
            restarts = verdict.restarts if verdict else job.restarts
            return replace(job, phase=Ending(down_since, verdict), restarts=restarts)
        case p.AttemptOver() as over, _:
            return _over(job, over, now)
        case p.Settle() as settle, Waiting() as waiting:
            return replace(job, phase=replace(waiting, settle=settle, settle_since=now))
        case p.Replicated(wholes=wholes), _:
            return replace(job, attempt=replace(job.attempt, replicated=wholes))
        case p.Straggling(straggler=straggler), _:
            return replace(job, stragglers=job.stragglers | {straggler.rank})
        case p.Stop(node=str(name), signum=signum), _:
            return replace(job, leaving={**job.leaving, name: p.Dropped(job.roster[name], signum)})
        case p.Stop(signum=signum), phase:
            phase = Ending(now) if isinstance(phase, Running | Judging) else phase
            result = job.result or p.Finish("stopped", 128 + signum)
            leaving = {name: how for name, how in job.leaving.items() if how.signum is None}
            return replace(job, phase=phase, stop=signum, result=result, leaving=leaving)
        case p.GiveUp(), _:
            return replace(job, result=p.Finish("failed", 1))
        case p.Finish() as finish, _:
            return replace(job, phase=Over(), result=finish)
    return job


def as_of(job: Job, now: float) -> Job:
    """Another node's record, with its moments as if its whole log had been read just now."""
    moments = {"since", "down_since", "settle_since"}.intersection(job.phase.__struct_fields__)
    phase = replace(job.phase, **{m: now for m in moments if getattr(job.phase, m) is not None})
    attempt = replace(job.attempt, started_at=now)
    job = replace(job, intervening=job.intervening and replace(job.intervening, since=now))
    return replace(job, phase=phase, joined_at=now, attempt=attempt, early=job.early.as_of(now))


def _unfit(job: Job, member: Member) -> Job:
    """The host of a TCPStore has to stay, or the job would end with it."""
    dropped = p.Dropped(member, why="it has failed its check", status=1)
    stays = member.hosts_backend or job.is_last(member.name)
    leaving = job.leaving if stays else {**job.leaving, member.name: dropped}
    return replace(job, unfit=job.unfit | {member.name}, leaving=leaving)


def _intervention(job: Job, decision: i.Decision, now: float) -> Job:
    one = job.intervening
    match decision:
        case i.Intervene(node=node, request=request):
            requests = (*job.requests, request.id)[-_REQUESTS:]
            return replace(job, intervening=Intervening(node, request, now), requests=requests)
        case i.Declined(late=True) if one:
            leaving = {name: how for name, how in job.leaving.items() if name != job.draining}
            job = replace(job, leaving=leaving)
            one = replace(one, request=replace(one.request, kind="restart"))
        case i.Declined(id=id_):
            one = None if one and one.request.id == id_ else one
            return replace(job, intervening=one, requests=(*job.requests, id_)[-_REQUESTS:])
        case i.PauseAt() if one:
            one = replace(one, chosen=True)
        case i.Intervened() if one:
            member, one = job.roster.get(one.node), replace(one, done=True)
            if member and one.request.kind == "drain":
                dropped = p.Dropped(member, why=_DRAINED)
                job = replace(job, leaving={**job.leaving, member.name: dropped})
            elif one.request.kind == "swap":
                job = replace(job, slow=job.slow | {one.node})
            elif isinstance(job.phase, Waiting):  # The user may have mended what it waited for.
                job = replace(job, phase=replace(job.phase, delay_s=0.0))
            one = None if decision.spare else one
        case i.RollBack() if one:
            one = replace(one, rolling_back=True, since=now)
            job = replace(job, attempt=replace(job.attempt, generation=job.attempt.number + 1))
        case i.RolledBack() if one:
            one = replace(one, rolled_back=decision.outcome)
    return replace(job, intervening=one)


def _dropped(job: Job, name: str, done: bool) -> Job:
    attempt = replace(job.attempt, present=job.attempt.present - {name})
    return replace(
        job,
        roster=without(job.roster, name),
        leaving=without(job.leaving, name),
        unfit=job.unfit - {name},
        slow=job.slow - {name},
        attempt=replace(attempt, done=attempt.done | {name}) if done else attempt,
        gone=job.gone | {name},
    )


def _over(job: Job, over: p.AttemptOver, now: float) -> Job:
    verdict, before = over.verdict, job.phase
    job = replace(job, phase=Waiting(now))
    if job.result:
        return job
    if over.succeeded:
        attempt = replace(job.attempt, saved=over.saved)
        return replace(job, attempt=attempt, result=p.Finish("succeeded", 0))
    if not isinstance(before, Ending):
        return job
    if verdict is None:
        on_purpose = job.intervening is not None and job.intervening.done
        return replace(job, phase=Waiting(now, 0.0, before.down_since)) if on_purpose else job
    incident = verdict.incident
    if verdict.then != "restart":
        return replace(job, result=p.Finish("failed", incident.status))
    guilty = () if incident.injected else incident.ranks
    nodes = job.attempt.assignments if guilty else ()
    culprit = next((node.name for node in nodes if all(r in node.ranks for r in guilty)), "")
    return replace(
        job,
        phase=Waiting(now, verdict.delay_s, min(before.down_since, now - over.failed_s)),
        last=incident,
        culprits=(*job.culprits, culprit)[-STRIKES:],
    )
