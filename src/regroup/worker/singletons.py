"""Making training libraries forget a process group that is gone. None of them is imported here."""

import signal
import sys


def forget_attempt() -> None:
    _reset_accelerate()
    _restore_lightnings_signals()


def forget_ended_group() -> None:
    """An earlier restartable call leaves its state behind, for the code that follows it to read."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if state and state._shared_state.get("backend"):
        _reset_accelerate()


def _reset_accelerate() -> None:
    """While it has a state it makes no group. transformers keeps its own in accelerate's."""
    module = sys.modules.get("accelerate.state")
    for name in ("AcceleratorState", "PartialState", "GradientState"):
        if state := getattr(module, name, None):
            state._reset_state()


def _restore_lightnings_signals() -> None:
    """A Trainer whose teardown failed leaves a handler that holds it, and swallows SIGTERM."""
    for handler in getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", ()):
        connector = getattr(handler, "__self__", None)
        if type(connector).__name__ == "_SignalConnector":
            connector.teardown()  # type: ignore[union-attr]
