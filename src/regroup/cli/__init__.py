"""The `regroup` command. Each subcommand is imported only when it is asked for."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from regroup import __version__

_COMMANDS = {
    "run": "run a job, with torchrun's flags",
    "exec": "run a command that ends in torch's launcher, with regroup in its place",
    "status": "show what your running jobs are doing",
    "restart": "restart a running job with its script as it is now, or from a checkpoint",
    "drain": "take this node out of a running job",
    "check": "test whether this machine is fit to train",
    "report": "show a job's report, as text or as a web page",
    "drill": "try each kind of fault on your script, and time the recoveries",
    "export": "write a checkpoint's weights as a .safetensors or .pt file",
    "replay": "check a --trace file against this version's launcher",
}
_TO_STOP = "to stop a job, `kill` the PID that `regroup status` shows"
_GUESSES = {
    "stop": _TO_STOP,
    "kill": _TO_STOP,
    "cancel": _TO_STOP,
    "resume": "a stopped job resumes when you type its `regroup run` again",
    "rollback": "use `regroup restart --from STEP`",
}
_USAGE = "\n".join(
    [
        "usage: regroup COMMAND [ARGUMENTS]",
        "",
        "Abort, diagnose and restart distributed PyTorch jobs.",
        "",
        *(f"  {name:<8}{purpose}" for name, purpose in _COMMANDS.items()),
        "",
        "`regroup COMMAND --help` tells more. `regroup --version` prints the version.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if command in ("-h", "--help", "--version"):
        print(f"regroup {__version__}" if command == "--version" else _USAGE)
        return 0
    if command not in _COMMANDS:
        what = f"there is no command {command!r}" if command else "a command is needed"
        advice = _GUESSES.get(command, "try `regroup run SCRIPT` or `regroup --help`")
        print(f"regroup: {what}; {advice}", file=sys.stderr)
        return 2
    if sys.platform != "linux":
        print(f"regroup: it runs on Linux only, not {sys.platform}; use torchrun", file=sys.stderr)
        return 1

    from regroup.core.spec import Refusal
    from regroup.core.text import one_line, plain

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = importlib.import_module(f"regroup.cli.{command}").main(rest)
        if sys.stdout:
            sys.stdout.flush()
    except Refusal as refusal:
        print(f"regroup: {plain(one_line(str(refusal)))}", file=sys.stderr)
        return refusal.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As into `head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    return status
