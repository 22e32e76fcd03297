"""What a launcher and its rendezvous client say to each other."""

from regroup.core.job.state import Job
from regroup.core.report import Report
from regroup.core.spec import ClusterSpec
from regroup.core.wire import protocol as p
from regroup.core.wire.record import Record


class Join(Record, frozen=True, tag="rendezvous.join"):
    """Find the job in the back end, or found it, and follow its decisions from entry `start`."""

    cluster: ClusterSpec
    node: str
    resume: str = ""  # The nonce of the job that this node is of already.
    start: int = 0
    forsaken: str = ""  # The nonce of one whose nodes have all gone.


class Post(Record, frozen=True, tag="rendezvous.post"):
    term: int
    node: str
    number: int  # Rises with each of the node's facts, so that none counts twice.
    fact: p.Fact


class Publish(Record, frozen=True, tag="rendezvous.publish"):
    """With `after`, a bid to lead, by one who has read that many entries."""

    term: int
    decisions: tuple[p.Decision, ...]
    after: int | None = None


class Summary(Record, frozen=True, tag="rendezvous.summary"):
    """What the first `read` entries of the log come to. A node that joins begins with one."""

    read: int
    job: Job
    report: Report


class Summarise(Record, frozen=True, tag="rendezvous.summarise"):
    summary: Summary


class Renew(Record, frozen=True, tag="rendezvous.renew"):
    node: str


class Check(Record, frozen=True, tag="rendezvous.check"):
    nodes: tuple[str, ...]


class Retire(Record, frozen=True, tag="rendezvous.retire"):
    """Give up the lease. With `clear`, remove the whole job from the back end."""

    node: str
    clear: bool = False


ToClient = Join | Post | Publish | Summarise | Renew | Check | Retire


class Connected(Record, frozen=True, tag="rendezvous.connected"):
    nonce: str  # Tells this job from any other that has had its id.
    founded: bool
    address: str  # Of this machine, as the back end sees it.


class Entry(Record, frozen=True, tag="rendezvous.entry"):
    number: int
    decisions: tuple[p.Decision, ...]
    date: float = 0.0  # The leader's, in seconds since 1970.


class Heard(Record, frozen=True, tag="rendezvous.heard"):
    term: int
    node: str
    fact: p.Fact


class Renewed(Record, frozen=True, tag="rendezvous.renewed"):
    """It comes after every entry that was in the log at that moment."""

    node: str
    at: float  # Before the back end was asked.


class Checked(Record, frozen=True, tag="rendezvous.checked"):
    absent: tuple[str, ...]
    at: float


class Retired(Record, frozen=True, tag="rendezvous.retired"):
    pass


class Ignored(Record, frozen=True, tag="rendezvous.ignored"):
    """A record was not the job's."""


class Unreachable(Record, frozen=True, tag="rendezvous.unreachable"):
    """The client keeps trying."""

    reason: str


class Unwritable(Record, frozen=True, tag="rendezvous.unwritable"):
    """The back end has no room, and the client keeps trying. With no `reason`, it has again."""

    reason: str  # A whole sentence.


class Severed(Record, frozen=True, tag="rendezvous.severed"):
    """The client has given up. With `refusal`, another would fare no better."""

    reason: str
    refusal: bool = False


FromClient = (
    Connected
    | Summary
    | Entry
    | Heard
    | Renewed
    | Checked
    | Retired
    | Ignored
    | Unreachable
    | Unwritable
    | Severed
)
