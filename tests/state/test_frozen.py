"""Frozen weights: kept once, or left out, and never wrong when they change after all."""

import errno
import os
import shutil

import pytest
import torch
from harness import ROOT
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import regroup
from regroup.state.capture import digests
from regroup.state.checkpoint.export import export
from regroup.torch_compat import flag

MIB = 1 << 20
FROZEN_FILE = "__0_1.distcp"


@pytest.fixture(autouse=True)
def _no_abort():
    flag.renew()


def new_model():
    """Its large weights are 0, which 2 shares, and 1."""
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)), nn.Linear(512, 1))
    model[2].weight = model[0].weight
    for number, parameter in enumerate(model.parameters()):
        values = (torch.arange(parameter.numel()) * 7 + number) % 13 - 6
        parameter.data = values.view(parameter.shape) / 64
    model[:3].requires_grad_(False)
    return model


def train(directory, stop, model=None, **options):
    model = model or new_model()
    for _ in regroup.State(model=model).steps(stop, directory=directory, save_every=1, **options):
        model[3].bias.data += 1
    return model


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def inodes(directory):
    return [path.stat().st_ino for path in sorted(directory.glob(f"step-*/{FROZEN_FILE}"))]


def test_checkpoints_share_one_file_and_each_is_whole(tmp_path):
    train(tmp_path / "kept", 3)
    expected = train(tmp_path / "kept", 6).state_dict()
    assert len(inodes(tmp_path / "kept")) == 3 and len(set(inodes(tmp_path / "kept"))) == 1
    alone = shutil.move(tmp_path / "kept/step-00000006", tmp_path / "step-00000006")
    shutil.rmtree(tmp_path / "kept")
    assert (alone / "__0_0.distcp").stat().st_size < MIB / 10
    dcp_to_torch_save(alone, tmp_path / "torch.pt")
    assert same(torch.load(tmp_path / "torch.pt")["model"], expected)
    other = new_model()
    other[1].weight.zero_()
    assert same(train(tmp_path, 6, other).state_dict(), expected)


def test_damage_to_that_file_is_found_and_goes_no_further(tmp_path):
    model = new_model()
    for step in regroup.State(model=model).steps(3, directory=tmp_path, save_every=1):
        if step == 2:  # The first is written, since the second has been begun.
            with (tmp_path / "step-00000001" / FROZEN_FILE).open("r+b") as file:
                file.seek(MIB), file.write(b"damage")
    assert inodes(tmp_path)[0] != inodes(tmp_path)[2]
    assert regroup.State(model=model).restore(tmp_path) == 3
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"step-0000000{step}")
    with pytest.raises(regroup.StateError, match=f"{FROZEN_FILE} is cut short or changed"):
        regroup.State(model=model).restore(tmp_path)


def test_storage_without_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    train(tmp_path, 3)
    assert len(set(inodes(tmp_path))) == 3 and train(tmp_path, 4)[3].bias > 3


def test_another_base_model_is_refused_before_anything_is_loaded(tmp_path):
    train(tmp_path, 2, frozen="omit")
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < MIB / 10
    for frozen in ("omit", "keep"):
        other = new_model()
        other[1].weight.data[300, 7] += 1
        with pytest.raises(regroup.StateError, match=r"frozen model\.1\.weight is not the one"):
            train(tmp_path, 3, other, frozen=frozen)
        assert torch.equal(other[3].bias, new_model()[3].bias)
    untied = new_model()
    untied[2].weight = nn.Parameter(torch.zeros(512, 512), requires_grad=False)
    with pytest.raises(regroup.StateError, match=r"frozen model\.2\.weight is not the one"):
        train(tmp_path, 3, untied, frozen="omit")
    unseeded = new_model()
    unseeded[1].bias.normal_()
    resumed = train(tmp_path, 3, unseeded, frozen="omit")
    assert same(resumed.state_dict(), train(None, 3).state_dict())


