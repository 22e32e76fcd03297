"""What training scripts often do goes on after a resume as in an unbroken run, or is reported."""

import contextlib
import dataclasses
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import regroup
from regroup.state.data.loader import _say_once


def resumed_and_unbroken(script, folder, *stops):
    """`script(folder, stop)` is run to each stop, and then to its end."""

    def run(folder, stop):
        torch.manual_seed(0)
        with contextlib.suppress(InterruptedError):
            return script(folder, stop)

    for stop in stops:
        run(folder, stop)
    return run(folder, None), run(None, None)


def steps(folder, stop, **parts):
    return regroup.State(**parts).steps(stop or 6, directory=folder)


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()


def epochs_of(make_loader):
    def script(folder, stop):
        loader, state = make_loader(), regroup.State(seen=(seen := []))
        for _ in state.epochs(2, directory=folder, save_every=1):
            for batch in state.batches(loader):
                if state.step == stop:
                    raise InterruptedError
                seen.append(batch.tolist())
        return seen

    return script


@pytest.mark.parametrize("rate", ["in a group", "in a tensor", "made from a tensor"])
def test_a_rate_that_is_set_through_what_the_script_holds(tmp_path, rate):
    def script(folder, stop):
        model, tensor = nn.Linear(3, 1), torch.tensor(0.1)
        optimizer = torch.optim.Adam([model.weight], 0.1 if rate == "in a group" else tensor)
        groups, group = optimizer.param_groups, optimizer.param_groups[0]
        for step in steps(folder, stop, model=model, optimizer=optimizer):
            if step == 1:
                optimizer.add_param_group({"params": [model.bias], "lr": 0.1})
            if rate == "in a tensor":
                tensor.fill_(0.1 / (step + 1))
            else:
                group["lr"] = (0.1 if rate == "in a group" else tensor) / (step + 1)
            groups[-1]["eps"] = 0.1 * (step + 1)
            train(model, optimizer)
        return model.weight.tolist(), model.bias.tolist()

    resumed, unbroken = resumed_and_unbroken(script, tmp_path, 2, 4)
    assert resumed == unbroken


class Wrapper(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside, as SAM does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups, 0.1)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class Relinking(Wrapper):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


