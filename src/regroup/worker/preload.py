"""Libraries that the template imports once, and the checks that keep a warm worker faithful.

A worker starts with these libraries hidden from `sys.modules`. The script's own import brings each
back, and that is the moment at which a cold worker would have loaded it. If anything that the
library looked at has changed by then, the worker is not the same as a cold one.
"""

import contextlib
import copy
import gc
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from regroup.core.text import one_line
from regroup.process.channel import Channel

# What compiled code reads when it is loaded, where Python cannot see it.
_NATIVE_PREFIXES = {
    "numpy": ("OMP_", "OPENBLAS_", "GOTO_", "MKL_", "NPY_"),
    "torch": (
        *("OMP_", "GOMP_", "KMP_", "MKL_", "ATEN_", "C10_", "GLOG_", "KINETO_"),
        *("TORCH_CPP_", "TORCH_SHOW_", "TORCH_DISTRIBUTED_DEBUG"),
        *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    ),
}


class Unloadable(Exception):
    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class Library:
    name: str
    modules: dict[str, ModuleType]  # All that its import added, but for the standard library's.
    read: set[str]
    written: dict[str, str]

    def reads(self, variable: str) -> bool:
        return variable in self.read or variable.startswith(_NATIVE_PREFIXES.get(self.name, ()))


class Libraries:
    """In the order of their import. In a worker this is the import hook that reveals them."""

    def __init__(self, loaded: list[Library], serve_store: Callable[[int, Channel], None]) -> None:
        self.serve_store = serve_store
        self.cold_reason = ""
        self._hidden = loaded
        self._environment = dict(os.environ)
        self._path = set(sys.path)
        self._roots = {name.partition(".")[0] for name in sys.modules}
        self._unfaithful: Callable[[str], None] = lambda reason: None
        self._attributes: list[tuple[Library, ModuleType, str, ModuleType]] = []

    def shadowed(self, folders: Iterable[str]) -> str:
        """Why a new interpreter would import another module than the template did, if it would."""
        for folder in folders:
            with contextlib.suppress(OSError):
                names = {entry.partition(".")[0] for entry in os.listdir(folder or ".")}
                for name in sorted(names & self._roots - {"__main__", "regroup"}):
                    found = PathFinder.find_spec(name, [folder])
                    ours = self._origin(name)
                    if found and found.origin and ours and not os.path.samefile(found.origin, ours):
                        return f"{found.origin} takes the place of the preloaded module {name}"
        return ""

    def hide(self) -> None:
        for library in self._hidden:
            for name, module in library.modules.items():
                sys.modules.pop(name, None)
                # Else `torch._dynamo` would be reached as an attribute, with no import to check.
                parent_name, _, child = name.rpartition(".")
                parent = self._module(parent_name)
                lazy = parent is not None and name == library.name and "__getattr__" in vars(parent)
                if parent is not None and lazy and vars(parent).pop(child, None) is module:
                    self._attributes.append((library, parent, child, module))

    def prepare(self) -> None:
        """In a worker, while it is parked: give it random streams of its own."""
        for library in self._hidden:
            library.modules.copy()  # Counting references copies their pages, now and not later.
        if forks := self._module("regroup.comm.forks"):
            forks.reseed()
        if numpy_random := self._module("numpy.random"):
            numpy_random.seed()
        if process := sys.modules.get("multiprocessing.process"):
            process.current_process().authkey = os.urandom(32)

    def watch(self, unfaithful: Callable[[str], None]) -> None:
        """In a worker, just before its script."""
        self._unfaithful = unfaithful
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for library in self._hidden:
            if name in library.modules:
                spec = copy.copy(getattr(library.modules[name], "__spec__", None))
                spec = spec or ModuleSpec(name, None)
                spec.loader = _Revealer(self, library, spec.loader)
                return spec
        return None

    def reveal(self, wanted: Library) -> None:
        """Also those before it, which it may have built on."""
        while any(library is wanted for library in self._hidden):
            library = self._hidden[0]
            if reason := self._difference(library):
                self._unfaithful(reason)
            sys.modules.update(library.modules)
            for owner, parent, child, module in self._attributes:
                if owner is library:
                    setattr(parent, child, module)
            os.environ.update(library.written)
            self._environment |= library.written
            self._hidden = [other for other in self._hidden if other is not library]

    def reveal_all(self) -> None:
        if self._hidden:
            self.reveal(self._hidden[-1])

    def _difference(self, library: Library) -> str:
        for variable in sorted(os.environ.keys() | self._environment.keys()):
            changed = os.environ.get(variable) != self._environment.get(variable)
            if changed and library.reads(variable):
                return (
                    f"{library.name} reads {variable} when it is imported, and the worker's"
                    " differs from the launcher's; if all ranks can share one value, export it"
                    " before `regroup run`"
                )
        return self.shadowed(folder for folder in sys.path if folder not in self._path)

    def _module(self, name: str) -> ModuleType | None:
        hidden = (library.modules[name] for library in self._hidden if name in library.modules)
        return next(hidden, sys.modules.get(name))

    def _origin(self, name: str) -> str | None:
        spec = getattr(self._module(name), "__spec__", None)
        return spec.origin if spec and spec.has_location else None


