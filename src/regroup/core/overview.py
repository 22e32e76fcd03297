"""What the person on call wants to know first, for `regroup status` and the metrics."""

import msgspec

from regroup.core.launcher import Parts
from regroup.core.snapshot.state import current_directories
from regroup.core.status import BackendTrouble


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    """None: not known, as without State."""

    step: int | None = None
    step_s: float | None = None
    idle_s: float | None = None  # Since a rank of this node last finished a step or a collective.
    snapshot_step: int | None = None
    snapshot_age_s: float | None = None
    checkpoint_step: int | None = None  # The newest that this job has written or resumed from.
    checkpoint_age_s: float | None = None  # With none yet: how long a directory has waited for one.
    directories: tuple[bytes, ...] = ()
    failed_writes: int = 0
    restarts_left: int = 0
    max_restarts: int = 0
    spares: int = 0
    backend_trouble: BackendTrouble | None = None
    backend_silent_s: float | None = None


def overview(parts: Parts, now: float) -> Overview:
    job, spec, latest = parts.membership.job, parts.membership.spec, parts.snapshots.latest
    saves, begun = parts.snapshots.saves, job.attempt.number >= 0
    attempt = parts.progress.attempt
    moving = attempt is not None and not attempt.ended and attempt.moved_at <= now
    member = parts.membership
    away = bool(member.complaint or member.shares_outage)
    return Overview(
        backend_trouble="out-of-reach" if away else "full" if member.unwritable else None,
        backend_silent_s=round(now - member.lease.renewed_at, 3)
        if away and member.lease.held
        else None,
        idle_s=round(now - attempt.moved_at, 3) if attempt and moving else None,
        step=parts.progress.step,
        step_s=parts.progress.step_s,
        snapshot_step=latest[0] if latest else None,
        snapshot_age_s=round(now - latest[1], 3) if latest else None,
        checkpoint_step=saves.step,
        checkpoint_age_s=None if saves.at is None else round(now - saves.at, 3),
        directories=tuple(sorted({*current_directories(parts.snapshots).values()} - {b""})),
        failed_writes=saves.failed,
        restarts_left=max(spec.max_restarts - job.restarts, 0),
        max_restarts=spec.max_restarts,
        spares=len(job.usable.keys() - job.attempt.present) if begun else 0,
    )
