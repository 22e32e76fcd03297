"""What the launchers of an attempt send each other directly, since it is too much for the log."""

from regroup.core.diagnosis.stragglers import Pace
from regroup.core.wire.record import Record
from regroup.core.wire.snapshots import (
    Answer,
    Footprint,
    FromLoop,
    Grant,
    Saves,
    Whole,
    Write,
    WriterNews,
)


class FromRanks(Record, frozen=True, tag="peer.from-ranks"):
    """Each of them has said this."""

    ranks: tuple[int, ...]
    message: FromLoop


class Gone(Record, frozen=True, tag="peer.gone"):
    ranks: tuple[int, ...]


class Relay(Record, frozen=True, tag="peer.relay"):
    """To the node's replica peer, which stores the replica and only then tells the coordinator."""

    message: FromRanks | Gone  # Of one rank.
    known: Whole | None = None  # The sender's newest,
    safe: Whole | None = None  # and its newest with replicas.
    replica: bool = False  # One is attached.


class Tell(Record, frozen=True, tag="peer.tell"):
    ranks: tuple[int, ...]  # In order. With none, it tells every node what is whole.
    grant: Grant
    safe: Whole | None = None
    saves: Saves | None = None


class Flush(Record, frozen=True, tag="peer.flush"):
    """The whole snapshot is wanted on disk."""

    announce: bool = False  # Say when it is there.


class Reply(Record, frozen=True, tag="peer.reply"):
    ranks: tuple[int, ...]  # In order.
    answer: Answer


class Free(Record, frozen=True, tag="peer.free"):
    """No rank will use this State's buffers again in this attempt."""

    but: Whole | None  # A restart may still need this.


class AskRoom(Record, frozen=True, tag="peer.ask-room"):
    """For every node: have you the memory to replicate snapshots of this size?"""

    footprint: Footprint


class Room(Record, frozen=True, tag="peer.room"):
    shortage: str = ""


class Replicate(Record, frozen=True, tag="peer.replicate"):
    """For every node: `safe` has its replicas. Now copy your peer's shares of `whole`, if any."""

    safe: Whole | None
    whole: Whole | None
    buffer: int  # Which of the replica peer's to fill.


class Replicated(Record, frozen=True, tag="peer.replicated"):
    error: str = ""
    shortage: str = ""  # Of memory, which another try would not mend.


Up = FromRanks | Gone | Flush | WriterNews | Room | Replicated  # To the first node,
Down = Tell | Reply | Free | Write | AskRoom | Replicate  # and from it.


class Bundle(Record, frozen=True, tag="peer.bundle"):
    """What a group of nodes has said, each with the State that it is about."""

    items: tuple[tuple[str, Up], ...]


class Paces(Record, frozen=True, tag="peer.paces"):
    """Those of all ranks of a node, or of a group of nodes."""

    ranks: dict[int, Pace]


Body = Up | Down | Relay | Bundle | Paces


class PeerMessage(Record, frozen=True, tag="peer.message"):
    sender: str
    attempt: int
    state: str = ""  # Empty if it is about every State.
    body: Body | None = None  # None: the greeting that opens a connection.
    number: int = 0  # Rises, so that none counts twice.
    data: bytes = b""  # The replica that is attached.
    node_rank: int = 0  # The sender's.


class Signed(Record, frozen=True):
    content: bytes
