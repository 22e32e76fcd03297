"""The launcher's own lines on stderr."""

import contextlib
import os
import select
from collections.abc import Iterable

from regroup.core.text import plain


def render(lines: Iterable[str]) -> bytes:
    """Quoted lines, which begin with a space, carry no prefix."""
    colour = os.isatty(2) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    prefix = "\x1b[1;36mregroup:\x1b[0m " if colour else "regroup: "
    texts = (plain(line).replace("\n", "\\n") for line in lines)
    shown = "".join(f"{'' if text.startswith(' ') else prefix}{text}\n" for text in texts)
    return shown.encode(errors="backslashreplace")


def say(*lines: str) -> None:
    with contextlib.suppress(OSError):
        write(2, render(lines))


def write(fd: int, data: bytes) -> None:
    """All of it, also if a rank has made the descriptor that it shares with us non-blocking."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view[: 1 << 16]) :]
        except BlockingIOError:
            select.select([], [fd], [])
