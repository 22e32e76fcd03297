"""Errors of a GPU: what each is, and whether the process can go on after it."""

from typing import Literal

DeviceFault = Literal["out-of-memory", "assert", "kernel", "lost"]

# CUDA's codes. Each of these sticks to the context: every later call fails with it.
_ASSERT = 710
_KERNEL = frozenset({700, 702, 714, 715, 716, 717, 718, 719, 721})
_LOST = frozenset({46, 100, 214, 220, 226, 709, 810, 911, 999})

_NEW_PROCESS = "A restart in place is not safe: the rank needs a new process."
_LATE = (
    "CUDA reports it late, so the traceback may show a later line; CUDA_LAUNCH_BLOCKING=1 shows"
    " the true one."
)
_NOTES: dict[DeviceFault, tuple[str, ...]] = {
    "out-of-memory": (
        "The GPU is out of memory. A restart in place is safe, but the same step may need as much"
        " again.",
    ),
    "assert": (
        f"An assertion failed in a GPU kernel, most often for an index out of range. {_LATE}",
        _NEW_PROCESS,
    ),
    "kernel": (
        f"A GPU kernel crashed, by a fault of its own or of the card. {_LATE}",
        _NEW_PROCESS,
    ),
    "lost": (
        "The GPU is lost or has a hardware fault; see `nvidia-smi` and the Xid lines of `dmesg`.",
        f"{_NEW_PROCESS} If that fails too, take the machine out of the job.",
    ),
}


def of_code(code: int) -> DeviceFault | None:
    if code == _ASSERT:
        return "assert"
    return "kernel" if code in _KERNEL else "lost" if code in _LOST else None


def notes_on(fault: DeviceFault) -> tuple[str, ...]:
    return _NOTES[fault]
