"""What torch's `with` blocks set for a thread: gradients, autocast, streams, modes and hooks.

An interruption can land inside such a block's `__enter__` or `__exit__`, and then leaves it set.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from regroup.torch_compat import cuda, private

T = TypeVar("T")

_AUTOCAST_DEVICES = ("cpu", "cuda")
_SHOWS_SAVING_HOOKS = torch.__version__ >= "2.8"


class Modes:
    """This thread's, as they are now."""

    def __init__(self) -> None:
        self._gradients = torch.is_grad_enabled()
        self._autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in _AUTOCAST_DEVICES
        }
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._depth = _autocast_depth()
        self._streams = {device: torch.cuda.current_stream(device) for device in cuda.devices()}
        self._stacks = None if private.lacks("modes") else _Stacks()
        self._saving_hooks = _saving_hooks()

    def have_changed(self) -> bool:
        """Whether `restore` would undo anything."""
        return self._settings() != Modes()._settings()

    def _settings(self) -> tuple[object, ...]:
        default = torch.cuda.default_stream
        streams = [stream for at, stream in self._streams.items() if stream != default(at)]
        stacks = self._stacks and self._stacks.blocks()
        autocast = self._autocast, self._caches_casts
        return self._gradients, autocast, streams, stacks, self._saving_hooks

    def restore(self) -> None:
        if self._stacks:  # First, since a mode would see the calls below.
            self._stacks.restore()
        while _saving_hooks() not in (None, self._saving_hooks):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        torch.set_grad_enabled(self._gradients)
        for kind, (enabled, dtype) in self._autocast.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self._caches_casts)
        # Only the outermost block drops its casts of the weights, which an update makes stale.
        for _ in range(_autocast_depth() - self._depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        for device in cuda.devices():
            stream = self._streams.get(device) or torch.cuda.default_stream(device)
            if torch.cuda.current_stream(device) != stream:
                with torch.cuda.device(device):
                    torch.cuda.set_stream(stream)


class _Stacks:
    """Function modes, of which the default device is one, and dispatch modes."""

    def __init__(self) -> None:
        self._dispatch: Any = sys.modules["torch.utils._python_dispatch"]
        self._device: Any = sys.modules["torch.utils._device"]
        self._function_modes = torch.overrides._get_current_function_mode_stack()
        self._dispatch_modes = self._dispatch._get_current_dispatch_mode_stack()
        self._current_device = self._device.CURRENT_DEVICE
        self._default_device = dict(vars(torch._GLOBAL_DEVICE_CONTEXT))
        self._flags = {  # The compiler goes by these, and each torch has others.
            name: value
            for name, value in vars(self._dispatch).items()
            if name.startswith("_is_in_") and isinstance(value, bool)
        }

    def blocks(self) -> list[Any]:
        """All but what `set_default_device` has set, which stays."""
        stays = self._default_device.get("device_context")
        return [mode for mode in self._function_modes + self._dispatch_modes if mode is not stays]

    def restore(self) -> None:
        overrides, dispatch = torch.overrides, self._dispatch
        chosen = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        _refill(overrides, overrides._get_current_function_mode_stack(), self._function_modes)
        _refill(dispatch, dispatch._get_current_dispatch_mode_stack(), self._dispatch_modes)
        self._device.CURRENT_DEVICE = self._current_device
        # Not None for "unset": an older torch's `get_default_device` would then raise.
        vars(torch._GLOBAL_DEVICE_CONTEXT).clear()
        vars(torch._GLOBAL_DEVICE_CONTEXT).update(self._default_device)
        # `set_default_device` is no block: an import may have called it, and is not repeated.
        if chosen is not self._default_device.get("device_context"):
            torch.set_default_device(chosen and chosen.device)
        vars(dispatch).update(self._flags)
        if tell := getattr(dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
            tell(self._flags.get("_is_in_any_mode_without_ignore_compile_internals", False))


def any_is_set() -> bool:
    """Unlike `Modes`, it imports nothing, and so a standby may ask."""
    dispatch: Any = sys.modules.get("torch.utils._python_dispatch")
    return (
        not torch.is_grad_enabled()
        or any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
        or torch.overrides.has_torch_function((None,))  # Under a function mode, everything has.
        or getattr(dispatch, "is_in_torch_dispatch_mode", bool)()
        or _saving_hooks() is not None
    )


def untracing() -> Callable[[Callable[[], T]], T]:
    """Gives a function through which to look at the modes."""
    compiler: Any = None if private.lacks("modes") else torch._C._dynamo.eval_frame.set_eval_frame

    def untraced(look: Callable[[], T]) -> T:
        """Within compiled code, the compiler would take up any function that names torch."""
        if compiler is None:
            return look()
        before = compiler(None)
        try:
            return look()
        finally:
            compiler(before)

    return untraced


def _refill(module: Any, now: list[Any], before: list[Any]) -> None:
    """All of the stack: a device's block takes the other modes off, to put itself below them."""
    for _ in now:
        module._pop_mode()
    for mode in before:
        module._push_mode(mode)


def _saving_hooks() -> object:
    """The innermost pair, as activation checkpointing sets."""
    if not _SHOWS_SAVING_HOOKS or private.lacks("saved-tensors"):
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
