"""What passes through the engine: facts from every node to the job, and its decisions back."""

from typing import Literal

from regroup.core.evidence import RankEvidence
from regroup.core.incident import Incident, Rung
from regroup.core.record import Record

Outcome = Literal["running", "succeeded", "failed", "stopped"]


class Ready(Record, frozen=True):
    """The node can start ranks."""


class Training(Record, frozen=True):
    """Every rank of the node has built its process group."""

    attempt: int
    rung: Rung


class Trouble(Record, frozen=True):
    """The attempt is doomed. `incident` is set when the cause lies in no rank."""

    attempt: int
    incident: Incident | None = None


class Account(Record, frozen=True):
    """The node's answer to Testify."""

    attempt: int
    ranks: tuple[RankEvidence, ...]


class Unfaithful(Record, frozen=True):
    """A warm rank found, too late to start over alone, that it differs from a cold one."""

    attempt: int


class Cleared(Record, frozen=True):
    """Nothing of the attempt runs on the node any more."""

    attempt: int
    ranks: tuple[RankEvidence, ...]


class StopAsked(Record, frozen=True):
    signum: int


class Broken(Record, frozen=True):
    """The node cannot start ranks, and has said why."""

    status: int


Fact = Ready | Training | Trouble | Account | Unfaithful | Cleared | StopAsked | Broken


class Verdict(Record, frozen=True):
    """An incident, and what follows from it."""

    incident: Incident
    then: Literal["restart", "budget-spent", "status-listed", "user-quit", "stop"]
    restarts: int  # Spent so far, this one included.
    delay_s: float = 0.0


class StartAttempt(Record, frozen=True):
    attempt: int


class Testify(Record, frozen=True):
    """Send evidence. With `linger`, first give slower ranks a moment to meet the same error."""

    attempt: int
    linger: bool = False


class EndAttempt(Record, frozen=True):
    attempt: int
    verdict: Verdict | None


class AttemptOver(Record, frozen=True):
    """Every node has cleared. This verdict is final and replaces that of EndAttempt."""

    attempt: int
    verdict: Verdict | None


class Recovered(Record, frozen=True):
    """The job trains again after the incident of `attempt`."""

    attempt: int
    rung: Rung
    downtime_s: float


class Stop(Record, frozen=True):
    signum: int


class Finish(Record, frozen=True):
    outcome: Outcome
    status: int


Decision = StartAttempt | Testify | EndAttempt | AttemptOver | Recovered | Stop | Finish
