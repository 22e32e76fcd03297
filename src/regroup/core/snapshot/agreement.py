"""Which checkpoint all ranks resume from, when each may see the disk differently.

Each rank checks its part of the newest checkpoint that it sees, and tells what it has found. They
all get the same answer, and ask again until they have all found one checkpoint whole, or none.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from regroup.core.snapshot import saving
from regroup.core.wire.record import Record
from regroup.core.wire.snapshots import Agreed, Checkpoint, Finding


class Search(Record, frozen=True):
    """Where to look next."""

    at: int | None = None  # Another rank has seen this step, or a node has handed it on.
    damaged: tuple[Finding, ...] = ()  # Newest first.

    def step_among(self, listed: Sequence[int]) -> int:
        if self.at is not None:
            return self.at
        older = (step for step in listed if not self.damaged or step < self.damaged[-1].step)
        return max(older, default=-1)


def begin(
    directory: bytes, least: int, listed: Sequence[int], handed_on: Checkpoint | None
) -> Search:
    """What another node has just written may be in no rank's listing yet."""
    if handed_on is None or handed_on.directory != saving.shown(directory):
        return Search()
    return Search(handed_on.step if handed_on.step > max(listed, default=least - 1) else None)


def combine(findings: Collection[Finding]) -> Agreed:
    if refused := next((finding for finding in findings if finding.refusal), None):
        return Agreed(refused, True)
    step = max(finding.step for finding in findings)
    newest = [finding for finding in findings if finding.step == step]
    worst = max(newest, key=lambda finding: (bool(finding.damage), not finding.unreadable))
    if not worst.damage and len({finding.digest for finding in newest}) > 1:
        why = f"the ranks see different checkpoints of step {step}; is the storage shared?"
        worst = replace(worst, damage=why, unreadable=True)
    return Agreed(worst, len(newest) == len(findings))


def go_on(search: Search, agreed: Agreed) -> Search | None:
    """None if the search is over, with `agreed` as its result."""
    finding = agreed.finding
    if finding.refusal:
        return None
    if finding.damage:
        return Search(None, (*search.damaged, finding))
    return None if agreed.unanimous else replace(search, at=finding.step)
