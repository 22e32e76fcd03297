"""From a directory of checkpoints to one file that `load_state_dict` takes."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from regroup.core.errors import MALFORMED, StateError
from regroup.core.text import error_line
from regroup.state.capture.placing import Snapshot
from regroup.state.checkpoint import files, listing, reading, whole
from regroup.state.checkpoint.whole import Say

_STEP = re.compile(r"step-([0-9]{1,18})")
_MAX_LISTED = 10


def export(
    directory: Path, out: Path, part: str, step: int | None, rank: int | None, say: Say
) -> Path:
    """Returns the checkpoint that it took. On StateError, `out` is as it was."""
    folder, snapshot = _open(*_locate(directory, step), say)
    try:
        state = whole.part_of(snapshot, part, rank, say)
    except StateError as error:
        raise StateError(f"cannot export from {folder}: {error}") from error
    except MALFORMED as error:
        words = f"{folder} is malformed ({error_line(error)}); give another --step"
        raise StateError(words) from error
    _write(_flat(state, part) if out.suffix == ".safetensors" else state, out)
    return folder


def _locate(directory: Path, step: int | None) -> tuple[Path, int | None]:
    """The directory that has the `step-N` folders, and the step if one was asked for."""
    if listing.steps_in(directory):
        return directory, step
    for path in (directory, directory.resolve()):
        if found := _STEP.fullmatch(path.name):
            if step not in (None, int(found[1])):
                raise StateError(f"{directory} is not of step {step}; leave --step out")
            if listing.folder_of(path.parent, int(found[1])) == path:
                return path.parent, int(found[1])
    if (directory / files.INDEX).exists():
        raise StateError(
            f"{directory} is a checkpoint under another name; name it step-N again, with the"
            " step in its regroup.json as eight digits"
        )
    folders = (path for path in sorted(directory.iterdir()) if os.access(path, os.R_OK | os.X_OK))
    loops = [path for path in folders if path.is_dir() and listing.steps_in(path)]
    if len(loops) == 1:
        return loops[0], step
    if loops:
        raise StateError(
            f"{directory} has several loops' checkpoints; give one of: {_listed(loops)}"
        )
    raise StateError(f"{directory} has no checkpoint; give the `directory` of the script's loop")


def _open(directory: Path, asked: int | None, say: Say) -> tuple[Path, Snapshot]:
    steps = listing.steps_in(directory)
    if asked is not None and asked not in steps:
        words = f"its steps are {_listed(steps)}" if steps else "it has none at all"
        raise StateError(f"{directory} has no checkpoint of step {asked}; {words}")
    damages: list[str] = []
    for step in steps if asked is None else [asked]:
        finding, snapshot = reading.examine(directory, step)
        if finding.refusal:
            raise StateError(finding.refusal)
        if snapshot:
            folder = listing.folder_of(directory, step)
            for damage in damages:
                say(f"{damage}; going back to {folder.name}")
            return folder, snapshot
        damages.append(finding.damage)
    others = [step for step in steps if step != asked]
    if asked is not None and others:
        raise StateError(f"{damages[0]}; the other steps in {directory} are {_listed(others)}")
    raise StateError(f"{damages[0]}, and no other is intact; restore its files from a copy")


def _flat(state: Any, part: str) -> dict[str, torch.Tensor]:
    """safetensors has no tied tensors, and `load_state_dict` wants every key, so each is copied."""
    mend = "which safetensors cannot hold; give a file that ends in .pt"
    if not isinstance(state, dict):
        raise StateError(f"{part} is a {type(state).__name__}, {mend}")
    flat, seen = {}, set()
    for key, value in state.items():
        if not isinstance(key, str):
            raise StateError(f"{part} has the key {key!r}, {mend}")
        if not isinstance(value, torch.Tensor):
            raise StateError(f"{key} in {part} is a {type(value).__name__}, {mend}")
        if value.layout is not torch.strided or value.is_quantized:
            raise StateError(f"{key} in {part} is sparse or quantized, {mend}")
        flat[key] = value.clone() if id(value) in seen else value
        seen.add(id(value))
    return flat


def _write(state: Any, out: Path) -> None:
    draft = out.with_name(f".regroup-export-{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            mode = draft.stat().st_mode
            if out.suffix != ".safetensors":
                torch.save(state, file)
        if out.suffix == ".safetensors":
            from safetensors.torch import save_file

            save_file(state, draft, {"format": "pt"})
            draft.chmod(mode)  # safetensors may have put a file of its own there.
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(out)
    except ImportError:
        raise
    except Exception as error:  # Both libraries have kinds of their own, also for a full disk.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        why = getattr(cause, "strerror", None) or error_line(cause)
        mend = "a file that ends in .pt" if "dtype" in why.lower() else "another place for it"
        raise StateError(f"cannot write {out} ({why}); give {mend}") from error
    finally:
        draft.unlink(missing_ok=True)


def _listed(items: list[Any]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if items[_MAX_LISTED:] else ""
    return ", ".join(map(str, items[:_MAX_LISTED])) + more
