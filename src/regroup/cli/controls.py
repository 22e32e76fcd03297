"""What `regroup restart` and `regroup drain` share: finding the job, asking, and its answers."""

import argparse
import os
import select
import sys
from collections.abc import Iterator

from regroup.cli.parser import Parser, positive_seconds
from regroup.core import config
from regroup.core.intervention import Kind, Reply, Request, Subject
from regroup.core.spec import Refusal
from regroup.core.status import Query
from regroup.core.text import one_line, plain
from regroup.process import channel, jobs

_FOR_EVER_S = 1e9  # More would overflow a timeout.


def add_flags(parser: Parser) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB", help="a launcher's pid, or a run id")
    when = parser.add_mutually_exclusive_group()
    when.add_argument(
        "--wait",
        type=positive_seconds,
        default=config.STEP_END_S,
        metavar="SECONDS",
        help="how long to wait for a step's end, before it is called off (default %(default)g)",
    )
    when.add_argument(
        "--now",
        action="store_true",
        help="wait for no step's end; the steps since the last snapshot are done again",
    )


def find(name: str | None, kind: Kind) -> str:
    """The launcher's address. For a restart, any of the job's on this machine will do."""
    if name is None:
        found = jobs.every()
    else:  # A number may be meant as a step, or be the pid of a job that has ended.
        found = jobs.named(name, several=kind == "restart", by_prefix=not name.isdigit())
    if not found and name is None:
        raise Refusal("no job of yours is running on this machine; only its owner can do this", 1)
    if not found:
        hint = ". A checkpoint's step goes after --from" if kind == "restart" else ""
        raise Refusal(f"no running job of yours matches {name!r}; {jobs.LISTED}{hint}", 1)
    alike = {(job.run_id, job.command) for job in found.values()}
    nodes = [job.node_rank for job in found.values() if job.node_rank is not None]
    if len(found) > 1 and (kind != "restart" or len(alike) > 1 or len(set(nodes)) < len(nodes)):
        raise Refusal(f"you have several launchers on this machine; name one. {jobs.LISTED}", 1)
    return min(found, key=lambda address: found[address].node_rank is None)


def new_request(flags: argparse.Namespace, kind: Kind) -> Request:
    return Request(os.urandom(8).hex(), kind, None if flags.now else flags.wait)


def subject(address: str, kind: Kind) -> Subject:
    answer = next(_answers(address, Request("", kind, dry=True), config.ASK_JOB_S), None)
    if not isinstance(answer, Subject):
        raise Refusal(f"that launcher has ended, or is of a regroup that has no `{kind}`", 1)
    return answer


def ask(address: str, request: Request) -> int:
    """Print what happens, and return the status to exit with."""
    patience_s = (request.wait_s or 0) + config.RESUME_S
    try:
        for reply in _answers(address, request, patience_s):
            assert isinstance(reply, Reply)
            if reply.status:
                raise Refusal(reply.text, reply.status)
            print(plain(one_line(reply.text)), flush=True)
            if reply.status is not None:
                return 0
    except KeyboardInterrupt:
        print(f"regroup: the job has been asked, and the {request.kind} goes on", file=sys.stderr)
        raise
    raise Refusal(f"the launcher has ended before the {request.kind} was over; see its output", 1)


def _answers(address: str, request: Request, timeout_s: float) -> Iterator[Subject | Reply]:
    try:
        sock = channel.connect(address, min(timeout_s, _FOR_EVER_S))
    except OSError:
        return
    with sock:
        agent = channel.Channel(sock, Subject | Reply)
        agent.send(Query(request=request))
        while select.select([sock], [], [], min(timeout_s, _FOR_EVER_S))[0]:
            if (taken := agent.take()) is None:
                return
            yield taken[0]
    raise Refusal(
        f"no word from the job in {timeout_s:g} s; see `regroup status` and its output", 1
    )
