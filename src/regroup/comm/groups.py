"""Aborting every group of this process, and leaving torch as if it had never had one."""

import contextlib
import inspect
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from regroup.comm import construction, flag, gloo, private, stores
from regroup.comm.notes import notes
from regroup.comm.threads import Call, wait_all

ABORT_TIMEOUT_S = 10.0

torch_destroy = inspect.unwrap(c10d.destroy_process_group)
devices: dict[str, int | None] = {}  # By group name: where its builder stood.
_aborts: dict[ProcessGroup, Call] = {}


def live() -> list[ProcessGroup]:
    return list(_names())


def _names() -> dict[ProcessGroup, str]:
    return {} if private.lacks("groups") else dict(c10d._world.pg_names)


def count_collectives() -> int:
    total = 0
    for group in live():
        with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts.
            total += group._get_sequence_number_for_group()
    return total


def abort_all() -> None:
    """Start the aborts, if the flag is set. Waits for neither a peer nor a device."""
    with flag.aborting():
        if not flag.abort_flag().is_set():
            return
        construction.abandon_all()
        # One thread for each: a kernel of one group can block another's abort until its own.
        for group, name in _names().items():
            if group not in _aborts:
                bound = getattr(group, "bound_device_id", None)
                device = bound.index if bound and bound.type == "cuda" else devices.get(name)
                _aborts[group] = Call(construction.on_device(device, _abort_of(group)))
        gloo.cut_connections(peers_are_told=flag.attempt_ended())
        stores.cut_connections()


def _abort_of(group: ProcessGroup) -> Callable[[], None]:
    abort = getattr(group, "abort", None)
    return abort or (lambda: torch_destroy(group))


def note_leaving() -> None:
    notes.left_at = time.monotonic()
    notes.collectives += count_collectives()


def destroy() -> None:
    """The collective way, for success."""
    if c10d.is_initialized():
        note_leaving()
        torch_destroy()
    devices.clear()
    restore_excepthook()


def tear_down(reason: str) -> bool:
    """Abort all groups and forget them. False if that could not be done in time."""
    timeout_s = ABORT_TIMEOUT_S
    if private.lacks("groups"):
        wait_all([Call(torch_destroy)] if c10d.is_initialized() else [], timeout_s)
        return False
    if live():
        note_leaving()
    aborted = flag.abort_flag().is_set()
    flag.raise_flag(reason)
    abort_all()
    calls = list(_aborts.values())
    finished = wait_all(calls, timeout_s)
    if not finished:
        for call in calls:
            call.abandon()  # torch's destroy would go on to clear the next block's groups.
        warnings.warn(
            f"regroup: a process group's abort did not return within {timeout_s:g} s and was left"
            " behind. Its device may be unusable until this process ends.",
            stacklevel=2,
        )
    with flag.aborting():
        _forget()
        if not aborted:
            flag.renew()  # It was set for the teardown alone, and must not void the next `wait`.
    return finished


def _forget() -> None:
    groups = live()
    # With no names left, torch's own routine clears its registries and calls no group.
    c10d._world.pg_names.clear()
    if c10d.is_initialized():
        c10d._abort_process_group()
    for group in groups:  # A construction that failed halfway leaves these.
        for registry in ("pg_map", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
            getattr(c10d._world, registry).pop(group, None)
    c10d._world.tags_to_pg.clear()
    c10d._unregister_all_process_groups()
    c10d._world.group_count = 0
    _aborts.clear()
    devices.clear()
    restore_excepthook()
    Call(groups.clear)  # A group's destructor joins its threads.


def restore_excepthook() -> None:
    """Every `init_process_group` wraps it once more, to add the rank to each line."""
    while getattr(sys.excepthook, "__name__", "") == private.EXCEPTHOOK:
        hook = sys.excepthook
        cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
        if "old_hook" not in cells:
            return
        sys.excepthook = cells["old_hook"].cell_contents


@contextlib.contextmanager
def noting_looks(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` whenever anything asks for the default group, as `is_initialized` does."""
    if private.lacks("groups"):
        note()
        yield
        return
    world = type(c10d._world)
    original = vars(world)["default_pg"]

    def look(instance: Any) -> Any:
        note()
        return original.fget(instance)

    world.default_pg = property(look, original.fset)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        world.default_pg = original  # type: ignore[method-assign]
