"""`regroup restart`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from regroup.cli import controls, script_check
from regroup.cli.parser import Parser
from regroup.core.errors import StateError
from regroup.core.intervention import Request, Subject
from regroup.core.spec import Refusal
from regroup.state.checkpoint import rollback


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="regroup restart",
        description="Restart a running job at a step's end, with its script as it is on disk now."
        " It spends no restart of --max-restarts.",
    )
    controls.add_flags(parser)
    parser.add_argument(
        "--from",
        dest="checkpoint",
        metavar="STEP",
        help="go back to this checkpoint; later ones are set aside, not deleted",
    )
    flags = parser.parse_args(arguments)
    step = None if flags.checkpoint is None else _step(flags.checkpoint)
    address = controls.find(flags.job, "restart")
    subject, request = controls.subject(address, "restart"), controls.new_request(flags, "restart")
    script, cwd = os.fsdecode(subject.script), os.path.realpath(os.fsdecode(subject.cwd))
    if why := script_check.objection(script, subject.mode, cwd):
        raise Refusal(f"no restart: {why}", 1)
    if len(subject.directories) == 1:
        request = replace(request, state=next(iter(subject.directories)))
    if step is not None:
        request = _rolling_back(request, subject, step, Path(flags.checkpoint).parent)
    return controls.ask(address, request)


def _step(text: str) -> int:
    """As a number, or as `ls` and tab completion give it."""
    if not (match := re.fullmatch("(?:step-)?([0-9]{1,18})", Path(text.strip()).name)):
        raise Refusal(f"--from {text}: give a checkpoint's step, like 500, or its folder")
    return int(match[1])


def _rolling_back(request: Request, subject: Subject, step: int, named: Path) -> Request:
    loops = [pair for pair in subject.directories.items() if pair[1]]
    if not subject.has_ranks:
        raise Refusal("no rollback: this node runs no ranks; ask on one that does", 1)
    if len(loops) != 1:
        how = "several loops" if loops else "no loop"
        raise Refusal(
            f"no rollback: this node's ranks are in {how} of a regroup.State with a directory;"
            " --from needs one",
            1,
        )
    [(state, directory)] = loops
    own = Path(os.fsdecode(directory))
    if named != Path() and named.resolve() != own.resolve():
        raise Refusal(f"no rollback: the job's checkpoints are in {own}, not in {named}", 1)
    try:
        rollback.check(own, step)
    except StateError as error:
        raise Refusal(f"no rollback: {error}", 1) from error
    # It waits for no step's end, whose checkpoint could push that one out.
    return replace(request, wait_s=None, from_step=step, state=state, directory=directory)
