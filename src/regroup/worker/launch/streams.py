"""A rank's stdout and stderr."""

import contextlib
import io
import os
import sys

from regroup.core.text import plain
from regroup.core.wire import messages as m


def redirect(start: m.Start) -> None:
    """A rank does not fail for want of its logs."""
    try:
        if start.folder:
            os.makedirs(start.folder, exist_ok=True)
        for fd, stream, path in ((1, sys.stdout, start.stdout), (2, sys.stderr, start.stderr)):
            if path:
                with contextlib.suppress(Exception):
                    stream.flush()
                file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                os.dup2(file, fd)
                os.close(file)
    except OSError as error:
        os.environ["TORCHELASTIC_ERROR_FILE"] = ""  # Or @record would hide an error by its own.
        words = f"cannot make the log folder {os.fsdecode(start.folder)} ({error.strerror})"
        instead = "the rank writes to the console, or on in its last log"
        with contextlib.suppress(OSError):
            print(f"regroup: {plain(words)}; {instead}", file=sys.stderr)


def reopen() -> None:
    """The template's objects remember that they were a terminal or a pipe, and so cannot seek."""
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        raw = io.FileIO(old.fileno(), "wb", closefd=False)
        raw.name = f"<{name}>"
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        new.mode = "w"  # type: ignore[misc]
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
