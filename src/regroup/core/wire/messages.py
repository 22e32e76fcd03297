"""What the processes of one node say to each other. Paths are bytes: they need not be UTF-8."""

from regroup.core.diagnosis.evidence import Death, Diagnostics
from regroup.core.diagnosis.stragglers import Pace
from regroup.core.snapshot import coordinator
from regroup.core.snapshot.manifest import Sharing
from regroup.core.wire.imports import RecordedImport
from regroup.core.wire.record import Record

# Agent and template.


class Load(Record, frozen=True):
    """The template's first order: what to import, and how its workers run the command."""

    address: str
    mode: str
    python: str
    preload: tuple[str, ...]
    learn: bool
    unkillable_s: float
    restarts: bool = False  # Whether the job may have any.


class ForkWorker(Record, frozen=True):
    """Carries the keeper's channel."""

    worker: int


class ForkStore(Record, frozen=True):
    """Carries the store's channel and its listening socket."""


class ForkWriter(Record, frozen=True):
    """Carries the writer's channel."""


class ForkClient(Record, frozen=True):
    """Carries the client's channel and, on the node that hosts a TCPStore backend, its listener."""


class WriteShares(Record, frozen=True):
    """To the writer: this node's, of the ranks from `first` on."""

    write: coordinator.Write
    draft: str
    first: int
    buffers: tuple[str, ...]


class CommitShares(Record, frozen=True):
    commit: coordinator.Commit
    draft: str


class RemoveAtEnd(Record, frozen=True):
    """A temporary folder, to remove if the agent dies before it can."""

    folder: bytes


class Loaded(Record, frozen=True):
    cold_reason: str = ""


class LoadFailed(Record, frozen=True):
    reason: str
    status: int


ToTemplate = Load | ForkWorker | ForkStore | ForkWriter | ForkClient | RemoveAtEnd
FromTemplate = Loaded | LoadFailed
ToWriter = WriteShares | CommitShares

# Agent and keeper.


class Start(Record, frozen=True):
    """Run an attempt. An empty path leaves that stream on the console."""

    local_rank: int
    environment: dict[bytes, bytes]
    stdout: bytes = b""
    stderr: bytes = b""
    folder: bytes = b""  # Of those files, and of the error file.
    cold: bool = False
    cpus: tuple[int, ...] = ()


class CopyAhead(Record, frozen=True):
    """For a standby: this process runs the rank that it stands by for."""

    pid: int


class Preimport(Record, frozen=True):
    """For a standby: import these, as far as it has not yet."""

    imports: tuple[RecordedImport, ...]


class OnDevices(Record, frozen=True):
    """The GPUs on which a rank has a context, and the variables under which it made them."""

    devices: tuple[int, ...]
    uuids: tuple[str, ...]
    variables: dict[str, str]


class WatchCards(Record, frozen=True):
    """For a keeper: its tree is not gone until its memory on these GPUs is free again."""

    uuids: tuple[str, ...]


class Signal(Record, frozen=True):
    """Ask the rank to end. It goes to `pids`, else to a program's group, else to the worker."""

    signum: int
    pids: tuple[int, ...] = ()
    group: bool = False
    grace_s: float = 0.0  # How long those who got it are spared once the worker has gone.


class Warn(Record, frozen=True):
    """Pass on an early warning, unless the rank has had it from its sender or would die of it."""

    signum: int
    pids: tuple[int, ...] = ()
    group: bool = False


class Kill(Record, frozen=True):
    """SIGKILL for the worker; with `everything`, at once for its descendants too."""

    everything: bool = False


class Pause(Record, frozen=True):
    paused: bool


class Fence(Record, frozen=True):
    """Kill the whole tree at this moment, unless a later one comes first."""

    until: float


class Forked(Record, frozen=True):
    pid: int
    keeper: int = 0


class Unheard(Record, frozen=True):
    """The rank has no handler for this warning."""

    signum: int


