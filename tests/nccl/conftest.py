"""These tests run on real cards or on the stand-in, and on both of torch's NCCL backends."""

import os

import pytest
import torch


def pytest_runtest_setup(item):
    if not torch.cuda.device_count():
        pytest.skip("needs a GPU or the stand-in: run `make test-nccl`")
    if item.get_closest_marker("standin") and "FAKEGPU_COMPUTE" not in os.environ:
        pytest.skip("real cards cannot be made to do this")


@pytest.fixture(params=["classic", "nccl2"])
def backend(request, monkeypatch):
    if request.param == "nccl2" and torch.__version__ < "2.14":
        pytest.skip("before torch 2.14 there is no nccl2")
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", str(int(request.param == "nccl2")))
    return request.param


@pytest.fixture(autouse=True)
def no_use_after_free(request, monkeypatch):
    """The stand-in survives what would crash a real NCCL, and says so."""
    monkeypatch.setenv("TORCH_DIST_USE_NCCL2", "0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("FAKEGPU_ABORT_FREES_PEERS", "1")
    own = request.module.__name__ == "test_standin"
    if own:
        monkeypatch.undo()
    jobs = request.getfixturevalue("jobs")
    yield
    assert own or not any("use after free" in job.err for job in jobs.started)
