"""The callback that `--auto-resume` gives a Trainer, with a folder that is that Trainer's alone."""

import contextlib
import importlib
import json
import os
import weakref
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from regroup.core.errors import StateError
from regroup.core.snapshot import trainers
from regroup.core.snapshot.trainers import Claim, Site
from regroup.core.spec import AUTO_RESUME_VARIABLE
from regroup.core.text import error_line
from regroup.integrations import call_site
from regroup.integrations.callback import BaseCallback, say_unsupported
from regroup.state import callers
from regroup.state.ranks import say
from regroup.torch_compat import world
from regroup.worker import identity
from regroup.worker.monitor import probe

CLAIMS = ".trainers.json"
_taken: list[tuple[int, int, str]] = []  # The restartable call, the attempt and the folder.
_running: "weakref.WeakKeyDictionary[BaseCallback, tuple[Path, Claim]]"
_running = weakref.WeakKeyDictionary()


def attach(callbacks: list[Any], module: str, output: str, device: Any) -> None:
    """Every rank calls this as training begins. `module` has the library's RegroupCallback."""
    callbacks[:] = [each for each in callbacks if not _is_ours(each) or not each.is_automatic]
    if any(map(_is_ours, callbacks)):
        return
    try:
        kind = importlib.import_module(module).RegroupCallback
    except Exception as error:
        give_way(f"this version of {module.rpartition('.')[2]} ({error_line(error)})")
        return
    options, site = json.loads(os.environ[AUTO_RESUME_VARIABLE]), call_site.site_of(output)
    claim = None
    if "directory" in options:
        directory = Path(options["directory"])
        if not (claim := _agree(directory, site, world.gpu_of(device))):
            return
        options["directory"] = directory / claim.folder
    callback = kind.automatic(**options)
    callback.site = site
    if claim:
        _running[callback] = directory, claim
    callbacks.append(callback)


def note_end(callbacks: list[Any]) -> None:
    """From now on, only a Trainer at the very same site may have this one's folder."""
    for callback in filter(_is_ours, callbacks):
        if (running := _running.pop(callback, None)) and _is_first_rank():
            directory, claim = running
            with contextlib.suppress(OSError, msgspec.DecodeError):  # The callback says so.
                _write(directory, replace(claim, ended=True))


def give_way(what: str, mend: str = "") -> None:
    say_unsupported("--auto-resume", what, bool(mend), mend)


def _is_ours(callback: object) -> bool:
    return isinstance(callback, BaseCallback)


def _is_first_rank() -> bool:
    return (world.place() or (0, 1))[0] == 0


def _agree(directory: Path, site: Site, gpu: int | None) -> Claim | None:
    """Rank 0 decides, since the ranks' sites may differ."""
    supervisor = probe.current()
    call, attempt = supervisor.calls if supervisor else 0, identity.attempt()
    taken = {folder for at, then, folder in _taken if at < call or then == attempt}
    answer: Claim | str = ""
    if _is_first_rank():
        try:
            answer = _claim(directory, site, taken)
        except (OSError, msgspec.DecodeError) as error:
            answer = f"cannot use {directory / CLAIMS} ({error_line(error)}); mend that"
    if world.place():
        first = world.gather_bytes(msgspec.json.encode(answer), gpu)[0]
        answer = msgspec.json.decode(first, type=Claim | str)
    if isinstance(answer, str):
        raise StateError(f"{answer}, or give another --auto-resume-dir", repeats=False)
    _taken.append((call, attempt, answer.folder))
    if answer.has_twins:
        what = f"Trainers at {callers.place().line} that have nothing to tell them apart"
        give_way(what, "; give each an output folder of its own")
        return None
    return answer


def _claim(directory: Path, site: Site, taken: set[str]) -> Claim | str:
    claims, line = _read(directory), callers.place().line
    if not (found := trainers.claim(claims, site, taken)):
        return (
            f"cannot tell whether the Trainer at {line} is one that has used {directory} before:"
            " the script has been edited, and more than one call may be meant; put that one's call"
            " back as it was and make the others differ from it"
        )
    claim = replace(found, ended=False)
    if claim not in claims:
        _write(directory, claim)
    before = next((one for one in claims if one.folder == claim.folder), None)
    if before and trainers.has_moved(before.site, site):
        say(
            f"the Trainer at {line} is taken for the one that has used {directory / claim.folder},"
            " though its lines or its output folder are not the same; if it is another, give"
            " another --auto-resume-dir"
        )
    elif claim.folder and not before:
        say(
            f"the Trainer at {line} is not one that has used {directory} before,"
            f" so its checkpoints go to {directory / claim.folder}"
        )
    return claim


def _read(directory: Path) -> list[Claim]:
    try:
        return msgspec.json.decode((directory / CLAIMS).read_bytes(), type=list[Claim])
    except FileNotFoundError:
        return []


def _write(directory: Path, claim: Claim) -> None:
    claims, draft = trainers.with_claim(_read(directory), claim), directory / f"{CLAIMS}.new"
    directory.mkdir(parents=True, exist_ok=True)
    with draft.open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(claims)))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(directory / CLAIMS)
