"""`regroup replay`."""

from collections.abc import Sequence

from regroup.cli.parser import Parser
from regroup.core import trace
from regroup.core.spec import Refusal


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="regroup replay",
        description="Give a trace's events to this version's launcher, and compare its actions.",
    )
    parser.add_argument("file", help="what `regroup run --trace` wrote")
    parser.add_argument("--state", type=int, metavar="LINE", help="print the state after that line")
    flags, count = parser.parse_args(arguments), 0
    try:
        with open(flags.file, "rb") as file:
            for step in trace.replay(file):
                count += 1
                if step.replayed != step.recorded:
                    print(f"line {step.line}: the actions differ")
                    print(f"recorded: {step.recorded!r}\nreplayed: {step.replayed!r}")
                    return 1
                if flags.state is not None and step.line + len(step.recorded) >= flags.state:
                    print(trace.state_line(step.launcher.parts), end="")
                    return 0
    except OSError as error:
        raise Refusal(f"cannot read {flags.file}: {error.strerror}") from error
    except ValueError as error:
        raise Refusal(f"{flags.file} is no trace of this version of regroup ({error})") from error
    if not count or flags.state is not None:
        raise Refusal(f"{flags.file} ends after {count:,} events; is it a whole --trace file?")
    print(f"{count:,} events replayed, each with the same actions")
    return 0
