"""What a launcher can have its agent do. Orders for its rendezvous client are in `wire`."""

from typing import Literal

from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.incident import Incident
from regroup.core.events import News
from regroup.core.intervention import Reply, Request
from regroup.core.snapshot.manifest import Sharing
from regroup.core.snapshot.placement import Source, ToWrite
from regroup.core.spec import Place
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire.peers import PeerMessage
from regroup.core.wire.polls import Poll, Promise, ToMember
from regroup.core.wire.record import Record
from regroup.core.wire.rendezvous import Entry, ToClient
from regroup.core.wire.snapshots import BufferId, Commit, Remote, Whole, Write


class Say(Record, frozen=True, tag="action.say"):
    text: str
    once: bool = False


class Show(Record, frozen=True, tag="action.show"):
    """Put it into words for the console, if it has any."""

    decision: p.Decision


class AnswerUser(Record, frozen=True, tag="action.answer-user"):
    ranks: tuple[RankEvidence, ...]


class Exit(Record, frozen=True, tag="action.exit"):
    status: int


# Processes.


class Template(Record, frozen=True, tag="action.template"):
    do: Literal["ping", "kill", "start", "reload"]


class Store(Record, frozen=True, tag="action.store"):
    do: Literal["prepare", "close"]  # The next attempt's, and this one's.


class OpenAttempt(Record, frozen=True, tag="action.open-attempt"):
    """Give the attempt its log folders and, on the first node, its store."""

    place: Place


class Fork(Record, frozen=True, tag="action.fork"):
    worker: int


class StartWorker(Record, frozen=True, tag="action.start-worker"):
    worker: int
    local_rank: int
    cold: bool
    in_place: bool = False


class TellKeeper(Record, frozen=True, tag="action.tell-keeper"):
    worker: int
    message: m.ToKeeper


class TellProbes(Record, frozen=True, tag="action.tell-probes"):
    worker: int
    message: m.ToProbe


class KillKeeper(Record, frozen=True, tag="action.kill-keeper"):
    """Kill it and its tree from outside, and tell of that as it would have."""

    worker: int


class Examine(Record, frozen=True, tag="action.examine"):
    worker: int
    wake: bool


class ReadExaminations(Record, frozen=True, tag="action.read-examinations"):
    """Post what they found, as one Examinations."""


class CheckHealth(Record, frozen=True, tag="action.check-health"):
    """It is answered by one HealthChecked; each start of a check has a timeout. One at a time."""

    directories: tuple[bytes, ...] = ()  # Of the checkpoints, as far as they are known.


class RunHook(Record, frozen=True, tag="action.run-hook"):
    """`--on-incident`, for this incident of the report."""

    incident: Incident
    then: str  # What follows from it, as in its Verdict.


# Other launchers.


class Watch(Record, frozen=True, tag="action.watch"):
    """Hold an idle connection to that launcher's port."""

    node: str
    address: tuple[str, int]


class Unwatch(Record, frozen=True, tag="action.unwatch"):
    node: str


class SendToMember(Record, frozen=True, tag="action.send-to-member"):
    """In any attempt, and also to a spare. If it is lost, nobody is told."""

    node: str
    address: tuple[str, int]
    message: ToMember


# Snapshots.


class Identify(Record, frozen=True, tag="action.identify"):
    """Sign and verify peer messages as this member of this job."""

    node: str
    nonce: str


class ResetPeers(Record, frozen=True, tag="action.reset-peers"):
    """Close the connections of earlier attempts."""

    attempt: int


class CheckPeers(Record, frozen=True, tag="action.check-peers"):
    """Close the connections that have gone unanswered for too long."""


class SendToPeer(Record, frozen=True, tag="action.send-to-peer"):
    node: str
    address: tuple[str, int]
    message: PeerMessage
    attach: BufferId | None = None  # A replica of it.


class FillBuffer(Record, frozen=True, tag="action.fill-buffer"):
    buffer: BufferId
    data: bytes


class Transfer(Record, frozen=True, tag="action.transfer"):
    """Copy that part of each share into a buffer. It is answered by one Transferred."""

    number: int
    part: Literal["replica", "rows"]
    shares: tuple[tuple[Remote, BufferId], ...]


class CancelTransfers(Record, frozen=True, tag="action.cancel-transfers"):
    """All that are under way. They may still be answered."""


class CheckRoom(Record, frozen=True, tag="action.check-room"):
    state: str
    needed: int  # Bytes, for all of its buffers.


class FreeBuffers(Record, frozen=True, tag="action.free-buffers"):
    buffers: tuple[BufferId, ...]


class FreeReplicas(Record, frozen=True, tag="action.free-replicas"):
    state: str


class FreeState(Record, frozen=True, tag="action.free-state"):
    """Free all of its buffers, except those that hold a part of `but`."""

    state: str
    but: Whole | None = None


class SetAside(Record, frozen=True, tag="action.set-aside"):
    """The checkpoints after the request's step. It is answered by one fact of this name."""

    attempt: int
    request: Request
    generation: int  # The next attempt's, which begins with this.


class GiveBuffers(Record, frozen=True, tag="action.give-buffers"):
    """Answer a rank's Open with where its buffers are, and the shares to restore from."""

    worker: int
    granted: m.Granted
    attempt: int
    sharing: Sharing
    shares: tuple[Source, ...]
    world_size: int  # Of the attempt that took those.


class LockDirectory(Record, frozen=True, tag="action.lock-directory"):
    """Against other jobs, and against this job's earlier generations."""

    directory: bytes
    generation: int = 0


class TellWriter(Record, frozen=True, tag="action.tell-writer"):
    """With `commit`, commit the checkpoint. Else write these shares of it."""

    write: Write
    place: Place
    shares: tuple[ToWrite, ...] = ()
    commit: Commit | None = None
    generation: int = 0


class KillWriter(Record, frozen=True, tag="action.kill-writer"):
    state: str


ForBuffers = (
    FillBuffer
    | Transfer
    | CancelTransfers
    | CheckRoom
    | FreeBuffers
    | FreeReplicas
    | FreeState
    | GiveBuffers
)
ForSnapshots = (
    Identify
    | ResetPeers
    | CheckPeers
    | SendToPeer
    | SendToMember
    | LockDirectory
    | TellWriter
    | KillWriter
)
Action = (
    Say
    | Show
    | AnswerUser
    | Reply
    | SetAside
    | Exit
    | Template
    | Store
    | OpenAttempt
    | Fork
    | StartWorker
    | TellKeeper
    | TellProbes
    | KillKeeper
    | Examine
    | ReadExaminations
    | CheckHealth
    | RunHook
    | Watch
    | Unwatch
    | ForBuffers
    | ForSnapshots
    | ToClient
)
Output = Action | News | PeerMessage | Entry | Poll | Promise  # Of one of the launcher's parts.
