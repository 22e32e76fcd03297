"""What the processes of one node say to each other. Paths are bytes: they need not be UTF-8."""

from regroup.core.diagnosis.evidence import Death, Diagnostics
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.snapshot.manifest import Sharing
from regroup.core.wire import snapshots
from regroup.core.wire.imports import RecordedImport
from regroup.core.wire.progress import Progress
from regroup.core.wire.record import Record


class Ping(Record, frozen=True, tag="process.ping"):
    """For the template or a keeper, which answers at once unless it is stuck."""


class Pong(Record, frozen=True, tag="process.pong"):
    pass


# Agent and template.


class Load(Record, frozen=True, tag="template.load"):
    """The template's first order: what to import, and how its workers run the command."""

    address: str
    mode: str
    python: str
    preload: tuple[str, ...]
    learn: bool
    unkillable_s: float
    restarts: bool = False  # Whether the job may have any.


class ForkWorker(Record, frozen=True, tag="template.fork-worker"):
    """Carries the keeper's channel."""

    worker: int


class ForkStore(Record, frozen=True, tag="template.fork-store"):
    """Carries the store's channel and its listening socket."""


class ForkWriter(Record, frozen=True, tag="template.fork-writer"):
    """Carries the writer's channel."""


class ForkClient(Record, frozen=True, tag="template.fork-client"):
    """Carries the client's channel and, on the node that hosts the back end, its listener."""


class RemoveAtEnd(Record, frozen=True, tag="template.remove-at-end"):
    """A temporary folder, to remove if the agent dies before it can."""

    folder: bytes


class Reload(Record, frozen=True, tag="template.reload"):
    """Start over as a new interpreter in the same process, so that no fork and no order is lost."""


class Loaded(Record, frozen=True, tag="template.loaded"):
    cold_reason: str = ""


class ForkDone(Record, frozen=True, tag="template.fork-done"):
    pass


class LoadFailed(Record, frozen=True, tag="template.load-failed"):
    reason: str
    status: int


ToTemplate = Load | ForkWorker | ForkStore | ForkWriter | ForkClient | RemoveAtEnd | Reload | Ping
FromTemplate = Loaded | LoadFailed | Pong


# Agent and writer.


class WriteShares(Record, frozen=True, tag="writer.write-shares"):
    write: snapshots.Write
    draft: str
    shares: tuple[tuple[int, str, snapshots.Salvage | None], ...]  # As in `TellWriter`, with paths.
    job: str  # What it signs a directory's lock with.
    frozen: tuple[tuple[int, str], ...] = ()  # Each own share's rank, and its frozen weights' path.


class CommitShares(Record, frozen=True, tag="writer.commit-shares"):
    commit: snapshots.Commit
    draft: str


class Working(Record, frozen=True, tag="writer.working"):
    """From the writer: it is getting on."""

    pid: int


ToWriter = WriteShares | CommitShares
FromWriter = Working | snapshots.Copied | snapshots.Written | snapshots.Committed

# Agent and keeper. The keeper passes on what is for its standby, or from it.


class Start(Record, frozen=True, tag="standby.start"):
    """Run an attempt. An empty path leaves that stream on the console."""

    local_rank: int
    environment: dict[bytes, bytes]
    stdout: bytes = b""
    stderr: bytes = b""
    folder: bytes = b""  # Of those files, and of the error file.
    cold: bool = False
    cpus: tuple[int, ...] = ()
    reload: bool = False  # The user has asked for this restart, and may have changed any file.
    mixed: bool = False  # Some rank of the job gets a new process.


class CopyAhead(Record, frozen=True, tag="standby.copy-ahead"):
    """For a standby: this process runs the rank that it stands by for."""

    pid: int


class Preimport(Record, frozen=True, tag="standby.preimport"):
    """For a standby: import these, as far as it has not yet."""

    imports: tuple[RecordedImport, ...]


class OnDevices(Record, frozen=True, tag="probe.on-devices"):
    """The GPUs on which a rank has a context, and the variables under which it made them."""

    devices: tuple[int, ...]
    uuids: tuple[str, ...]
    variables: dict[str, str]


class WatchCards(Record, frozen=True, tag="keeper.watch-cards"):
    """For a keeper: its tree is not gone until its memory on these GPUs is free again."""

    uuids: tuple[str, ...]


class Signal(Record, frozen=True, tag="keeper.signal"):
    """Ask the rank to end. It goes to `pids`, else to a program's group, else to the worker."""

    signum: int
    pids: tuple[int, ...] = ()
    group: bool = False
    grace_s: float = 0.0  # How long those who got it are spared once the worker has gone.


class Warn(Record, frozen=True, tag="keeper.warn"):
    """Pass on an early warning, unless the rank has had it from its sender or would die of it."""

    signum: int
    pids: tuple[int, ...] = ()
    group: bool = False


class Kill(Record, frozen=True, tag="keeper.kill"):
    """SIGKILL for the worker; with `everything`, at once for its descendants too."""

    everything: bool = False


class Pause(Record, frozen=True, tag="keeper.pause"):
    paused: bool


class Fence(Record, frozen=True, tag="keeper.fence"):
    """Kill the whole tree at this moment, unless a later one comes first."""

    until: float


class Forked(Record, frozen=True, tag="keeper.forked"):
    pid: int
    keeper: int = 0


class Unheard(Record, frozen=True, tag="keeper.unheard"):
    """The rank has no handler for this warning."""

    signum: int


class CannotPreimport(Record, frozen=True, tag="keeper.unfit"):
    """A standby has found that this import would have gone otherwise in its own time."""

    module: str
    reason: str


class Stale(Record, frozen=True, tag="keeper.stale"):
    """Code that a standby holds has changed on disk. From now on it obeys only a cold Start."""

    reason: str
    in_template: bool = False
    with_regroup: bool = False  # regroup has changed too, and another template would run that.


class Died(Record, frozen=True, tag="keeper.died"):
    death: Death


class Swept(Record, frozen=True, tag="keeper.swept"):
    """The keeper's last word. `stuck` describes the processes that SIGKILL did not end."""

    stuck: tuple[str, ...] = ()
    cards: tuple[str, ...] = ()  # The GPUs whose memory did not come back in time.


ToStandby = Start | CopyAhead | Preimport | OnDevices
FromStandby = CannotPreimport | Stale
ToKeeper = ToStandby | WatchCards | Signal | Warn | Kill | Pause | Fence | Ping
FromKeeper = Forked | Unheard | FromStandby | Died | Swept | Pong

# Agent and probe.


class Attached(Record, frozen=True, tag="probe.attached"):
    """A probe's first word. Carries its abort flag's page, and the file for its stack dumps."""

    worker: int
    pid: int
    own: bool
    warm: bool
    thread: int = 0  # The probe's.


class Joining(Record, frozen=True, tag="probe.joining"):
    """The default process group is being built."""


class Joined(Record, frozen=True, tag="probe.joined"):
    """The default process group is built."""


class Reported(Record, frozen=True, tag="probe.reported"):
    """Sent when asked, and unasked when the script ends or calls `regroup.abort`."""

    diagnostics: Diagnostics


class Answering(Record, frozen=True, tag="probe.answering"):
    """The probe has the GIL, and a wait snapshot will follow."""


class Stall(Record, frozen=True, tag="probe.stall"):
    waited_s: float
    timeout_s: float
    place: int


class Moving(Record, frozen=True, tag="probe.moving"):
    """The stall is over."""


class Unwinding(Record, frozen=True, tag="probe.unwinding"):
    """The main thread has taken the abort."""


class Entered(Record, frozen=True, tag="probe.entered"):
    """A restartable function was called, for the `call`th time in this process."""

    call: int
    abort_timeout_s: float


