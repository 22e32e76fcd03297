"""What a rank waits for on NCCL, where a call returns at once and the waiting is the device's."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.wait_snapshot import Collective, History, Wait, pack
from regroup.torch_compat import cuda, device_groups, graphs, recorder, transfers
from regroup.torch_compat.device_groups import DeviceGroup
from regroup.torch_compat.recorder import Counters, Entry
from regroup.torch_compat.threads import Call

_RECENT = 16
_PENDING = 8
_RECENT_UNFINISHED = 64  # Where any of them may be the one that does not end.
_UNUSED = Counters(-1, -1, -1)
_CALLERS = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/", "/torch/_ops.py")


class Activity(NamedTuple):
    mark: object  # It changes whenever this rank communicates.
    waiting: bool  # Something is under way.
    kept_waiting: bool  # Others hold it up at this moment, as far as can be told.


def activity(counters: Mapping[tuple[str, int], Counters]) -> Activity:
    groups, sample = device_groups.live(), cuda.sampler.last
    if not groups:
        return Activity(None, False, False)
    stages = [_stage(group, counters) for group in groups]
    pending = any(stage.enqueued != stage.completed for stage in stages)
    calling = any(_is_unqueued(group, stage) for group, stage in zip(groups, stages, strict=True))
    # A host that runs ahead always has collectives pending, on a straggler too. But a straggler's
    # collectives end as they start, and if its host is the slow part then its device is idle.
    timed = [stage.started != stage.completed for stage in stages if stage.started >= 0]
    return Activity(
        (device_groups.count_calls(), sample.progress),
        pending or calling or sample.stuck,
        any(timed) if timed else sample.busy,
    )


def has_pending() -> bool:
    return activity(recorder.counters()).waiting


def read_entries() -> list[Entry]:
    """The recorder asks the device about its events, which can block behind the script's calls."""
    groups = [*device_groups.live(), *device_groups.gone.values()]

    def read() -> list[Entry]:
        for device in cuda.devices()[:1]:
            cuda.adopt_thread(device)
        return recorder.entries(hooked=any(group.hook for group in groups))

    if not groups:
        return recorder.entries()
    call = Call(read)
    return (call.wait(config.RECORDER_S) and call.result) or []


def may_call(frame: FrameType | None) -> bool:
    """Whether a thread that stands here could be inside NCCL."""
    return frame is not None and any(part in frame.f_code.co_filename for part in _CALLERS)


def is_calling(entries: Sequence[Entry]) -> bool:
    """Whether a thread is inside NCCL, which waits for peers on the host while it connects."""
    counters = recorder.counters()
    return (
        bool(transfers.calling)
        or any(e.calling and (e.backend == recorder.HOOK or is_exact(e)) for e in entries)
        or any(_is_unqueued(group, _stage(group, counters)) for group in device_groups.live())
    )


def wait_snapshot(
    entries: Sequence[Entry], main: FrameType | None
) -> tuple[list[Wait], dict[str, History]]:
    """The waits in collectives, and the history of each group."""
    oldest = next((e for e in entries if not e.done and is_exact(e)), None)
    calling = may_call(main) and is_calling(entries)
    waits, histories, unsure = [], {}, []
    for group in (*device_groups.gone.values(), *device_groups.live()):
        note, key = group.note, f"{group.note.name}/nccl"
        own = [entry for entry in entries if entry.call.seq and _is_of(entry, group)]
        wait = Wait("collective", "", key, note.label, pack(note.members))
        wait = replace(wait, timeout_s=group.timeout_s)
        entered = own[-1].call.seq if own and group.hook else group.collectives
        if group.recorder_id is not None and own and own[-1].call.seq >= entered:
            history, first = history_of(note.label, own)
            histories[key] = replace(history, queued=first is not None and first is not oldest)
            if first and first is oldest:
                timeout_s = max(wait.timeout_s, first.timeout_s)
                waits.append(
                    replace(wait, op=first.call.op, seq=first.call.seq, timeout_s=timeout_s)
                )
            elif graphs.any_alive():  # What a graph replays is not recorded.
                unsure.append(replace(wait, unsure=True))
        elif entered:
            calls = _calls_of(own[-_RECENT_UNFINISHED:])
            named = calls and calls[-1].seq == entered
            histories[key] = History(note.label, entered, 0, calls)
            op = calls[-1].op if named else "a collective"
            unsure += [replace(wait, op=op, seq=entered, unsure=True)] if group.backend else []
        elif group.transfers and group.recorder_id is None and group.backend:
            unsure.append(replace(wait, unsure=True))
    if unsure and oldest is None and (calling or cuda.sampler.last.stuck):
        # On the device torch's watchdog ends it. It does not see a wait on the host.
        timeout_s = max(wait.timeout_s for wait in unsure)
        waits += [wait for wait in unsure if wait.seq]
        waits.append(Wait("device", "NCCL", timeout_s=timeout_s, self_ending=not calling))
    return waits, histories


def is_exact(entry: Entry) -> bool:
    """Whether it is NCCL's, and its `done` can be believed."""
    return any(group.recorder_id == entry.group_id for group in device_groups.live())


def _is_of(entry: Entry, group: DeviceGroup) -> bool:
    if group.recorder_id is not None:
        return entry.group_id == group.recorder_id
    return entry.group == group.note.name and entry.backend != "gloo"


def history_of(label: str, own: Sequence[Entry]) -> tuple[History, Entry | None]:
    """Of a group whose entries show what has ended; and the first of them that has not."""
    pending = [entry for entry in own if not entry.done]
    entered = own[-1].call.seq
    finished = pending[0].call.seq - 1 if pending else entered
    calls = _calls_of([*pending[:_PENDING], *own[-_RECENT:]])
    return History(label, entered, finished, calls), next(iter(pending), None)


def _calls_of(entries: Sequence[Entry]) -> tuple[Collective, ...]:
    """One for each number: a coalesced call goes by its first part."""
    calls = {entry.call.seq: entry.call for entry in reversed(entries)}
    return tuple(calls[seq] for seq in sorted(calls))


def _stage(group: DeviceGroup, counters: Mapping[tuple[str, int], Counters]) -> Counters:
    known = group.recorder_id is not None
    return counters.get((recorder.DEVICE, group.recorder_id or 0), _UNUSED) if known else _UNUSED


def _is_unqueued(group: DeviceGroup, stage: Counters) -> bool:
    """Whether its last collective was called and is not on a stream yet."""
    called = group.collectives
    if group.recorder_id is None or called == group.unmatched:
        return False
    return called != stage.enqueued and (called == 1 or stage is not _UNUSED)
