"""Python stacks: reading faulthandler's dumps, and showing what is the user's."""

import re
from collections.abc import Iterable
from traceback import FrameSummary

from regroup.core.text import clip
from regroup.core.wire.record import Record

MAX_FRAMES = 100
_BRIEF = 5
_THREAD = re.compile(r"^(Current thread|Thread|Stack) (?:0x[0-9a-f]+|\(most).*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[.0-9]*/|^<frozen ")
_OURS = re.compile(
    r"/regroup/((worker|torch_compat)/[\w/]+|integrations/(hooks|last_checkpoint|saving))\.py$"
    r"|^<frozen runpy>$|/runpy\.py$"
)


class Frame(Record, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    source: str = ""


Stack = tuple[Frame, ...]  # Outermost first.


def without_ours(frames: Iterable[Frame]) -> Stack:
    """Leave out what started the script, and regroup's hooks."""
    kept = [frame for frame in frames if not _OURS.search(frame.file)]
    return tuple(kept[1:] if kept and kept[0].file == "<string>" else kept)[-MAX_FRAMES:]


def from_summaries(summaries: Iterable[FrameSummary]) -> Stack:
    return without_ours(
        Frame(clip(s.filename, 500), s.lineno or 0, clip(s.name, 200), clip(s.line or "", 200))
        for s in summaries
    )


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def users_end(stack: Stack) -> Stack:
    """Up to the last frame that is not an installed library's; all of it, if there is none."""
    users = [index for index, frame in enumerate(stack) if not is_library(frame.file)]
    return stack[: users[-1] + 1] if users else stack


def has_users(stack: Stack) -> bool:
    return any(not is_library(frame.file) for frame in stack)


def read_dump(dump: str, current: bool) -> Stack:
    """With `current`, that of the thread that took the signal if it ran Python; else the main's."""
    parts = _THREAD.split(dump)
    threads = list(zip(parts[1::2], parts[2::2], strict=True))
    chosen = [text for kind, text in threads if current and kind == "Current thread"]
    text = (chosen or [text for _, text in threads] or [""])[-1]  # The oldest thread is last.
    found = [Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)]
    # A thread of regroup's own has no other frames, and its crash must not go unexplained.
    return without_ours(reversed(found)) or tuple(reversed(found[:MAX_FRAMES] if chosen else []))


def show(stack: Stack) -> str:
    if not stack:
        return ""
    return "Stack (most recent call last):\n" + "".join(map(show_frame, stack))


def show_frame(frame: Frame) -> str:
    source = f"    {frame.source}\n" if frame.source else ""
    return f'  File "{frame.file}", line {frame.line}, in {frame.function}\n{source}'


def show_briefly(stack: Stack) -> str:
    """The user's last frames, and one line for the library calls beneath them."""
    users = users_end(stack)
    text = show(users[-_BRIEF:])
    if len(users) < len(stack):
        last = stack[-1]
        text += f"  ... and below that in {last.function}, at {last.file}:{last.line}\n"
    return text


def show_line(stack: Stack) -> str:
    """The user's last line."""
    if not stack:
        return ""
    frame = users_end(stack)[-1]
    return f"{frame.file}:{frame.line} in {frame.function}" + (frame.source and f": {frame.source}")
