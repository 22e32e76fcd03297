"""A Trainer's own saves, made so that a kill leaves a whole checkpoint, and marks the torn one."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regroup.integrations import checkpoint_folders as folders
from regroup.torch_compat import world
from regroup.worker import identity


@dataclass
class _Save:
    locks: contextlib.ExitStack
    folder: Path | None = None
    rotations: list[Callable[[], Any]] = field(default_factory=list)


_save: _Save | None = None
_outputs: set[tuple[int, str]] = set()  # That have been saved to, with the attempt.


def has_saved_to(output: Path) -> bool:
    return (identity.attempt(), os.path.realpath(output)) in _outputs


def whole_save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `_save_checkpoint` of the script's subclass, which may add files of its own."""
    global _save
    if _save:
        return original(trainer, *args, **kwargs)
    with contextlib.ExitStack() as locks:
        save = _save = _Save(locks)
        try:
            result = original(trainer, *args, **kwargs)
        finally:
            _save = None
        if save.folder:
            _finish(trainer.args, save.folder)
    for rotation in save.rotations:
        _rotate(rotation)
    return result


def trainers_save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around transformers' own `_save_checkpoint`."""
    if not _save:
        return whole_save(functools.partial(trainers_save, original), trainer, *args, **kwargs)
    output = Path(trainer._get_output_dir(args[1] if args[1:] else kwargs.get("trial")))
    _outputs.add((identity.attempt(), os.path.realpath(output)))
    _save.folder = output / f"checkpoint-{trainer.state.global_step}"
    if trainer.args.should_save:
        _save.locks.enter_context(folders.marked(_save.folder))
    return original(trainer, *args, **kwargs)


def rotation(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The older checkpoints go only once the new one is whole."""
    if not _save:
        return original(*args, **kwargs)
    _save.rotations.append(functools.partial(original, *args, **kwargs))
    return None


def lightnings_save(original: Any, checkpoint: Any, filepath: Any) -> Any:
    """Lightning writes to the temporary folder, and copies from there if that is another disk."""
    if ":" in str(filepath).partition("/")[0] or str(filepath).startswith("~"):  # For fsspec.
        return original(checkpoint, filepath)
    path = Path(filepath)
    draft = path.with_name(f".{path.stem}.saving-{os.environ.get('RANK', 0)}")
    original(checkpoint, draft)
    shutil.move(draft, path)  # It copies only on storage that cannot rename.
    return None


def _finish(args: Any, folder: Path) -> None:
    """The Trainer's save begins with a collective too, so every rank is in it."""
    folders.note_done(folder, args.process_index, args.world_size)
    if args.world_size > 1 and world.can_gather():
        world.gather_bytes(b"saved", world.gpu_of(args.device))
    if args.should_save:
        folders.unmark(folder)


def _rotate(rotate: Callable[[], Any]) -> None:
    """A folder that is half deleted must not pass for whole."""
    rmtree = shutil.rmtree

    def state_first(path: Any, *args: Any, **kwargs: Any) -> None:
        if folders.step_of(Path(path).name) is not None and not os.path.islink(path):
            with contextlib.suppress(OSError):
                Path(path, folders.STATE).unlink()
        rmtree(path, *args, **kwargs)

    shutil.rmtree = state_first  # type: ignore[assignment]
    try:
        rotate()
    finally:
        shutil.rmtree = rmtree