class _Revealer:
    """A loader that swaps the import system's blank module for the real one."""

    def __init__(self, libraries: Libraries, library: Library, real: object) -> None:
        self._libraries, self._library, self._real = libraries, library, real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        name = blank.__name__
        self._libraries.reveal(self._library)
        module = self._library.modules[name]
        if sys.modules.get(name) is blank:
            sys.modules[name] = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def load(names: Sequence[str]) -> Libraries:
    """Import numpy if it is there, torch, and then `names`."""
    environment = dict(os.environ)
    gc.disable()  # It would walk the growing heap again and again, and free next to nothing.
    loaded = []
    with contextlib.suppress(ImportError):
        loaded.append(_import("numpy", "numpy.random"))
    ours = (f"regroup.comm.{name}" for name in ("forks", "server", "terminate"))
    try:
        loaded.append(_import("torch", *ours, "regroup.worker.restart", "regroup.state.loop"))
    except Exception as error:
        raise Unloadable(
            f"torch cannot be imported by {sys.executable} ({_words(error)});"
            " install it there with `pip install torch`",
            1,
        ) from error
    cold_reason = _spoilt("torch")
    for name in names:
        try:
            loaded.append(_import(name))
        except (Exception, SystemExit) as error:
            raise Unloadable(
                f"--preload {name}: {_words(error)}; only installed packages can be preloaded", 2
            ) from error
        cold_reason = cold_reason or _spoilt(name)
    for variable in os.environ.keys() - environment.keys():
        del os.environ[variable]
    os.environ.update(environment)
    tempfile.tempdir = None
    libraries = Libraries(loaded, sys.modules["regroup.comm.server"].serve)
    libraries.cold_reason = cold_reason
    gc.freeze()  # Keeps the forks' collections from touching, and so copying, these pages.
    gc.enable()
    return libraries


def _words(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")


def _import(name: str, *companions: str) -> Library:
    known, environment = set(sys.modules), dict(os.environ)
    with _noting_reads() as read:
        for module in (name, *companions):
            importlib.import_module(module)
    # Our own modules hold no state that a script could tell, and the probe needs them.
    shared = {*sys.stdlib_module_names, "regroup", "__mp_main__"}
    modules = {
        key: module
        for key, module in sys.modules.items()
        if key not in known and key.partition(".")[0] not in shared and module is not None
    }
    written = {key: value for key, value in os.environ.items() if environment.get(key) != value}
    return Library(name, modules, read, written)


@contextlib.contextmanager
def _noting_reads() -> Iterator[set[str]]:
    read: set[str] = set()
    environ: Any = type(os.environ)
    original = environ.__getitem__

    def getitem(self: Any, key: Any) -> Any:
        # A copy of the whole environment is no sign that any one variable is used.
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
            read.add(os.fsdecode(key))
        return original(self, key)

    environ.__getitem__ = getitem
    try:
        yield read
    finally:
        environ.__getitem__ = original


def _spoilt(name: str) -> str:
    """Why forks of this process would be broken, now that `name` is imported."""
    pid = os.fork()
    if pid == 0:
        os._exit(sys.modules["regroup.comm.forks"].cuda_is_spoilt())
    if os.waitpid(pid, 0)[1]:
        return f"importing {name} initialises CUDA, which a fork cannot use"
    # Counted after a fork, because OpenBLAS ends its threads for one and can start them again.
    if len(os.listdir("/proc/self/task")) > 1:
        return f"importing {name} starts threads (as OpenMP and CUDA do), which a fork would lack"
    return ""
