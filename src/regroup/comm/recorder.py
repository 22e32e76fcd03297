"""Evidence from torch's flight recorder. One that is off or of another shape gives none."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import torch

from regroup.core.scene import Collective

_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
# The recorder outlives a destroy, and group names start again. Its ids go on rising, so for each
# dump this is the last id of a group that has gone.
_last_old = dict.fromkeys(_DUMPS, -1)


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    pg_id: int
    collective_seq_id: int
    profiling_name: str
    retired: bool
    state: str = ""
    is_p2p: bool = False
    input_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []


class Entry(NamedTuple):
    group: str
    backend: str
    call: Collective
    done: bool
    peer: int | None  # For a send or recv, within the group. Only NCCL records those.


def _dumps(with_entries: bool) -> Iterator[tuple[str, bytes]]:
    for name in _DUMPS:
        if dump := getattr(torch._C._distributed_c10d, name, None):
            with contextlib.suppress(RuntimeError, TypeError):
                yield name, dump(with_entries)


def _counters() -> dict[tuple[str, int], tuple[int, int]]:
    """For each group, the last operation entered and the last finished. Takes some 20 µs."""
    found = {}
    for name, raw in _dumps(with_entries=False):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            statuses: Any = json.loads(raw)["pg_status"]
            for key, status in statuses.items():
                entered, done = (status[f"last_{x}_collective"] for x in ("enqueued", "completed"))
                found[name, int(key)] = int(entered), int(done)
    return found


def forget_groups() -> None:
    for name, group in _counters():
        _last_old[name] = max(_last_old[name], group)


def glance() -> tuple[int, bool]:
    """A number that changes when any collective begins or ends, and whether one is under way."""
    counters = tuple(pair for (name, group), pair in _counters().items() if group > _last_old[name])
    return hash(counters), any(entered > done for entered, done in counters)


def entries() -> list[Entry]:
    """Oldest first. With a full buffer this takes tens of milliseconds."""
    found = []
    for name, raw in _dumps(with_entries=True):
        with contextlib.suppress(msgspec.DecodeError):
            dump = msgspec.json.decode(raw, type=_Dump)
            found += [_convert(entry) for entry in dump.entries if entry.pg_id > _last_old[name]]
    return found


def _convert(entry: _Entry) -> Entry:
    backend, _, op = entry.profiling_name.partition(":")
    transfer = _TRANSFER.match(op) if entry.is_p2p else None
    dtype = entry.input_dtypes[0] if entry.input_dtypes else ""
    return Entry(
        entry.process_group[0],
        backend,
        Collective(
            0 if entry.is_p2p else entry.collective_seq_id,
            transfer[1] if transfer else op,
            entry.input_sizes,
            dtype,
        ),
        entry.retired or entry.state == "completed",  # Gloo's state stays "scheduled".
        int(transfer[2]) if transfer else None,
    )
