"""What the agents of a job send each other directly. All of it is about snapshots."""

from regroup.core.snapshot import coordinator
from regroup.core.wire.record import Record


class Relay(Record, frozen=True):
    """A rank's word, to its node's replica peer, which keeps the copy and then passes the word on.

    So a vote that the coordinator counts has a copy on a second node.
    """

    word: coordinator.FromRank | coordinator.Gone
    known: coordinator.Whole | None = None  # The sender's newest. The copy is for the other buffer.
    copy: bytes = b""


class Want(Record, frozen=True):
    """It is answered to the sender's assignment, never to the connection that asked."""

    rank: int
    full: bool
    offset: int


class Chunk(Record, frozen=True):
    rank: int
    size: int  # Of the whole share.
    offset: int
    data: bytes


ToCoordinator = (
    coordinator.FromRank
    | coordinator.Gone
    | coordinator.Flush
    | coordinator.FromWriter
    | coordinator.WriterLost
)
Body = ToCoordinator | Relay | coordinator.Tell | coordinator.Write | Want | Chunk


class PeerMessage(Record, frozen=True):
    sender: str
    number: int  # Rises, so that none counts twice.
    attempt: int
    state: str = ""
    body: Body | None = None  # None: the greeting that opens a connection.


class Signed(Record, frozen=True):
    content: bytes
