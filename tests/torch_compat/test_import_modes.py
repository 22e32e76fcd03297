"""The watch on imports that set one of torch's modes."""

import importlib
import signal
import sys
import threading
import time
import types

import pytest
import torch

from regroup.torch_compat import import_modes


def test_it_goes_on_after_an_import_that_was_given_up(tmp_path, monkeypatch):
    gate = types.SimpleNamespace(reached=threading.Event(), open=threading.Event())
    monkeypatch.setitem(sys.modules, "gate", gate)
    (tmp_path / "held_up.py").write_text("import gate\ngate.reached.set(), gate.open.wait()")
    (tmp_path / "sets_later.py").write_text("import torch\ntorch.set_grad_enabled(False)")
    monkeypatch.syspath_prepend(tmp_path)
    main, given_up = threading.get_ident(), threading.Event()

    def give_up(_, frame):
        waits = frame.f_code.co_name == "acquire" and "importlib" in frame.f_code.co_filename
        if waits and frame.f_locals["self"].name == "held_up" and not given_up.is_set():
            given_up.set()
            raise TimeoutError

    def knock():
        while not given_up.is_set():
            signal.pthread_kill(main, signal.SIGUSR1)
            time.sleep(0.01)

    holder = threading.Thread(target=importlib.import_module, args=["held_up"])
    knocker = threading.Thread(target=knock)
    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        holder.start(), gate.reached.wait(), knocker.start()
        with torch.enable_grad(), import_modes.watching() as found:
            with pytest.raises(TimeoutError):
                importlib.import_module("held_up")
            knocker.join()
            importlib.import_module("sets_later")
    finally:
        gate.open.set(), given_up.set(), holder.join(), knocker.join()
        signal.signal(signal.SIGUSR1, before)
        sys.modules.pop("held_up", None), sys.modules.pop("sets_later", None)
    assert found == ["sets_later"]
