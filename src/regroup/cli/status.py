"""`regroup status`."""

import sys
from collections.abc import Sequence

import msgspec

from regroup.cli.parser import Parser
from regroup.core import config
from regroup.core.spec import Refusal
from regroup.core.status import JobStatus, Query
from regroup.process import jobs
from regroup.report.status import job_text, jobs_text


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="regroup status",
        description="List your running jobs. For the job named, or the only one, show its step and"
        " speed, its last snapshot and checkpoint, the restarts left, and each rank.",
    )
    parser.add_argument("job", nargs="?", metavar="JOB", help="a launcher's pid, or a run id")
    parser.add_argument("--stacks", action="store_true", help="show each rank's Python stack")
    parser.add_argument("--json", action="store_true", help="print a JSON list of jobs")
    flags = parser.parse_args(arguments)
    found = jobs.every() if flags.job is None else jobs.named(flags.job)
    if flags.job is not None and not found:
        raise Refusal(f"no running job of yours matches {flags.job!r}; {jobs.LISTED}", 1)
    if flags.stacks and len(found) > 1:
        raise Refusal("several jobs are running; name one by its pid or run id", 1)
    in_full = None
    if len(found) == 1:
        [(address, job)] = found.items()
        in_full = _with_ranks(address, job, flags.stacks)
    shown = [in_full] if in_full else list(found.values())
    if flags.json:
        print(msgspec.json.format(msgspec.json.encode(shown)).decode())
    elif in_full:
        print(job_text(in_full))
    elif shown:
        print(jobs_text(shown, sys.stdout.isatty()))
    else:
        print("No job of yours is running on this machine.")
    return 0


def _with_ranks(address: str, job: JobStatus, stacks: bool) -> JobStatus | None:
    answer = jobs.ask(address, Query(ranks=True, stacks=stacks), config.ASK_JOB_S)
    if answer is None:
        why = "it may have just ended, or be suspended; ask again"
        text = f"the job of pid {job.pid} has not said what its ranks are doing: {why}"
        print(f"regroup: {text}", file=sys.stderr)
    return answer
