"""What ranks, writers and the snapshot coordinator say to each other."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec
from msgspec.structs import astuple

from regroup.core.diagnosis.incident import Divergence
from regroup.core.wire.calls import Calls
from regroup.core.wire.record import Record

# Whether the lines that make a State can run again: they are in a `for`, in no loop, or neither.
Repeated = Literal["for", "never", "maybe"]
OnNan = Literal["restart", "skip", "ignore"]
Left = Literal["", "break", "end"]  # How a rank has left its loop. Empty: not, or by an exception.

PLAIN_BUFFERS = 2  # Of a rank: the whole snapshot's, and the one that is being filled.
BUFFERS = 4  # With the one that is being replicated, and the last that was.
FROZEN_BUFFER = -1  # The number of one more, for the frozen weights that all of those refer to.
NO_MEMORY = "there is too little memory"


class SnapshotName(Record, frozen=True):
    """It is in each vote, and in the manifest of each buffer, replica and checkpoint."""

    state: str  # Which loop of the script, as `snapshot/identity` has found.
    attempt: int  # The one that took it.
    step: int
    epoch: int = 0  # The end of an epoch has the same step as its last batch.

    @property
    def position(self) -> tuple[int, int]:
        return self.step, self.epoch


class Retention(Record, frozen=True):
    """Which checkpoints stay: the newest `keep`, and one for every `keep_every` steps."""

    keep: int = 3
    keep_every: int | None = None


class Footprint(Record, frozen=True):
    """What it takes to keep a share. Of a snapshot: the most that any of its shares takes."""

    size: int = 0
    replica_size: int = 0  # Of the part that no other node has.
    bound: bool = False  # That part is too much to send with the vote, and follows later.
    sharded: bool = False  # No node need have all of the job's tensors.
    rigid: bool = False  # Much of it is the rank's own, and would not suit another number of ranks.
    fixed: bool = False  # Another number of ranks could not resume from its checkpoint either.


def largest(footprints: Iterable[Footprint]) -> Footprint:
    return Footprint(*map(max, zip(*map(astuple, footprints), strict=True)))


class Whole(Record, frozen=True):
    """A snapshot that every rank has voted for."""

    name: SnapshotName
    buffer: int  # Which of each rank's it is in.
    serial: int = 0  # Counts the whole snapshots of its State.
    footprint: Footprint = Footprint()
    replica: int | None = None  # Which of the replica peers' buffers it is in, once it is.
    # Those of the loop that took it. A restarted script may pass through other loops first.
    directory: bytes = b""
    retention: Retention = Retention()
    foreign: bool = False  # Other nodes took it, so it cannot be written as it lies.
    outdated: bool = False  # A newer one was lost, so the disk may be further on.

    @property
    def age(self) -> tuple[int, int]:
        """Later snapshots have a greater one."""
        return self.name.attempt, self.serial

    @property
    def safety(self) -> tuple[int, int, bool]:
        """A snapshot's grows once more, when it has been replicated."""
        return *self.age, self.replica is not None

    @property
    def is_for_disk(self) -> bool:
        """Whether a last checkpoint is made of it. The untrained start is worth none."""
        return bool(self.directory and self.name.step)


class BufferId(Record, frozen=True, tag="share.buffer"):
    """A piece of a launcher's memory."""

    state: str
    kind: Literal["own", "replica", "fetched"]
    rank: int  # Counted within this launcher. Of a fetched share: within the job.
    buffer: int = 0

    @property
    def frozen(self) -> "BufferId":
        """For an own buffer: the one that has its frozen weights."""
        return BufferId(self.state, self.kind, self.rank, FROZEN_BUFFER)


class Remote(Record, frozen=True, tag="share.remote"):
    """Where another launcher has a share, or its replica."""

    address: tuple[str, int]
    buffer: BufferId
    name: SnapshotName


class Identity(Record, frozen=True, tag="rank.identity"):
    """What tells a loop from the script's others. A rank sends it to ask whose snapshots it has."""

    name: str = ""
    directory: bytes = b""
    output: bytes = b""  # A Trainer's own folder.
    place: str = ""  # A digest of the lines through which its State was made,
    line: str = ""  # and the last of them, for messages.
    repeated: Repeated = "maybe"
    earlier: str = ""  # Whose snapshots it had, if its State has outlived a restart.
    order: str = ""  # Its number in this attempt.
    twins: int = 0  # How many loops before it in this process cannot be told from it.
    settled_twins: int = 0  # Those of them that a restart in place does not run again.
    calls: Calls = Calls()  # What `place` is a digest of, to know it again after an edit.


class BackTo(Record, frozen=True):
    """The checkpoint of `regroup restart --from`."""

    step: int
    directory: bytes
    attempt: int  # The last one before the rollback.


class Named(Record, frozen=True, tag="answer.named"):
    """The answer to an Identity."""

    state: str
    identity: Identity  # Rank 0's.
    refusal: str = ""
    remark: str = ""  # About a snapshot that may have been meant, and is not its.
    lost_step: int | None = None  # Of its newest snapshot, if that has gone with a node.
    divergence: Divergence | None = None  # One that it has yet to get past.
    back_to: BackTo | None = None
    rolled_back: bool = False  # Now or earlier in this job.
    handed_on: "Checkpoint | None" = None  # By a node that has left. It may be yet to show.


class Finding(Record, frozen=True, tag="rank.finding"):
    """What a rank has found of the checkpoint of a step. -1: it sees no checkpoint."""

    step: int = -1
    digest: int = 0  # Tells two checkpoints of one step apart.
    damage: str = ""  # Why it cannot be used, so that an older one has to do.
    unreadable: bool = False  # That is an error of the storage, which may pass.
    refusal: str = ""  # Why no older one will do either.


class Agreed(Record, frozen=True, tag="answer.agreed"):
    """The answer to a Finding: the worst that any rank has found of the newest step."""

    finding: Finding
    unanimous: bool  # All ranks' were of that step.


class Resume(msgspec.Struct, frozen=True, kw_only=True):
    """Where a loop has gone on from. These are the report's keys."""

    attempt: int
    name: str | None = None
    step: int
    source: Literal["memory", "disk", "start"]
    checkpoint: str | None = None
    redone_steps: int | None = None  # None: another job did them, if any.


class Resumed(Record, frozen=True, tag="rank.resumed"):
    where: Resume
    overridden: tuple[str, ...] = ()  # Lines on the script's settings that saved ones replace.


class Checkpoint(msgspec.Struct, frozen=True):
    """A loop's last, or why that is not on disk. These are the report's keys."""

    step: int
    directory: str
    error: str | None = None


class Nonfinite(Record, frozen=True):
    """The first of a rank's tensors that was finite, and is no longer."""

    key: str
    nan: bool  # Else it holds an infinity.
    sampled: bool = False  # It is replicated, and the other ranks have not looked at all of it.
    injected: bool = False


class Open(Record, frozen=True, tag="rank.open"):
    """A rank begins its `loop`th loop of this attempt."""

    loop: int
    directory: bytes = b""
    retention: Retention = Retention()
    timed_saves: bool = True  # Else the votes say when to save.
    on_nan: OnNan = "restart"


class Vote(Record, frozen=True, tag="rank.vote"):
    """This rank's share of the snapshot is in its buffer, and no abort has touched it."""

    name: SnapshotName
    pause_s: float = 0.0
    step_s: float = 0.0  # 0: not known yet.
    save: bool = False
    last: bool = False  # The loop is over, and the rank waits until this is on disk.
    saved: bool = False  # It came from disk, or is the untrained start.
    unable: str = ""  # Why the rank has no share after all.
    buffer: int = 0
    footprint: Footprint = Footprint()
    length: int | None = None  # Of the epoch that it is in.
    checksums: Mapping[str, int] = {}  # Of what it has kept only a share of.
    thorough: bool = False  # Those are of each tensor.
    nonfinite: Nonfinite | None = None


class Save(Record, frozen=True, tag="rank.save"):
    """The loop has no step to do, and the rank waits until the whole snapshot is on disk."""


class Close(Record, frozen=True, tag="rank.close"):
    """The rank has left its loop."""

    left: Left = ""


class Drop(Record, frozen=True, tag="rank.drop"):
    """The script has let go of the State, and has begun another."""


class Unrestored(Record, frozen=True, tag="rank.unrestored"):
    """The rank cannot read what other nodes hold of the snapshot, and waits for an abort."""

    damage: str = ""  # Why no attempt will. Empty: the node has not answered.


class Pause(Record, frozen=True, tag="answer.pause"):
    """All that a rank has to know of pauses, which `snapshot/pausing` explains."""

    asking: str = ""  # The id of a request whose step is not chosen yet.
    snapshots: tuple[int, ...] = ()  # The steps' ends that were chosen in this attempt.
    hold: int | None = None  # The one of them at which to wait.


class CanPause(Record, frozen=True, tag="rank.can-pause"):
    id: str
    at: int


class Paused(Record, frozen=True, tag="rank.paused"):
    at: int
    step: int
    unkept: str = ""


FromLoop = (
    Identity
    | Open
    | Finding
    | Resumed
    | Unrestored
    | Vote
    | Save
    | Close
    | Drop
    | CanPause
    | Paused
)
Answer = Named | Agreed | Pause


class Grant(Record, frozen=True):
    """The answer to an Open, a Vote or a Save."""

    whole: Whole | None
    buffer: int | None  # The one to fill next. None: no more snapshots in this loop.
    interval: int = 1
    void: Literal["", "unequal", "unable"] = ""  # Why the snapshot that was voted for is not whole.
    unequal: tuple[str, ...] = ()  # The keys that each rank has to keep for itself, if known.
    unwritten: str = ""  # Why the last snapshot is not on disk, or why no more are taken.


class Saves(Record, frozen=True):
    """How the job's checkpoints stand."""

    step: int | None = None  # Of the newest.
    at: float | None = None  # When that was written or resumed from, or else the first was due.
    failed: int = 0

    def shifted(self, by_s: float) -> "Saves":
        """Between nodes, `at` counts from the moment of sending."""
        return Saves(self.step, None if self.at is None else self.at + by_s, self.failed)


class Write(Record, frozen=True, tag="coordinator.write"):
    """For every node: take your shares of this snapshot to disk."""

    serial: int
    whole: Whole
    salvage: bool = False  # The job is over, and what is left of its nodes writes all shares.


class Salvage(Record, frozen=True):
    """Which of a share goes to disk when nodes are lost."""

    lost: tuple[int, ...]  # The ranks of which only a replica is left.
    rows: bool  # It is this node that writes what DDP replicates.


class Commit(Record, frozen=True):
    """Make the shares a checkpoint or, after an error, remove them."""

    write: Write
    ranks: int
    error: str


class Copied(Record, frozen=True, tag="writer.copied"):
    """The writer has read the buffers."""

    serial: int


class Written(Record, frozen=True, tag="writer.written"):
    serial: int
    error: str = ""


class Committed(Record, frozen=True, tag="writer.committed"):
    serial: int
    error: str = ""


class WriterLost(Record, frozen=True, tag="writer.lost"):
    """It was killed or, with `stuck`, given up for that reason."""

    stuck: str = ""

    @property
    def why(self) -> str:
        return self.stuck or "its writer was killed"


WriterNews = Copied | Written | Committed | WriterLost