def test_what_is_left_out_is_missing_from_exports(tmp_path):
    expected, said = train(tmp_path / "kept", 2, frozen="omit").state_dict(), []
    for number in range(3):
        del expected[f"{number}.weight"]
    export(tmp_path / "kept", tmp_path / "out.pt", "model", None, None, said.append)
    dcp_to_torch_save(tmp_path / "kept/step-00000002", tmp_path / "torch.pt")
    assert same(torch.load(tmp_path / "out.pt"), expected)
    assert same(torch.load(tmp_path / "torch.pt")["model"], expected)
    assert "lacks 0.weight and 2 more" in said[0]


def test_bad_arguments():
    state = regroup.State(model=new_model())
    with pytest.raises(ValueError, match='frozen must be "keep" or "omit", not True'):
        state.steps(1, frozen=True)
    state.restore()
    with pytest.raises(regroup.StateError, match="began with frozen='keep'"):
        next(state.steps(1, frozen="omit"))


@pytest.mark.parametrize("frozen", ["keep", "omit"])
def test_a_frozen_weight_that_turns_nan_is_found(tmp_path, frozen):
    model = new_model()
    with pytest.raises(regroup.StateError, match=r"diverged: .*model\.1\.weight"):
        for _ in regroup.State(model=model).steps(2, directory=tmp_path, frozen=frozen):
            model[1].weight.data[9, 9] = torch.nan


def test_a_gpus_digest_shows_changes_that_a_plain_sum_would_not():
    weight = torch.randn(600, 601, dtype=torch.float64)
    digest = digests._digest("sums", weight, digests._sums(weight))
    swapped, last = weight.clone(), weight.clone()
    swapped[0, :2], last[-1, -1] = weight[0, :2].flip(0), 0
    assert digests.matches(weight.T.contiguous().T, digest)
    assert not any(digests.matches(x, digest) for x in (swapped, last, -weight, weight.flip(0)))


def test_format_3(tmp_path):
    """Its weight 0 is left out, and 1 was frozen in the loop."""
    stored = shutil.copytree(ROOT / "tests/formats/checkpoint-3", tmp_path / "kept")
    shutil.unpack_archive(stored / "frozen.tar.xz", stored / "step-00000002")
    model = train(stored, 2, frozen="omit")
    assert torch.equal(model[1].weight, torch.ones(512, 512)) and model[3].bias > 1


# Each case is trained with a fault and then without. Its State is in a new call after the fault.
CHANGING = """
import regroup, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
def build(wrap, case):
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)), nn.Linear(512, 1))
    net[2].weight = net[0].weight
    net[:3].requires_grad_(False)
    net[1].requires_grad_(case == "frozen later")
    model = fully_shard(net) if wrap == "fsdp" else nn.parallel.DistributedDataParallel(net)
    return net, model, torch.optim.Adam(net.parameters())
def train(steps, case, net, model, optimizer, fault=None):
    for step in steps:
        for parameter in net.parameters():
            parameter.grad = parameter.detach().cos() if parameter.requires_grad else None
        optimizer.step(), optimizer.zero_grad()
        with torch.no_grad():
            if case == "average":
                local(net[2].weight.data).mul_(0.9)
            if case == "one element on one rank" and (RANK, step) == (1, 1):
                local(net[1].weight)[-3, 7] += 1
        if step == 2 and case in ("thawed", "frozen later"):
            net[1].requires_grad_(case == "thawed")
        dist.barrier()
        assert step != fault
    return [local(p.detach()).clone() for p in net.parameters()]
def launchers_memory():
    paths = pathlib.Path(os.path.dirname(state._loop._sink._opened.frozen)).iterdir()
    return sum(p.stat().st_blocks for p in paths if "snapshot" in os.path.realpath(p)) / 2048
"""
IN_MEMORY = """
for wrap in ("ddp", "fsdp"):
  for frozen in ("keep", "omit"):
    for case in ("none", "average", "one element on one rank", "thawed", "frozen later"):
        first, name = regroup.attempt(), f"{wrap} {frozen} {case}"
        @regroup.restartable
        def main():
            dist.init_process_group("gloo")
            net, model, optimizer = parts = build(wrap, case)
            fault = 5 if regroup.attempt() == first else None
            if frozen == "keep" and not fault:
                local(net[0].weight.data).zero_()
            state = regroup.State(model=model, optimizer=optimizer)
            steps = state.steps(7, every=1, directory="kept", name=name, frozen=frozen)
            resumed = train(steps, case, *parts, fault)
            assert all(map(torch.equal, resumed, train(range(7), case, *build(wrap, case)))), name
        main()
        assert regroup.attempt() == first + 1, name
"""
FROM_DISK = """
dist.init_process_group("gloo")
outcomes = {}
for name in sorted(os.listdir("kept")):
    wrap, frozen, case = name.split(" ", 2)
    for base in ("same", "other")[: 1 + (case == "none")]:
        net, model, optimizer = build(wrap, case)
        if base == "other":
            local(net[1].weight.data)[-1, -1] += 1
        try:
            regroup.State(model=model, optimizer=optimizer).restore("kept", name, frozen=frozen)
            plain = train(range(7), case, *build(wrap, case))
            outcome = all(map(torch.equal, map(local, net.parameters()), plain))
        except regroup.StateError as error:
            outcome = str(error)
        if outcome is not True:
            outcomes[f"{name} {base}"] = outcome
mark(f"outcomes{RANK}", outcomes)
dist.destroy_process_group()
"""


