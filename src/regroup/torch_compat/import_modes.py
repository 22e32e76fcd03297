"""Finding an import, inside a restartable function, that leaves one of torch's modes set.

A restart in place undoes the mode and does not repeat the import. Keeping the mode would be wrong
too, since the lines above the import would then run under it. So the rank needs a new process.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from regroup.torch_compat.modes import Modes, untracing


@contextlib.contextmanager
def watching() -> Iterator[list[str]]:
    """Yields a list that gets the name of each such import of this thread's.

    Python holds a module's lock for all of its import. A wrapper of the import itself would stand
    in tracebacks, and take the blame for the module's warnings.
    """
    bootstrap: Any = sys.modules["_frozen_importlib"]
    plain, thread = bootstrap._ModuleLockManager, threading.get_ident()
    found: list[str] = []
    outermost: list[object] = []
    untraced = untracing()

    class Watching(plain):  # type: ignore[misc,valid-type]
        def __enter__(self) -> None:
            try:
                if threading.get_ident() == thread and not outermost:
                    outermost.append(self)
                    self._before = untraced(Modes)
                super().__enter__()
            except BaseException:  # As from a signal's handler, while another thread has the lock.
                if self in outermost:
                    outermost.clear()
                raise

        def __exit__(self, *error: object) -> None:
            super().__exit__(*error)
            if self in outermost:
                outermost.clear()
                if untraced(self._before.have_changed):
                    found.append(self._name)

    bootstrap._ModuleLockManager = Watching
    try:
        yield found
    finally:
        bootstrap._ModuleLockManager = plain
