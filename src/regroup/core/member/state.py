"""What a launcher knows of its place in the job, and the changes to it that its rules share.

Joining --Admitted--> Active --Finish, or Dropped on its own signal--> Retiring
                      ^    | Dropped as lost
             Admitted |    v
                    Rejoining, under a new name
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from regroup.core.actions import Output
from regroup.core.intervention import Request
from regroup.core.job.assigning import Member
from regroup.core.job.leader_state import Leader
from regroup.core.job.state import Job
from regroup.core.report import Report, record
from regroup.core.spec import ClusterSpec, JobSpec
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r
from regroup.core.wire.polls import Farewell, Poll, Promise
from regroup.core.wire.record import Record


class Joining(Record, frozen=True, tag="member.joining"):
    since: float


class Active(Record, frozen=True, tag="member.active"):
    pass


class Rejoining(Record, frozen=True, tag="member.rejoining"):
    since: float


class Retiring(Record, frozen=True, tag="member.retiring"):
    end: p.Finish
    retire_at: float  # Never, once it has asked to give up its lease.
    exit_at: float = math.inf
    saving: bool = False  # It stays until it has written its last checkpoints.


class Offline(Record, frozen=True, tag="client.offline"):
    join_at: float = 0.0  # Never, while the client is at it. So with Online's two.


class Online(Record, frozen=True, tag="client.online"):
    renew_at: float
    check_at: float


class Candidate(Record, frozen=True, tag="role.candidate"):
    """It has bid to lead."""

    lead: p.Lead
    after: int  # How many entries it had read.
    early: tuple[r.Heard, ...] = ()  # Facts for that term, that came before its own Lead did.


class Log(Record, frozen=True):
    """How far it has read."""

    nonce: str = ""  # Tells this job from any other that has had its id.
    read: int = 0
    read_at: float = 0.0  # When the last entry came, and its date.
    date: float = 0.0
    unread: tuple[r.Entry, ...] = ()  # Those that wait for the lease to be renewed.


class Lease(Record, frozen=True):
    held: bool = False  # Under the member's present name.
    renewed_at: float = 0.0
    fresh_until: float = -math.inf  # Later, no rank starts on that renewal.
    stale_at: float | None = None  # The log waits for a renewal that is asked for after this.
    checked_at: float | None = None  # When it last looked at others' leases.
    trust_at: float = -math.inf  # From when a lease that has run out means a lost node.
    leaderless: bool = False  # The leader's had, at the last look.


class Round(Record, frozen=True):
    """The leader's poll. Answers are by node: when it promised, on its own clock."""

    term: int = 0
    number: int = 0
    begun_at: float = 0.0
    due_at: float = math.inf  # When to ask again. Never, while it does not poll.
    answers: Mapping[str, float] = {}
    last: Mapping[str, float] = {}
    before_last: Mapping[str, float] = {}


class Outage(Record, frozen=True):
    """`outage` has the rules."""

    round: Round = Round()
    poll: Poll | None = None  # The newest that it has heard,
    owed: bool = False  # and whether that has yet to be answered.
    promise: Promise | None = None
    promised_until: float = -math.inf
    extended_at: float = -math.inf  # What stands for its last renewal.
    back_at: float = -math.inf  # When a renewal last came late.
    suspended_at: float = -math.inf
    shared_at: float = -math.inf  # When another launcher last said that it is cut off too.
    farewells: Mapping[str, Farewell] = {}
    farewell_at: float = -math.inf  # When the last of those came.
    deserted: int = -1  # The last attempt whose ranks it has ended for one of those.
    stays_until: float = -math.inf  # For its own to arrive.


class Stopping(Record, frozen=True):
    """A stop signal has come."""

    signum: int
    since: float
    alone: bool = False  # Its ranks have been told, with no word from the job.
    asked_again: bool = False


class Outbox(Record, frozen=True):
    ready: bool = False  # The node can start ranks,
    store_port: int = 0  # and hold the next store on this port.
    fitness: p.Fitness | None = None  # Until its first check is over.
    standing: tuple[p.Fact, ...] = ()  # What a new leader has to be told again.
    unsent: tuple[p.Fact, ...] = ()
    posted: int = 0
    trouble_at: float = 0.0  # Of the Trouble that stands,
    unjudged: bool = False  # and whether the node knows that no verdict can come.

    @property
    def is_offering(self) -> bool:
        return self.ready and self.fitness is not None


