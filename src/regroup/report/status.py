"""`regroup status`, as text."""

from collections.abc import Sequence
from datetime import timedelta

from regroup.core.status import JobStatus
from regroup.core.text import counted, name_ranks, one_line, plain, quote
from regroup.report import time_words
from regroup.report.words import duration

# Less time than both since the last progress is no news.
_IDLE_S = 5.0
_IDLE_STEPS = 3


def jobs_text(jobs: Sequence[JobStatus], with_step: bool = False) -> str:
    """A new column would move COMMAND, so the step is only for a person to read."""
    step = ["STEP"] * with_step
    head = ("PID", "RUN ID", "NODE", "RANKS", "ATTEMPT", "INCIDENTS", "UP", *step, "COMMAND")
    rows = [
        (
            *(job.pid, job.run_id, "waiting" if job.node_rank is None else job.node_rank),
            *(job.world_size, job.attempt, job.incidents),
            timedelta(seconds=round(job.uptime_s)),
            *["-" if job.step is None else job.step] * with_step,
            " ".join(job.command),
        )
        for job in jobs
    ]
    return table([head, *rows])


def job_text(job: JobStatus) -> str:
    head = ("RANK", "PID", "STATE", "CPU", "WAITING", "LAST COLLECTIVE")
    rows = [
        (
            *(rank.rank, rank.pid, rank.state, f"{rank.cpu_share:.0%}"),
            f"{rank.waiting_s:g} s in {rank.waiting_in}" if rank.waiting_in else "-",
            rank.last_collective or "-",
        )
        for rank in job.ranks
    ]
    ranks = table([head, *rows]) if rows else _why_no_ranks(job)
    parts = [jobs_text([job]), _overview(job), ranks]
    alike: dict[str, list[int]] = {}
    for rank in job.ranks:
        if rank.stack:
            alike.setdefault(rank.stack, []).append(rank.rank)
    parts += ["\n".join([f"{name_ranks(whose)}:", *quote(stack)]) for stack, whose in alike.items()]
    return plain("\n\n".join(parts))


def _why_no_ranks(job: JobStatus) -> str:
    if job.node_rank is not None or not (job.spares or job.time or job.attempt or job.incidents):
        return "No rank has started yet."
    what = "is a spare" if job.spares else "has no ranks at present"
    return f"This node {what}. For the step and the ranks, ask on a node that has ranks."


def _overview(job: JobStatus) -> str:
    if job.max_restarts is None:
        return "Its launcher is of an earlier version, which does not tell its step or restarts."
    rows = [("Step:", _step(job))]
    if job.backend_trouble:
        rows.insert(0, ("Back end:", _backend(job)))
    if job.idle_s and job.idle_s > max(_IDLE_S, _IDLE_STEPS * (job.step_s or 0.0)):
        rows.append(("Progress:", f"none for {duration(job.idle_s)}"))
    if has_state := job.step is not None or job.snapshot_step is not None:
        rows.append(("Snapshot:", _saved(job.snapshot_step, job.snapshot_age_s)))
    if has_state or job.checkpoint_age_s is not None or job.failed_writes:
        rows.append(("Checkpoint:", _checkpoint(job)))
    rows += [("Directory:", one_line(each)) for each in job.checkpoint_directories or ()]
    left = f"{job.restarts_left} of {job.max_restarts} left"
    rows.append(("Restarts:", left if job.max_restarts else "none allowed (see --max-restarts)"))
    if job.spares:
        rows.append(("Spares:", counted(job.spares, "node")))
    if job.time:
        rows.append(("Useful time:", str(time_words.useful(job.time))))
    return table(rows)


def _backend(job: JobStatus) -> str:
    if job.backend_trouble == "full":
        return "full; no attempt can start until it has room"
    since = "" if job.backend_silent_s is None else f" for {duration(job.backend_silent_s)}"
    return f"out of reach{since}; no attempt can start until it is back"


def _step(job: JobStatus) -> str:
    if job.step is None:
        if job.node_rank is None:
            return "not known on a node that runs no ranks"
        return "not known: no loop of regroup.State has taken one"
    if not job.step_s:
        return str(job.step)
    each = f"{job.step_s * 1e3:.3g} ms" if job.step_s < 0.9995 else duration(job.step_s)
    return f"{job.step}, at {each} a step"


def _saved(step: int | None, age_s: float | None) -> str:
    if step is None:
        return "none" if age_s is None else f"none yet, after {duration(age_s)}"
    return f"step {step}" + ("" if age_s is None else f", {duration(age_s)} ago")


def _checkpoint(job: JobStatus) -> str:
    failed = f"; {counted(job.failed_writes, 'write')} failed" if job.failed_writes else ""
    return _saved(job.checkpoint_step, job.checkpoint_age_s) + failed


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[plain(one_line(str(cell))) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )
