"""Making training libraries forget a process group that is gone. None of them is imported here."""

import contextlib
import gc
import signal
import sys


def forget_attempt() -> None:
    _reset_accelerate()
    _destroy_engines()
    _reset_deepspeed()
    _restore_lightnings_signals()


def forget_ended_group() -> None:
    """An earlier restartable call leaves its state behind, for the code that follows it to read."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if state and state._shared_state.get("backend"):
        _reset_accelerate()
    _reset_deepspeed()


def _reset_accelerate() -> None:
    """While it has a state it makes no group. transformers keeps its own in accelerate's."""
    module = sys.modules.get("accelerate.state")
    for name in ("AcceleratorState", "PartialState", "GradientState"):
        if state := getattr(module, name, None):
            state._reset_state()


def _destroy_engines() -> None:
    """A DeepSpeed engine's hooks on gradients keep it alive, with all its memory."""
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if kind is None:
        return
    for found in gc.get_objects():
        if issubclass(type(found), kind):
            with contextlib.suppress(Exception):  # The fault may have left it half made.
                found.destroy()


def _reset_deepspeed() -> None:
    """It keeps a copy of the default group. Its ranks compare the numbers that ZeRO-3 gives to
    parameters and modules, and a rank with a new process counts from 0.
    """
    if groups := sys.modules.get("deepspeed.utils.groups"):
        own = vars(groups)
        for name in [name for name in own if name.endswith("_GROUP")]:
            own[name] = {} if isinstance(own[name], dict) else None
        own.update(mpu=None, mesh_device=None)
    if partitioning := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
        partitioning.Init.param_id = 0
    if offload := sys.modules.get("deepspeed.runtime.zero.parameter_offload"):
        getattr(offload, "FWD_MODULE_STACK", []).clear()
        for method in vars(offload.DeepSpeedZeRoOffload).values():
            match getattr(method, "__defaults__", None):
                case ([int()] as count,):  # It counts modules in a default argument.
                    count[0] = 0


def _restore_lightnings_signals() -> None:
    """A Trainer whose teardown failed leaves a handler that holds it, and swallows SIGTERM."""
    for handler in getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", ()):
        connector = getattr(handler, "__self__", None)
        if type(connector).__name__ == "_SignalConnector":
            connector.teardown()  # type: ignore[union-attr]
