"""`regroup drill`."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from regroup.cli import describe, flags, machine
from regroup.cli.rehearsal import Interrupted, Stage, say
from regroup.core import drill
from regroup.core.drill import Finding
from regroup.core.spec import JobSpec, Refusal
from regroup.report.drill import explanation, findings_table, name_fault

_HELP = f"""\
usage: regroup drill [FLAGS] SCRIPT [ARGUMENTS...]

Run your job once for each kind of fault (raise, kill, hang, freeze), stop it when it has recovered
and trained on, and print a table. The status is 1 if any recovery failed or could not be tried.

It takes the flags of `regroup run`, for one node. These differ:
  --inject SPEC           one run for each, in place of the four, like kill:rank=0,after=30
                          (default: {drill.AFTER_S:g} s into training)
  --hang-timeout SECONDS  default {drill.HANG_TIMEOUT_S:g}
  --max-restarts N        default {drill.MAX_RESTARTS}
  --log-dir DIR           keep each run's output and report there (default: only on failure)"""


def main(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] in ("-h", "--help"):
        print(_HELP)
        return 0
    found, command = flags.parse(arguments, os.environ)
    found.hang_timeout = found.hang_timeout or drill.HANG_TIMEOUT_S
    if found.max_restarts is None:
        found.max_restarts = drill.MAX_RESTARTS
    spec, notices = describe.describe(found, command, os.environ)
    _check(spec)
    if spec.report:
        notices.append("--report has no effect: each run has its own, which --log-dir keeps")
    chosen = spec.logs.directory if spec.logs.directory != os.devnull else None
    stage = Stage(spec, _words(found))
    folder, keep = _new_folder(chosen), bool(chosen)
    try:
        say(*notices)
        findings = _run_all(stage, spec, folder)
        failed = any(finding.failed for finding in findings)
        keep |= failed
    except Interrupted as stop:
        say("the drill was interrupted")
        return 128 + stop.signum
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
    print(findings_table(findings), flush=True)
    for number, finding in enumerate(findings, 1):
        if text := explanation(finding):
            say(text + f" Output: {_stem(folder, number, finding.fault.kind)}.log" * finding.failed)
    if keep:
        say(f"each run's output and report are in {folder}")
    return int(failed)


def _check(spec: JobSpec) -> None:
    if spec.cluster.max_nodes > 1:
        raise Refusal(
            "a drill runs on one node; give --nnodes 1, or use `regroup run --inject` on each node"
        )
    if not spec.max_restarts:
        raise Refusal("--max-restarts 0 allows no recovery to drill; give more, or leave it out")
    if any(fault.every_s for fault in spec.faults):
        raise Refusal("--inject: a drill has one fault in each run; give after=, not every=")
    if spec.nproc == 1 and spec.faults and all(map(drill.needs_peers, spec.faults)):
        raise Refusal("a hang shows only when another rank waits; give --nproc-per-node 2 or more")
    machine.check_command(spec)


def _words(found: argparse.Namespace) -> list[str]:
    """The flags spelt out again, but for those that each run has of its own."""
    words = []
    for name, given in vars(found).items():
        if given is not None and name not in ("inject", "report"):
            flag = f"--{name.replace('_', '-')}"
            values = given if isinstance(given, list) else [given]
            words += [flag if value is True else f"{flag}={value}" for value in values]
    return words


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


def _stem(folder: Path, number: int, kind: str) -> Path:
    return folder / f"{number}-{kind}"


def _run_all(stage: Stage, spec: JobSpec, folder: Path) -> list[Finding]:
    faults = drill.plan(spec.faults, spec.nproc)
    findings: list[Finding] = []
    for number, fault in enumerate(faults, 1):
        if finding := drill.passed_over(fault, spec.nproc, findings):
            findings.append(finding)
        else:
            turn = f"[{number}/{len(faults)}]"
            say(f"{turn} {name_fault(fault)}, {fault.after_s:g} s into training")
            run = stage.run(fault, _stem(folder, number, fault.kind), turn)
            findings.append(drill.judge(fault, run))
    return findings
