"""Checkpoints on disk: torch.distributed.checkpoint's files, and an index of our own beside them.

docs/state.md describes the format. Reading uses only our index, since torch's is a pickle.
"""

import contextlib
import errno
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import torch
from msgspec.structs import replace

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import FORMAT, Manifest, Piece, pieces_by_tensor
from regroup.process import memory
from regroup.state.capture import leaves, tree
from regroup.state.capture.placing import Snapshot
from regroup.state.capture.rebuild import Decoder
from regroup.state.capture.taking import Buffer, tensor_in
from regroup.torch_compat import private

Progress = Callable[[], None]

INDEX = "regroup.json"
_SYNC_BYTES = 128 << 20  # One long sync at the end could not be told from a dead file server.
_STEP = re.compile(r"step-([0-9]{1,18})")
_DRAFT = re.compile(r"\.(draft|old)-step-[0-9]+(-\w+)?")
_OURS = re.compile(
    r"regroup\.json|\.metadata|\.committing|(__\d+_0|values)\.distcp|rank-\d+\.json(\.tmp)?"
)


class _Format(msgspec.Struct):
    format: int


class _Index(_Format):
    step: int
    world_size: int
    crc32: dict[str, int]  # Of every other file.
    epoch: int = 0


class _Share(msgspec.Struct):
    manifest: Manifest
    crc32: int  # Of its tensors' file.


class Damaged(Exception):
    pass


def _unheard() -> None:
    pass


def draft_of(directory: Path, step: int, token: str) -> Path:
    return directory / f".draft-step-{step}-{token}"


def write_share(draft: Path, rank: int, buffer: Buffer, on_progress: Progress = _unheard) -> None:
    """One rank's share. Its manifest appears last, as the sign that it is complete."""
    manifest = memory.get_manifest(buffer)
    dtypes = {info.key: leaves.dtype_named(info.dtype) for info in manifest.tensors}
    draft.mkdir(exist_ok=True)
    pieces, crc, unsynced = [], 0, 0
    with _synced(draft / f"__{rank}_0.distcp") as file:
        for piece in manifest.pieces:
            blob = _serialise(tensor_in(buffer, piece, dtypes[piece.key]))
            pieces.append(replace(piece, start=file.tell(), length=len(blob)))
            crc = zlib.crc32(blob, crc)
            for start in range(0, len(blob), _SYNC_BYTES):
                unsynced += file.write(blob[start : start + _SYNC_BYTES])
                if unsynced >= _SYNC_BYTES:
                    os.fdatasync(file.fileno())
                    unsynced = 0
                on_progress()
    share = _Share(replace(manifest, pieces=tuple(pieces), copies=()), crc)
    with _synced(draft / f"rank-{rank}.json.tmp") as file:
        file.write(msgspec.json.encode(share))
    (draft / f"rank-{rank}.json.tmp").rename(draft / f"rank-{rank}.json")


def commit_if_complete(
    draft: Path, ranks: int, keep: int, on_progress: Progress = _unheard
) -> bool:
    """Whoever first finds every share there makes the draft a checkpoint."""
    names = [f"rank-{rank}.json" for rank in range(ranks)]
    try:
        if not all((draft / name).exists() for name in names):
            return False
        (draft / ".committing").touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return False
    shares = [msgspec.json.decode((draft / name).read_bytes(), type=_Share) for name in names]
    if len({share.manifest.name for share in shares}) > 1:
        raise OSError(errno.EINVAL, "the ranks' files are of different snapshots")
    _write_torchs_index(draft, [share.manifest for share in shares])
    on_progress()
    crc32 = {name: _crc32(draft / name) for name in (*names, ".metadata", "values.distcp")}
    crc32 |= {f"__{rank}_0.distcp": share.crc32 for rank, share in enumerate(shares)}
    step, epoch = shares[0].manifest.step, shares[0].manifest.epoch
    index = _Index(FORMAT, step, ranks, crc32, epoch)
    with _synced(draft / INDEX) as file:
        file.write(msgspec.json.format(msgspec.json.encode(index)))
    _sync_folder(draft)
    directory = draft.parent
    final = directory / f"step-{step:08}"
    outdated, aside = _is_earlier(final, index), f"{final.name}.replaced-{os.urandom(4).hex()}"
    if os.path.lexists(final):  # That, or one that was found damaged, or a stranger's.
        final.rename(directory / aside)
    draft.rename(final)
    if outdated:
        discard(directory / aside)
    (final / ".committing").unlink()
    _sync_folder(directory)
    older = [path for at, path in _listed(directory) if at < step and (path / INDEX).exists()]
    for path in older[keep - 1 :]:
        discard(path.rename(directory / f".old-{path.name}"), path, on_progress)
    return True


def _is_earlier(folder: Path, index: _Index) -> bool:
    """Whether it is a checkpoint of the same step, from before the end of that step's epoch."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        old = msgspec.json.decode((folder / INDEX).read_bytes(), type=_Index)
        return not folder.is_symlink() and old.step == index.step and old.epoch < index.epoch
    return False


def discard(folder: Path, back_to: Path | None = None, on_progress: Progress = _unheard) -> None:
    """Remove our own files only. If others remain, so does their folder."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if _OURS.fullmatch(path.name):
                path.unlink()
                on_progress()
        if any(folder.iterdir()) and back_to:
            folder.rename(back_to)
        else:
            folder.rmdir()


def discard_drafts(directory: Path, but: Path | None = None) -> None:
    """What a writer that died has left. Only the holder of the directory's lock may call this."""
    for path in directory.iterdir():
        if _DRAFT.fullmatch(path.name) and path != but:
            discard(path)


