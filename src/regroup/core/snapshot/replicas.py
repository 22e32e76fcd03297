"""Which snapshot is replicated next, and which is the newest that would survive a node.

A small replica goes with its rank's vote, so such a snapshot is safe as soon as it is whole. Any
other is copied in the background by all nodes at once, one snapshot at a time: the newest whole one
when the last is done. Meanwhile ranks leave its buffer alone, and the safe one's too, so with four
buffers one is always free. The replica peers fill two buffers in turn.

Before that memory is taken, every node is asked whether it has room. If one has not, the attempt
does without replicas. The safe snapshot is then just the whole one, and names no replica.
"""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core.actions import Say
from regroup.core.wire.peers import AskRoom, Replicate, Replicated, Room
from regroup.core.wire.record import Record
from regroup.core.wire.snapshots import BUFFERS, Whole

# For those that are copied. One that goes with a vote has the number of its own buffer.
REPLICA_BUFFERS = (BUFFERS, BUFFERS + 1)
_GROWTH = 1.05  # A manifest varies a little, and that is worth no new question.


class Replicas(Record, frozen=True):
    safe: Whole | None = None
    announced: Whole | None = None  # The safe one that all nodes have been told of.
    copying: Whole | None = None  # With the buffer that its replicas go to,
    uncopied: int = 0  # the nodes that have yet to answer,
    error: str = ""  # and the first error among their answers.
    retry_at: float = 0.0
    failing: bool = False  # That has been said.
    allowed: float = 0.0  # The size of a share that there is room for.
    unasked: int = 0  # The nodes that have yet to say so.
    refused: bool = False

    @property
    def deadline(self) -> float:
        return self.retry_at or math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self.copying or self.unasked or self.retry_at)


Step = tuple[Replicas, list[AskRoom | Replicate | Say]]


def free_buffer(replicas: Replicas, whole: Whole | None) -> int:
    safe = replicas.safe if replicas.safe and replicas.safe.replica is not None else None
    return min(set(range(BUFFERS)) - {one.buffer for one in (whole, safe, replicas.copying) if one})


def free_replica_buffer(safe: Whole | None) -> int:
    first, second = REPLICA_BUFFERS
    return second if safe and safe.replica == first else first


def newer(safe: Whole | None, other: Whole | None) -> Whole | None:
    return max(filter(None, (safe, other)), key=lambda one: one.safety, default=None)


def note_whole(replicas: Replicas, whole: Whole, nodes: int) -> Replicas:
    """The nodes hear of it with their Grants."""
    if whole.replica is None and nodes > 1 and not replicas.refused:
        return replicas
    return replace(replicas, safe=whole, announced=whole)


def refuse(replicas: Replicas, whole: Whole | None, why: str) -> Step:
    if replicas.refused:
        return replicas, []
    back = "the newest checkpoint" if whole and whole.directory else "the start, with no directory"
    text = f"snapshots are not replicated: {why}. The loss of a node would go back to {back}"
    safe = newer(replicas.safe, whole)
    return replace(replicas, safe=safe, copying=None, retry_at=0.0, refused=True), [Say(text, True)]


def hear(replicas: Replicas, whole: Whole | None, news: Room | Replicated, now: float) -> Step:
    if isinstance(news, Room):
        replicas = replace(replicas, unasked=replicas.unasked - 1)
    if news.shortage:
        return refuse(replicas, whole, news.shortage)
    if isinstance(news, Room) or not (copied := replicas.copying):
        return replicas, []
    replicas = replace(replicas, uncopied=replicas.uncopied - 1, error=replicas.error or news.error)
    if replicas.uncopied:
        return replicas, []
    error, was_failing, step = replicas.error, replicas.failing, copied.name.step
    replicas = replace(replicas, copying=None, error="", failing=bool(error))
    if not error:
        replicas = replace(replicas, safe=newer(replicas.safe, copied))
        return replicas, [Say(f"step {step} is replicated again")] if was_failing else []
    safe = replicas.safe
    back = f"step {safe.name.step}" if safe else "the newest checkpoint, or the start"
    text = f"step {step} is not replicated: {error}. The loss of a node would go back to {back}"
    replicas = replace(replicas, retry_at=now + config.REPLICATE_AGAIN_S)
    return replicas, [] if was_failing else [Say(text)]


def advance(replicas: Replicas, whole: Whole | None, nodes: int, now: float) -> Step:
    if replicas.retry_at and now >= replicas.retry_at:
        replicas = replace(replicas, retry_at=0.0)
    safe, begun = replicas.safe, None
    # One that other nodes took is taken again as soon as it has been restored.
    if whole and not whole.foreign and nodes > 1 and not (safe and safe.name == whole.name):
        if whole.footprint.size >= replicas.allowed and not replicas.unasked:
            allowed = whole.footprint.size * _GROWTH + 1
            return replace(replicas, allowed=allowed, unasked=nodes), [AskRoom(whole.footprint)]
        if not replicas.is_busy:
            begun = whole
            copying = replace(whole, replica=free_replica_buffer(safe))
            replicas = replace(replicas, copying=copying, uncopied=nodes)
    if not begun and safe == replicas.announced:
        return replicas, []
    return replace(replicas, announced=safe), [Replicate(safe, begun, free_replica_buffer(safe))]
