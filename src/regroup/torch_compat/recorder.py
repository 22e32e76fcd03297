"""Evidence from torch's flight recorder. One that is off or of another shape gives none."""

import contextlib
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import torch

from regroup.core.diagnosis.wait_snapshot import Collective

HOST, DEVICE = _DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
HOOK = "c10d"  # The backend that entries name if `FlightRecorderHook` made them.
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
# NCCL's and the hook's names. Calls that can meet on a device get the same one.
_NAMES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "_broadcast_oop": "all_gather of uneven parts",
    "_reduce_oop": "reduce_scatter of uneven parts",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
}
_SIZED_BY_HOOK = ("all_reduce", "broadcast", "reduce")  # Its other names cover uneven calls too.
# The recorder outlives a destroy, and group names start again. Its ids go on rising, so for each
# dump this is the last id of a group that has gone.
_last_old = dict.fromkeys(_DUMPS, -1)
_forgotten_at_ns = 0


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    pg_id: int
    collective_seq_id: int
    profiling_name: str
    retired: bool
    p2p_seq_id: int = 0
    op_id: int = 0
    state: str = ""
    is_p2p: bool = False
    time_created_ns: int = 0
    timeout_ms: int = 0
    input_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()

    @property
    def seq(self) -> int:
        return self.p2p_seq_id if self.is_p2p else self.collective_seq_id


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []


class _Status(msgspec.Struct):
    last_enqueued_collective: int
    last_started_collective: int
    last_completed_collective: int


class _Statuses(msgspec.Struct):
    pg_status: dict[int, _Status]


_STATUSES = msgspec.json.Decoder(_Statuses, strict=False)  # torch writes the numbers as strings.


class Entry(NamedTuple):
    group: str
    backend: str
    call: Collective  # With 0 for its `seq` if it is a send or recv.
    done: bool
    peer: int | None = None  # For a send or recv, within the group. Only NCCL records those.
    calling: bool = False  # The host is still inside the call, as while NCCL connects.
    batch: int = 0  # The same for the sends and receives of one `batch_isend_irecv`.
    group_id: int = -1  # NCCL's. A name can come again.
    timeout_s: float = 0.0  # NCCL's. A script can lengthen that of one operation.


class Counters(NamedTuple):
    """A group's last operations of each stage, by their numbers. Sends have numbers of their own,
    so these can only be compared for equality.
    """

    enqueued: int
    started: int  # On a device, if TORCH_NCCL_ENABLE_TIMING is set. Else -1.
    completed: int


def _dumps(with_entries: bool) -> Iterator[tuple[str, bytes]]:
    for name in _DUMPS:
        if dump := vars(torch._C._distributed_c10d).get(name):
            with contextlib.suppress(RuntimeError, TypeError):
                yield name, dump(with_entries)


def counters() -> dict[tuple[str, int], Counters]:
    """By dump and the group's id in it. Takes some 20 µs."""
    found = {}
    for name, raw in _dumps(with_entries=False):
        with contextlib.suppress(msgspec.DecodeError, TypeError):
            for group, status in _STATUSES.decode(raw).pg_status.items():
                if group > _last_old[name]:
                    found[name, group] = Counters(*msgspec.structs.astuple(status))
    return found


def forget_groups() -> None:
    global _forgotten_at_ns
    _forgotten_at_ns = time.time_ns()
    for name, group in counters():
        _last_old[name] = max(_last_old[name], group)


def entries(hooked: bool = False) -> list[Entry]:
    """Oldest first, for each dump. With a full buffer this takes tens of milliseconds.

    The hook counts its groups apart from Gloo's, so with it an id alone does not show what is old.
    """
    found: list[Entry] = []
    for name, raw in _dumps(with_entries=True):
        with contextlib.suppress(msgspec.DecodeError):
            new = [
                entry
                for entry in msgspec.json.decode(raw, type=_Dump).entries
                if entry.pg_id > _last_old[name]
                or (hooked and entry.time_created_ns >= _forgotten_at_ns)
            ]
            found += _of_device(new, counters()) if name == DEVICE else map(_of_host, new)
    return found


def _of_host(entry: _Entry) -> Entry:
    """An entry is retired when Gloo has finished, or for the hook when the call has returned."""
    backend, _, op = entry.profiling_name.partition(":")
    if backend != HOOK:
        return Entry(entry.process_group[0], backend, _call(entry, op), entry.retired)
    op = _NAMES.get(op, op)
    call = _call(entry, op) if op in _SIZED_BY_HOOK else Collective(_call(entry, op).seq, op)
    return Entry(entry.process_group[0], backend, call, entry.retired, calling=not entry.retired)


def _of_device(entries: Sequence[_Entry], now: dict[tuple[str, int], Counters]) -> list[Entry]:
    """The parts of a coalesced call never end in the recorder. The entry that closes it does."""
    found = []
    closing: dict[int, tuple[_Entry, _Entry]] = {}  # By group, with the last of its parts.
    newest: dict[int, _Entry] = {}
    later: dict[int, _Entry] = {}
    for entry in reversed(entries):
        after, later[entry.pg_id] = later.get(entry.pg_id), entry
        newest.setdefault(entry.pg_id, entry)
        if after and after.profiling_name.endswith("coalesced") and after.op_id == entry.op_id:
            closing[entry.pg_id] = after, entry
        whole, last_part = closing.get(entry.pg_id, (entry, entry))
        if (entry.is_p2p, entry.seq) != (last_part.is_p2p, last_part.seq):
            whole = entry
        # The watchdog retires what has timed out too. And an event that was not recorded yet, as
        # during the call, counts as completed.
        stage = now.get((DEVICE, entry.pg_id), Counters(-1, -1, -1))
        unqueued = stage.enqueued not in (entry.seq, whole.seq) or stage.enqueued == stage.completed
        calling = whole is newest[entry.pg_id] and not whole.retired and unqueued
        found.append((entry, whole, calling))
    wholes = {id(whole) for entry, whole, _ in found if whole is not entry}
    parts = (item for item in reversed(found) if id(item[0]) not in wholes)
    converted = itertools.starmap(_device_entry, parts)
    return [entry for entry in converted if entry.call.op != "coalesced"]


def _device_entry(entry: _Entry, whole: _Entry, calling: bool) -> Entry:
    backend, _, op = entry.profiling_name.partition(":")
    transfer = _TRANSFER.match(op) if entry.is_p2p else None
    return Entry(
        entry.process_group[0],
        backend,
        _call(entry, transfer[1] if transfer else _NAMES.get(op, op)),
        whole.state == "completed" and not calling,
        int(transfer[2]) if transfer else None,
        calling,
        entry.seq,
        entry.pg_id,
        whole.timeout_ms / 1000,
    )


def _call(entry: _Entry, op: str) -> Collective:
    dtype = entry.input_dtypes[0] if entry.input_dtypes else ""
    return Collective(0 if entry.is_p2p else entry.collective_seq_id, op, entry.input_sizes, dtype)
