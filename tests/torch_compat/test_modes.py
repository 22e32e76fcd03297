"""Blocks of torch's that an interruption tears as they are entered or left."""

import contextlib
import importlib
import itertools
import sys
import threading
import warnings

import pytest
import torch
from harness import needs_torch
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device, _python_dispatch

from regroup.torch_compat import import_modes
from regroup.torch_compat.modes import Modes, any_is_set


class Passing(_python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def seen():
    packed.clear()
    one = torch.ones(1, requires_grad=True)
    one * one
    function = _get_current_function_mode_stack(), _device.CURRENT_DEVICE, one.device
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return function, modes, _python_dispatch.is_in_torch_dispatch_mode(), len(packed)


def is_torn_at(line, block):
    """Goes through the block, with an interruption at the line that has this number in turn."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise InterruptedError
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        with contextlib.ExitStack() as stack:  # A device's own entry and exit are in C++.
            stack.enter_context(block)
    except InterruptedError:
        return True
    finally:
        sys.settrace(before)
    return False


packed = []
BLOCKS = [
    pytest.param(lambda: torch.device("meta"), id="device"),
    pytest.param(lambda: _device.DeviceContext("meta"), id="default-device"),
    pytest.param(BaseTorchFunctionMode, id="function"),
    pytest.param(Passing, id="dispatch"),
    pytest.param(
        lambda: torch.autograd.graph.saved_tensors_hooks(packed.append, print),
        id="saved",
        marks=needs_torch("2.8", "the hooks cannot be read"),
    ),
]


@pytest.mark.parametrize("outer", [contextlib.nullcontext, BaseTorchFunctionMode])
@pytest.mark.parametrize("block", BLOCKS)
def test_one_that_is_torn_at_any_line_is_undone(block, outer):
    with outer():
        modes, before, spoiled = Modes(), seen(), 0
        for line in itertools.count():
            if not is_torn_at(line, block()):
                break
            spoiled += seen() != before
            modes.restore()
            assert seen() == before
    assert spoiled


@pytest.mark.parametrize("block", [*BLOCKS, torch.no_grad, lambda: torch.autocast("cpu")])
def test_one_that_is_open_is_noticed(block):
    modes = Modes()
    with block():
        assert modes.have_changed() and any_is_set() and not Modes().have_changed()
    assert not modes.have_changed() and not any_is_set()


def test_the_compiler_does_not_trace_the_watch_on_an_import(tmp_path, monkeypatch):
    (tmp_path / "made_while_compiled.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    load = torch.compiler.disable(lambda: importlib.import_module("made_while_compiled"), False)
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x):
        load()
        return x + 1

    with import_modes.watching() as found, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert step(torch.zeros(1)).item() == 1
    assert sys.modules.pop("made_while_compiled") and len(graphs) == 1 and not found


def test_a_default_device_that_was_set_stays_and_can_be_set_again(monkeypatch):
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())
    modes = Modes()
    modes.restore()
    assert torch.get_default_device() == torch.device("cpu")  # torch 2.7 cannot read a None there.
    for device in ("meta", "meta", None):
        torch.set_default_device(device)
        assert not modes.have_changed()
        for _ in range(2):
            modes.restore()
            assert torch.get_default_device() == torch.ones(1).device
            assert torch.ones(1).is_meta == bool(device)
            assert len(_get_current_function_mode_stack()) == bool(device)
