"""What can be shown of NCCL's path without a GPU, with a backend of our own; and bad input."""

import ctypes
import os
import signal
import sys
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import regroup
from regroup.torch_compat import flag, groups


class Group(dist.ProcessGroup):
    def __init__(self, rank, size):
        super().__init__(rank, size)
        self.variables = dict(os.environ)
        self.calls = []
        self.name_given = ""
        SEEN.made.append(self)

    def abort(self):
        self.calls.append(
            ("abort", regroup.abort_flag().is_set(), getattr(SEEN.on, "device", None))
        )
        SEEN.during_abort()

    def shutdown(self):
        self.calls.append("shutdown")

    def getBackendName(self):
        return "nccl_like"

    def _set_group_name(self, name):
        self.name_given = name

    @property
    def group_name(self):
        return self.name_given


SEEN = SimpleNamespace()
dist.Backend.register_backend("nccl_like", lambda _, r, size, __: Group(r, size), devices=["cpu"])


@pytest.fixture(autouse=True)
def fresh():
    SEEN.made, SEEN.on, SEEN.during_abort = [], threading.local(), lambda: None
    flag.renew()
    yield
    assert not dist.is_initialized()


def block(backend="nccl_like", size=1, **more):
    return regroup.process_group(backend, store=dist.HashStore(), rank=0, world_size=size, **more)


def test_success_destroys_and_does_not_abort():
    with block():
        dist.new_group()
    assert [group.calls for group in SEEN.made] == [["shutdown"], ["shutdown"]]


def test_a_failure_aborts_each_group_once_all_at_once_and_after_the_flag():
    with pytest.raises(ValueError, match="mine"), block(size=4):
        dist.new_group([0, 1])
        init_device_mesh("cpu", (2, 2))
        SEEN.during_abort = threading.Barrier(len(SEEN.made), timeout=60).wait
        regroup.abort()
        try:
            raise ValueError("mine")
        finally:
            dist.destroy_process_group()
    assert len(SEEN.made) == 4 and not SEEN.during_abort.__self__.broken
    assert [group.calls for group in SEEN.made] == [[("abort", True, None)]] * 4


def test_each_abort_runs_on_the_device_of_its_group(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(SEEN.on, "device", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(SEEN.on, "device", index))
    torch.cuda.set_device(3)
    with pytest.raises(regroup.Aborted), block():
        torch.cuda.set_device(5)
        dist.new_group()
        aborter = threading.Thread(target=regroup.abort)
        aborter.start()
        aborter.join()
    assert [group.calls for group in SEEN.made] == [[("abort", True, 3)], [("abort", True, 5)]]


@pytest.mark.parametrize("has_abort", [True, False])
def test_a_teardown_that_hangs_is_left_behind_at_the_deadline(monkeypatch, has_abort):
    release = threading.Event()
    SEEN.during_abort = release.wait
    monkeypatch.setattr(groups.config, "ABORT_GROUP_S", 0.2)
    if not has_abort:
        monkeypatch.setattr(Group, "abort", None)
        monkeypatch.setattr(Group, "shutdown", lambda _: release.wait())
    with pytest.warns(match="left behind"), pytest.raises(KeyError), block():
        raise KeyError
    with block("gloo"):
        release.set()
        regroup.wait(
            lambda: not any(call.abandoned for call in regroup.torch_compat.threads._running)
        )
        assert dist.is_initialized()


def test_groups_are_built_under_nccls_settings_and_the_users_own_win(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setenv("TORCH_NCCL_ENABLE_MONITORING", "1")
    before = dict(os.environ)
    with block():
        dist.new_group()
    for group in SEEN.made:
        assert dict(group.variables.items() - before.items()) == {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
        }
    assert len(SEEN.made) == 2 and dict(os.environ) == before


def test_a_group_built_inside_a_handler_is_destroyed_as_usual():
    try:
        raise KeyError
    except KeyError:
        dist.init_process_group("nccl_like", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
    assert SEEN.made[0].calls == ["shutdown"]


def test_abort_is_harmless_with_no_group_from_many_threads_and_from_a_signal_handler():
    regroup.abort("no group")
    old = regroup.abort_flag()
    previous = signal.signal(signal.SIGUSR1, lambda *_: regroup.abort("first"))
    with pytest.raises(regroup.Aborted, match="first"), block():
        assert old.is_set() and not regroup.abort_flag().is_set()
        signal.raise_signal(signal.SIGUSR1)
        threads = [threading.Thread(target=regroup.abort) for _ in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    signal.signal(signal.SIGUSR1, previous)
    assert len(SEEN.made[0].calls) == 1


def test_bad_input_leaves_things_as_they_were():
    hook = sys.excepthook
    with pytest.raises(ValueError, match="negative"):
        block(timeout=timedelta(seconds=-1))
    with pytest.raises(ValueError, match="above 0"):
        block(timeout=float("inf"))
    with pytest.raises(KeyError), block():
        raise KeyError
    regroup.wait(lambda: True)
    with pytest.raises(ValueError, match=r"no backend 'glue'.*gloo"):
        block("cpu:glue")
    with block("gloo") as world:
        with pytest.raises(RuntimeError, match="nested"), block():
            pass
        assert dist.group.WORLD is world and not regroup.abort_flag().is_set()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(RuntimeError, match="exists already"), block():
        pass
    dist.destroy_process_group()
    assert sys.excepthook is hook


def test_a_wait_ends_as_ready_timed_out_or_aborted():
    regroup.wait(iter([False, False, True]).__next__)
    with block("gloo"):
        regroup.wait(dist.all_reduce(torch.ones(1), async_op=True))
    with pytest.raises(regroup.WaitTimeout):
        regroup.wait(lambda: False, timeout=0.01)
    for timeout in (-1, float("nan")):
        with pytest.raises(ValueError, match="negative"):
            regroup.wait(lambda: True, timeout)
    word = ctypes.c_uint32.from_address(regroup.abort_flag().device_address("cpu"))
    assert word.value == 0
    with pytest.raises(regroup.Aborted, match="why"):
        regroup.wait(lambda: regroup.abort("why") or True, timeout=0)
    assert word.value == 1 and not issubclass(regroup.Aborted, Exception)