class Watched(Record, frozen=True):
    reached: bool = False  # Its port has been open, and has not failed since.
    dialled_at: float = 0.0
    pause_s: float = 0.0  # Before it is dialled again, if this connection does not last either.


class Watches(Record, frozen=True):
    """The launchers whose ports this one watches, by name."""

    nodes: Mapping[str, Watched] = {}
    due: Mapping[str, float] = {}  # When to dial those that it has no connection to.
    refused: Mapping[str, float] = {}  # When a port that had been open refused.


class Asking(Record, frozen=True):
    """A user's request, until it has had its last answer."""

    request: Request
    ended: int = 0  # Once it is carried out: the number of the attempt that follows.
    step: int | None = None  # Where the ranks stopped.


class Membership(Record, frozen=True):
    spec: JobSpec
    member: Member
    phase: Joining | Active | Rejoining | Retiring
    report: Report
    job: Job = Job()  # As the log has it.
    log: Log = Log()
    role: Leader | Candidate | None = None
    client: Offline | Online = Offline()
    connections: int = 0
    complaint: str = ""  # The client's last.
    unwritable: bool = False
    unfit: bool = False  # The log has said so, under this name or an earlier one.
    lease: Lease = Lease()
    outage: Outage = Outage()
    stopping: Stopping | None = None
    outbox: Outbox = Outbox()
    watches: Watches = Watches()
    asking: Asking | None = None

    @property
    def cluster(self) -> ClusterSpec:
        return self.spec.cluster

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def is_active_online(self) -> bool:
        """Only then can it bid to lead, or promise anything."""
        return isinstance(self.phase, Active) and isinstance(self.client, Online)

    @property
    def is_riding(self) -> bool:
        """Whether the other launchers' promises stand in for its lease."""
        return self.outage.extended_at > self.lease.renewed_at

    @property
    def shares_outage(self) -> bool:
        """Whether it has heard, since its last renewal, that others are without etcd too."""
        return self.is_riding or self.outage.shared_at > self.lease.renewed_at

    @property
    def is_out(self) -> bool:
        """Whether the back end is known to be out of reach or full."""
        return bool(self.unwritable or self.complaint or self.shares_outage)

    def riding(self, **changes: object) -> "Membership":
        return replace(self, outage=replace(self.outage, **changes))

    def posting(self, **changes: object) -> "Membership":
        return replace(self, outbox=replace(self.outbox, **changes))


Step = tuple[Membership, list[Output]]


def recorded(membership: Membership, decision: p.Decision, now: float) -> Membership:
    date = membership.log.date + now - membership.log.read_at
    return replace(membership, report=record(membership.report, decision, date))


def offer(membership: Membership) -> Membership:
    outbox = membership.outbox
    if not (outbox.ready and outbox.fitness):
        return membership
    ready = p.Ready(membership.member, outbox.store_port, outbox.fitness)
    return membership.posting(unsent=(*outbox.unsent, ready))


def tell_again(membership: Membership) -> Membership:
    """Tell all that still stands, to a leader that may not have heard it."""
    membership = offer(membership.posting(unsent=()))
    return membership.posting(unsent=(*membership.outbox.unsent, *membership.outbox.standing))


def start_over(membership: Membership, join_at: float, forsaken: str = "") -> Membership:
    """While it is Joining: the job that it had found was an earlier one."""
    return Membership(
        membership.spec,
        renamed(membership.member),
        membership.phase,
        Report(run_id=membership.spec.run_id),
        log=Log(forsaken),
        client=Offline(join_at),
        complaint=membership.complaint,
        outbox=Outbox(
            membership.outbox.ready, membership.outbox.store_port, membership.outbox.fitness
        ),
    )


def renamed(member: Member) -> Member:
    stem, _, count = member.name.partition("+")
    return replace(member, name=f"{stem}+{int(count or 0) + 1}")


def renew_now(membership: Membership, now: float) -> Membership:
    client = membership.client
    if isinstance(client, Offline) or client.renew_at == math.inf:
        return membership
    return replace(membership, client=replace(client, renew_at=now))


def await_renewal(membership: Membership, now: float) -> Membership:
    return renew_now(replace(membership, lease=replace(membership.lease, stale_at=now)), now)


def check_now(membership: Membership, now: float) -> Membership:
    client = membership.client
    if isinstance(client, Offline) or client.check_at == math.inf:
        return membership
    return replace(membership, client=replace(client, check_at=now))
