"""What a launcher knows of its own machine's ranks. `ranks` has the rules.

Idle --Assigned--> Running --a rank fails--> Failed --EndAttempt or Stop--> Ending
  ^------------------+------------every rank swept or parked-----------------+
"""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from regroup.core.actions import Output
from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.drill.faults import Plan
from regroup.core.events import Unjudged
from regroup.core.spec import JobSpec, Place
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire.imports import RecordedImport
from regroup.core.wire.record import Record


class Idle(Record, frozen=True, tag="node.idle"):
    pass


class Running(Record, frozen=True, tag="node.running"):
    # What the leader has been told.
    training: bool = False
    returned: bool = False
    stalls: int = 0
    stock_at: float = math.inf  # When to fork standbys.
    # For `--inject`.
    armed: bool = False
    arm_at: float = math.inf
    caught_at: float = math.inf  # When an injected exception should long have ended the attempt.


class Failed(Record, frozen=True, tag="node.failed"):
    """The ranks are left as they are until the verdict, which needs their diagnostics."""

    unjudged: Unjudged | None = None
    told: Literal["", "victims", "cause"] = ""  # What the console has had meanwhile.


class Ending(Record, frozen=True, tag="node.ending"):
    reason: str = ""
    remind_at: float = math.inf
    close_store_at: float = math.inf
    last: bool = False  # No attempt follows.


class Rank(Record, frozen=True):
    """One rank of the current attempt."""

    worker: int
    evidence: RankEvidence
    probes: tuple[int, ...] = ()  # The pids of its Pythons that are attached.
    warm: bool = False
    joining: bool = False
    joined: bool = False
    asked: bool = False  # Its diagnostics are awaited.
    answering: bool = False
    stall: m.Stall | None = None
    stall_since: float = 0.0
    pace: Pace | None = None
    step: int = 0  # The highest that it has told of, for `--inject`.
    imports: tuple[RecordedImport, ...] = ()
    devices: m.OnDevices | None = None
    inside: m.Entered | None = None  # Its restartable function's call.
    staying: bool = False  # It is to restart in place.
    parked: bool = False  # It has left its function, and waits for the next attempt.
    resumed: bool = False
    swept: bool = False  # It and all that it started are gone.
    pinged_at: float = math.inf  # Since when its keeper owes an answer.
    # The steps by which it is ended. Each is a moment, or never.
    term_at: float = math.inf
    kill_at: float = math.inf
    give_up_at: float = math.inf

    @property
    def alive(self) -> bool:
        return self.evidence.death is None and not self.swept


class Standby(Record, frozen=True):
    """A worker that is forked ahead of the next attempt."""

    worker: int
    pid: int = 0
    has_imports: bool = False
    up_to_date: bool = False  # With its rank's imports.
    has_contexts: bool = False


class Collection(Record, frozen=True):
    """Diagnostics that have been asked for."""

    order: p.Collect
    purposes: tuple[p.Purpose, ...]  # All that get the answer.
    since: float
    deep: bool  # With stacks and waits.
    examined_at: float | None = None  # Never, once the findings have been asked for.
    evidence: tuple[RankEvidence, ...] = ()  # As it was when the examinations began.


class Template(Record, frozen=True):
    loaded: bool = False
    asked_at: float = math.inf  # Since when it owes an answer: to its start, or to a ping.
    tries: int = 0  # That are left, to replace it. Below 0: it has been given up.
    noticed: bool = False
    stale: bool = False  # What it has imported has changed on disk since.


class Health(Record, frozen=True):
    due: bool = True
    running: bool = False
    awaited: bool = False  # The job waits for the check that is running.
    passed: bool = False  # Some check has.
    failed: bool = False
    directories: tuple[bytes, ...] = ()  # Of the newest loop's checkpoints.


class Node(Record, frozen=True):
    spec: JobSpec
    host: str
    template: Template
    phase: Idle | Running | Failed | Ending = Idle()
    place: Place = Place(-1)
    ranks: tuple[Rank, ...] = ()
    standbys: Mapping[int, Standby] = {}  # By local rank.
    workers_made: int = 0
    cannot_preimport: frozenset[str] = frozenset()  # Modules, by name.
    cold: bool = False
    restarts: int = 0
    uses_groups: bool = False  # Some rank of some attempt has begun to build a process group.
    waited_s: Mapping[int, float] = {}  # By rank, over all attempts.
    plans: tuple[Plan, ...] = ()
    health: Health = Health()
    collection: Collection | None = None
    fence_at: float = math.inf
    pinged_at: float = 0.0  # When its own processes were last pinged.
    stop: int | None = None
    settle: p.Settle | None = None  # It is letting its ranks go for this,
    evicted: bool = False  # or because the job has gone on without it.

    def having(self, ranks: Iterable[Rank]) -> "Node":
        """This node, with newer records of some of its ranks."""
        newer = {rank.worker: rank for rank in ranks}
        return replace(self, ranks=tuple(newer.get(rank.worker, rank) for rank in self.ranks))

    @property
    def attempt(self) -> int:
        return self.place.attempt

    @property
    def evidence(self) -> tuple[RankEvidence, ...]:
        return tuple(rank.evidence for rank in self.ranks)


Step = tuple[Node, list[Output]]
