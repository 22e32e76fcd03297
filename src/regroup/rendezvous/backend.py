"""The small interface through which nodes meet. Keys are relative to the job's id.

A Backend is one connection, for one thread.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol

# These two are the same in every version, so that one never takes another's job for deserted.
JOB_KEY = "charter"
LEASES = "claim/"


class Unavailable(Exception):
    """The call may or may not have taken effect, and can be made again."""


class Full(Unavailable):
    """The back end has no room for a write."""


class Gone(Exception):
    """What the back end held is lost to us for good."""


class Refused(Exception):
    """Another try would fare no better."""


class Denied(Refused):
    """The user, the password or the user's rights."""


class Backend(Protocol):
    local_address: str  # Of this end of the connection.

    def another(self) -> "Backend":
        """A connection for another thread. Any thread may ask."""

    def get(self, key: str) -> bytes | None: ...

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        """Store `value` if the key holds `expected`; None is no value. Returns what it holds."""

    def create(self, values: Mapping[str, bytes]) -> bool:
        """Store them if their keys are free. From one that is not, none is stored."""

    def clear(self, prefix: str) -> None:
        """Remove that key, and those that begin with it if the back end outlives the job."""

    def follow(self, log: str, start: int) -> Iterator[bytes]:
        """The values of `entry_key(log, n)` from `start` on, waiting for each."""

    def post(self, box: str, values: Sequence[bytes]) -> None: ...

    def collect(self, box: str) -> Iterator[bytes]:
        """Take what was posted, in order, waiting for each. A value may come twice."""

    def renew(self, node: str) -> None:
        """Renew the node's lease, for the node timeout from now."""

    def retire(self, node: str) -> None: ...

    def alive(self, nodes: Collection[str]) -> set[str]:
        """A lease may seem to last longer than the node timeout, but never less."""

    def is_deserted(self) -> bool:
        """Whether the back end holds only what a job that is no more has left."""

    def check_room(self) -> None:
        """Raise Full if a write would be refused. It stores nothing."""


def entry_key(log: str, number: int) -> str:
    return f"{log}/{number:012}"
