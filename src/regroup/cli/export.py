"""`regroup export`."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from regroup.cli.parser import Parser, count
from regroup.core.errors import StateError
from regroup.core.spec import Refusal
from regroup.core.text import one_line, plain

_ENDINGS = (".safetensors", ".pt", ".pth", ".bin")


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog="regroup export",
        description="Write one part of a checkpoint as a file that load_state_dict takes.",
    )
    parser.add_argument("directory", type=Path, help="the loop's `directory`, or one step-N in it")
    parser.add_argument("out", type=Path, help="a file that ends in .safetensors or .pt")
    part_help = "its name as given to State (default: model)"
    parser.add_argument("--part", default="model", metavar="NAME", help=part_help)
    parser.add_argument("--step", type=count, metavar="N", help="default: the newest intact one")
    rank_help = "take this rank's, of a part in which the ranks differ"
    parser.add_argument("--rank", type=count, metavar="N", help=rank_help)
    flags = parser.parse_args(arguments)
    try:
        _check(flags.directory, flags.out)
        # By name, since it imports torch, which no other command may. This one starts no job.
        export = importlib.import_module("regroup.state.checkpoint.export").export
        folder = export(flags.directory, flags.out, flags.part, flags.step, flags.rank, _say)
    except StateError as error:
        raise Refusal(str(error), status=1) from error
    except ImportError as error:
        raise Refusal(f"{error}; `pip install torch safetensors`", status=1) from error
    except OSError as error:
        words = f"cannot read {error.filename or flags.directory}: {error.strerror or error}"
        raise Refusal(f"{words}; check the path and its permissions", status=1) from error
    print(plain(one_line(f"wrote {flags.part} of {folder} to {flags.out}")))
    return 0


def _check(directory: Path, out: Path) -> None:
    if not directory.is_dir():
        raise Refusal(f"{directory} is no directory; give the `directory` of the script's loop")
    if out.suffix not in _ENDINGS or out.is_dir():
        raise Refusal(f"cannot write {out}; give a file that ends in .safetensors or .pt")
    if not out.parent.is_dir():
        raise Refusal(f"cannot write {out}: there is no directory {out.parent}; make it first")


def _say(text: str) -> None:
    print(f"regroup: {plain(one_line(text))}", file=sys.stderr)