@pytest.mark.parametrize("kind", [Wrapper, Relinking])
def test_a_schedule_still_reaches_the_optimizer_inside_a_wrapper(tmp_path, kind):
    def script(folder, stop):
        model = nn.Linear(3, 1)
        outer = kind(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(outer, 0.5)
        for _ in steps(folder, stop, model=model, outer=outer, inner=outer.inner, rate=schedule):
            train(model, outer), schedule.step()
        return model.weight.tolist()

    resumed, unbroken = resumed_and_unbroken(script, tmp_path, 3)
    assert resumed == unbroken


def test_skipped_steps_move_a_rate_that_is_a_tensor(jobs):
    script = """
    import torch, regroup
    model, rate = torch.nn.Linear(1, 1), torch.tensor(1.0)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in regroup.State(model=model, optimizer=optimizer).steps(5, 1, on_nan="skip"):
        optimizer.zero_grad()
        model(torch.tensor([float("nan" if step == 2 else 1)])).backward()
        optimizer.step()
        rate /= 2
    assert optimizer.param_groups[0]["lr"] == 1 / 32
    """
    assert jobs.run(script, ranks=1, restarts=2).ends(0).report["attempts"] == 3


def test_the_gradients_of_a_layer_that_was_made_anew(jobs):
    script = """
    import torch, regroup
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    for step in regroup.State(model=model).steps(5, every=1):
        assert ATTEMPT or step < 4
        if step == 1:
            model[1] = torch.nn.Linear(1, 1)
        model(torch.ones(1)).backward()
    mark("gradient", model[1].bias.grad.item())
    """
    assert jobs.run(script, ranks=1, restarts=1).ends(0).fact("gradient") == 4


def test_an_added_layer_that_holds_no_tensor_is_not_lost(jobs):
    script = """
    import torch, regroup
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    for step in regroup.State(model=model).steps(5, every=1):
        assert ATTEMPT or step < 4
        if step == 2:
            model.append(torch.nn.Dropout())
    assert len(model) == 2
    """
    assert "model.1 cannot be kept" in jobs.run(script, ranks=1, restarts=1).ends(0).err


def test_a_numpy_generator_spawns_the_same_children(tmp_path):
    def script(folder, stop):
        kept, drawn = {"first": numpy.random.default_rng(0)}, []
        for step in steps(folder, stop, kept=kept, drawn=drawn):
            if step == 0:
                kept["late"] = numpy.random.default_rng(1)
            drawn += [each.spawn(1)[0].random() for each in kept.values()]
        return drawn

    resumed, unbroken = resumed_and_unbroken(script, tmp_path, 3)
    assert resumed == unbroken


def test_metrics_keep_what_they_have_gathered(tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")

    def script(folder, stop):
        mean, all_of = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        kinds = torchmetrics.Precision, torchmetrics.Recall
        scores = torchmetrics.MetricCollection([kind("binary") for kind in kinds])
        model = nn.Sequential(nn.Linear(1, 1), mean)
        for step in steps(folder, stop, model=model, mean=mean, all_of=all_of, scores=scores):
            mean(float(step)), all_of(float(step))
            scores.update(torch.rand(9), torch.randint(2, (9,)))
        return [x.tolist() for x in (mean.compute(), all_of.compute(), *scores.compute().values())]

    resumed, unbroken = resumed_and_unbroken(script, tmp_path, 2, 4)
    assert resumed == unbroken


package = types.ModuleType("package")
package.augment = types.ModuleType("package.augment")


@dataclasses.dataclass(slots=True)
class Transform:
    generator: numpy.random.Generator


class Augmented:
    """Each of its generators is found in another way."""

    @staticmethod
    def static():
        return package.of_static.random()

    @property
    def noise(self):
        return package.of_property.random()

    def __len__(self):
        return 6

    def __getitem__(self, at):
        draws = package.augment.shared.random(), self.transform.generator.random()
        return torch.tensor([*draws, self.static(), self.noise, self.by_keyword()])


def test_generators_of_a_dataset_that_no_dict_of_attributes_shows(tmp_path):
    def loader():
        data, made = Augmented(), map(numpy.random.default_rng, range(5))
        package.augment.shared, package.of_static, package.of_property, slot, keyword = made
        data.transform, data.by_keyword = Transform(slot), lambda *, own=keyword: own.random()
        return DataLoader(data, 2)

    resumed, unbroken = resumed_and_unbroken(epochs_of(loader), tmp_path, 4)
    assert resumed == unbroken


class Stream(IterableDataset):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return iter(numpy.random.default_rng(self.seed).permutation(60))


@pytest.mark.parametrize("seed", [0, None])
def test_a_stream_that_comes_in_another_order_is_reported(tmp_path, capsys, seed):
    resumed_and_unbroken(epochs_of(lambda: DataLoader(Stream(seed), 20)), tmp_path, 2)
    assert ("does not give this epoch's order again" in capsys.readouterr().err) == (seed is None)


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("case", ["a stream", "wrapped", "left early", "exact"])
def test_persistent_workers_that_may_draw_otherwise_are_reported(tmp_path, capsys, case):
    _say_once.cache_clear()
    for stop in (1, 2):
        data = Stream(0) if case == "a stream" else range(60)
        loader = DataLoader(data, 20, num_workers=1, persistent_workers=True)
        state = regroup.State()
        for _ in state.epochs(stop, directory=tmp_path):
            for _ in state.batches(Prefetcher(loader) if case == "wrapped" else loader):
                if case == "left early" and state.batch == 1:
                    break
        said = "persistent workers may differ" in capsys.readouterr().err
        assert said == (stop == 2 and case != "exact")


def test_two_loaders_side_by_side_are_refused():
    state = regroup.State()
    with pytest.raises(regroup.StateError, match="one loader at a time"):
        for _ in state.epochs(1):
            list(zip(state.batches([1, 2]), state.batches([3, 4]), strict=True))
