"""What can be kept, and checkpoints that cannot be trusted. One process, with no launcher."""

import copy
import json
import os
import pickle
import zlib
from collections import Counter, defaultdict

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import regroup
from regroup.core import config
from regroup.torch_compat import flag


@pytest.fixture(autouse=True)
def no_abort():
    flag.renew()


def run(folder, stop, model=None, **more):
    """Returns the steps that it took, and the model."""
    model = model or torch.nn.Linear(30, 30)
    steps = []
    for step in regroup.State(model=model, **more).steps(stop, directory=folder, save_every=1):
        torch.nn.init.constant_(model.weight, step + 1)
        steps.append(step)
    return steps, model


def test_every_dtype_and_kind_of_value_comes_back(tmp_path):
    names = "float16 bfloat16 float32 float64 complex64 complex128 float8_e4m3fn float8_e5m2"
    names += " int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    dtypes = [getattr(torch, name) for name in names.split()]
    raw = torch.randint(0, 256, (3, 32), dtype=torch.uint8)
    tensors = {str(dtype): raw.clone().view(dtype) for dtype in dtypes}
    shapes = {"bool": raw > 9, "scalar": torch.tensor(2), "none": raw[:0], "turned": raw.T}
    values = {
        "values": [None, True, -(2**80), 1.5, "é", b"\0", (1, [2]), {3}, torch.Size([4])],
        7: Counter(a=2),
        "torch": (torch.bfloat16, torch.device("cpu"), numpy.float32(0.1)),
    }
    run(tmp_path, 1, tensors=tensors, shapes=shapes, values=values, arrays={"a": raw.numpy()})
    back = {name: {"stale": 1} for name in ("tensors", "shapes", "values", "arrays")}
    assert run(tmp_path, 1, **back)[0] == []
    for name, tensor in tensors.items():
        restored = back["tensors"][name]
        assert restored.dtype == tensor.dtype and torch.equal(restored.view(torch.uint8), raw)
    assert all(torch.equal(back["shapes"][name], tensor) for name, tensor in shapes.items())
    assert repr(back["values"]) == repr(values) and (back["arrays"]["a"] == raw.numpy()).all()


def test_float32_moments_of_bfloat16_weights_and_a_grad_scaler(tmp_path):
    def parts(scale):
        model = torch.nn.Linear(30, 30, dtype=torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        return {"model": model, "optimizer": optimizer, "scaler": scaler}

    before, after, moment = parts(4.0), parts(8.0), torch.rand(30, 30)
    before["optimizer"].state[before["model"].weight]["moment"] = moment
    run(tmp_path, 1, **before), run(tmp_path, 1, **after)
    assert torch.equal(after["optimizer"].state[after["model"].weight]["moment"], moment)
    assert after["scaler"].get_scale() == 4.0


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_loader_reads_a_checkpoint(tmp_path):
    run(tmp_path, 2)
    state = {"model": torch.nn.Linear(30, 30).state_dict()}
    dcp.load(state, checkpoint_id=tmp_path / "step-00000002")
    assert (state["model"]["weight"] == 2).all()


def test_what_the_script_holds_of_a_dict_is_refilled_and_gradients_are_cleared(tmp_path):
    run(tmp_path, 1, notes={"mean": [torch.ones(2)], "counts": defaultdict(int, a=1)})
    mean, model = [torch.zeros(2)], torch.nn.Linear(30, 30)
    notes, tensor = {"mean": mean}, mean[0]
    model(torch.ones(30)).sum().backward()
    run(tmp_path, 1, model, notes=notes)
    assert notes["mean"] is mean and mean[0] is tensor and tensor.tolist() == [1, 1]
    assert (notes["counts"]["a"], notes["counts"]["b"], model.weight.grad) == (1, 0, None)


def test_a_stateful_loader_resumes_in_the_epoch_that_the_script_sets(tmp_path):
    def samples(folder, stop):
        sampler, notes = DistributedSampler(range(6), 1, 0), {"epoch": 0, "seen": []}
        loader = StatefulDataLoader(range(6), sampler=sampler)

        def epochs():
            while True:
                sampler.set_epoch(notes["epoch"])
                yield from loader
                notes["epoch"] += 1

        batches = epochs()
        for _ in regroup.State(loader=loader, notes=notes).steps(stop, directory=folder):
            notes["seen"] += [next(batches).item(), torch.rand(1).item()]
        return notes["seen"]

    torch.manual_seed(0)
    unbroken = samples(None, 15)
    torch.manual_seed(0)
    for stop in (6, 8):
        samples(tmp_path, stop)
    assert samples(tmp_path, 15) == unbroken


def test_batches_keep_their_place_on_another_number_of_ranks():
    def batches(size, ranks):
        sampler = DistributedSampler(range(99), ranks, 0, shuffle=False)
        return regroup.Batches(
            DataLoader(range(99), batch_sampler=BatchSampler(sampler, size, True))
        )

    two, one = batches(4, 2), batches(8, 1)
    next(two), next(two), one.load_state_dict(two.state_dict())
    assert next(one).tolist() == list(range(16, 24))


@pytest.mark.parametrize("order", ["plain", "shuffled", "its own generator"])
def test_batches_go_on_at_the_same_sample_across_epochs(order):
    def batches(seed):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(5) if order == "its own generator" else None
        sampler = None if order == "plain" else RandomSampler(range(7), generator=generator)
        return regroup.Batches(DataLoader(range(7), 2, sampler=sampler))

    plain = batches(0).loader
    expected = [batch.tolist() for _ in range(3) for batch in plain], torch.rand(1)
    for cut in range(10):
        first = batches(0)
        taken = [next(first).tolist() for _ in range(cut)]
        state, generator = copy.deepcopy(first.state_dict()), torch.get_rng_state()
        second = batches(1)
        second.load_state_dict(state), torch.set_rng_state(generator)
        assert (taken + [next(second).tolist() for _ in range(12 - cut)], torch.rand(1)) == expected


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (3, "thing cannot be kept"),
        (DataLoader([1]), "regroup.Batches"),
        ({"a": [print]}, r"thing\.a\.0 cannot be kept"),
        ({"a": torch.ones(2, device="meta")}, r"thing\.a cannot be kept"),
    ],
)
def test_a_part_that_cannot_be_kept_is_refused_by_name(part, words):
    with pytest.raises(regroup.StateError, match=words):
        regroup.State(thing=part)