def test_weights_that_change_after_all_on_two_ranks_and_then_on_three(jobs):
    env = {"PET_PRELOAD": None}
    job = jobs.run(CHANGING, IN_MEMORY, restarts=20, env=env).ends(0)
    assert [one["source"] for one in job.report["resumes"]] == ["memory"] * 20
    for ranks in (2, 3):
        if ranks == 3:
            for folder in jobs.folder.glob("kept/*one rank"):
                if folder.name != "fsdp omit one element on one rank":
                    shutil.rmtree(folder)
        outcomes = jobs.run(CHANGING, FROM_DISK, ranks=ranks, env=env).ends(0).fact("outcomes0")
        for wrap in ("ddp", "fsdp"):
            assert "model.1.weight is not the one" in outcomes.pop(f"{wrap} omit none other")
        if ranks == 3:
            assert "model.1.weight" in outcomes.pop("fsdp omit one element on one rank same")
        assert outcomes == {}


def test_the_launcher_holds_them_once_and_a_killed_rank_finds_them_there(jobs):
    script = """
    dist.init_process_group("gloo")
    net, model, optimizer = build("ddp", "none")
    expected = net[0].weight.clone()
    net[0].weight.data += ATTEMPT
    state, held = regroup.State(model=model, optimizer=optimizer), []
    for step in state.steps(20, every=1):
        dist.barrier()
        if (ATTEMPT, step, RANK) == (0, 3, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        assert torch.equal(net[0].weight, expected)
        held.append(launchers_memory())
        dist.barrier()
        if step > 6:
            net[1].weight.data += 1
    mark(f"held{RANK}", held)
    dist.destroy_process_group()
    """
    held = jobs.run(CHANGING, script, restarts=1, env={"PET_PRELOAD": None}).ends(0).fact("held0")
    assert 2 < held[2] < 2.5  # MiB: two weights.
    assert 3 < held[-1] < 3.5 < max(held)  # One of them is in both buffers now, and only there.


def test_a_kill_while_they_are_copied_and_one_after_their_loop_has_ended(jobs):
    """Each attempt draws other weights, and there is room for one copy of them, but not two."""
    script = """
    from regroup.process import allocation
    from regroup.state.capture import frozen_buffer
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)
    def take(fd, start, end, take=allocation.take):
        if os.fstat(fd).st_blocks:
            raise OSError(12, "no room")
        take(fd, start, end)
    allocation.take = take
    if ATTEMPT == 0:
        frozen_buffer.tensor_in = die
    def train(name):
        torch.manual_seed(ATTEMPT)
        net = nn.Linear(512, 512)
        for step in regroup.State(model=net).steps(3, every=1, name=name):
            if step == 1:  # With no snapshot before, a restart would free all the buffers.
                net.requires_grad_(False).weight.add_(ATTEMPT)
            if (ATTEMPT, name, step) == (1, "second", 2):
                die()
        return net.weight.sum().item()
    mark(f"first{ATTEMPT}", train("first"))
    train("second")
    """
    job = jobs.run(CHANGING, script, ranks=1, restarts=2, env={"PET_PRELOAD": None}).ends(0)
    assert job.fact("first1") == job.fact("first2")
