"""What passes through the back end: facts from every node to the job, and its decisions back."""

import math
from collections.abc import Mapping
from typing import Literal

from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.incident import Divergence, Incident, RestartMode, Straggler
from regroup.core.job.assigning import Assignments, Member
from regroup.core.snapshot.placement import Kept, Loop
from regroup.core.spec import Repeats
from regroup.core.wire import interventions
from regroup.core.wire.progress import Account, Idle, Progressed, Spent, Straggled
from regroup.core.wire.record import Record
from regroup.core.wire.snapshots import Checkpoint, Resume, Saves, Whole

VERSION = 13  # Nodes refuse each other unless theirs are equal. Raise it with any record's change.

Outcome = Literal["running", "succeeded", "failed", "stopped"]
Purpose = Literal["verdict", "hang", "status"]


class Fitness(Record, frozen=True):
    """What a node's checks have found."""

    failed: Incident | None = None
    awaited: bool = False  # The next attempt is to wait for a check that is under way.


class Ready(Record, frozen=True, tag="fact.ready"):
    """The node can start ranks, and hold the next attempt's store on this port."""

    member: Member
    store_port: int = 0
    fitness: Fitness = Fitness()


class Training(Record, frozen=True, tag="fact.training"):
    """Every rank of the node has built its process group."""

    attempt: int
    mode: RestartMode


class Trouble(Record, frozen=True, tag="fact.trouble"):
    """The attempt is doomed. `incident` is set when the cause lies in no rank."""

    attempt: int
    incident: Incident | None = None
    explained: bool = False  # One of the node's ranks has enough against it.
    failed_after: int | None = None  # How many collectives that rank had made.


class Collected(Record, frozen=True, tag="fact.collected"):
    """The node's answer to Collect."""

    attempt: int
    purpose: Purpose
    ranks: tuple[RankEvidence, ...]


class Stalled(Record, frozen=True, tag="fact.stalled"):
    """Ranks of the node have waited with nothing moving, the longest for `waited_s`. None: none."""

    attempt: int
    waited_s: float | None = None
    timeout_s: float = math.inf
    place: int = 0  # Stands for the lines at which they wait.


class Returned(Record, frozen=True, tag="fact.returned"):
    """The restartable function has returned on every rank of the node."""

    attempt: int


class Redo(Record, frozen=True, tag="fact.redo"):
    """The attempt cannot go on, for no fault of the job's, so the next one is free."""

    attempt: int


class Undelivered(Record, frozen=True, tag="fact.undelivered"):
    """Messages about snapshots were lost. Other nodes may be waiting for them."""

    attempt: int


class Cleared(Record, frozen=True, tag="fact.cleared"):
    """Nothing of the attempt runs on the node any more."""

    attempt: int
    ranks: tuple[RankEvidence, ...]
    mode: RestartMode = "warm"  # How its ranks would start next.
    parked_in: int | None = None  # The call of a restartable function in which some of them wait.
    wholes: Mapping[str, Whole] = {}  # The newest that it knows of this attempt, for each State.
    loops: Mapping[str, Loop] = {}  # Those that its ranks have begun.
    safe: Mapping[str, Whole] = {}  # The oldest that is still kept, which has replicas if any has.
    damaged: Mapping[str, str] = {}  # Why the one that the attempt began with cannot be restored.
    spent: Spent | None = None
    saves: Saves = Saves()
    failed_s: float = 0.0  # How long ago the node's Trouble was. That may have been held up.


class Settled(Record, frozen=True, tag="fact.settled"):
    """The node's answer to Settle."""

    attempt: int
    save: bool
    salvage: bool = False
    checkpoints: Mapping[str, Checkpoint] = {}  # By State: those that it was to commit.
    replicated: frozenset[str] | None = None  # If asked: the States whose replicas it now has.
    rollback: bool = False


class Note(Record, frozen=True, tag="fact.note"):
    """For the report and every node's console."""

    attempt: int
    resumed: Resume | None = None
    passed: Divergence | None = None  # It has not come back.
    state: str = ""  # The one that has resumed,
    overridden: tuple[str, ...] = ()  # and what `regroup restart` is to warn of.


class StopAsked(Record, frozen=True, tag="fact.stop-asked"):
    signum: int


class Broken(Record, frozen=True, tag="fact.broken"):
    """The node cannot start ranks, and has said why."""

    status: int


Fact = (
    Ready
    | Training
    | Stalled
    | Returned
    | Trouble
    | Collected
    | Redo
    | Undelivered
    | Cleared
    | Settled
    | Note
    | StopAsked
    | Broken
    | Idle
    | Account
    | Progressed
    | Straggled
    | interventions.Fact
)


class Verdict(Record, frozen=True):
    """An incident, and what follows from it."""

    incident: Incident
    then: Literal[
        "restart",
        "budget-spent",
        "status-listed",
        "user-quit",
        "would-repeat",
        "stop",
        "severed",
        "unfit",
    ]
    restarts: int  # Spent so far, this one included.
    delay_s: float = 0.0
    in_place: bool = False  # Ranks inside a restartable function may keep their process.


class Lead(Record, frozen=True, tag="decision.lead"):
    """This node decides from now on. Every node tells it again the facts that still stand."""

    node: str
    term: int
    run_id: str
    connection: int = 0  # The node's count of them. A bid of an earlier one gives no lead.


class Admitted(Record, frozen=True, tag="decision.admitted"):
    members: tuple[Member, ...]


