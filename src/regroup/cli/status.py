"""`regroup status`."""

import sys
from collections.abc import Sequence

import msgspec

from regroup.cli.parser import Parser
from regroup.core.spec import Refusal
from regroup.core.status import JobStatus, Query
from regroup.process import channel
from regroup.report.status import job_text, jobs_text

_LIST_S = 2.0
_RANKS_S = 15.0


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="regroup status",
        description="List your running jobs. For the job named, or the only one, show each rank.",
    )
    parser.add_argument("job", nargs="?", metavar="JOB", help="a launcher's pid, or a run id")
    parser.add_argument("--stacks", action="store_true", help="show each rank's Python stack")
    parser.add_argument("--json", action="store_true", help="print a JSON list of jobs")
    flags = parser.parse_args(arguments)
    jobs = {}
    for pid, address in channel.jobs_of_this_user().items():
        if job := _ask(address, Query(), _LIST_S):
            jobs[address] = job
        elif flags.job in (None, str(pid)):
            silent = f"the job of pid {pid} does not answer; is it suspended?"
            if flags.job:
                raise Refusal(silent, 1)
            print(f"regroup: {silent}", file=sys.stderr)
    if flags.job is not None:
        jobs = _chosen(jobs, flags.job)
    elif flags.stacks and len(jobs) > 1:
        raise Refusal("several jobs are running; name one by its pid or run id", 1)
    if len(jobs) == 1:
        [address] = jobs
        jobs[address] = _ask(address, Query(True, flags.stacks), _RANKS_S) or jobs[address]
    found = list(jobs.values())
    if flags.json:
        print(msgspec.json.format(msgspec.json.encode(found)).decode())
    elif found:
        print(job_text(found[0]) if len(found) == 1 else jobs_text(found))
    else:
        print("No job of yours is running on this machine.")
    return 0


def _chosen(jobs: dict[str, JobStatus], name: str) -> dict[str, JobStatus]:
    exact = {address: job for address, job in jobs.items() if name in (str(job.pid), job.run_id)}
    chosen = exact or {address: job for address, job in jobs.items() if job.run_id.startswith(name)}
    if len(chosen) != 1:
        problem = "several of your jobs match" if chosen else "no running job of yours matches"
        raise Refusal(f"{problem} {name!r}; `regroup status` lists their pids", 1)
    return chosen


def _ask(address: str, query: Query, timeout_s: float) -> JobStatus | None:
    try:
        with channel.connect(address, timeout_s) as sock:
            agent = channel.Channel(sock, JobStatus)
            agent.send(query)
            taken = agent.take()
    except OSError:
        return None
    return taken[0] if taken else None