class Left(Record, frozen=True, tag="probe.left"):
    """That call is over."""


class Parked(Record, frozen=True, tag="probe.parked"):
    """The failed attempt is wiped from this process, which waits for the next."""


class CannotStay(Record, frozen=True, tag="probe.cannot-stay"):
    """NCCL cannot be aborted here. If `stuck`, the process cannot end by itself either."""

    reason: str
    stuck: bool


class WentCold(Record, frozen=True, tag="probe.went-cold"):
    """The worker differs from a cold one. Unless `late`, it starts over cold by itself."""

    reason: str
    late: bool
    recorded: str = ""  # The module at fault, if it was imported for this worker alone.
    moved: bool = False  # That is now found in another place.


class Outdated(Record, frozen=True, tag="probe.outdated"):
    """regroup itself has changed on disk."""


class Edited(Record, frozen=True, tag="probe.edited"):
    """In place of a restart in this process: the new ones have read other code than it has."""

    file: str


class Imported(Record, frozen=True, tag="probe.imported"):
    imports: tuple[RecordedImport, ...]


class AboutState(Record, frozen=True, tag="probe.about-state"):
    state: str  # With an Identity, its `order`.
    message: snapshots.FromLoop


class Stepped(Record, frozen=True, tag="probe.stepped"):
    """The rank has finished a step that `--inject` waits for."""

    step: int


class Share(Record, frozen=True):
    """One rank's, of the snapshot to restore."""

    rank: int
    where: str | snapshots.Remote  # A path, if it is on this node.
    replica: bool = False
    rows: str = ""  # The path of its part of what DDP replicates, if that is to be used.
    frozen: str = ""  # The path of its frozen weights, if it is this node's own.


class Opened(Record, frozen=True):
    attempt: int
    buffers: tuple[str, ...]  # The paths of this rank's.
    sharing: Sharing
    shares: tuple[Share, ...] = ()
    world_size: int = 0  # Of the attempt that took those.
    secret: bytes = b""  # For other nodes' shares,
    silence_s: float = 0.0  # and how long to wait for them.
    frozen: str = ""  # The path of this rank's buffer for frozen weights.


class Granted(Record, frozen=True, tag="probe.granted"):
    state: str
    grant: snapshots.Grant = snapshots.Grant(None, None)
    opened: Opened | None = None  # In answer to an Open.
    refusal: str = ""
    answer: snapshots.Answer | None = None  # In place of a Grant.


class Ask(Record, frozen=True, tag="probe.ask"):
    """Send diagnostics, with a wait snapshot if `deep`."""

    deep: bool = False


class Abort(Record, frozen=True, tag="probe.abort"):
    reason: str
    in_place: bool = False
    spoils: bool = False  # Some ranks may restart in place, and so abort their NCCL work.


class Resume(Record, frozen=True, tag="probe.resume"):
    start: Start


class Release(Record, frozen=True, tag="probe.release"):
    """The restartable function has returned on every rank."""


class Dismiss(Record, frozen=True, tag="probe.dismiss"):
    """There will be no restart in this process: wait for nothing more."""


class Raise(Record, frozen=True, tag="probe.raise"):
    """An injected exception."""


class Hang(Record, frozen=True, tag="probe.hang"):
    """An injected hang."""


class Diverge(Record, frozen=True, tag="probe.diverge"):
    """An injected NaN, in the rank's next snapshot."""


FromProbe = (
    Attached
    | Joining
    | Joined
    | Reported
    | Answering
    | Stall
    | Moving
    | Pace
    | Entered
    | Left
    | Parked
    | Unwinding
    | AboutState
    | Stepped
    | WentCold
    | Outdated
    | Edited
    | Imported
    | CannotStay
    | OnDevices
    | Progress
)
ToProbe = Ask | Granted | Abort | Resume | Release | Dismiss | Raise | Hang | Diverge
