"""What `regroup status` asks and is told. These are the keys of its `--json`."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from regroup.core.diagnosis import stacks
from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.hangs import stack_of
from regroup.core.diagnosis.waits import wait_snapshot_of
from regroup.core.intervention import Request
from regroup.core.report import Time
from regroup.core.wire.record import Record

BackendTrouble = Literal["out-of-reach", "full"]


class Query(Record, frozen=True, tag="Query"):
    """Its names on the wire are the released ones, so that a job can be asked after an upgrade."""

    ranks: bool = False
    stacks: bool = False
    # It comes as a file beside the answer, since it can outgrow any message.
    report: bool = msgspec.field(default=False, name="story")
    request: Request | None = None  # From `regroup restart` and `regroup drain`.


class RankStatus(msgspec.Struct, frozen=True):
    rank: int
    pid: int
    state: str
    last_collective: str | None
    waiting_in: str | None
    waiting_s: float
    cpu_share: float
    stack: str | None
    collectives: int = 0


class JobStatus(msgspec.Struct, frozen=True):
    run_id: str
    pid: int
    command: tuple[str, ...]
    world_size: int
    attempt: int
    incidents: int
    uptime_s: float
    ranks: tuple[RankStatus, ...] = ()
    node_rank: int | None = None  # None for a spare, and before the first attempt.
    # From here on, None is "not known". A launcher of an earlier version sends none of them.
    step: int | None = None
    step_s: float | None = None
    idle_s: float | None = None
    snapshot_step: int | None = None
    snapshot_age_s: float | None = None
    checkpoint_step: int | None = None
    checkpoint_age_s: float | None = None  # With none yet: how long a directory has waited for one.
    failed_writes: int | None = None
    restarts_left: int | None = None
    max_restarts: int | None = None
    spares: int | None = None
    time: Time | None = None
    backend_trouble: BackendTrouble | None = None
    backend_silent_s: float | None = None  # While it is out of reach: since its last answer.
    checkpoint_directories: tuple[str, ...] | None = None


def of_ranks(ranks: Sequence[RankEvidence], with_stacks: bool) -> tuple[RankStatus, ...]:
    return tuple(_of_rank(rank, with_stacks) for rank in ranks)


def _of_rank(rank: RankEvidence, with_stack: bool) -> RankStatus:
    wait_snapshot, last = wait_snapshot_of(rank), None
    if history := wait_snapshot.histories.get(wait_snapshot.newest):
        call = max(history.recent, key=lambda call: call.seq)
        last = f"#{call.seq} {call} on {history.label}"
    wait = wait_snapshot.waits[0] if wait_snapshot.waits and not rank.death else None
    return RankStatus(
        rank.rank,
        rank.pid,
        _state(rank),
        last,
        wait.op if wait else None,
        round(wait.waited_s, 1) if wait else 0.0,
        round((rank.examined or wait_snapshot).cpu_share, 2),
        (stacks.show(stack_of(rank)) or None) if with_stack and not rank.death else None,
        rank.diagnostics.collectives,
    )


def _state(rank: RankEvidence) -> str:
    if rank.death:
        return "exited"
    if rank.examined:
        states = {"stopped": "stopped", "tracing-stop": "debugger", "disk-sleep": "in the kernel"}
        return states.get(rank.examined.state, "not answering")
    if wait_snapshot_of(rank).debugging:
        return "debugger"
    if rank.diagnostics.ended_at is not None:
        return "ending"
    return "waiting" if wait_snapshot_of(rank).waits else "running"
