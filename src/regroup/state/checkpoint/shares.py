"""One rank's files, written straight from its buffer."""

import struct
import warnings
import zlib
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import Piece, salvaged
from regroup.core.wire.snapshots import Salvage
from regroup.process import memory, storage
from regroup.state.capture import digests, leaves
from regroup.state.capture.copying import Buffer, tensor_in
from regroup.state.checkpoint import files, linking

_ALIGN = 64  # torch aligns a tensor within its archive, so it can be used where it is mapped.
_HEAD = 4096  # The elements begin before this.
_RECORD = b"archive/data/0"
_ZIP_HEADER = struct.Struct("<4s4xH16xHH")  # Its mark, its compression, and two lengths.


def write_share(
    draft: Path,
    rank: int,
    buffer: Buffer,
    on_progress: storage.Progress = storage.unheard,
    salvage: Salvage | None = None,
    frozen: Buffer | None = None,
) -> None:
    """Its manifest appears last, as the sign that it is complete."""
    if salvage and rank in salvage.lost and not memory.is_intact(buffer):
        raise StateError(f"the replica of rank {rank}'s share fails its checksum")
    manifest = memory.get_manifest(buffer)
    dtypes = {info.key: leaves.dtype_named(info.dtype) for info in manifest.tensors}
    pieces = salvaged(manifest, rank, salvage) if salvage else manifest.pieces
    apart = {info.key for info in manifest.tensors if info.frozen}

    def view(piece: Piece) -> torch.Tensor:
        is_in_frozen, start = divmod(piece.start, memory.FROZEN_AT)
        source = frozen if is_in_frozen else buffer
        assert source is not None
        return _view(source, replace(piece, start=start), dtypes[piece.key])

    def with_digest(piece: Piece) -> Piece:
        """One that had to be in a replica has none yet."""
        on_progress()
        return replace(piece, digest=piece.digest or digests.of_each([view(piece)])[0])

    def write(name: str, some: list[Piece]) -> tuple[list[Piece], storage.Written]:
        stored: list[Piece] = []

        def fill(sink: storage.Sink) -> None:
            stored.clear()
            for piece in some:
                sink.write(bytes(-sink.size % _ALIGN))
                stored.append(_Archive(sink).save(view(piece), piece))

        return stored, storage.create(draft / name, fill, on_progress)

    if draft.is_symlink():
        draft.unlink()
    draft.mkdir(parents=True, exist_ok=True)
    path = draft / files.manifest_name(rank)
    path.unlink(missing_ok=True)
    stored, (size, crc) = write(files.data_name(rank), [p for p in pieces if p.key not in apart])
    lasting, frozen_file = [with_digest(p) for p in pieces if p.key in apart], None
    if lasting:
        linked = linking.link(draft, rank, lasting, on_progress)
        lasting, frozen_file = linked or write(files.frozen_name(rank), lasting)
    manifest = replace(manifest, pieces=(*stored, *lasting), copies=(), twins=())
    share = files.Share(manifest, crc, size, frozen_file)
    encoded, unfinished = msgspec.json.encode(share), path.with_suffix(".json.tmp")
    storage.put(unfinished, encoded)
    if not storage.rename(unfinished, path):
        unfinished.unlink()
        storage.put(path, encoded)


def _view(buffer: Buffer, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
    if not memoryview(buffer).readonly:
        return tensor_in(buffer, piece, dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return tensor_in(buffer, piece, dtype)


class _Archive:
    """The file that `torch.save` writes one piece to. It hands over the tensor's own memory."""

    def __init__(self, sink: storage.Sink) -> None:
        self._sink, self._start = sink, sink.size
        self._head, self._crc = bytearray(), 0
        self._error: BaseException | None = None

    def save(self, tensor: torch.Tensor, piece: Piece) -> Piece:
        file: Any = self
        torch.save(tensor, file)
        if self._error:
            raise self._error
        length = self._sink.size - self._start
        return replace(piece, start=self._start, length=length, crc32=self._crc, data=self._data())

    def write(self, data: memoryview) -> int:
        try:
            if not self._error:
                self._head += data[: _HEAD - len(self._head)]
                self._crc = zlib.crc32(data, self._crc)
                self._sink.write(data)
        except BaseException as error:  # torch would hide it behind one of its own.
            self._error = error
        return len(data)

    def flush(self) -> None:
        pass

    def _data(self) -> int:
        """Where the elements begin, or 0 if this torch lays its archives out in another way."""
        name = self._head.find(_RECORD)
        if name < _ZIP_HEADER.size:
            return 0
        *found, padding = _ZIP_HEADER.unpack_from(self._head, name - _ZIP_HEADER.size)
        return name + len(_RECORD) + padding if found == [b"PK\3\4", 0, len(_RECORD)] else 0
