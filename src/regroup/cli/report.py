"""`regroup report`."""

import argparse
import gc
import os
import sys
import time
from collections.abc import Sequence
from typing import BinaryIO

from regroup.cli.parser import Parser, count
from regroup.core.report import Report
from regroup.core.spec import Refusal
from regroup.report import console
from regroup.report.files import replace_file
from regroup.report.reading import Unreadable, read_report
from regroup.report.summary import incident_text, report_text


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="regroup report",
        description="Show a job's useful time, its incidents, and what each cost.",
    )
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help="what --report wrote, or a running job's pid or run id; - reads stdin",
    )
    add("--html", metavar="OUT", help="also write it as one self-contained web page")
    add("--attempt", metavar="N", type=count, help="print only this attempt's incidents, in full")
    if not arguments:
        raise Refusal("name a running job's pid, which `regroup status` shows, or a --report file")
    flags = parser.parse_args(arguments)
    gc.disable()  # A long report is very many objects with no cycle, which it would walk in vain.
    try:
        _show(flags)
    finally:
        gc.freeze()  # Nor need it walk Jinja2 as Python exits.
        gc.enable()
    return 0


def _show(flags: argparse.Namespace) -> None:
    report, now = _read(flags.file)
    if flags.attempt is None:
        text = report_text(report, now)
    elif found := [each for each in report.incidents if each.attempt == flags.attempt]:
        text = "\n\n".join(map(incident_text, found))
    else:
        raise Refusal(f"attempt {flags.attempt} has no incident; leave --attempt out to see all", 1)
    if flags.html is not None:
        from regroup.report.page import page  # Not before: Jinja2 is slow to import.

        _write(flags.html, page(report, now), flags.file)
    print(text, flush=True)
    if flags.html is not None:
        console.say(f"the page is {flags.html}")


def _read(name: str) -> tuple[Report, float | None]:
    """The report, and the time if it comes from the job itself."""
    try:
        if name == "-":
            return read_report(sys.stdin.buffer), None
        if name and os.sep not in name and not os.path.isfile(name) and (sent := _ask_job(name)):
            with sent:
                return read_report(sent), time.time()
        with open(name, "rb") as file:
            return read_report(file), None
    except Unreadable as why:
        raise Refusal(f"{'the input' if name == '-' else name} {why}", 1) from None
    except FileNotFoundError:
        raise Refusal(
            f"{name!r} is neither a file nor a running job of yours; for a job that has ended,"
            " name the file that its --report wrote",
            1,
        ) from None
    except OSError as error:
        raise Refusal(f"cannot read {name}: {error.strerror}; name a report's file", 1) from None


def _ask_job(name: str) -> BinaryIO | None:
    from regroup.process import jobs  # Not before: it imports much that a file does not need.

    if not (found := jobs.named(name)):
        return None
    [address] = found
    if not (sent := jobs.open_report(address)):
        raise Refusal(f"the job {name} did not send its report; name its --report file", 1)
    return sent


def _write(path: str, html: str, source: str) -> None:
    if os.path.isfile(path) and os.path.isfile(source) and os.path.samefile(path, source):
        raise Refusal(f"--html {path} is the report itself; name another file")
    try:
        replace_file(path, html.encode())
    except OSError as error:
        raise Refusal(
            f"cannot write --html {path}: {error.strerror}; name another file", 1
        ) from None
