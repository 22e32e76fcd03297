"""What passes through the backend: facts from every node to the job, and its decisions back."""

import math
from collections.abc import Mapping
from typing import Literal

from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.incident import Incident, RestartMode, Straggler
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.job.assigning import Assignments, Member
from regroup.core.snapshot.coordinator import Whole
from regroup.core.snapshot.placement import Kept
from regroup.core.wire.record import Record

VERSION = 2  # Nodes refuse each other unless theirs are equal.

Outcome = Literal["running", "succeeded", "failed", "stopped"]


class Ready(Record, frozen=True):
    """The node can start ranks, and hold the next attempt's store on this port."""

    member: Member
    store_port: int = 0


class Training(Record, frozen=True):
    """Every rank of the node has built its process group."""

    attempt: int
    mode: RestartMode


class Trouble(Record, frozen=True):
    """The attempt is doomed. `incident` is set when the cause lies in no rank."""

    attempt: int
    incident: Incident | None = None
    explained: bool = False  # One of the node's ranks has enough against it.
    failed_after: int | None = None  # How many collectives that rank had made.


class Account(Record, frozen=True):
    """The node's answer to Testify."""

    attempt: int
    ranks: tuple[RankEvidence, ...]


class Stalled(Record, frozen=True):
    """Ranks of the node have waited with nothing moving, the longest for `waited_s`. None: none."""

    attempt: int
    waited_s: float | None = None
    timeout_s: float = math.inf
    place: int = 0  # Stands for the lines at which they wait.


class Survey(Record, frozen=True):
    """The node's answer to Look."""

    attempt: int
    ranks: tuple[RankEvidence, ...]


class Paces(Record, frozen=True):
    attempt: int
    ranks: dict[int, Pace]


class Returned(Record, frozen=True):
    """The restartable function has returned on every rank of the node."""

    attempt: int


class Unfaithful(Record, frozen=True):
    """A warm rank found, too late to start over alone, that it differs from a cold one."""

    attempt: int


class Cleared(Record, frozen=True):
    """Nothing of the attempt runs on the node any more."""

    attempt: int
    ranks: tuple[RankEvidence, ...]
    mode: RestartMode = "warm"  # How its ranks would start next.
    parked_in: int | None = None  # The call of a restartable function in which some of them wait.
    wholes: Mapping[str, Whole] = {}  # The newest that it knows of this attempt, for each State.


class Settled(Record, frozen=True):
    """The node's answer to Settle."""

    attempt: int
    save: bool


class StopAsked(Record, frozen=True):
    signum: int


class Broken(Record, frozen=True):
    """The node cannot start ranks, and has said why."""

    status: int


Fact = (
    Ready
    | Training
    | Stalled
    | Survey
    | Paces
    | Returned
    | Trouble
    | Account
    | Unfaithful
    | Cleared
    | Settled
    | StopAsked
    | Broken
)


class Verdict(Record, frozen=True):
    """An incident, and what follows from it."""

    incident: Incident
    then: Literal[
        "restart", "budget-spent", "status-listed", "user-quit", "would-repeat", "stop", "severed"
    ]
    restarts: int  # Spent so far, this one included.
    delay_s: float = 0.0
    in_place: bool = False  # Ranks inside a restartable function may keep their process.


class Lead(Record, frozen=True):
    """This node decides from now on. Every node tells it again the facts that still stand."""

    node: str
    term: int
    run_id: str


class Admitted(Record, frozen=True):
    member: Member


class Refused(Record, frozen=True):
    node: str
    reason: str


class Dropped(Record, frozen=True):
    member: Member
    signum: int | None = None  # The signal on which it left. None: it fell silent.
    done: bool = False  # Its ranks had ended.


class Remark(Record, frozen=True):
    """A line for every node's console."""

    text: str


class StartAttempt(Record, frozen=True):
    attempt: int
    assignments: Assignments = ()
    store_port: int = 0  # On the first assignment.
    mode: RestartMode = "warm"  # It stands for a restart that never gets to train.
    kept: Mapping[str, Kept] = {}


class Testify(Record, frozen=True):
    """Send evidence. With `linger`, first give slower ranks a moment to meet the same error."""

    attempt: int
    linger: bool = False
    explained: bool = False  # As in the Trouble that led to this.
    failed_after: int | None = None


class Look(Record, frozen=True):
    """Send the ranks' wait snapshots, and disturb nothing. `last`: the hang timeout has come."""

    attempt: int
    last: bool = False


class Release(Record, frozen=True):
    attempt: int


class Notice(Record, frozen=True):
    """A wait is long. `incident` is what it will be in `left_s`, if it goes on."""

    incident: Incident
    left_s: float


class Straggling(Record, frozen=True):
    straggler: Straggler


class EndAttempt(Record, frozen=True):
    attempt: int
    verdict: Verdict | None


class AttemptOver(Record, frozen=True):
    """Every node has cleared. This verdict is final and replaces that of EndAttempt."""

    attempt: int
    verdict: Verdict | None
    succeeded: bool = False


class Settle(Record, frozen=True):
    """Let parked ranks go. With `save`, have the last whole snapshots written too."""

    attempt: int
    save: bool


class GiveUp(Record, frozen=True):
    """No attempt can be started."""

    reason: str


class Recovered(Record, frozen=True):
    """The job trains again after the incident of `attempt`."""

    attempt: int
    mode: RestartMode
    downtime_s: float


class Stop(Record, frozen=True):
    signum: int
    node: str | None = None  # It alone leaves. None: the whole job stops.


class Finish(Record, frozen=True):
    outcome: Outcome
    status: int


Decision = (
    Lead
    | Admitted
    | Refused
    | Dropped
    | Remark
    | StartAttempt
    | Settle
    | GiveUp
    | Look
    | Release
    | Notice
    | Straggling
    | Testify
    | EndAttempt
    | AttemptOver
    | Recovered
    | Stop
    | Finish
)
