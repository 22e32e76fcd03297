"""A parked worker: until it is told to start, it imports what its rank has imported.

Each import is made in the setting that the running rank had, so a library sees its own rank and the
script's own variables. What it leaves is hidden, and comes back with the script's import of it.
"""

import contextlib
import functools
import gc
import logging
import os
import random
import select
import signal
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from regroup import torch_compat
from regroup.core import config
from regroup.core.wire import messages as m
from regroup.core.wire.imports import RecordedImport, Setting
from regroup.process import pages
from regroup.process.channel import Channel
from regroup.worker.monitor import errors
from regroup.worker.warm import folders
from regroup.worker.warm.freshness import Freshness, no_longer_made
from regroup.worker.warm.libraries import Libraries, Library, import_library, set_environment
from regroup.worker.warm.preimported import Preimported, objection

_NEVER_HIDDEN = {*sys.stdlib_module_names, "regroup"}
# Class bodies that take the default group only as a default argument, where None means the same.
_DEFAULT_ARGUMENTS = {("deepspeed.comm.torch", "TorchBackend")}


class Standby:
    def __init__(self, libraries: Libraries, freshness: Freshness) -> None:
        self._freshness = freshness
        self._libraries = libraries
        self._environment = dict(os.environb)
        self._tried: set[str] = set()
        self._shown: list[Library] = []
        self._drawn: object = None

    def wait(self, gate: Channel) -> m.Start | None:
        self._prepare()
        due: list[RecordedImport] = []
        freshness, is_called = self._freshness, functools.partial(_is_readable, gate, 0)
        while True:
            if due and not is_called():
                freshness.pause_s = config.FIRST_LOOK_S
                recorded = due.pop(0)
                if reason := self._preimport(recorded):
                    if stale := freshness.look(thorough=True):  # That is no fault of the module's.
                        return self._give_up(gate, stale)
                    self._libraries.cold_reason = reason
                    gate.send(m.CannotPreimport(recorded.module, reason))
                    due = []
                continue
            self._put_away()
            while not _is_readable(gate, freshness.pause_s):
                if stale := freshness.while_waiting(is_called):
                    return self._give_up(gate, stale)
            taken = gate.take()
            if taken is None:
                return None
            if isinstance(start := taken[0], m.Start):
                stale = None if start.cold else freshness.at_start(start.reload)
                return self._give_up(gate, stale) if stale else start
            if isinstance(taken[0], m.CopyAhead):
                pages.copy_ahead(taken[0].pid)
            elif isinstance(taken[0], m.OnDevices):
                self._make_contexts(taken[0])
            elif not self._libraries.cold_reason:
                due = [new for new in taken[0].imports if new.module not in self._tried]

    def _give_up(self, gate: Channel, stale: m.Stale) -> m.Start | None:
        """The launcher kills this worker, or else has it start as a new interpreter."""
        self._freshness.is_stale = True
        gate.send(stale)
        while taken := gate.take():
            if isinstance(taken[0], m.Start) and taken[0].cold:
                return taken[0]
        return None

    def _prepare(self) -> None:
        """Give this worker random streams of its own."""
        for library in self._libraries.hidden:
            library.modules.copy()  # Counting references copies their pages, now and not later.
        torch_compat.forks.reseed()
        if numpy_random := self._libraries.module("numpy.random"):
            numpy_random.seed()
        if process := sys.modules.get("multiprocessing.process"):
            process.current_process().authkey = os.urandom(32)

    def _make_contexts(self, like: m.OnDevices) -> None:
        """The driver reads its variables only now, so the script has to come to the same ones."""
        libraries, cuda = self._libraries, torch_compat.cuda

        def check() -> None:
            now = cuda.variables()
            for name in sorted(now.keys() | like.variables.keys()):
                if now.get(name) != like.variables.get(name):
                    libraries.give_up(f"{name} has changed since --standby-context made a context")

        ours = {os.fsencode(name): None for name in cuda.variables()}
        theirs = {os.fsencode(name): os.fsencode(value) for name, value in like.variables.items()}
        set_environment({**self._environment, **ours, **theirs})
        try:
            cuda.make_contexts(like.devices, check)
        finally:
            set_environment(self._environment)

    def _preimport(self, recorded: RecordedImport) -> str:
        """Returns why this worker is no longer like a cold one, if it is not."""
        libraries, reasons = self._libraries, list[str]()
        self._tried.add(recorded.module)
        if no_longer_made(recorded.statements):
            return ""
        if not self._shown:  # Bring back the earlier imports, to build on.
            hidden = libraries.hidden
            own = (at + 1 for at, library in enumerate(hidden) if isinstance(library, Preimported))
            end = max(own, default=0)
            self._shown, libraries.hidden = hidden[:end], hidden[end:]
            for library in self._shown:
                library.put_back()
        if recorded.module in sys.modules:
            return ""
        libraries.watch(lambda library, reason, moved: reasons.append(reason))
        hidden, sizes, drawn = list(libraries.hidden), _package_sizes(), self._generators()
        # A script that has changed its folder may choose another at each start.
        moved = recorded.setting.folder != os.getcwdb()
        try:
            with (
                self._set_up(recorded.setting),
                _watching() as (looked_at, output),
                folders.noting_use() if moved else contextlib.nullcontext() as folder_use,
            ):
                found = self._import(recorded.module)
        except BaseException as error:
            return f"its import fails ahead of time ({errors.summarise(error)})"
        shared = [library for library in hidden if library not in libraries.hidden]
        for library in shared:
            found.modules = {k: v for k, v in found.modules.items() if k not in library.modules}
        if not found.modules:  # It was one of the template's.
            self._shown += shared
            return next(iter(reasons), "")
        new = Preimported(
            **vars(found), setting=recorded.setting, looked_at=looked_at, output=output
        )
        new.attributes, new.folder_use = _added(sizes), folder_use
        self._freshness.statements.update(recorded.statements)
        if self._generators() != drawn:
            self._drawn = self._generators()
            new.draws = lambda: self._generators() != self._drawn
        self._shown += [*shared, new]
        return next(iter(reasons), "") or objection(new, recorded.setting)

    def _import(self, module: str) -> Library:
        with self._freshness.own.noting():
            return import_library(module)

    def _put_away(self) -> None:
        if self._shown:
            self._libraries.hide(self._shown)
            self._shown = []

    def _generators(self) -> object:
        torch, numpy = self._libraries.module("torch"), self._libraries.module("numpy.random")
        of_numpy = numpy and (numpy.get_state()[1].tobytes(), numpy.get_state()[2])
        return random.getstate(), torch and torch.get_rng_state().tolist(), of_numpy

    @contextlib.contextmanager
    def _set_up(self, setting: Setting) -> Iterator[None]:
        argv, path, folder = list(sys.argv), list(sys.path), os.getcwd()
        set_environment({**self._environment, **setting.environment})
        sys.argv[:], sys.path[:] = map(os.fsdecode, setting.argv), map(os.fsdecode, setting.path)
        cpus, streams = os.sched_getaffinity(0), {fd: os.dup(fd) for fd in (1, 2)}
        gc.disable()
        signal.alarm(config.PREIMPORT_S)
        try:
            os.chdir(setting.folder)
            os.sched_setaffinity(0, setting.cpus)
            with open(os.devnull, "wb") as nowhere:
                for fd, terminal in zip(streams, setting.terminals, strict=True):
                    if os.isatty(fd) and not terminal:
                        os.dup2(nowhere.fileno(), fd)
            yield
        finally:
            signal.alarm(0)
            gc.freeze()
            gc.enable()
            for fd, kept in streams.items():
                os.dup2(kept, fd)
                os.close(kept)
            os.sched_setaffinity(0, cpus)
            os.chdir(folder)
            folders.forget_relative_entries()
            sys.argv[:], sys.path[:] = argv, path
            set_environment(self._environment)