@pytest.mark.parametrize("arguments", [{"every": 0}, {"every": 1.5}, {"keep": 0}, {"stop": -1}])
def test_a_bad_count_is_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        regroup.State().steps(**{"stop": 5, **arguments})


@pytest.mark.parametrize("name", ["regroup.json", "rank-0.json", "__0_0.distcp"])
@pytest.mark.parametrize("harm", ["cut", "flipped", "removed"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    tmp_path, capsys, monkeypatch, name, harm
):
    monkeypatch.setattr(config, "SHOW_FILES_S", 0)
    run(tmp_path, 3)
    path = tmp_path / "step-00000003" / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink() if harm == "removed" else path.write_bytes(data[: -9 if harm == "cut" else None])
    assert run(tmp_path, 3)[0] == [2] and "step-00000003 is damaged" in capsys.readouterr().err
    assert run(tmp_path, 3)[0] == []


def test_a_resume_needs_none_of_the_files_for_torchs_tools(tmp_path, capsys):
    run(tmp_path, 3)
    (tmp_path / "step-00000003/.metadata").unlink()
    (tmp_path / "step-00000003/values.distcp").write_text("changed")
    assert run(tmp_path, 3)[0] == [] and "damaged" not in capsys.readouterr().err


def test_with_no_whole_checkpoint_or_a_newer_format_it_stops(tmp_path):
    run(tmp_path, 1)
    index = tmp_path / "step-00000001/regroup.json"
    index.write_text('{"format": 99}')
    with pytest.raises(regroup.StateError, match=r"format 99.*upgrade"):
        run(tmp_path, 2)
    index.write_text("{")
    with pytest.raises(regroup.StateError, match="no older one is intact"):
        run(tmp_path, 2)


def test_another_model_is_never_loaded_in_part(tmp_path):
    run(tmp_path, 1, notes={"a": 1}, other=torch.nn.Linear(2, 2))
    model, notes = torch.nn.Linear(30, 30), {"a": 0}
    with pytest.raises(regroup.StateError, match=r"'other' is of another model: weight is"):
        run(tmp_path, 2, model, notes=notes, other=torch.nn.Linear(2, 3))
    with pytest.raises(regroup.StateError, match="has the parts"):
        run(tmp_path, 2, model, notes=notes)
    assert notes == {"a": 0} and not (model.weight == 1).any()


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "values.distcp", "__0_0.distcp"])
def test_loading_runs_no_code_even_with_checksums_to_match(tmp_path, name):
    run(tmp_path, 1)
    folder, payload = tmp_path / "step-00000001", pickle.dumps(Payload(tmp_path / "ran"), 2)
    payload = payload.ljust((folder / name).stat().st_size, b"\0")
    index = json.loads((folder / "regroup.json").read_text())
    share = json.loads((folder / "rank-0.json").read_text())
    for piece in share["manifest"]["pieces"]:  # As earlier releases wrote them.
        del piece["crc32"], piece["data"]
    (folder / "rank-0.json").write_text(json.dumps(share))
    del index["own_crc32"], index["sizes"], index["holders"]
    index["crc32"]["rank-0.json"] = zlib.crc32((folder / "rank-0.json").read_bytes())
    index["crc32"][name] = zlib.crc32(payload)
    (folder / name).write_bytes(payload)
    (folder / "regroup.json").write_text(json.dumps(index))
    if name == "__0_0.distcp":
        with pytest.raises(regroup.StateError, match="no tensor"):
            run(tmp_path, 1)
    else:
        assert run(tmp_path, 1)[0] == []
    assert not (tmp_path / "ran").exists()


def test_files_that_are_not_ours_are_never_deleted(tmp_path):
    theirs = [tmp_path / "notes.txt", tmp_path / "step-0/__0_0.distcp"]
    theirs[1].parent.mkdir()
    run(tmp_path, 1)
    theirs.append(tmp_path / "step-00000001/remarks.txt")
    for path in theirs:
        path.write_text("mine")
    run(tmp_path, 7)
    assert all(path.read_text() == "mine" for path in theirs)
    assert sorted(path.parent.name[-1] for path in tmp_path.glob("*/regroup.json")) == list("567")


def test_a_step_that_an_abort_touched_is_never_written(tmp_path):
    with pytest.raises(regroup.Aborted):
        for step in regroup.State().steps(5, directory=tmp_path, save_every=1):
            if step == 2:
                regroup.abort()
    assert max(path.name for path in tmp_path.glob("step-*")) == "step-00000002"
