"""What a script puts into its state comes back as it was. One process, with no launcher."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import gc
import pathlib
import random
import types
import weakref

import numpy
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader

import regroup
from regroup.torch_compat import flag

Pair = collections.namedtuple("Pair", "left right")
Access = enum.Flag("Access", "READ WRITE")


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Meter(dict):
    def __init__(self):
        self.count, self.seen, self.total, self.show = 0, [], torch.zeros(1), print

    def add(self, value):
        self["last"] = value
        self.count += 1
        self.seen.append(value)
        self.total += value


class Tally(collections.defaultdict):
    def __init__(self):
        super().__init__(int)
        self.count = 0


@pytest.fixture(autouse=True)
def no_abort():
    flag.renew()


def carry(folder, build, change):
    """Returns new parts, restored from what `change` has made of the first ones."""
    parts = build()
    for _ in regroup.State(**parts).steps(1, directory=folder):
        change(**parts)
    parts = build()
    assert regroup.State(**parts).restore(folder) == 1
    return types.SimpleNamespace(**parts)


def local_enum():
    return enum.Enum("Local", "A", module=__name__, qualname="local_enum.<locals>.Local")


VALUES = {
    "path": pathlib.Path("a/\udcff"),
    "deque": collections.deque([1, (2,)], 3),
    "flags": Access.READ | Access.WRITE,
    "local class": local_enum().A,
    "dataclass": {Point(1): Pair(Point(2), 1j)},
    "namespaces": [argparse.Namespace(a=1), types.SimpleNamespace(b=range(3))],
    "config": OmegaConf.create({"betas": [0.9, 0.99], "deep": {"a": None}}),
    "keys": {"\ud800": 1, None: 2, (1, "a"): 3, "a.b": 4, "a": {"b": 5}, 1: 6, "1": 7, 0.5: {}},
    "times": [
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
        datetime.timedelta(2),
    ],
    "numbers": [decimal.Decimal("1.10"), fractions.Fraction(1, 3), bytearray(b"a"), float("nan")],
    "numpy": [numpy.datetime64("2020-01-02"), numpy.str_(""), numpy.zeros((0, 2))],
    "sparse": [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csc()],
    "quantized": torch.quantize_per_tensor(torch.ones(2), 0.5, 1, torch.qint8),
    "parameter": nn.Parameter(torch.ones(2)),
    "dict class": Attributes(a=1),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", VALUES)
def test_a_value_that_appears_in_the_loop(tmp_path, name):
    back = carry(tmp_path, lambda: {"kept": {}}, lambda kept: kept.update(x=VALUES[name])).kept["x"]
    assert repr(back) == repr(VALUES[name]) and type(back) is type(VALUES[name])
    assert name != "dict class" or back.a == 1
    dcp_to_torch_save(tmp_path / "step-00000001", tmp_path / "whole.pt")


def test_other_containers_than_dicts_are_parts(tmp_path):
    def build():
        config = OmegaConf.create({"lr": 1, "twice": "${lr}", "list": [1]})
        generators = {"own": random.Random(1), "array": numpy.random.default_rng(1)}
        return {"config": config, "count": torch.zeros(1), "seen": [], "rank": None, **generators}

    def change(config, count, seen, rank, own, array):
        config.list.append(2), count.add_(1), seen.append(own.random() + array.random())

    back, expected = carry(tmp_path, build, change), build()
    change(**expected)
    assert (back.config.list, back.count.item(), back.seen) == ([1, 2], 1, expected["seen"])
    assert back.own.random() == expected["own"].random()
    assert back.array.random() == expected["array"].random()
    back.config.lr = 5
    assert back.config.twice == 5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dicts_own_attributes_are_kept_with_its_items(tmp_path):
    def build():
        return {"meter": Meter(), "kept": {"tally": Tally()}}

    def change(meter, kept):
        kept["late"] = Meter()
        meter.add(2)
        kept["late"].add(3)
        kept["late"].holder = kept
        kept["tally"].count = 4
        kept["seen"] = meter.seen

    back = carry(tmp_path, build, change)
    for meter, value in ((back.meter, 2), (back.kept["late"], 3)):
        assert meter == {"last": value}
        assert (meter.count, meter.seen, meter.total.item()) == (1, [value], value)
    assert back.kept["late"].holder is back.kept and back.kept["seen"] is back.meter.seen
    assert back.kept["tally"].count == 4 and back.meter.show is print
    dcp_to_torch_save(tmp_path / "step-00000001", tmp_path / "whole.pt")


def test_a_copy_of_the_weights_that_began_as_the_weights_themselves(tmp_path):
    def build():
        model = nn.Linear(1, 1, bias=False)
        return {"kept": {"best": model.state_dict(), "live": model.state_dict()}, "model": model}

    def change(kept, model):
        kept["best"] = {"weight": torch.full((1, 1), 7.0)}
        nn.init.constant_(model.weight, 3)

    back = carry(tmp_path, build, change)
    assert (back.kept["best"]["weight"].item(), back.model.weight.item()) == (7, 3)
    assert back.kept["live"]["weight"].data_ptr() == back.model.weight.data_ptr()


@pytest.mark.parametrize("made", ["before the loop", "in the loop"])
def test_a_conjugate_or_negative_view_stays_one(tmp_path, made):
    def with_views(z):
        return {"conj": z.conj(), "z": z, "imag": z.imag, "negative": z.conj().imag}

    def build():
        z = torch.zeros(2, dtype=torch.complex64)
        return {"kept": with_views(z) if made == "before the loop" else {"z": z}}

    def change(kept):
        kept["z"] += 1 + 2j
        if made == "in the loop":
            kept.update(with_views(kept["z"]))

    back = carry(tmp_path, build, change).kept
    back["z"][1] = 3 + 4j
    expected = with_views(torch.tensor([1 + 2j, 3 + 4j]))
    assert {k: v.tolist() for k, v in back.items()} == {k: v.tolist() for k, v in expected.items()}


def test_a_modules_own_loading_has_the_last_word(tmp_path):
    class Logarithmic(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(1))

        def _load_from_state_dict(self, state, prefix, *_):
            self.previous = self.scale.item()
            self.scale.copy_(state[prefix + "scale"])

    back = carry(tmp_path, lambda: {"model": Logarithmic()}, lambda model: model.scale.fill_(4))
    assert (back.model.previous, back.model.scale.item()) == (1, 4)


def test_a_parameter_that_grows_and_a_tensor_that_is_not_contiguous(tmp_path):
    def build():
        model = nn.Embedding(2, 3)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "kept": {}}

    def change(model, optimizer, kept):
        model.weight.data = torch.ones(5, 3)
        kept["image"] = torch.rand(1, 2, 3, 4).to(memory_format=torch.channels_last)

    back = carry(tmp_path, build, change)
    assert back.optimizer.param_groups[0]["params"][0] is back.model.weight
    assert back.model.weight.sum() == 15 and back.kept["image"].stride() == (24, 1, 8, 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model, optimizer, kept: kept.update(bad=print), "kept.bad cannot be kept"),
        (lambda model, optimizer, kept: model.append(nn.Linear(1, 1)), "model.1 cannot be kept"),
        (
            lambda model, optimizer, kept: optimizer.add_param_group({"params": torch.ones(1)}),
            "optimizer.param_groups.1 cannot be kept",
        ),
    ],
)
def test_what_could_not_be_restored_is_found_when_it_is_taken(tmp_path, capsys, change, words):
    model = nn.Sequential(nn.Linear(1, 1))
    parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "kept": {}}
    with pytest.raises(regroup.StateError, match=f"checkpoint of step 4: {words}"):
        for step in regroup.State(**parts).steps(4, directory=tmp_path, save_every=1):
            step != 2 or change(**parts)
    said = capsys.readouterr().err
    assert said.count(words) == 1 and "a fault would go back to step 2" in said
    assert max(path.name for path in tmp_path.glob("step-*")) == "step-00000002"


def test_what_is_changed_after_restore_stays(tmp_path):
    def run(stop, rate):
        kept, rates = {"rate": 0}, []
        state = regroup.State(kept=kept)
        state.restore(tmp_path)
        kept["rate"] = rate
        for _ in state.epochs(2, directory=tmp_path, save_every=1):
            for _ in state.batches(range(4)):
                if state.step == stop:
                    return rates
                rates.append((state.step, state.batch, kept["rate"]))
        return rates

    assert run(2, 1) == [(0, 0, 1), (1, 1, 1)]
    assert run(5, 2) == [(2, 2, 2), (3, 3, 2), (4, 0, 2)]
    state = regroup.State(kept={})
    assert state.restore() == 0
    with pytest.raises(regroup.StateError, match="same directory"):
        next(state.epochs(2, directory=tmp_path))


def test_misuse_of_epochs_is_refused(tmp_path):
    state = regroup.State()
    with pytest.raises(regroup.StateError, match="belongs inside"):
        state.batches([1])
    with pytest.raises(regroup.StateError, match=r"state\.batch$"):
        for _ in state.epochs(1):
            state.batches(enumerate([1]))
    list(regroup.State().steps(1, directory=tmp_path))
    with pytest.raises(regroup.StateError, match="loop over steps"):
        next(regroup.State().epochs(1, directory=tmp_path))


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Counting(torch.optim.SGD):
    """Has state that belongs to no parameter."""

    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        super().step()


@pytest.mark.parametrize("kind", [DataLoader, Doubling])
def test_unusual_loops(tmp_path, kind):
    """One loader twice in an epoch, and gradients that are made after the optimizer's step."""

    def run(folder, stop):
        torch.manual_seed(0)
        model, kept = nn.Linear(1, 1), {"scale": 1.0}
        optimizer, generator = Counting(model.parameters(), 0.01), torch.Generator().manual_seed(1)
        loader = kind(torch.rand(6, 1), 2, shuffle=True, generator=generator)
        state = regroup.State(model=model, optimizer=optimizer, kept=kept)
        for _ in state.epochs(2, directory=folder, save_every=1):
            scale = kept["scale"] = kept["scale"] / 2
            for _ in range(2):
                for batch in state.batches(loader):
                    if state.step == stop:
                        return None
                    optimizer.step(), optimizer.zero_grad()
                    (model(batch) * scale).square().sum().backward()
        return model.weight.item(), optimizer.state["k"].item()

    for stop in (1, 4, 6, 8, 11):
        run(tmp_path / str(stop), stop)
        assert run(tmp_path / str(stop), None) == run(None, None)


@pytest.mark.parametrize("steps_first", [False, True])
def test_gradients_are_kept_only_if_no_optimizer_has_used_them(tmp_path, steps_first):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    state = regroup.State(model=model, optimizer=optimizer)
    for _ in state.steps(30, directory=tmp_path, save_every=1, keep=30):
        steps_first and optimizer.step()
        optimizer.zero_grad()
        model(torch.ones(1)).backward()
        steps_first or optimizer.step()
    kept = ["gradients.kept.weight" in path.read_text() for path in tmp_path.glob("*/rank-0.json")]
    assert kept == [steps_first] * 30
    weight = weakref.ref(model.weight)
    del model, optimizer, state
    gc.collect()
    assert weight() is None
