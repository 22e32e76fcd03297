"""`regroup status`, as text."""

from collections.abc import Sequence
from datetime import timedelta

from regroup.core.status import JobStatus
from regroup.core.text import name_ranks, one_line, plain
from regroup.report.verdict import quote


def jobs_text(jobs: Sequence[JobStatus]) -> str:
    head = ("PID", "RUN ID", "NODE", "RANKS", "ATTEMPT", "INCIDENTS", "UP", "COMMAND")
    rows = [
        (
            *(job.pid, job.run_id, "waiting" if job.node_rank is None else job.node_rank),
            *(job.world_size, job.attempt, job.incidents),
            timedelta(seconds=round(job.uptime_s)),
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
    parts = [jobs_text([job]), table([head, *rows]) if rows else "No rank has started yet."]
    alike: dict[str, list[int]] = {}
    for rank in job.ranks:
        if rank.stack:
            alike.setdefault(rank.stack, []).append(rank.rank)
    parts += ["\n".join([f"{name_ranks(ranks)}:", *quote(stack)]) for stack, ranks in alike.items()]
    return plain("\n\n".join(parts))


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[plain(one_line(str(cell))) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )
