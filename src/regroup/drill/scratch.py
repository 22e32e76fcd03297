"""The drill's side of one run's scratch folder: it leaves the orders, and reads the notes."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from regroup.core.drill import trail
from regroup.core.drill.trail import Key, Note, Orders, Trail

_DECODER = msgspec.json.Decoder(Note)


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._notes: dict[tuple[int, int], list[Note]] = {}
        self._offsets: dict[Path, int] = {}
        self._keys: dict[tuple[Path, str], tuple[Key, ...]] = {}

    def read(self) -> Trail:
        """All the notes so far."""
        for path in self.folder.glob(f"*{trail.NOTES_SUFFIX}"):
            attempt, rank = map(int, path.stem.split("-"))
            for note in self._news(path):
                self._notes.setdefault((attempt, rank), []).append(note)
        return self._notes

    def _news(self, path: Path) -> Iterator[Note]:
        with path.open("rb") as file:
            start = file.seek(self._offsets.get(path, 0))
            data = file.read()
        end = data.rfind(b"\n") + 1  # A line may be half written.
        self._offsets[path] = start + end
        for line in data[:end].splitlines():
            with contextlib.suppress(msgspec.DecodeError):  # The disk was full.
                note = _DECODER.decode(line)
                if note.keys is not None:
                    self._keys[path, note.state] = note.keys
                yield replace(note, keys=self._keys.get((path, note.state), ()))


@contextlib.contextmanager
def scratch(folder: Path, orders: Orders) -> Iterator[Scratch]:
    folder.mkdir()
    try:
        (folder / trail.ORDERS_FILE).write_bytes(msgspec.json.encode(orders))
        yield Scratch(folder.absolute())
    finally:
        shutil.rmtree(folder, ignore_errors=True)
