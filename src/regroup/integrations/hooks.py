"""Hooks in transformers and Lightning, set when something else imports them.

They are set wherever the import really runs: in the template, a standby or the rank. So a hook
decides only when it is called, and does nothing in a process that is not a rank.
"""

import atexit
import contextlib
import functools
import importlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from regroup.core.spec import AUTO_RESUME_VARIABLE
from regroup.core.text import plain
from regroup.torch_compat.after_import import after_import
from regroup.worker import identity
from regroup.worker.launch import exits
from regroup.worker.monitor import probe
from regroup.worker.warm.imports import ImportRecorder

_LIGHTNINGS = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch_lightning"}
_FOR_CHECKPOINTS = (
    ("transformers.trainer_utils", "get_last_checkpoint", "last_checkpoint.get_last_checkpoint"),
    ("transformers.trainer", "Trainer.train", "last_checkpoint.train"),
    ("transformers.trainer", "Trainer._save_checkpoint", "saving.trainers_save"),
    ("transformers.trainer", "Trainer._rotate_checkpoints", "saving.rotation"),  # Of version 4.
    ("transformers.trainer_utils", "rotate_checkpoints", "saving.rotation"),
    ("lightning.fabric.utilities.cloud_io", "_atomic_save", "saving.lightnings_save"),
    ("lightning_fabric.utilities.cloud_io", "_atomic_save", "saving.lightnings_save"),
)
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()
_trained = False


def install() -> None:
    """Before the script's first import."""
    _hook("transformers.trainer_callback", "CallbackHandler.on_train_begin", _on_train_begin)
    _hook("transformers.trainer_callback", "CallbackHandler.on_train_end", _on_train_end)
    _hook("transformers.trainer_callback", "CallbackHandler.on_step_end", _on_step_end)
    for package, ours in _LIGHTNINGS.items():
        _hook(f"{package}.trainer.call", "_call_setup_hook", functools.partial(_setup, ours))
        _hook(f"{package}.trainer.call", "_call_teardown_hook", _teardown)
    for module, path, hook in _FOR_CHECKPOINTS:
        _hook(module, path, _late(hook))
    atexit.register(_say_if_unused)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """In a rank, `hook(original, ...)` is called instead. A version may lack the function."""
    if not inspect.isfunction(original := getattr(owner, name, None)):
        return

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if probe.current() else original(*args, **kwargs)

    _hooked.add(hooked)
    setattr(owner, name, hooked)


def _hook(module: str, path: str, hook: Callable[..., Any]) -> None:
    kind, _, name = path.rpartition(".")

    def set_hook() -> None:
        found = sys.modules[module]
        _wrap(getattr(found, kind, None) if kind else found, name, hook)

    after_import(module, set_hook)


def _ours(name: str) -> ModuleType:
    """Late, since these import torch."""
    return importlib.import_module(f"regroup.integrations.{name}")


def _late(hook: str) -> Callable[..., Any]:
    module, _, name = hook.partition(".")
    return lambda *args, **kwargs: getattr(_ours(module), name)(*args, **kwargs)


def _is_on() -> bool:
    return bool(os.environ.get(AUTO_RESUME_VARIABLE))


def _on_train_begin(original: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
    """Every subclass comes by here, whatever it overrides, and with all of its callbacks."""
    global _trained
    _trained, trainer = True, _trainer_in_its_loop(handler)
    if trainer and getattr(type(trainer), "_save_checkpoint", None) not in _hooked:
        _wrap(type(trainer), "_save_checkpoint", _late("saving.whole_save"))
    if _is_on():
        auto_resume = _ours("auto_resume")
        if trainer:
            module, output = "regroup.integrations.transformers", str(trainer.args.output_dir)
            auto_resume.attach(handler.callbacks, module, output, trainer.args.device)
        else:
            auto_resume.give_way("a loop other than transformers.Trainer's")
    if not (trainer and any(hasattr(each, "is_automatic") for each in handler.callbacks)):
        return original(handler, *args, **kwargs)
    with _ours("transformers.trackers").beginning(str(trainer.args.output_dir)):
        return original(handler, *args, **kwargs)


def _trainer_in_its_loop(handler: Any) -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.endswith("_inner_training_loop"):
            trainer = frame.f_locals.get("self")
            if getattr(trainer, "callback_handler", None) is handler:
                return trainer
    return None


def _on_step_end(original: Any, *args: Any, **kwargs: Any) -> Any:
    ImportRecorder.has_stepped = True
    return original(*args, **kwargs)


def _on_train_end(original: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_on():  # First, since another callback may note that the script is to skip this run.
        _ours("auto_resume").note_end(handler.callbacks)
    return original(handler, *args, **kwargs)


def _setup(ours: str, original: Any, trainer: Any) -> Any:
    """By now the process group is built, and `configure_callbacks` has had its say."""
    global _trained
    if _is_on() and trainer.state.fn == "fit":
        _trained = True
        output, device = str(trainer.default_root_dir), trainer.strategy.root_device
        output, callbacks = "" if output == os.getcwd() else output, list(trainer.callbacks)
        _ours("auto_resume").attach(callbacks, f"regroup.integrations.{ours}", output, device)
        trainer.callbacks = trainer._callback_connector._reorder_callbacks(callbacks)
    return original(trainer)


def _teardown(original: Any, trainer: Any) -> Any:
    if _is_on():
        _ours("auto_resume").note_end(trainer.callbacks)
    return original(trainer)


def _say_if_unused() -> None:
    supervisor = probe.current()
    if not (supervisor and _is_on()) or os.environ.get("RANK") != "0":
        return
    if not (_trained or supervisor.has_state or exits.has_failed()):
        when = " in the last attempt" if identity.attempt() else ""
        with contextlib.suppress(OSError, ValueError):
            print(
                f"regroup: --auto-resume did nothing{when}: {plain(os.path.basename(sys.argv[0]))}"
                " trained with no Trainer of transformers or Lightning. Give a loop of your own"
                " to regroup.State\n",
                end="",
                file=sys.stderr,
            )
