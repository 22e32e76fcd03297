"""Making a transformers script resume from its last whole checkpoint, and not from a torn one."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from regroup.core import config, torn
from regroup.core.errors import StateError
from regroup.core.spec import AUTO_RESUME_VARIABLE
from regroup.core.torn import View
from regroup.integrations import checkpoint_folders as folders
from regroup.integrations import saving
from regroup.state.ranks import say
from regroup.torch_compat import world
from regroup.worker import identity

Gather = Callable[[Any, Any], list[Any]]
_NEWEST = 2**62  # The step that `resume_from_checkpoint=True` asks for.
_FOUND = tuple[list[str], bool] | None  # By a node: its checkpoints, and whether any is set aside.


class _Output:
    """The checkpoints in an output folder, each looked at only when that is needed."""

    def __init__(self, path: Path, names: set[str], look: Callable[[str], list[Any]]) -> None:
        self.path, self._look = path, look
        self.names = sorted(names, key=lambda name: (folders.step_of(name), name), reverse=True)
        self._views: dict[str, list[View | None]] = {}

    def by_node(self, name: str) -> list[View | None]:
        if name not in self._views:
            self._views[name] = self._look(name)
        return self._views[name]

    def views(self, name: str) -> list[View]:
        return [view for view in self.by_node(name) if view]

    def tear(self, name: str) -> str:
        older = self.names[self.names.index(name) + 1 :]
        return torn.tear(self.views(name), lambda: self.views(older[0]) if older else [])

    def is_whole(self, name: str) -> bool:
        return not self.tear(name) and torn.can_resume(self.views(name))

    def is_marked(self, name: str) -> bool:
        return any(view.is_marked for view in self.views(name))

    def set_aside(self, name: str, why: str, is_last: bool) -> None:
        folder = self.path / name
        if not folder.exists() or folders.is_being_written(folder):
            return
        try:
            if now := folders.set_aside(folder, is_last):
                say(f"{folder} is torn ({why}), and has been moved to {now}", on_any_rank=True)
        except OSError as error:
            say(f"{folder} is torn ({why}), and cannot be moved: {error.strerror}")


def get_last_checkpoint(original: Any, folder: Any) -> str | None:
    """Perhaps only this rank asks, and of another job's folder, or of one that is no Trainer's."""
    found: str | None = original(folder)
    path = Path(folder)
    if saving.has_saved_to(path):  # The newest is this attempt's, and peers may still be at it.
        return found
    output = _Output(path, set(folders.names_in(path)), lambda n: [folders.view_of(path / n)])
    good = next((name for name in output.names if output.views(name) and not output.tear(name)), "")
    for name in output.names[: output.names.index(good) if good else None]:
        if not (why := output.tear(name)):
            continue
        is_dead = time.time() > folders.changed_at(path / name) + config.SAVE_QUIET_S
        one_node = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
        if output.is_marked(name) or (not good and is_dead and one_node):
            output.set_aside(name, why, is_last=not good)
        if (path / name).exists():
            say(f"get_last_checkpoint passes over {path / name}: {why}")
    return os.path.join(folder, good) if good else None


def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Every rank is here, so they can agree."""
    wish = args[0] if args else kwargs.pop("resume_from_checkpoint", None)
    return original(trainer, _settle(trainer.args, wish), *args[1:], **kwargs)


def _settle(args: Any, wish: Any) -> Any:
    """What to resume from, in place of the script's `resume_from_checkpoint`."""
    path = Path(args.output_dir)
    together = args.world_size > 1 and world.can_gather()
    gather = _gathering(args.device) if together else lambda own, kind: [own]
    looks = not together or args.local_process_index == 0
    own = _step_wished(path, wish)
    # No rank looks before all are here, since one may still be saving for an earlier Trainer.
    wishes = gather((own, bool(wish)), tuple[int | None, bool])
    found = gather((folders.names_in(path), _any_aside(path)) if looks else None, _FOUND)
    lookers = [rank for rank, each in enumerate(found) if each]

    def look(name: str) -> list[View | None]:
        every = gather(folders.view_of(path / name) if looks else None, View | None)
        return [every[rank] for rank in lookers]

    output = _Output(path, {name for rank in lookers for name in found[rank][0]}, look)
    steps = [step for step, _ in wishes if step is not None]
    passed = list(_passed_over(output, _NEWEST))
    is_last = len(passed) == len(output.names)
    passed += [name for name in _passed_over(output, max(steps, default=-1)) if name not in passed]
    tears = {name: output.tear(name) for name in passed}
    chosen = _choose(output, max(steps, default=-1))
    for name, why in tears.items():
        if looks and why and (steps or output.is_marked(name)):
            output.set_aside(name, why, is_last)
        elif steps and not why and output.views(name):
            say(f"{path / name} has no {folders.STATE}, so the Trainer cannot resume from it")
    if not steps or any(step is None and resumes for step, resumes in wishes):
        return wish
    was_torn = passed or any(found[rank][1] for rank in lookers)
    wished = max(steps)
    known = wished == _NEWEST or wished in map(folders.step_of, output.names)
    if not known and not any(gather(_is_aside(path, wished), bool)):
        return wish  # The Trainer says that there is no such folder.
    if not chosen and not was_torn and not output.names:
        return wish
    if chosen and (lacking := torn.lacks_generators(output.views(chosen))):
        say(f"resuming from {path / chosen}, but {lacking}, so random numbers will differ")
    if chosen and own == folders.step_of(chosen):
        return wish
    if passed or not chosen or set(steps) != {_NEWEST}:
        say(f"the Trainer goes on from {path / chosen if chosen else 'the start'}")
    return os.path.join(args.output_dir, chosen) if chosen else None


def _gathering(device: Any) -> Gather:
    def gather(own: Any, kind: Any) -> list[Any]:
        every = world.gather_bytes(msgspec.msgpack.encode(own), world.gpu_of(device))
        return [msgspec.msgpack.decode(each, type=kind) for each in every]

    return gather


def _step_wished(output: Path, wish: Any) -> int | None:
    """None unless it is a checkpoint in the Trainer's own output folder."""
    if wish is True:
        return _NEWEST
    if wish and isinstance(wish, str | os.PathLike):
        with contextlib.suppress(OSError):
            if Path(os.path.abspath(wish)).parent.samefile(output):
                return folders.step_of(Path(wish).name)
    return None


def _up_to(output: _Output, step: int) -> Iterator[str]:
    return (name for name in output.names if (folders.step_of(name) or 0) <= step)


def _passed_over(output: _Output, step: int) -> Iterator[str]:
    """Older ones than the last whole are not looked at: people thin them out to save space."""
    for name in _up_to(output, step):
        if output.is_whole(name):
            return
        yield name


def _choose(output: _Output, step: int) -> str:
    """The last whole one that every node has."""
    partly = ""
    for name in filter(output.is_whole, _up_to(output, step)):
        if all(view and view.has_state for view in output.by_node(name)):
            return name
        partly = partly or name
    # After a restart with --auto-resume, a node with an empty disk gets the state from its peers.
    if partly and not (identity.attempt() and os.environ.get(AUTO_RESUME_VARIABLE)):
        raise StateError(
            f"only some nodes have {output.path / partly}; copy it to the others, use a shared"
            " disk, or set save_on_each_node"
        )
    return ""


def _any_aside(output: Path) -> bool:
    return any(map(folders.names_in, folders.places_aside(output)))


def _is_aside(output: Path, step: int) -> bool:
    return any((place / f"checkpoint-{step}").exists() for place in folders.places_aside(output))