def newest(directory: Path, say: Callable[[str], None]) -> tuple[Path, Snapshot] | None:
    """The newest checkpoint that is whole. None if there is none at all."""
    problems, unreadable = [], False
    for step, folder in _listed(directory):
        if not any((folder / name).exists() for name in (INDEX, "rank-0.json")):
            continue  # Not one of ours.
        try:
            snapshot = _open(folder, step)
        except (Damaged, OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            problems.append(f"{folder} is damaged ({error})")
            unreadable |= isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
            continue
        for problem in problems:
            say(f"{problem}; going back to {folder.name}")
        return folder, snapshot
    if problems:
        words = f"{problems[0]}, and no older one is whole; move it away to start afresh"
        raise StateError(words, repeats=not unreadable)
    return None


def newest_step(directory: Path) -> int:
    return max((step for step, path in _listed(directory) if (path / INDEX).exists()), default=0)


def _listed(directory: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    folders = (path for path in directory.iterdir() if path.is_dir()) if directory.is_dir() else ()
    steps = [(int(found[1]), path) for path in folders if (found := _STEP.fullmatch(path.name))]
    return sorted(steps, reverse=True)


def _open(folder: Path, step: int) -> Snapshot:
    raw = (folder / INDEX).read_bytes()
    version = msgspec.json.decode(raw, type=_Format).format
    if version > FORMAT:
        raise StateError(
            f"{folder} has format {version}, and this regroup reads up to {FORMAT}; upgrade regroup"
        )
    index = msgspec.json.decode(raw, type=_Index)
    fits = len(index.crc32) == 2 * index.world_size + 2 > 2
    if index.format < 1 or index.step != step or not fits:
        raise Damaged(f"{INDEX} does not fit its folder")
    for name, crc in index.crc32.items():
        if not _OURS.fullmatch(name) or _crc32(folder / name) != crc:
            raise Damaged(f"{name} is cut short or changed")
    manifests = [
        msgspec.json.decode((folder / f"rank-{rank}.json").read_bytes(), type=_Share).manifest
        for rank in range(index.world_size)
    ]
    for rank, manifest in enumerate(manifests):
        size = (folder / f"__{rank}_0.distcp").stat().st_size
        inside = all(0 <= p.start <= p.start + p.length <= size for p in manifest.pieces)
        if manifest.step != step or not inside:
            raise Damaged(f"rank-{rank}.json does not fit its folder")

    def read(rank: int, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
        with (folder / f"__{rank}_0.distcp").open("rb") as file:
            file.seek(piece.start)
            blob = io.BytesIO(file.read(piece.length))
        with contextlib.suppress(Exception):
            tensor = torch.load(blob, map_location="cpu", weights_only=True)
            if isinstance(tensor, torch.Tensor) and tensor.shape == piece.shape:
                return tensor
        raise StateError(f"where {piece.key} should be there is no tensor; it was tampered with")

    return Snapshot(len(manifests), dict(enumerate(manifests)), read)


def _write_torchs_index(draft: Path, manifests: list[Manifest]) -> None:
    """Rank 0's state and the job's shared tensors go by their names; the rest under `ranks`."""
    if private.lacks("index"):
        for name in (".metadata", "values.distcp"):
            (draft / name).write_bytes(b"")
        return
    from regroup.torch_compat import dcp  # Slow to import, and of no use to a job that only reads.

    pieces = pieces_by_tensor(dict(enumerate(manifests)))
    entries, stand_ins, keys = {}, {}, {}
    for rank, manifest in enumerate(manifests):
        for number, info in enumerate(manifest.tensors):
            like = torch.empty(info.shape, dtype=leaves.dtype_named(info.dtype), device="meta")
            held = pieces.get((info.same_as or info.key, None if info.shared else rank), [])
            found = [(f"__{holder}_0.distcp", piece) for holder, piece in held]
            if rank == 0:
                stand_ins[number], keys[id(like)] = like, info.key
            if rank == 0 or not info.shared:
                entries[f"ranks.{rank}.{info.key}" if rank else info.key] = dcp.Stored(like, found)
    paths = {}
    with _synced(draft / "values.distcp") as file:
        for path, value in dcp.leaves(_plain_state(manifests[0], stand_ins)):
            key = keys.get(id(value))
            if key is None:
                key = tree.key_of(path)
                while key in entries:
                    key += "#"
                blob = _serialise(value)
                piece = Piece(key, (), (), file.tell(), len(blob))
                entries[key] = dcp.Stored(None, [("values.distcp", piece)])
                file.write(blob)
            # torch flattens these again, and refuses two that come to the same key.
            paths[key] = path if key == ".".join(map(str, path)) else tuple(key.split(".", 1))
    with _synced(draft / ".metadata") as file:
        file.write(dcp.index(entries, {key: paths.get(key, (key,)) for key in entries}))


def _plain_state(manifest: Manifest, stand_ins: dict[int, torch.Tensor]) -> dict[str, Any]:
    """The script's parts, without its classes, which the writer does not have."""

    def decoder() -> Decoder:
        return Decoder(lambda number, _: stand_ins[number], plain=True)

    of_containers = decoder()
    return {
        name: (of_containers if name in manifest.containers else decoder()).decode(raw, ())
        for name, raw in manifest.parts.items()
        if not name.startswith("_")
    }


def _serialise(value: Any) -> memoryview:
    blob = io.BytesIO()
    torch.save(value, blob)
    return blob.getbuffer()


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
