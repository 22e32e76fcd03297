"""This rank's waits and collectives, from the flight recorder and our own notes."""

import contextlib
import math
from types import FrameType
from typing import Any

from msgspec.structs import replace

from regroup.core.diagnosis.wait_snapshot import History, Wait, WaitSnapshot, pack
from regroup.torch_compat import cuda, device_groups, device_waits, recorder, transfers
from regroup.torch_compat.device_waits import Activity
from regroup.torch_compat.notes import GroupNote, notes
from regroup.torch_compat.recorder import Entry


def sample_devices() -> None:
    if device_groups.live():
        cuda.sampler.take()


def activity() -> Activity:
    counters = recorder.counters()
    device = device_waits.activity(counters)
    noted = (*notes.building, *transfers.waited_for, *transfers.calling)
    on_host = bool(noted) or any(
        dump == recorder.HOST and stage.enqueued > stage.completed
        for (dump, _), stage in counters.items()
    )
    mark = hash((*counters.values(), device.mark, transfers.finished, len(notes.groups), noted))
    return Activity(mark, on_host or device.waiting, on_host or device.kept_waiting)


def may_be_in_nccl(main: FrameType | None) -> bool:
    """The hook's counters can be hidden by those of a Gloo group with the same id."""
    in_torch = main is not None and main.f_code.co_filename.endswith("/distributed_c10d.py")
    return in_torch and any(group.hook for group in device_groups.live())


def shortest_timeout_s() -> float:
    groups = (*notes.groups.values(), *notes.building.values(), *device_groups.live())
    return min((group.timeout_s for group in groups), default=math.inf)


def wait_snapshot(main_thread: int, main: FrameType | None) -> WaitSnapshot:
    """All that is under way; the caller knows for how long, and what the main thread is doing."""
    entries = device_waits.read_entries()
    waits, histories = _on_host(entries)
    on_device, more = device_waits.wait_snapshot(entries, main)
    transferring, posted = _device_transfers(entries)
    waits += [*transferring, *on_device]
    for thread, group in list(notes.building.items()):
        op = "new_group" if group.members else "init_process_group"
        wait = Wait("init", op, group.name, group.label, pack(group.members))
        posted.append(wait)
        waits.append(replace(wait, timeout_s=group.timeout_s, blocked=thread == main_thread))
    for thread, transfer in list(transfers.waited_for.items()):
        waits.append(replace(_transfer(transfer), blocked=thread == main_thread))
    with contextlib.suppress(RuntimeError):  # It changed meanwhile, so the rank is not stuck.
        posted += [_transfer(transfer) for transfer in list(transfers.posted.values())[:1000]]
    last = next((entry for entry in reversed(entries) if entry.call.seq), None)
    backend = last and ("nccl" if last.backend == recorder.HOOK else last.backend)
    newest = f"{last.group}/{backend}" if last else ""
    return WaitSnapshot(tuple(waits), tuple(posted), histories | more, tuple(notes.groups), newest)


def _on_host(entries: list[Entry]) -> tuple[list[Wait], dict[str, History]]:
    by_group: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.call.seq and entry.backend not in ("nccl", recorder.HOOK):
            by_group.setdefault(f"{entry.group}/{entry.backend}", []).append(entry)
    waits, histories = [], {}
    for key, own in by_group.items():
        group = notes.groups.get(own[0].group)
        if group is None:
            continue  # It was not built through our hooks, so its members are not known.
        histories[key], first = device_waits.history_of(group.label, own)
        if first:
            call, members = first.call, pack(group.members)
            wait = Wait("collective", call.op, key, group.label, members, call.seq)
            waits.append(replace(wait, timeout_s=group.timeout_s, self_ending=True))
    return waits, histories


def _device_transfers(entries: list[Entry]) -> tuple[list[Wait], list[Wait]]:
    """Those that the device waits in, which are the oldest work that it has, and all."""
    pending = [entry for entry in entries if not entry.done and device_waits.is_exact(entry)]
    timeouts_s = {group.note.name: group.timeout_s for group in device_groups.live()}
    for first in pending[:1]:
        timeouts_s[first.group] = max(timeouts_s.get(first.group, 0.0), first.timeout_s)
    calling = list(transfers.calling.values())
    waited, posted = list(calling), list(calling)
    for entry in pending:
        if entry.peer is not None:
            kind: Any = "send" if entry.call.op == "send" else "recv"
            posted.append(transfers.Transfer(kind, entry.group, entry.peer, 0))
            first = pending[0]
            if (entry.group, entry.batch, 0) == (first.group, first.batch, first.call.seq):
                waited.append(posted[-1])
    waits = [
        replace(_transfer(one), self_ending=False, timeout_s=timeouts_s.get(one.group, math.inf))
        for one in dict.fromkeys(waited)
    ]
    return waits, [_transfer(one) for one in dict.fromkeys(posted)]


def _transfer(transfer: transfers.Transfer) -> Wait:
    group = notes.groups.get(transfer.group) or GroupNote(transfer.group, "a group", (), math.inf)
    if transfer.peer is None:
        peers = [member for member in group.members if member != notes.rank]
    else:
        peers = list(group.members[transfer.peer : transfer.peer + 1])
    wait = Wait(transfer.kind, transfer.kind, group.name, group.label, pack(peers), transfer.tag)
    return replace(wait, timeout_s=group.timeout_s, self_ending=True)
