"""What a launcher knows of its place in the job, and the changes to it that its rules share."""

import math

from msgspec.structs import replace

from regroup.core import linkage as k
from regroup.core import protocol as p
from regroup.core.job_state import Job
from regroup.core.membership import Member
from regroup.core.record import Record
from regroup.core.spec import ClusterSpec, JobSpec
from regroup.core.story import Injection, Story, record

JOIN_AGAIN_S = 0.5


class Presence(Record, frozen=True):
    member: Member
    view: Job  # As the published decisions have it.
    story: Story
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
    complaint: str = ""  # The link's last.
    since: float = 0.0  # Of the wait to be admitted.
    read_at: float = 0.0  # When the last entry came, and its date.
    date: float = 0.0
    renewed_at: float = 0.0
    renew_at: float = 0.0  # Never, while one is under way. So with the next two.
    check_at: float = 0.0
    join_at: float = 0.0
    checked_at: float | None = None  # This and the next are on the link's clock.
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


class LinkDied(Record, frozen=True):
    pass


class Tick(Record, frozen=True):
    pass


Event = Tell | Available | Offer | Injection | LinkDied | Tick | k.FromLink


class Show(Record, frozen=True):
    """For the console."""

    decision: p.Decision


class Obey(Record, frozen=True):
    """A decision that concerns this node's ranks."""

    decision: p.Decision


class Spare(Record, frozen=True):
    """The job runs, and this node has no seat in it."""


class Evict(Record, frozen=True):
    """Kill the ranks: they are of an attempt that has gone on without them."""


class Say(Record, frozen=True):
    text: str


class Exit(Record, frozen=True):
    status: int


Action = k.ToLink | Show | Obey | Spare | Evict | Say | Exit
Step = tuple[Presence, list[Action]]


def new_presence(spec: JobSpec, member: Member, now: float) -> Presence:
    return Presence(
        member, Job(spec), Story(run_id=spec.run_id), since=now, claimed=spec.cluster.alone
    )


def recorded(presence: Presence, decision: p.Decision, now: float) -> Presence:
    date = presence.date + now - presence.read_at
    return replace(presence, story=record(presence.story, decision, date))


def offer(presence: Presence) -> Presence:
    ready = (p.Ready(presence.member, presence.store_port),) if presence.ready else ()
    return replace(presence, unsent=(*presence.unsent, *ready))


def stand(presence: Presence) -> Presence:
    """Tell all that still stands, to a leader that may not have heard it."""
    ready = offer(replace(presence, unsent=())).unsent
    return replace(presence, unsent=(*ready, *presence.standing))


def start_over(presence: Presence, join_at: float) -> Presence:
    """Before it was ever admitted: the job that it had found was an earlier one."""
    fresh = new_presence(presence.view.spec, renamed(presence), presence.since)
    kept = {name: getattr(presence, name) for name in ("ready", "store_port", "complaint")}
    return replace(fresh, lives=presence.lives + 1, join_at=join_at, **kept)


def renamed(presence: Presence) -> Member:
    return replace(presence.member, name=f"{presence.name.partition('+')[0]}+{presence.lives + 1}")


def check_now(presence: Presence, now: float) -> Presence:
    return presence if presence.check_at == math.inf else replace(presence, check_at=now)
