"""What the agents of a job send each other directly. All of it is about snapshots."""

from regroup.core import ledger
from regroup.core.record import Record


class Relay(Record, frozen=True):
    """A rank's word, to its node's buddy, which keeps the copy and then passes the word on.

    So a vote that the ledger counts has a copy on a second node.
    """

    word: ledger.FromRank | ledger.Gone
    known: ledger.Whole | None = None  # The sender's newest. The copy is for the other slot.
    copy: bytes = b""


class Want(Record, frozen=True):
    """It is answered to the sender's seat, never to the connection that asked."""

    rank: int
    full: bool
    offset: int


class Chunk(Record, frozen=True):
    rank: int
    size: int  # Of the whole share.
    offset: int
    data: bytes


ToLedger = ledger.FromRank | ledger.Gone | ledger.Flush | ledger.FromWriter | ledger.WriterLost
Body = ToLedger | Relay | ledger.Tell | ledger.Write | Want | Chunk


class Parcel(Record, frozen=True):
    sender: str
    number: int  # Rises, so that none counts twice.
    attempt: int
    series: str = ""
    body: Body | None = None  # None: the greeting that opens a connection.


class Sealed(Record, frozen=True):
    content: bytes