def _is_readable(gate: Channel, within_s: float) -> bool:
    poll = select.poll()
    poll.register(gate, select.POLLIN)
    return bool(poll.poll(1000 * min(within_s, 86400)))


def _package_sizes() -> list[tuple[ModuleType, int]]:
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    return [(module, len(vars(module))) for module in modules if "__path__" in vars(module)]


def _added(sizes: list[tuple[ModuleType, int]]) -> list[tuple[ModuleType, str, Any]]:
    """Submodules, and what lazy packages have cached: ways to reach an import without making it."""
    return [
        (package, name, value)
        for package, size in sizes
        if len(vars(package)) > size and package.__name__.partition(".")[0] not in _NEVER_HIDDEN
        for name, value in list(vars(package).items())[size:]
        if issubclass(type(value), ModuleType)
        or "__getattr__" in vars(package)
        or hasattr(type(package), "__getattr__")
    ]


@contextlib.contextmanager
def _watching() -> Iterator[tuple[set[str], list[tuple[str, str]]]]:
    """Which facts an import looks at, and what it prints, which is kept for later."""
    looked_at, output, on = {"dtype"}, list[tuple[str, str]](), [True]

    def divert(stream: str) -> None:
        write = getattr(sys, stream).write

        def keep(text: str) -> int:
            if not on:
                return int(write(text))
            output.append((stream, text))
            return len(text)

        getattr(sys, stream).write = keep

    def has_handlers() -> bool:
        looked_at.add("logging")
        return logging.Logger.hasHandlers(logging.root)

    def look_for_group() -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        places = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames)
        outside = (place for place in places if not place[0].startswith(("torch.", "regroup.")))
        if next(outside, None) not in _DEFAULT_ARGUMENTS:
            looked_at.add("group")

    streams = sys.stdout, sys.stderr
    divert("stdout")
    divert("stderr")
    vars(logging.root)["hasHandlers"] = has_handlers
    try:
        with torch_compat.groups.noting_looks(look_for_group):
            yield looked_at, output
    finally:
        on.clear()
        del vars(logging.root)["hasHandlers"]
        for stream in streams:
            del vars(stream)["write"]
