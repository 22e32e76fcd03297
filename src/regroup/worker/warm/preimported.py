"""A library that a standby has imported, and when a new interpreter's would be another."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import PathFinder

from regroup.core.wire.imports import Setting
from regroup.worker.warm import imports
from regroup.worker.warm.folders import FolderUse
from regroup.worker.warm.libraries import Library

_PER_ATTEMPT = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")
_FACTS = {
    "group": "looks for the process group",
    "logging": "looks at how logging is set up",
    "dtype": "comes after a change of torch's default dtype",
}


@dataclass(eq=False)
class Preimported(Library):
    setting: Setting | None = None
    folder_use: FolderUse | None = None  # Known only if the script had left its first folder.
    looked_at: set[str] = field(default_factory=set)  # Of the facts.
    draws: Callable[[], bool] | None = None  # If it used a generator: whether the script has too.
    output: list[tuple[str, str]] = field(default_factory=list)

    def reads(self, variable: str) -> bool:
        return super().reads(variable) or variable.startswith(f"{self.name.upper()}_")

    def difference(self) -> str:
        if changed := self.looked_at & imports.facts():
            return f"its import {_FACTS[min(changed)]}"
        if self.draws and self.draws():
            return "its import uses a random generator that the script has used before"
        if self.setting and self.setting.folder != os.getcwdb():
            if self.folder_use is None:
                return "the script is in another folder at its import"
            if self.folder_use.differs_here():
                return "its import depends on the working folder, and the script is in another"
        return super().difference()

    def lost(self) -> str:
        path = self._path_before()
        if [folder for folder in sys.path if folder in path] == path:
            return ""
        for name, module in self.modules.items():
            file = "" if "." in name else str(getattr(module, "__dict__", {}).get("__file__"))
            if any(file.startswith(os.path.join(folder, name)) for folder in path):
                found = PathFinder.find_spec(name)
                if not found or os.path.realpath(found.origin or "") != os.path.realpath(file):
                    return f"the script's path no longer leads to {file}"
        return ""

    def show(self) -> None:
        super().show()
        before = self._path_before()
        for at, folder in enumerate(self.path):  # What its import has added.
            if folder not in before and folder not in sys.path:
                sys.path.insert(len(sys.path) if at >= len(before) else at, folder)
        for stream, text in self.output:
            getattr(sys, stream).write(text)

    def _differs_in(self, variable: str) -> str:
        return _changes(variable)

    def _path_before(self) -> list[str]:
        return list(map(os.fsdecode, self.setting.path)) if self.setting else self.path


def _changes(variable: str) -> str:
    return f"its import reads {variable}, which changes between attempts"


def objection(library: Preimported, setting: Setting) -> str:
    files = map(imports.file_of, library.modules)
    own = (path for path in files if os.path.isabs(path) and not imports.is_installed(path))
    torch = sys.modules.get("torch")
    if path := next(own, None):
        return f"it imports {path}, which is not installed and may be edited"
    if variable := next((name for name in _PER_ATTEMPT if name in library.read), None):
        return _changes(variable)
    if changed := library.looked_at & setting.facts:
        return f"its import {_FACTS[min(changed)]}"
    if "logging" in imports.facts():
        return "its import sets up logging"
    if not torch:
        return ""
    from regroup.torch_compat import modes  # It imports torch.

    if modes.any_is_set():
        return "its import sets one of torch's modes"
    return "its import initialises CUDA" if torch.cuda.is_initialized() else ""
