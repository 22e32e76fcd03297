"""What a node knows, what can happen to it, and what it can order. `node` has the rules."""

import math
from collections.abc import Iterable, Mapping
from enum import Enum, auto

from msgspec.structs import replace

from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.diagnosis.wait_snapshot import Examined
from regroup.core.drill.faults import Plan
from regroup.core.report import Injection
from regroup.core.snapshot import node_snapshots
from regroup.core.spec import JobSpec, Place
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire.imports import RecordedImport
from regroup.core.wire.record import Record


class Phase(Enum):
    IDLE = auto()
    RUNNING = auto()
    ENDING = auto()


class Rank(Record, frozen=True):
    """One rank of the current attempt."""

    worker: int
    evidence: RankEvidence
    probes: tuple[int, ...] = ()  # The pids of its Pythons that are attached.
    warm: bool = False
    joining: bool = False
    joined: bool = False
    asked: bool = False  # Its diagnostics is awaited.
    answering: bool = False
    stall: m.Stall | None = None
    stall_since: float = 0.0
    pace: Pace | None = None
    step: int = 0  # The highest that it has told of, for `--inject`.
    imports: tuple[RecordedImport, ...] = ()
    devices: m.OnDevices | None = None
    inside: m.Entered | None = None  # Its restartable function's call.
    staying: bool = False  # It is to restart in place.
    parked: bool = False
    resumed: bool = False
    swept: bool = False
    # The restart modes by which it is ended. Each is a moment, or never.
    term_at: float = math.inf
    kill_at: float = math.inf
    give_up_at: float = math.inf

    @property
    def alive(self) -> bool:
        return self.evidence.death is None and not self.swept


class Standby(Record, frozen=True):
    """A parked worker, forked ahead of the next attempt."""

    worker: int
    pid: int = 0
    imports: tuple[RecordedImport, ...] = ()
    has_contexts: bool = False


class Inquiry(Record, frozen=True):
    """Evidence that has been asked for, and for whom."""

    since: float
    deep: bool = False
    last: bool = False
    testify: p.Testify | None = None  # The order, if it is for a verdict.
    for_watch: bool = False
    for_user: bool = False
    examined_at: float | None = None
    read: bool = False
    evidence: tuple[RankEvidence, ...] = ()  # As it was when the examinations began.


class Node(Record, frozen=True):
    spec: JobSpec
    host: str
    phase: Phase = Phase.IDLE
    place: Place = Place(-1)
    ranks: tuple[Rank, ...] = ()
    standbys: Mapping[int, Standby] = {}  # By local rank.
    unfit: frozenset[str] = frozenset()  # Modules that cannot be imported ahead of time.
    workers_made: int = 0
    cold: bool = False
    restarts: int = 0
    troubled: bool = False
    inquiry: Inquiry | None = None
    returned: bool = False
    stalls_told: int = 0
    waited_s: Mapping[int, float] = {}  # By rank, over all attempts.
    uses_groups: bool = False  # Some rank of some attempt has begun to build a process group.
    training: bool = False
    verdict: p.Verdict | None = None
    stop: int | None = None
    settle: p.Settle | None = None
    saving: p.Settle | None = None  # Its ranks are gone, and it waits for the writers.
    evicted: bool = False
    plans: tuple[Plan, ...] = ()
    armed: bool = False
    arm_at: float = math.inf
    caught_at: float = math.inf  # When an injected exception should long have ended the attempt.
    stock_at: float = math.inf
    remind_at: float = math.inf
    close_store_at: float = math.inf

    def having(self, ranks: Iterable[Rank]) -> "Node":
        """This node, with newer records of some of its ranks."""
        newer = {rank.evidence.rank: rank for rank in ranks}
        return replace(self, ranks=tuple(newer.get(r.evidence.rank, r) for r in self.ranks))

    @property
    def attempt(self) -> int:
        return self.place.attempt

    @property
    def healthy(self) -> bool:
        return self.phase is Phase.RUNNING and not self.troubled

    @property
    def evidence(self) -> tuple[RankEvidence, ...]:
        return tuple(rank.evidence for rank in self.ranks)


class Detached(Record, frozen=True):
    """A probe's socket closed. That says nothing of the rank's life."""

    pid: int


class FromWorker(Record, frozen=True):
    worker: int
    message: m.FromKeeper | m.FromProbe | Detached


class Signalled(Record, frozen=True):
    signum: int


class Broke(Record, frozen=True):
    """Something that the attempt needs, and that is no rank."""

    attempt: int
    summary: str = ""  # Empty if it may only follow from a failure elsewhere.


class Spare(Record, frozen=True):
    """The node is of the job, and has no assignment."""


class Evicted(Record, frozen=True):
    pass


class Examinations(Record, frozen=True):
    by_worker: Mapping[int, Examined]


class Queried(Record, frozen=True):
    """`regroup status` asks about the ranks."""


class WritesDone(Record, frozen=True):
    pass


class Tick(Record, frozen=True):
    pass


Event = (
    p.Decision
    | Place
    | Spare
    | Evicted
    | m.FromTemplate
    | FromWorker
    | Signalled
    | Broke
    | Examinations
    | Queried
    | WritesDone
    | Tick
)


class Fork(Record, frozen=True):
    worker: int


class ForkStore(Record, frozen=True):
    """Have the next attempt's store ready."""


class OpenAttempt(Record, frozen=True):
    """Give the attempt its log folders and, on the first node, its store."""

    place: Place


class CloseStore(Record, frozen=True):
    pass


class StartWorker(Record, frozen=True):
    worker: int
    local_rank: int
    cold: bool
    in_place: bool = False


class TellKeeper(Record, frozen=True):
    worker: int
    message: m.ToKeeper


class TellProbes(Record, frozen=True):
    worker: int
    message: m.ToProbe


class Examine(Record, frozen=True):
    worker: int
    wake: bool


class ReadExaminations(Record, frozen=True):
    """Post what they found, as one Examinations."""


class AnswerUser(Record, frozen=True):
    ranks: tuple[RankEvidence, ...]


class GiveUp(Record, frozen=True):
    """The keeper does not answer: kill it and its tree from outside."""

    worker: int


class TellJob(Record, frozen=True):
    fact: p.Fact


class Announce(Record, frozen=True):
    """The node can start ranks."""


class TellCustody(Record, frozen=True):
    event: (
        node_snapshots.FromRank
        | node_snapshots.RankDied
        | node_snapshots.Flush
        | node_snapshots.Interrupted
    )


class Say(Record, frozen=True):
    text: str
    once: bool = False


Action = (
    Fork
    | ForkStore
    | OpenAttempt
    | CloseStore
    | StartWorker
    | TellKeeper
    | TellProbes
    | Examine
    | ReadExaminations
    | AnswerUser
    | GiveUp
    | TellJob
    | Announce
    | TellCustody
    | Injection
    | Say
)
Step = tuple[Node, list[Action]]
