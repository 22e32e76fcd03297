"""`regroup drill`."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from regroup.cli import describe, flags, joining, machine
from regroup.core import config
from regroup.core.drill import runs
from regroup.core.spec import JobSpec, Refusal
from regroup.core.text import plain
from regroup.drill.runner import Interrupted, Runner, run_name
from regroup.drill.series import Unusable, compare, try_each
from regroup.drill.text import caveat, explanation, findings_table
from regroup.report.console import say

_HELP = f"""\
usage: regroup drill [--compare] [FLAGS] SCRIPT [ARGUMENTS...]

Run your job once for each kind of fault (raise, kill, hang, freeze, diverged, unhealthy), stop it
when it has recovered and trained on, and print a table. With its only node unhealthy, the job has
to end cleanly. The status is 1 if any recovery failed or could not be tried.

It takes the flags of `regroup run`, for one node. These differ:
  --compare               for a script with regroup.State: also run it with no fault, and say
                          whether the resumed runs reach the same state, or which part differs first
  --inject SPEC           one run for each, in place of the six, like kill:rank=0,after=30
                          or kill:step=100 (default: {config.DRILL_AFTER_S:g} s into training)
  --hang-timeout SECONDS  default {config.DRILL_HANG_TIMEOUT_S:g}
  --max-restarts N        default {runs.MAX_RESTARTS}
  --auto-resume-dir DIR   is left alone: each run has a scratch folder in its place
  --log-dir DIR           keep each run's output and report there (default: only on failure)"""

_WRITES = (
    "the script really runs. regroup's checkpoints go to a scratch folder, but the script's own"
    " checkpoints and logs do not: press Ctrl-C now if it would overwrite any that you need"
)


def main(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] in ("-h", "--help"):
        print(_HELP)
        return 0
    arguments, comparing = _take_compare(list(arguments))
    found, command = flags.parse(arguments, os.environ)
    joining.join(found, command)
    found.hang_timeout = found.hang_timeout or config.DRILL_HANG_TIMEOUT_S
    if found.max_restarts is None:
        found.max_restarts = runs.MAX_RESTARTS
    spec, notices = describe.describe(found, command, os.environ, needs_moment=not comparing)
    _check(spec)
    if spec.report:
        notices.append("--report has no effect: each run has its own, which --log-dir keeps")
    chosen = spec.logs.directory if spec.logs.directory != os.devnull else None
    folder, keep = _new_folder(chosen), bool(chosen)
    try:
        runner = Runner(spec, _spell_flags(found), folder, saves=bool(found.auto_resume_dir))
        unused = flags.ignored(arguments) + flags.replaced(arguments, os.environ)
        say(*unused, *notices, _WRITES)
        findings, lines = compare(runner, spec) if comparing else (try_each(runner, spec), [])
        failed = any(finding.failed for finding in findings)
        keep |= failed
    except Unusable as why:
        keep = True
        say(str(why))
        return 1
    except Interrupted as stop:
        say("the drill was interrupted")
        return 128 + stop.signum
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
    print(findings_table(findings), *map(plain, lines), sep="\n", flush=True)
    for number, finding in enumerate(findings, 1):
        if text := explanation(finding):
            say(text + f" Output: {runner.log(run_name(number, finding.fault))}" * finding.failed)
    if text := caveat(findings):
        say(text)
    if keep:
        say(f"each run's output and report are in {folder}")
    return int(failed)


def _take_compare(words: list[str]) -> tuple[list[str], bool]:
    """The script may have a `--compare` of its own. Ours has no script before it."""
    for at in (at for at, word in enumerate(words) if word == "--compare"):
        if flags.parse([*words[:at], "script"], {})[1] == ["script"]:
            return _take_compare(words[:at] + words[at + 1 :])[0], True
    return words, False


def _check(spec: JobSpec) -> None:
    if spec.cluster.max_nodes > 1:
        raise Refusal(
            "a drill runs on one node; give --nnodes 1, or use `regroup run --inject` on each node"
        )
    if not spec.max_restarts:
        raise Refusal("--max-restarts 0 allows no recovery to drill; give more, or leave it out")
    if any(fault.every_s for fault in spec.faults):
        raise Refusal(
            "--inject: a drill has one fault in each run; give after= or step=, not every="
        )
    if spec.nproc == 1 and spec.faults and all(map(runs.needs_peers, spec.faults)):
        raise Refusal("a hang shows only when another rank waits; give --nproc-per-node 2 or more")
    machine.check_command(spec)


def _spell_flags(found: argparse.Namespace) -> list[str]:
    """The flags spelt out again, but for those that each run has of its own."""
    own = ("inject", "report", "auto_resume_dir")
    return flags.spell({name: given for name, given in vars(found).items() if name not in own})


def _new_folder(parent: str | None) -> Path:
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="regroup-drill-", dir=parent))
    except OSError as error:
        where = parent or "the temporary folder"
        raise Refusal(
            f"cannot write to {where}: {error.strerror}; give another --log-dir"
        ) from None
