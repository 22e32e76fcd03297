"""Aborting every group of this process, and leaving torch as if it had never had one."""

import atexit
import contextlib
import ctypes
import inspect
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from regroup.core import config
from regroup.torch_compat import (
    construction,
    cuda,
    device_groups,
    flag,
    gloo,
    graphs,
    private,
    spoiled,
    stores,
)
from regroup.torch_compat.notes import notes
from regroup.torch_compat.threads import Call, wait_all

torch_destroy = inspect.unwrap(c10d.destroy_process_group)
devices: dict[str, int | None] = {}  # By group name: where its builder stood.
_aborts: dict[ProcessGroup, Call] = {}
_spared: dict[ProcessGroup, int | None] = {}  # Forgotten by torch but not aborted; with devices.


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


def abort_all(nccl: bool) -> None:
    """Start the aborts, if the flag is set. Waits for neither a peer nor a device."""
    with flag.aborting():
        if not flag.abort_flag().is_set():
            return
        construction.abandon_all()
        if (
            nccl
            and not _aborts.keys() >= set(live())
            and has_device_work(config.DEVICE_DRAIN_S / 5)
        ):
            spoiled.note_abort()
        for group, device in (_spared | _devices()).items():
            if group not in _aborts and (nccl or not device_groups.find(group)):
                _aborts[group] = _start_abort(group, device)
        gloo.cut_connections(peers_are_told=flag.attempt_ended())
        stores.cut_connections()


def _devices() -> dict[ProcessGroup, int | None]:
    found = {}
    for group, name in _names().items():
        bound = getattr(group, "bound_device_id", None)
        found[group] = bound.index if bound and bound.type == "cuda" else devices.get(name)
    return found


def _start_abort(group: ProcessGroup, device: int | None) -> Call:
    """One thread for each: a kernel of one group can block another's abort until its own."""
    abort = getattr(group, "abort", None) or (lambda: torch_destroy(group))
    return Call(construction.on_device(device, abort))


def has_device_work(after_s: float = config.DEVICE_DRAIN_S) -> bool:
    """Whether NCCL may have work that is not done, which an abort would cut short."""
    return bool(device_groups.live()) and not cuda.drains_within(after_s)


def obstacle() -> str:
    """Why this process could not go on after an abort of its NCCL groups, if it could not."""
    if graphs.any_alive():
        return "a CUDA graph has captured a collective, and NCCL cannot abort while it is alive"
    if device_groups.live() and c10d._world.pg_coalesce_state:
        return "it was stopped in the middle of a coalesced NCCL call"
    deadline = time.monotonic() + config.GROUP_BUILDER_S
    while construction.is_left_in_nccl():
        if time.monotonic() > deadline:
            return "it is setting up an NCCL communicator, which cannot be interrupted"
        time.sleep(config.POLL_S)
    return ""


def abort_spared() -> None:
    """Before new groups are built."""
    if not _spared:
        return
    wait_all(
        [_start_abort(group, device) for group, device in _spared.items()], config.ABORT_GROUP_S
    )
    for group in _spared:
        device_groups.remove(group)
    Call(list(_spared).clear)
    _spared.clear()


@atexit.register
def _keep_spared() -> None:
    """Their destructors would wait for their work."""
    for group in _spared:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def note_leaving() -> None:
    notes.left_at = time.monotonic()
    notes.collectives += count_collectives()


def destroy() -> None:
    """The collective way, for success."""
    if c10d.is_initialized():
        note_leaving()
        groups = live()
        torch_destroy()
        for group in groups:
            device_groups.remove(group)
    devices.clear()
    restore_excepthook()


def tear_down(reason: str, abort_work: bool) -> bool:
    """Abort all groups and forget them. False if that could not be done in time.

    Without `abort_work`, NCCL's groups are spared until new ones are built if they may have work.
    An abort would spoil tensors here and on the peers, and their scripts might save them.
    """
    timeout_s = config.ABORT_GROUP_S
    if private.lacks("groups"):
        wait_all([Call(torch_destroy)] if c10d.is_initialized() else [], timeout_s)
        return False
    if live():
        note_leaving()
    aborted = flag.abort_flag().is_set()
    spare = not abort_work and _is_to_be_spared()
    flag.raise_flag(reason)
    abort_all(nccl=not spare)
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


def _is_to_be_spared() -> bool:
    if flag.attempt_ended() or graphs.any_alive():
        return bool(device_groups.live())  # The process is about to end.
    if busy := has_device_work():
        warnings.warn(
            "regroup: NCCL has work that is not done, and an abort would spoil what it writes."
            " It is aborted when the next default group is built; until then, waiting for the"
            " GPU may block.",
            stacklevel=2,
        )
    return busy


def _forget() -> None:
    groups = [*_spared, *live()]
    _spared.update(_devices())
    for group in _aborts:
        _spared.pop(group, None)
        device_groups.remove(group)
    c10d._update_default_pg(None)
    for registry in private.REGISTRIES:
        getattr(c10d._world, registry).clear()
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