class Unfit(Record, frozen=True):
    """A standby has found that this import would have gone otherwise in its own time."""

    module: str
    reason: str


class Died(Record, frozen=True):
    death: Death


class Swept(Record, frozen=True):
    """The keeper's last word. `stuck` describes the processes that SIGKILL did not end."""

    stuck: tuple[str, ...] = ()
    cards: tuple[str, ...] = ()  # The GPUs whose memory did not come back in time.


ToStandby = Start | CopyAhead | Preimport | OnDevices
ToKeeper = ToStandby | WatchCards | Signal | Warn | Kill | Pause | Fence
FromKeeper = Forked | Unheard | Unfit | Died | Swept

# Agent and probe.


class Attached(Record, frozen=True):
    """A probe's first word. Carries its abort flag's page, and the file for its stack dumps."""

    worker: int
    pid: int
    own: bool
    warm: bool
    thread: int = 0  # The probe's.


class Joining(Record, frozen=True):
    """The default process group is being built."""


class Joined(Record, frozen=True):
    """The default process group is built."""


class Reported(Record, frozen=True):
    """Sent when asked, and unasked when the script ends or calls `regroup.abort`."""

    diagnostics: Diagnostics


class Answering(Record, frozen=True):
    """The probe has the GIL, and a wait snapshot will follow."""


class Stall(Record, frozen=True):
    waited_s: float
    timeout_s: float
    place: int


class Moving(Record, frozen=True):
    """The stall is over."""


class Unwinding(Record, frozen=True):
    """The main thread has taken the abort."""


class Entered(Record, frozen=True):
    """A restartable function was called, for the `call`th time in this process."""

    call: int
    abort_timeout_s: float


class Left(Record, frozen=True):
    """That call is over."""


class Parked(Record, frozen=True):
    """The failed attempt is wiped from this process, which waits for the next."""


class CannotStay(Record, frozen=True):
    """NCCL cannot be aborted here. If `stuck`, the process cannot end by itself either."""

    reason: str
    stuck: bool


class WentCold(Record, frozen=True):
    """The worker differs from a cold one. Unless `late`, it starts over cold by itself."""

    reason: str
    late: bool
    recorded: str = ""  # The module at fault, if it was imported for this worker alone.


class Imported(Record, frozen=True):
    imports: tuple[RecordedImport, ...]


class AboutState(Record, frozen=True):
    state: str  # Which State of the script.
    message: coordinator.Open | coordinator.Vote | coordinator.Close


class Stepped(Record, frozen=True):
    """The rank has finished a step that `--inject` waits for."""

    step: int


class Share(Record, frozen=True):
    """One rank's, of the snapshot to restore."""

    rank: int
    path: str
    full: bool  # Else only its per-rank tensors are to be used.


class Opened(Record, frozen=True):
    buffers: tuple[str, str]  # The paths of this rank's.
    sharing: Sharing
    shares: tuple[Share, ...] = ()
    world_size: int = 0  # Of the attempt that took those.


class Granted(Record, frozen=True):
    state: str
    grant: coordinator.Grant = coordinator.Grant(None, None)
    opened: Opened | None = None  # In answer to an Open.
    refusal: str = ""


class Ask(Record, frozen=True):
    """Send diagnostics; with `deep`, a wait snapshot in it."""

    deep: bool = False


class Abort(Record, frozen=True):
    reason: str
    in_place: bool = False
    spoils: bool = False  # Some ranks may restart in place, and so abort their NCCL work.


class Resume(Record, frozen=True):
    start: Start


class Release(Record, frozen=True):
    """The restartable function has returned on every rank."""


class Dismiss(Record, frozen=True):
    """There will be no restart in this process: wait for nothing more."""


class Raise(Record, frozen=True):
    """An injected exception."""


class Hang(Record, frozen=True):
    """An injected hang."""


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
    | Imported
    | CannotStay
    | OnDevices
)
ToProbe = Ask | Granted | Abort | Resume | Release | Dismiss | Raise | Hang
