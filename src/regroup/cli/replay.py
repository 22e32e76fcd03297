"""`regroup replay`."""

from collections.abc import Iterable, Sequence

from regroup import __version__
from regroup.cli.parser import Parser, count
from regroup.core import trace
from regroup.core.spec import Refusal


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="regroup replay",
        description="Give a trace's events to this version's launcher, and compare its actions.",
    )
    parser.add_argument("file", help="what `regroup run --trace` wrote; - is standard input")
    state_help = "print the launcher's state after the event at that line"
    parser.add_argument("--state", type=count, metavar="LINE", help=state_help)
    flags = parser.parse_args(arguments)
    try:
        source = 0 if flags.file == "-" else flags.file
        with open(source, encoding="utf-8-sig", errors="replace", closefd=source != 0) as file:
            return _replay(file, flags.state)
    except OSError as error:
        why = f"{error.strerror}; give the file that `regroup run --trace` wrote"
        raise Refusal(f"cannot read {flags.file}: {why}") from error
    except trace.Unreadable as error:
        raise Refusal(f"{flags.file} {error}") from error


def _replay(lines: Iterable[str], state_at: int | None) -> int:
    events, last_line, end = 0, 0, ""
    try:
        for step in trace.replay(lines):
            events, last_line = events + 1, step.line + len(step.recorded)
            if step.replayed != step.recorded:
                print(f"line {step.line}: the actions differ")
                print(f"recorded: {step.recorded!r}\nreplayed: {step.replayed!r}")
                return 1
            if state_at is not None and last_line >= state_at:
                print(trace.state_line(step.launcher.parts, __version__), end="")
                return 0
    except trace.CutShort:
        end = "; the file is cut short there"
    if not events:
        raise trace.Unreadable("holds no event; give the file that `regroup run --trace` wrote")
    if state_at is not None:
        raise trace.Unreadable(f"ends at line {last_line}; give --state no more than that")
    print(f"{events:,} events replayed, each with the same actions{end}")
    return 0
