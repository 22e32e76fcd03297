"""What a launcher knows of its place in the job, and the changes to it that its rules share."""

import math

from msgspec.structs import replace

from regroup.core.job.assigning import Member
from regroup.core.job.state import Job
from regroup.core.report import Injection, Report, record
from regroup.core.spec import ClusterSpec, JobSpec
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k
from regroup.core.wire.record import Record


class Membership(Record, frozen=True):
    member: Member
    view: Job  # As the published decisions have it.
    report: Report
    job: Job | None = None  # While this node leads: with those on their way, and the facts.
    nonce: str = ""
    linked: bool = False
    read: int = 0  # Entries.
    bid: tuple[int, int] | None = None  # The term that it last tried to lead in, and from where.
    early: tuple[k.Heard, ...] = ()  # Facts for that term, that came before its own Lead did.
    welcomed: bool = False  # It has been admitted, under this name or an earlier one.
    lives: int = 0
    ready: bool = False
    store_port: int = 0
    standing: tuple[p.Fact, ...] = ()
    unsent: tuple[p.Fact, ...] = ()
    posted: int = 0
    claimed: bool = False
    complaint: str = ""  # The client's last.
    since: float = 0.0  # Of the wait to be admitted.
    read_at: float = 0.0  # When the last entry came, and its date.
    date: float = 0.0
    renewed_at: float = 0.0
    renew_at: float = 0.0  # Never, while one is under way. So with the next two.
    check_at: float = 0.0
    join_at: float = 0.0
    checked_at: float | None = None  # This and the next are on the client's clock.
    trust_at: float = -math.inf
    end: p.Finish | None = None
    retire_at: float = math.inf
    exit_at: float = math.inf

    @property
    def cluster(self) -> ClusterSpec:
        return self.view.spec.cluster

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def admitted(self) -> bool:
        return self.name in self.view.roster


class Tell(Record, frozen=True):
    fact: p.Fact


class Available(Record, frozen=True):
    """The node can start ranks."""


class Offer(Record, frozen=True):
    """The port of the next store that this node would hold."""

    store_port: int


class ClientDied(Record, frozen=True):
    pass


class Tick(Record, frozen=True):
    pass


Event = Tell | Available | Offer | Injection | ClientDied | Tick | k.FromClient


class Show(Record, frozen=True):
    """For the console."""

    decision: p.Decision


class Obey(Record, frozen=True):
    """A decision that concerns this node's ranks."""

    decision: p.Decision


class Spare(Record, frozen=True):
    """The job runs, and this node has no assignment in it."""


class Evict(Record, frozen=True):
    """Kill the ranks: they are of an attempt that has gone on without them."""


class Say(Record, frozen=True):
    text: str


class Exit(Record, frozen=True):
    status: int


Action = k.ToClient | Show | Obey | Spare | Evict | Say | Exit
Step = tuple[Membership, list[Action]]


def new_membership(spec: JobSpec, member: Member, now: float) -> Membership:
    return Membership(
        member, Job(spec), Report(run_id=spec.run_id), since=now, claimed=spec.cluster.alone
    )


def recorded(membership: Membership, decision: p.Decision, now: float) -> Membership:
    date = membership.date + now - membership.read_at
    return replace(membership, report=record(membership.report, decision, date))


def offer(membership: Membership) -> Membership:
    ready = (p.Ready(membership.member, membership.store_port),) if membership.ready else ()
    return replace(membership, unsent=(*membership.unsent, *ready))


def stand(membership: Membership) -> Membership:
    """Tell all that still stands, to a leader that may not have heard it."""
    ready = offer(replace(membership, unsent=())).unsent
    return replace(membership, unsent=(*ready, *membership.standing))


def start_over(membership: Membership, join_at: float) -> Membership:
    """Before it was ever admitted: the job that it had found was an earlier one."""
    fresh = new_membership(membership.view.spec, renamed(membership), membership.since)
    kept = {name: getattr(membership, name) for name in ("ready", "store_port", "complaint")}
    return replace(fresh, lives=membership.lives + 1, join_at=join_at, **kept)


def renamed(membership: Membership) -> Member:
    return replace(
        membership.member, name=f"{membership.name.partition('+')[0]}+{membership.lives + 1}"
    )


def check_now(membership: Membership, now: float) -> Membership:
    return membership if membership.check_at == math.inf else replace(membership, check_at=now)
