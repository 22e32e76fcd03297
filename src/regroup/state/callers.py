"""What the stack shows of the script: where it has made a State, and how it has left a loop."""

import dis
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from regroup.core.text import one_line
from regroup.core.wire.calls import Calls
from regroup.core.wire.snapshots import Identity, Repeated
from regroup.state import bytecode
from regroup.torch_compat.notes import notes
from regroup.worker.warm.imports import OURS, is_installed

_RESTARTABLE = "regroup.worker.restart"
_PLUMBING = ("runpy", "contextlib")


class Place(NamedTuple):
    digest: str  # Of the lines that have led here.
    line: str  # The last of them that is in no library.
    repeated: Repeated
    calls: Calls

    def identity(self, name: str, directory: bytes, output: bytes, earlier: str) -> Identity:
        place = self.digest, self.line, self.repeated
        return Identity(name, directory, output, *place, earlier, calls=self.calls)


def place() -> Place:
    lines, own, repeats = list[str](), list[str](), set[Repeated]()
    frames: list[tuple[FrameType, bool]] = []
    rerun = True  # A restart in place runs only what is inside the restartable function again.
    for frame in stack(ours=True):
        file = frame.f_code.co_filename
        if file.startswith(OURS):
            rerun &= not (notes.outlived and frame.f_globals["__name__"] == _RESTARTABLE)
            continue
        lines.append(f"{os.path.basename(file)}:{frame.f_lineno}")
        is_own = not is_installed(file)
        frames.append((frame, is_own))
        if is_own:
            own.append(lines[-1])
            repeats.add(_repeated(frame) if rerun else "never")
        elif own and rerun:  # A library calls the script's function, perhaps once for each trial.
            repeats.add("maybe")
    calls = bytecode.calls_of(frames[::-1])
    digest = hashlib.sha256(ascii(calls.stack).encode()).hexdigest()[:16]
    repeated: Repeated = "for" if "for" in repeats else "never" if repeats == {"never"} else "maybe"
    return Place(digest, one_line("".join((own or lines)[:1])), repeated, calls)


def is_breaking() -> bool:
    """While a generator is closed: whether `break` or `return` does that, and no exception.

    Python does not tell a generator. But those two drop it by an instruction that cannot raise.
    """
    for frame in stack():
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Such as a progress bar's.
            return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
    return False


def _repeated(frame: FrameType) -> Repeated:
    at = frame.f_lasti
    repeated: Repeated = "never"
    for one in dis.get_instructions(frame.f_code):
        if one.opname == "FOR_ITER" and one.offset < at < one.argval:
            return "for"
        if "JUMP" in one.opname and one.argval <= at < one.offset:
            repeated = "maybe"
    return repeated


def stack(ours: bool = False) -> Iterator[FrameType]:
    """From the innermost frame to the script's. With `ours`, regroup's own are among them."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__")
        wanted = ours or not frame.f_code.co_filename.startswith(OURS)
        if wanted and module not in _PLUMBING:
            yield frame
        if wanted and module == "__main__" and frame.f_code.co_name == "<module>":
            return  # What has started the script differs between a warm and a cold worker.
        frame = frame.f_back
