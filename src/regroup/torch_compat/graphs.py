"""CUDA graphs that have captured a collective. NCCL's abort waits for as long as one is alive."""

import functools
import weakref
from typing import Any

import torch

from regroup.torch_compat import cuda, device_groups
from regroup.torch_compat.notes import notes

_calls_before: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_communicating: "weakref.WeakSet[Any]" = weakref.WeakSet()


def any_alive() -> bool:
    return bool(_communicating)


@functools.cache
def install() -> None:
    graph: Any = torch.cuda.CUDAGraph
    begin, end, replay, reset = graph.capture_begin, graph.capture_end, graph.replay, graph.reset

    @functools.wraps(begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        _calls_before[self] = device_groups.count_calls()
        begin(self, *args, **kwargs)

    @functools.wraps(end)
    def capture_end(self: Any) -> None:
        if _calls_before.pop(self, None) != device_groups.count_calls():
            _communicating.add(self)
            for group in device_groups.live():
                group.unmatched = group.collectives
        end(self)

    @functools.wraps(replay)
    def replay_and_note(self: Any) -> None:
        replay(self)
        if self in _communicating and notes.supervised:
            cuda.sampler.note_replay()

    @functools.wraps(reset)
    def forget(self: Any) -> None:
        reset(self)
        _communicating.discard(self)

    graph.capture_begin, graph.capture_end, graph.reset = capture_begin, capture_end, forget
    graph.replay = replay_and_note
