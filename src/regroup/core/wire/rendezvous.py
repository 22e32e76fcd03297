"""What an agent and its client say to each other. Each `at` is read from the machine's clock."""

from regroup.core.spec import ClusterSpec
from regroup.core.wire import protocol as p
from regroup.core.wire.record import Record


class Join(Record, frozen=True):
    """Find the job in the backend, or found it, and follow its decisions from entry `start`."""

    cluster: ClusterSpec
    node: str
    resume: str = ""  # The nonce of the job that this node is of already.
    start: int = 0
    forsaken: str = ""  # The nonce of one whose nodes have all gone.


class Post(Record, frozen=True):
    term: int
    node: str
    number: int  # Rises with each of the node's facts, so that none counts twice.
    fact: p.Fact


class Publish(Record, frozen=True):
    """With `after`, a bid to lead, by one who has read that many entries."""

    term: int
    decisions: tuple[p.Decision, ...]
    after: int | None = None


class Renew(Record, frozen=True):
    node: str


class Check(Record, frozen=True):
    nodes: tuple[str, ...]


class Retire(Record, frozen=True):
    """Give up the lease. With `clear`, remove the whole job from the backend."""

    node: str
    clear: bool = False


ToClient = Join | Post | Publish | Renew | Check | Retire


class Connected(Record, frozen=True):
    nonce: str  # Tells this job from any other that has had its id.
    founded: bool
    address: str  # Of this machine, as the backend sees it.


class Entry(Record, frozen=True):
    number: int
    decisions: tuple[p.Decision, ...]
    date: float = 0.0  # The leader's, in seconds since 1970.


class Heard(Record, frozen=True):
    term: int
    node: str
    fact: p.Fact


class Renewed(Record, frozen=True):
    node: str
    at: float  # Before the backend was asked.


class Checked(Record, frozen=True):
    absent: tuple[str, ...]
    at: float


class Retired(Record, frozen=True):
    pass


class Ignored(Record, frozen=True):
    """A record was not the job's."""


class Unreachable(Record, frozen=True):
    """The client keeps trying."""

    reason: str


class Severed(Record, frozen=True):
    """The client has given up. With `refusal`, another would fare no better."""

    reason: str
    refusal: bool = False


FromClient = (
    Connected | Entry | Heard | Renewed | Checked | Retired | Ignored | Unreachable | Severed
)