class Refused(Record, frozen=True, tag="decision.refused"):
    node: str
    reason: str


class Dropped(Record, frozen=True, tag="decision.dropped"):
    member: Member
    signum: int | None = None  # The signal on which it left.
    done: bool = False  # Its ranks had ended.
    early: bool = False  # Its port refused, and its lease was not waited for.
    why: str = ""  # It has left for this reason, and exits with `status`.
    status: int = 0

    @property
    def is_lost(self) -> bool:
        return self.signum is None and not self.why


class Remark(Record, frozen=True, tag="decision.remark"):
    """A line for every node's console."""

    text: str


class StartAttempt(Record, frozen=True, tag="decision.start-attempt"):
    attempt: int
    assignments: Assignments = ()
    store_port: int = 0  # On the first node.
    mode: RestartMode = "warm"  # It stands for a restart that never gets to train.
    kept: Mapping[str, Kept] = {}
    given_up: Mapping[str, Kept] = {}  # These nodes cannot restore them.
    reload: bool = False
    saves: Saves = Saves()
    repeats: Repeats = Repeats()  # In the whole job.


class Collect(Record, frozen=True, tag="decision.collect"):
    """Send your ranks' diagnostics. Unless it is for a verdict, disturb nothing."""

    attempt: int
    purpose: Purpose
    last: bool = False  # The hang timeout has come, so a stopped rank may be woken for its stack.
    linger: bool = False  # First give slower ranks a moment to meet the same error.
    explained: bool = True  # As in the Trouble that led to this.
    failed_after: int | None = None


class Release(Record, frozen=True, tag="decision.release"):
    attempt: int


class Torn(Record, frozen=True, tag="decision.torn"):
    """This attempt can take no more snapshots."""

    attempt: int


class Notice(Record, frozen=True, tag="decision.notice"):
    """A wait is long. `incident` is what it will be in `left_s`, if it goes on."""

    incident: Incident
    left_s: float


class Straggling(Record, frozen=True, tag="decision.straggling"):
    straggler: Straggler


class EndAttempt(Record, frozen=True, tag="decision.end-attempt"):
    attempt: int
    verdict: Verdict | None


class AttemptOver(Record, frozen=True, tag="decision.attempt-over"):
    """Every node has cleared. This verdict is final and replaces that of EndAttempt."""

    attempt: int
    verdict: Verdict | None
    succeeded: bool = False
    saved: bool = False  # It has succeeded, and no last checkpoint is left to write.
    failed_s: float = 0.0  # How long ago the first node knew of the fault.


class Settle(Record, frozen=True, tag="decision.settle"):
    """Let parked ranks go. With `save`, have the last whole snapshots written too."""

    attempt: int
    save: bool
    salvage: Mapping[str, Kept] = {}  # Those that could not be written the usual way,
    present: frozenset[str] = frozenset()  # and the nodes that are left to do it.
    replicate: Mapping[str, Whole] = {}  # Those to replicate, each into the buffer that it names.
    last: bool = False  # No attempt follows.
    rollback: bool = False  # One follows, so an answer from before its request will not do.


def answer_to(settle: Settle) -> Settled:
    """With nothing done yet."""
    replicated = frozenset[str]() if settle.replicate else None
    salvage = bool(settle.salvage)
    return Settled(settle.attempt, settle.save, salvage, {}, replicated, settle.rollback)


def answers(settled: Settled, settle: Settle) -> bool:
    asked = settle.save, bool(settle.salvage), bool(settle.replicate), settle.rollback
    return (
        settled.save,
        settled.salvage,
        settled.replicated is not None,
        settled.rollback,
    ) == asked


class Replicated(Record, frozen=True, tag="decision.replicated"):
    """Every node has replicated these, in answer to Settle."""

    wholes: Mapping[str, Whole]


class Noted(Record, frozen=True, tag="decision.noted"):
    note: Note


class Saved(Record, frozen=True, tag="decision.saved"):
    """What has become of the last checkpoints. If `quiet`, only a failure is worth a word."""

    checkpoints: tuple[Checkpoint, ...]
    quiet: bool = False


class GiveUp(Record, frozen=True, tag="decision.give-up"):
    """No attempt can be started."""

    reason: str


class Recovered(Record, frozen=True, tag="decision.recovered"):
    """The job trains again after the incident or intervention of `attempt`."""

    attempt: int
    mode: RestartMode
    downtime_s: float
    on_purpose: bool = False


class Accounted(Record, frozen=True, tag="decision.accounted"):
    node: str
    account: Account


class Earned(Record, frozen=True, tag="decision.earned"):
    """Progress has given a restart back."""

    restarts: int  # That now count as spent.


class Unfit(Record, frozen=True, tag="decision.unfit"):
    """This node gets no more ranks. With no `incident`, that is the verdict of an EndAttempt."""

    node: str
    incident: Incident | None = None
    ends_job: bool = False


class Stop(Record, frozen=True, tag="decision.stop"):
    signum: int
    node: str | None = None  # It alone leaves. None: the whole job stops.


class Finish(Record, frozen=True, tag="decision.finish"):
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
    | Replicated
    | Noted
    | Saved
    | GiveUp
    | Release
    | Torn
    | Notice
    | Straggling
    | Collect
    | EndAttempt
    | AttemptOver
    | Recovered
    | Accounted
    | Earned
    | Unfit
    | interventions.Decision
    | Stop
    | Finish
)
