"""This rank's waits and collectives, from the flight recorder and our own notes."""

import contextlib
import math
from typing import Any

from msgspec.structs import replace

from regroup.comm import recorder, transfers
from regroup.comm.notes import GroupNote, notes
from regroup.core.scene import History, Scene, Wait, pack

_RECENT = 16
_PENDING = 8


def glance() -> tuple[int, bool]:
    """A number that changes whenever this rank communicates, and whether it is waiting."""
    counters, pending = recorder.glance()
    noted = (*notes.building, *transfers.waited_for)
    return hash((counters, transfers.finished, len(notes.groups), noted)), pending or bool(noted)


def shortest_timeout_s() -> float:
    groups = (*notes.groups.values(), *notes.building.values())
    return min((group.timeout_s for group in groups), default=math.inf)


def scene(main_thread: int) -> Scene:
    """All that is under way; the caller knows for how long, and what the main thread is doing."""
    by_group: dict[str, list[recorder.Entry]] = {}
    waits, posted, newest = [], [], ""
    for entry in recorder.entries():
        if entry.call.seq:
            newest = f"{entry.group}/{entry.backend}"
            by_group.setdefault(newest, []).append(entry)
        elif entry.peer is not None and not entry.done and entry.group in notes.groups:
            kind: Any = "send" if entry.call.op == "send" else "recv"
            posted.append(_transfer(transfers.Transfer(kind, entry.group, entry.peer, 0)))
            waits.append(replace(posted[-1], self_ending=False))
    histories = {}
    for key, entries in by_group.items():
        group = notes.groups.get(entries[0].group)
        if group is None:
            continue  # It was not built through our hooks, so its members are not known.
        pending = [entry.call for entry in entries if not entry.done]
        calls = {
            call.seq: call for call in (*pending[:_PENDING], *(e.call for e in entries[-_RECENT:]))
        }
        entered = entries[-1].call.seq
        finished = pending[0].seq - 1 if pending else entered
        histories[key] = History(group.label, entered, finished, tuple(calls.values()))
        if pending:
            gloo, members = entries[0].backend == "gloo", pack(group.members)
            wait = Wait("collective", pending[0].op, key, group.label, members, pending[0].seq)
            waits.append(replace(wait, timeout_s=group.timeout_s, self_ending=gloo))
    for thread, group in list(notes.building.items()):
        op = "new_group" if group.members else "init_process_group"
        wait = Wait("init", op, group.name, group.label, pack(group.members))
        posted.append(wait)
        waits.append(replace(wait, timeout_s=group.timeout_s, blocked=thread == main_thread))
    for thread, transfer in list(transfers.waited_for.items()):
        waits.append(replace(_transfer(transfer), blocked=thread == main_thread))
    with contextlib.suppress(RuntimeError):  # It changed meanwhile, so the rank is not stuck.
        posted += [_transfer(transfer) for transfer in list(transfers.posted.values())[:1000]]
    return Scene(tuple(waits), tuple(posted), histories, tuple(notes.groups), newest)


def _transfer(transfer: transfers.Transfer) -> Wait:
    group = notes.groups.get(transfer.group) or GroupNote(transfer.group, "a group", (), math.inf)
    if transfer.peer is None:
        peers = [member for member in group.members if member != notes.rank]
    else:
        peers = list(group.members[transfer.peer : transfer.peer + 1])
    wait = Wait(transfer.kind, transfer.kind, group.name, group.label, pack(peers), transfer.tag)
    return replace(wait, timeout_s=group.timeout_s, self_ending=True)
