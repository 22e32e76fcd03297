"""`@regroup.restartable`: calling a function again in the same process."""

import contextlib
import functools
import gc
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar, overload

import torch
import torch.distributed as dist

from regroup.core.diagnosis import device_faults
from regroup.core.errors import Aborted
from regroup.core.text import one_line
from regroup.core.wire import messages as m
from regroup.torch_compat import (
    block,
    cuda,
    device_groups,
    flag,
    groups,
    import_modes,
    private,
    spoiled,
    stores,
    torch_reset,
)
from regroup.torch_compat.modes import Modes, untracing
from regroup.torch_compat.notes import notes
from regroup.torch_compat.waiting import to_seconds
from regroup.worker import once, singletons
from regroup.worker.launch import streams
from regroup.worker.monitor import errors, probe
from regroup.worker.warm.own_files import own_files

P = ParamSpec("P")
R = TypeVar("R")

_FEW_OBJECTS = 20_000
# `end_loaders` and `singletons` end each of these that is not frozen.
_ENDED_BY_RESTARTS = {"DataLoader", private.LOADER_ITERATOR, "DeepSpeedEngine"}
_running = threading.Lock()
_OUTLIVED = (
    "GPU tensors from before the restartable function outlive an abort of NCCL. If the function"
    " trains them they may be spoiled: load them anew, or give them to regroup.State"
)


@overload
def restartable(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def restartable(*, abort_timeout: float = 5.0) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def restartable(function: Any = None, /, *, abort_timeout: float = 5.0) -> Any:
    """When any rank fails, interrupt this function on all of them and call it again.

    A rank that has not left the function `abort_timeout` seconds after the failure is killed and
    forked anew. Outside `regroup run` the function runs once, with a teardown that cannot hang.
    """
    timeout_s = to_seconds(abort_timeout)
    if timeout_s == 0:
        raise ValueError("abort_timeout must be above 0, or no rank could answer in time")
    if function is None:
        return functools.partial(restartable, abort_timeout=timeout_s)
    if not callable(function):
        raise TypeError("restartable takes a function; give a timeout as abort_timeout=SECONDS")
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_lazy(function) for is_lazy in lazy):
        raise TypeError(
            "a generator or coroutine cannot be restartable, since its body runs after the call;"
            " decorate the plain function that drives it"
        )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "call a restartable function from the main thread: no other can be interrupted"
            )
        if not _running.acquire(blocking=False):
            raise RuntimeError(
                "restartable functions cannot be nested; decorate the outer one only"
            )
        with contextlib.ExitStack() as stack:
            stack.callback(_running.release)
            if dist.is_initialized():
                raise RuntimeError(
                    "a restart ends every process group, so call init_process_group inside the"
                    " restartable function, not before it"
                )
            singletons.forget_ended_group()
            once.begin_attempts()
            supervisor = probe.current()
            flag.renew()
            stack.push(block.finish)
            if supervisor is None:
                with stores.fresh_keys():
                    return function(*args, **kwargs)
            own_files.note_loaded()
            if _needs_freezing(gc.get_objects()):
                gc.freeze()
                stack.callback(gc.unfreeze)
            stack.callback(spoiled.expect_aborts, False)
            stack.enter_context(supervisor.inside(timeout_s, sys._getframe()))
            setters = _ModeSetters(stack.enter_context(import_modes.watching()))
            stack.enter_context(once.watched_by(setters.watch))
            return _keep_calling(supervisor, lambda: function(*args, **kwargs), setters)

    return call


class _ModeSetters:
    """Code that has left one of torch's modes set, and that a restart in place does not repeat."""

    def __init__(self, imports: list[str]) -> None:
        self._imports = imports
        self._calls: list[str] = []  # Of `on_rank_zero`.
        self._untraced = untracing()

    @contextlib.contextmanager
    def watch(self, caller: FrameType) -> Iterator[None]:
        before = self._untraced(Modes)
        yield
        is_main = threading.current_thread() is threading.main_thread()  # No other's are undone.
        if is_main and self._untraced(before.have_changed):
            self._calls.append(f"{_readable(caller.f_code.co_filename)}:{caller.f_lineno}")

    def obstacle(self) -> str:
        undone = "has set one of torch's modes, which a restart in place would undo"
        if self._imports:
            name = self._imports[0]
            return f"importing {name} {undone}; import it above the restartable function"
        if self._calls:
            return f"on_rank_zero at {self._calls[0]} {undone}; set it outside on_rank_zero"
        return ""


def _needs_freezing(objects: list[object]) -> bool:
    """Whether a restart would be slow to walk these, or would take one for the attempt's to end.

    Unfreezing thaws the template's heap too, and the exit then takes a second to collect that.
    """
    if len(objects) > _FEW_OBJECTS:
        return True
    kinds = {id(type(found)): type(found) for found in objects}.values()
    return any(base.__name__ in _ENDED_BY_RESTARTS for kind in kinds for base in kind.__mro__)


def _keep_calling(supervisor: probe.Probe, function: Callable[[], R], setters: _ModeSetters) -> R:
    has_tensors = any(map(torch.cuda.memory_allocated, cuda.devices()))
    modes = Modes()
    while True:
        try:
            with stores.fresh_keys():
                try:
                    spoiled.clear()
                    spoiled.expect_aborts(True)
                    supervisor.interrupter.off = False
                    flag.check()
                    results = [function()]
                    if device_groups.live():
                        cuda.drain()  # What it has queued can still fail.
                finally:
                    supervisor.interrupter.off = True
            if supervisor.await_peers():
                return results[0]
            results.clear()
            raise Aborted(flag.abort_flag().reason)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            supervisor.interrupter.off = True
            if not supervisor.await_verdict(error):
                raise
            if not supervisor.quiet and not errors.is_our_doing(error):
                traceback.print_exception(error)
            if obstacle := setters.obstacle() or _obstacle():
                supervisor.send(m.CannotStay(obstacle, stuck=False))
                raise
            retired = groups.live()
            torn_down = groups.tear_down("the attempt was ended", abort_work=True)
            if not torn_down or not torch_reset.can_clear_caches():
                raise
            if has_tensors and spoiled.has_aborted() and not supervisor.has_state:
                print(f"regroup: {_OUTLIVED}", file=sys.stderr)
            torch_reset.end_loaders()
            notes.end_copies()
            notes.on_restarting()
            errors.release_frames(error)
        start = _park(supervisor, retired)
        modes.restore()
        os.environb.update(start.environment)
        streams.redirect(start)
        stores.count_anew()


def _obstacle() -> str:
    if device_faults.of_code(cuda.error_code()):
        return "an error has stuck to its CUDA context"
    return groups.obstacle()


def _park(supervisor: probe.Probe, retired: list[Any]) -> m.Start:
    singletons.forget_attempt()
    once.forget_attempt()
    torch_reset.forget_attempt(retired)
    once.forget_attempt()  # Again, for what a cycle held until that collection.
    torch_reset.reset_devices()
    start = supervisor.park()
    if start is None:
        raise Aborted(flag.abort_flag().reason)
    # Only now, since a file may be edited while the job waits for a node.
    if start.mixed and (path := own_files.changed()):
        supervisor.send(m.Edited(_readable(path)))
        supervisor.await_abort()
    return start


def _readable(path: str) -> str:
    return one_line(os.fsencode(path).decode(errors="replace"))
