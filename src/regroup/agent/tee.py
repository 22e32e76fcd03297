"""`--tee`: copying log files to the console as they grow.

Ranks write straight to their files, so a slow console never holds a rank up.
"""

import os
from collections.abc import Callable

from regroup.agent.logs import Teed
from regroup.report import console

_CHUNK = 1 << 18  # Also the longest line: a longer one is broken.


class Tail:
    def __init__(self, teed: Teed, complain: Callable[[str], None]) -> None:
        self._teed = teed
        self._complain = complain
        self._prefix = os.fsencode(teed.prefix)
        self._filters = [os.fsencode(text) for text in teed.filters]
        self._offset = 0
        self._partial = b""

    def copy(self, last: bool = False) -> None:
        """Up to where the file ends now, so that a rank that never pauses cannot keep us here."""
        try:
            with open(self._teed.path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                while self._offset < size and (
                    data := os.pread(file.fileno(), _CHUNK, self._offset)
                ):
                    self._offset += len(data)
                    self._take(data)
        except FileNotFoundError:
            pass  # The rank has yet to make it.
        except OSError as error:
            self._complain(f"cannot read the logs for --tee: {error.strerror}")
        if last and self._partial:
            self._take(b"\n")

    def _take(self, data: bytes) -> None:
        lines = (self._partial + data).splitlines(keepends=True)  # Progress bars end in \r.
        unfinished = not lines[-1].endswith(b"\n") and len(lines[-1]) < _CHUNK
        self._partial = lines.pop() if unfinished else b""
        lines = [line.rstrip(b"\r\n") for line in lines]
        try:
            console.write(self._teed.fd, self._prefixed(lines))
        except OSError as error:
            self._complain(f"cannot write to the console ({error.strerror}); the logs go on")
        if matches := [line for line in lines if any(text in line for text in self._filters)]:
            keep_filtered(self._teed.filtered_path, self._prefixed(matches), self._complain)

    def _prefixed(self, lines: list[bytes]) -> bytes:
        return b"".join(self._prefix + line + b"\n" for line in lines)


def keep_filtered(path: str, matches: bytes, complain: Callable[[str], None]) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(matches)
    except OSError as error:
        complain(f"cannot write the filtered log: {error.strerror}")
