"""The CUDA runtime that torch has loaded, for what torch does not wrap or calls under the GIL."""

import ctypes
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from regroup.core import config
from regroup.process.linux import libc
from regroup.torch_compat import private
from regroup.torch_compat.threads import Call

_NOT_READY = 600
_RELAXED_CAPTURE = 2
_NO_TIMING = 2
_PORTABLE = 1
_MAX_REPLAYS = 4096  # More than a host can be ahead.
_still_pinned: list[mmap.mmap] = []


class Sample(NamedTuple):
    """Of the default streams of this process's devices."""

    busy: bool = False
    stuck: bool = False  # What was queued at an earlier sample has still not run.
    progress: int = 0  # How often it has run after all.


def _call(name: str, *arguments: Any) -> int:
    """torch loads the runtime globally, so its functions are found where libc's are."""
    return int(getattr(libc, ("hip" if torch.version.hip else "cuda") + name)(*arguments))


def devices() -> list[int]:
    """Those on which this process has a context. Asking makes none."""
    if not torch.cuda.is_initialized():
        return []
    if private.lacks("contexts"):
        return [torch.cuda.current_device()]
    return [at for at in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(at)]


def drain() -> None:
    """Wait for all that is queued, on every stream: a script need not use the current one."""
    for device in devices():
        torch.cuda.synchronize(device)


def drains_within(timeout_s: float) -> bool:
    def wait() -> None:
        for device in devices():
            adopt_thread(device)
            _call("DeviceSynchronize")

    return Call(wait).wait(timeout_s)


def adopt_thread(device: int) -> None:
    """For a thread of ours. Else its first query would make a context on GPU 0, and would spoil a
    CUDA graph that the script is capturing.
    """
    _call("SetDevice", device)
    _call("ThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


class Sampler:
    """Follows the devices with an event on each default stream.

    The calls run on a thread of their own, since any of them can block behind the script's.
    """

    def __init__(self) -> None:
        self.last = Sample()
        self._events: dict[int, ctypes.c_void_p] = {}
        self._call: Call | None = None
        self._replays: deque[Any] = deque()

    def note_replay(self) -> None:
        """A host can queue minutes of CUDA graphs, and nothing else shows how far they are."""
        if len(self._replays) < _MAX_REPLAYS:
            self._replays.append(torch.cuda.current_stream().record_event())

    def take(self) -> Sample:
        if self._call is None or self._call.wait(0):
            self._call = Call(self._sample)
        if self._call.wait(config.DEVICE_ANSWER_S):
            self.last = self._call.result or self.last
        else:
            self.last = self.last._replace(busy=True, stuck=self.last.busy)
        return self.last

    def _sample(self) -> Sample:
        streams, events = [], []
        for device in devices():
            adopt_thread(device)
            streams.append(_call("StreamQuery", None))
            if device not in self._events:
                self._events[device] = ctypes.c_void_p()
                _call("EventCreateWithFlags", ctypes.byref(self._events[device]), _NO_TIMING)
            events.append(_call("EventQuery", self._events[device]))
            if events[-1] == 0 and streams[-1] == _NOT_READY:
                _call("EventRecord", self._events[device], None)
        replayed = 0
        while self._replays and not _call(
            "EventQuery", ctypes.c_void_p(self._replays[0].cuda_event)
        ):
            replayed += bool(self._replays.popleft())
        stuck = _NOT_READY in events or (bool(self._replays) and not replayed)
        progress = self.last.progress + replayed + (self.last.stuck and not stuck)
        return Sample(_NOT_READY in streams, stuck, progress)


def error_code() -> int:
    """Of the error that has stuck to a context of this process, or 0."""

    def ask() -> int:
        for device in devices():
            adopt_thread(device)
            if (code := _call("StreamQuery", None)) not in (0, _NOT_READY):
                return code
        return 0

    if not torch.cuda.is_initialized():
        return 0
    call = Call(ask)
    return (call.wait(10 * config.DEVICE_ANSWER_S) and call.result) or 0


class Pinned:
    """A mapping that the devices copy to directly, and so at full speed, if the driver agrees."""

    def __init__(self, buffer: mmap.mmap) -> None:
        self.buffer = buffer
        for device in devices()[:1]:
            address = ctypes.c_void_p(torch.frombuffer(buffer, dtype=torch.uint8).data_ptr())
            with torch.cuda.device(device):
                if _call("HostRegister", address, ctypes.c_size_t(len(buffer)), _PORTABLE):
                    _call("GetLastError")  # Or the script's next launch would report it.
                else:
                    unpin = functools.partial(_unpin, device, address, buffer)
                    weakref.finalize(self, Call, unpin).atexit = False


def _unpin(device: int, address: ctypes.c_void_p, buffer: mmap.mmap) -> None:
    """The mapping has to outlive this: copies to a later one at its address would go astray."""
    adopt_thread(device)
    if _call("HostUnregister", address):
        _still_pinned.append(buffer)


def variables() -> dict[str, str]:
    """Those that the driver reads once, when a process first uses it."""
    names = ("CUDA_", "HIP_", "ROCR_")
    return {name: value for name, value in os.environ.copy().items() if name.startswith(names)}


def make_contexts(wanted: tuple[int, ...], on_first_use: Callable[[], None]) -> None:
    """Without torch's knowledge, and without a change of this thread's current device."""

    def make() -> None:
        for device in wanted:
            _call("SetDevice", device)
            _call("Free", None)

    if not private.lacks("contexts"):
        Call(make).wait()
        torch.cuda._lazy_call(on_first_use)


def uuid(device: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


sampler = Sampler()
