"""Getting weights out: `regroup export`, and torch's own converter."""

import collections
import datetime
import pathlib
import random
import shutil
import sys

import numpy
import pytest
import torch
from harness import ROOT
from safetensors.torch import load_file
from test_values import VALUES, Point
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import regroup
from regroup.cli import main
from regroup.torch_compat import flag

FORMATS = ROOT / "tests/formats"


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Returns what the file holds, or None after a refusal; and standard error."""
    flag.renew()
    monkeypatch.chdir(tmp_path)

    def export(directory, out="out.pt", *flags):
        capsys.readouterr()
        status, err = main(["export", str(directory), out, *flags]), capsys.readouterr().err
        assert not list(tmp_path.glob(".*"))
        if status:
            assert err.count("\n") == 1
            return None, err
        return load_file(out) if out.endswith("tensors") else torch.load(out), err

    return export


def save(directory="kept", steps=1, **parts):
    for done in range(steps):
        list(regroup.State(**parts).steps(done + 1, directory=directory))


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def tied():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3), nn.BatchNorm1d(3))
    model[1].weight = model[0].weight
    model.register_buffer("turned", torch.rand(2, 3).bfloat16().t())
    model.register_buffer("slice", model[1].bias.detach()[1:])
    model.register_buffer("empty", torch.zeros(0, 2))
    return model


@pytest.mark.parametrize("out", ["out.pt", "out.safetensors"])
def test_a_model_with_tied_and_odd_tensors(export, out):
    save(model=(model := tied()))
    state, err = export("kept", out)
    (other := tied()).load_state_dict(state)
    assert_same(other.state_dict(), model.state_dict())
    assert not err
    pathlib.Path("plain").touch()
    assert pathlib.Path(out).stat().st_mode == pathlib.Path("plain").stat().st_mode


def test_what_only_a_pt_file_can_hold(export):
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {("a", 1): self.extra}

        def set_extra_state(self, state):
            self.extra = state["a", 1]

    model, other = Extra(1, 1), Extra(1, 1)
    model.extra, optimizer = 7, torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward(), optimizer.step()
    save(model=model, optimizer=optimizer)
    other.load_state_dict(export("kept")[0])
    assert other.extra == 7
    fresh = torch.optim.Adam(other.parameters())
    fresh.load_state_dict(export("kept", "out.pt", "--part", "optimizer")[0])
    assert_same(fresh.state[other.weight], optimizer.state[model.weight])
    for part in ("model", "optimizer"):
        assert "ends in .pt" in export("kept", "out.safetensors", "--part", part)[1]


def test_a_container_that_refers_to_another(export):
    shared = [torch.ones(1)]
    save(first={"list": shared, "more": torch.zeros(1)}, second={"same": shared})
    assert export("kept", "out.pt", "--part", "second") == ({"same": shared}, "")


def test_which_checkpoint_is_taken(export):
    notes = {}
    pathlib.Path("runs").mkdir()
    for step in regroup.State(model=notes).steps(2, directory="runs/a"):
        notes["step"] = torch.tensor(step + 1)
    for step in regroup.State(model=notes).steps(3, directory="runs/a"):
        notes["step"] = torch.tensor(step + 1)
    assert export("runs")[0] == export("runs/a")[0] == {"step": 3}
    assert export("runs", "out.pt", "--step", "2") == ({"step": 2}, "")
    assert export("runs/a/step-00000002") == ({"step": 2}, "")
    assert "leave --step out" in export("runs/a/step-00000002", "out.pt", "--step", "3")[1]
    assert "its steps are 3, 2" in export("runs", "out.pt", "--step", "9")[1]
    shutil.copytree("runs/a", "runs/b")
    assert "give one of: runs/a, runs/b" in export("runs")[1]

    damaged = pathlib.Path("runs/a/step-00000003/__0_0.distcp")
    damaged.write_bytes(damaged.read_bytes().replace(b"\3\0\0\0\0\0\0\0", b"\4\0\0\0\0\0\0\0"))
    state, err = export("runs/a")
    assert state == {"step": 2} and "damaged" in err and "going back to step-00000002" in err
    for arguments in (["runs/a", "out.pt", "--step", "3"], [damaged.parent]):
        state, err = export(*arguments)
        assert state is None and "damaged" in err
    assert torch.load("out.pt") == {"step": 2}


def test_bad_input(export, monkeypatch):
    save(net=nn.Linear(1, 1))
    pathlib.Path("empty").mkdir()
    assert "give --part one of: net" in export("kept")[1]
    assert "is no directory" in export("nowhere")[1]
    assert "has no checkpoint" in export("empty")[1]
    assert "ends in .safetensors or .pt" in export("kept", "out.txt")[1]
    assert "make it first" in export("kept", "no/out.pt")[1]
    assert "rank 1 has saved no net" in export("kept", "out.pt", "--part=net", "--rank=1")[1]

    def full(_):
        raise OSError(28, "No space left on device")

    pathlib.Path("out.pt").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    assert "No space left" in export("kept", "out.pt", "--part", "net")[1]
    assert pathlib.Path("out.pt").read_text() == "old"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "name", ["1", "2", "1-callbacks/trainer", "1-callbacks/lightning"], ids=str
)
def test_earlier_formats(export, name):
    (folder,) = (FORMATS / f"checkpoint-{name}").iterdir()
    dcp_to_torch_save(folder, "whole.pt")
    expected = torch.load("whole.pt", weights_only=False)
    assert_same(export(folder.parent, "out.safetensors")[0], expected["model"])
    for part in expected.keys() - {"ranks"}:
        if "." not in part:
            assert export(folder, "out.pt", "--part", part, "--rank", "0")[0] is not None


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore::UserWarning")
def test_every_value_that_state_keeps_loads_with_weights_only(export):
    arrays = [numpy.ones((1, 2), kind) for kind in ("u4", ">f4", "g", "G", "U1", "S1", "m8[s]")]
    values = VALUES | {
        "arrays": [*arrays, *(array[0, 0] for array in arrays), numpy.array("a"), numpy.array(1)],
        "generators": [numpy.random.RandomState(1), numpy.random.default_rng(), random.Random()],
        "sets": {frozenset({1, (2, frozenset())}): {Point(1), pathlib.Path("a")}},
        "dicts": [collections.defaultdict(list, a=[1]), collections.Counter("ab")],
        "alike": {pathlib.Path("a"): 1, "a": 2},
        "odd": [b"", bytearray(), 2**3000, 2**70, torch.int8, torch.device("cpu"), torch.Size([1])],
        "day": (datetime.date(2020, 1, 2), datetime.time(1), numpy.bytes_(b"")),
    }
    save(model=values)
    dcp_to_torch_save("kept/step-00000001", "whole.pt")
    state, err = export("kept")
    assert "plain values stand in" in err and "ndarray" in err
    for found in (state, torch.load("whole.pt")["model"]):
        assert found["arrays"][1].tolist() == [[1, 1]] and found["deque"] == [1, (2,)]
        assert found["alike"] == {"a": 1, "a#": 2} and found["day"][0] == "2020-01-02"
    assert torch.equal(state["sparse"][0].to_dense(), torch.eye(2))


RANKS = """
import torch, torch.distributed as dist, regroup
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
rank = dist.get_rank()
def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("all", "one"))["one"]
ddp, apart = nn.parallel.DistributedDataParallel(build()), build()
parts = {"sharded": fully_shard(build()), "partly": fully_shard(build(), mesh=alone)}
parts |= {"ddp": ddp, "apart": apart, "stages": nn.ModuleDict({f"s{rank}": build()})}
for _ in regroup.State(**parts, last=build() if rank else None).steps(1, directory="kept"):
    ddp.module[1].running_mean += rank
    apart[0].weight.data += rank
if not rank:
    torch.save(build().state_dict(), "expected.pt")
dist.destroy_process_group()
"""


def test_several_ranks(jobs, export):
    script = jobs.script(RANKS)
    jobs.start(sys.executable, "-m", "regroup", "run", "--nproc-per-node=2", script).ends(0)
    expected = torch.load(jobs.folder / "expected.pt")

    def part(name, *flags):
        return export(jobs.folder / "kept", "out.safetensors", "--part", name, *flags)

    for name in ("sharded", "ddp", "last"):
        state, err = part(name)
        assert_same(state, expected)
        assert "differ in 1.running_mean; rank 0's" in err if name == "ddp" else not err
    assert "not sharded over the whole job" in part("partly")[1]
    assert "only rank 1's shard" in part("partly", "--rank=1")[1]
    assert ": 0.weight differs between ranks 0 and 1" in part("apart")[1]
    assert "only one of ranks 0 and 1 has s0." in part("stages")[1]
    assert torch.equal(part("apart", "--rank=1")[0]["0.weight"], expected["0.weight"] + 1)
