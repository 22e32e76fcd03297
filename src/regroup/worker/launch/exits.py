"""The script's end or crash: telling the agent at once, and leaving quickly after a failure."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from regroup.process import linux
from regroup.process.signals import DUMP_OWN_STACK, DUMP_STACKS
from regroup.torch_compat import private
from regroup.torch_compat.notes import notes
from regroup.worker.monitor import errors

_FILE = io.IOBase.__bases__[0]  # Not the abstract class, whose checks take milliseconds.
Listener = Callable[[BaseException | None, int | None], None]


class _Watch:
    def __init__(self, listener: Listener, quiet: bool) -> None:
        self.listener = listener
        self.quiet = quiet
        self.pid = os.getpid()
        self.ended = False
        self.error: BaseException | None = None
        self.status: int | None = None


_watch: _Watch | None = None


@functools.cache
def register() -> None:
    """Call before any library is imported: the first atexit handler is the last to run."""
    atexit.register(_leave)


def watch(listener: Listener, quiet: bool) -> None:
    """With `quiet` the traceback is not printed here, because the verdict will show it once."""
    global _watch
    _watch = _Watch(listener, quiet)
    register()
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _excepthook
    # This runs as soon as `__main__` is done, before the wait for other threads.
    threading._register_atexit(_main_is_done)  # type: ignore[attr-defined]


def catch_crashes() -> int:
    """Returns the file to which a fatal signal, or the agent's request, has the stacks written."""
    dumps, pid, enable = linux.memfd("regroup-stacks"), os.getpid(), faulthandler.enable
    enable(dumps)
    faulthandler.register(DUMP_STACKS, dumps)
    faulthandler.register(DUMP_OWN_STACK, dumps, all_threads=False)

    def keep_ours(file: Any = None, *args: Any, **kwargs: Any) -> None:
        """torch's @record asks for stderr; the verdict puts the stack there, and in the report."""
        ours = file in (None, sys.stderr) and os.getpid() == pid
        enable(dumps if ours else file or sys.stderr, *args, **kwargs)

    faulthandler.enable = keep_ours
    os.register_at_fork(after_in_child=faulthandler.disable)
    return dumps


def script_ended(error: BaseException | None, status: int | None) -> None:
    if _watch and _watch.pid == os.getpid() and not _watch.ended:
        _watch.ended, _watch.error, _watch.status = True, error, status
        _watch.listener(error, status)
        if status and notes.hooked and "torch" in sys.modules:
            from regroup.torch_compat import forks

            forks.skip_library_teardown()


def has_failed() -> bool:
    return bool(_watch and _watch.status)


def fail() -> None:
    """For the listener: the script has not ended well after all."""
    if _watch:
        _watch.status = 1


def _excepthook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
    # Scripts call the hook themselves too, for errors that they survive: then it has a caller.
    frame = sys._getframe()
    while frame.f_back and frame.f_back.f_code.co_name == private.EXCEPTHOOK:
        frame = frame.f_back
    if frame.f_back is None:
        script_ended(error, errors.exit_status(error))
    reported = _watch and _watch.pid == os.getpid() and _watch.error is error
    if not (_watch and reported and (_watch.quiet or errors.is_our_doing(error))):
        sys.__excepthook__(kind, error, tb)


def _main_is_done() -> None:
    """For a cold worker. A plain `sys.exit` is not seen; an exception is, whatever the hook."""
    error = getattr(sys, "last_value", None)
    trace = error.__traceback__ if isinstance(error, BaseException) else None
    if error is not None and trace and trace.tb_frame.f_back is None:
        script_ended(error, errors.exit_status(error))
    script_ended(None, None)


def _leave() -> None:
    if not (_watch and _watch.pid == os.getpid()):
        return
    # The template's heap is frozen, so a file that it has come to refer to is never finalised.
    files = [item for item in gc.get_objects() if issubclass(type(item), _FILE)]
    _flush(files)
    if not _watch.status:
        return
    # Finalising an interpreter with torch in it takes longer than the whole restart. Wrappers such
    # as GzipFile write their last bytes on close, into files that then need another flush.
    for file in files:
        if type(file).__module__ != "_io" and file is not sys.stdout and file is not sys.stderr:
            with contextlib.suppress(Exception):
                file.close()
    _flush(files)
    linux.libc.fflush(None)
    os._exit(_watch.status)


def _flush(files: list[Any]) -> None:
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            if file.writable():  # A reader's lock may be held by a thread that waits for input.
                file.flush()
