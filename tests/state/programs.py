"""Small random training programs. Each has to end alike with no State and after a restore.

    programs.py memory FIRST COUNT    (under `regroup run`, with a restart for each program)
    programs.py disk FIRST COUNT      (by itself)

It prints one JSON object: how many programs ran, and the seeds of those that did not end alike.
"""

import collections
import copy
import dataclasses
import enum
import io
import json
import os
import pathlib
import random
import sys
import tempfile
import traceback
import warnings

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import regroup
from regroup.state.capture import frozen

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
EPOCHS, SAMPLES = 3, 8 * RANKS
Pair = collections.namedtuple("Pair", "left right")
Mood = enum.Enum("Mood", "GOOD BAD")


@dataclasses.dataclass
class Record:
    count: int
    items: list


class Fault(Exception):
    pass


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(0))
        self.register_buffer("late", None)

    def forward(self, x):
        self.means = torch.cat([self.means, x.detach().mean()[None]])
        if len(self.means) == 3:
            self.late = x.detach().mean(0)
        return x - self.means.mean() + (0 if self.late is None else self.late)


class Average:
    """Loads by assignment or by copying, and keeps a scale out of its saved form."""

    def __init__(self, model, assigns):
        self.model, self.assigns, self.shadow = model, assigns, {}

    def update(self):
        for name, value in self.model.named_parameters():
            self.shadow.setdefault(name, value.detach().clone()).lerp_(value.detach(), 0.3)

    def state_dict(self):
        return (
            {name: 2 * value for name, value in self.shadow.items()}
            if self.assigns
            else self.shadow
        )

    def load_state_dict(self, state):
        self.shadow = {name: v / 2 if self.assigns else v.clone() for name, v in state.items()}


class Noisy:
    def __init__(self, sources):
        self.sources, self.own, self.late = sources, numpy.random.default_rng(5), None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        draws = {"torch": lambda: torch.rand(1).item(), "python": random.random}
        draws |= {"numpy": numpy.random.rand, "own": self.own.random}
        return torch.arange(4.0).add(index + sum(draws[name]() for name in self.sources)).sin()


class Shuffler:
    def __init__(self, how):
        self.how, self.order, self.own = how, list(range(RANK, SAMPLES, RANKS)), random.Random(3)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        if self.how == "lazily":
            return self._lazily(list(self.order))
        order = self.order if self.how == "in place" else list(self.order)
        {"numpy": numpy.random, "own": self.own}.get(self.how, random).shuffle(order)
        return iter(order)

    def _lazily(self, pool):
        while pool:
            yield pool.pop(torch.randint(len(pool), ()).item())


def new_loader(plan):
    sources = plan.sample(["torch", "python", "numpy", "own"], plan.randrange(3))
    data, workers = Noisy(sources), plan.choice([0, 0, 0, 0, 0, 0, 1, 3])
    options = {"num_workers": workers, "persistent_workers": bool(workers) and plan.random() < 0.5}
    how = plan.choice(["python", "numpy", "own", "in place", "lazily", *range(5)])
    if how in (0, 1):
        generator = torch.Generator().manual_seed(1) if how else None
        options |= {"shuffle": True, "generator": generator}
    elif how == 2:
        options["sampler"] = DistributedSampler(data, RANKS, RANK)
    elif how == 3:
        options["sampler"] = WeightedRandomSampler([1.0] * SAMPLES, 8)
    elif how != 4:
        options["sampler"] = Shuffler(how)
    return DataLoader(data, 2, **options)


def new_model(plan, wrapped):
    kinds = [lambda: nn.Linear(4, 4), nn.Tanh, lambda: nn.Dropout(0.3), lambda: nn.BatchNorm1d(4)]
    if not wrapped:
        observer = torch.ao.quantization.PerChannelMinMaxObserver
        kinds += [Growing, lambda: nn.LazyLinear(4), lambda: observer(ch_axis=1)]
    middle = [plan.choice(kinds)() for _ in range(plan.randrange(4))]
    model = nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 4))
    if plan.random() < 0.2:
        model[-1].weight = model[0].weight
    return model


def new_value(chance, model):
    tensor = torch.rand(2, 3)
    makers = [
        lambda: tensor,
        lambda: tensor.T,
        lambda: [tensor, tensor[0], tensor[:, 1]],
        lambda: tensor.to_sparse(),
        lambda: tensor.to_sparse_csr(),
        lambda: model.state_dict(),
        lambda: copy.deepcopy(model.state_dict()),
        lambda: model[-1].bias,
        lambda: model[-1].weight.detach()[1],
        lambda: [],
        lambda: {"a.b": 1, "a": {"b": tensor}, (1, None): "\udc80", Mood.BAD: 2**70},
        lambda: collections.deque([1.5], 2),
        lambda: collections.defaultdict(list),
        lambda: Record(0, [tensor]),
        lambda: Pair(tensor, [pathlib.Path("a/b"), Mood.GOOD]),
        lambda: numpy.arange(3.0),
        lambda: random.Random(4),
    ]
    return chance.choice(makers)()


def change(value):
    """In place, so that all who share it see it."""
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and value.is_floating_point() and value.numel() < 7:
            value.detach().mul_(0.9)
    elif isinstance(value, numpy.ndarray):
        value += 1
    elif isinstance(value, random.Random):
        value.random()
    elif isinstance(value, Record):
        value.count += 1
        change(value.items)
    elif isinstance(value, list | collections.deque | Pair):
        for item in list(value)[:2]:
            change(item)
        if hasattr(value, "append"):
            value.append(len(value))
    elif isinstance(value, collections.defaultdict):
        value[len(value)].append(1)


class Program:
    def __init__(self, seed):
        self.seed, plan = seed, random.Random(seed)
        torch.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed)
        wrapped = RANKS > 1 and plan.random() < 0.7
        self.net = self.model = new_model(plan, wrapped)
        if wrapped:
            self.model = nn.parallel.DistributedDataParallel(self.net, find_unused_parameters=True)
        torch.manual_seed(seed + RANK)
        self.thaw_at, self.adds_group = plan.choice([None, None, 2, 4, 5]), plan.random() < 0.5
        self.first = list(self.net[0].parameters())[self.net[0].weight is self.net[-1].weight :]
        self.adds_group &= self.thaw_at is not None
        late = {id(parameter) for parameter in self.first} if self.adds_group else ()
        trained = [parameter for parameter in self.net.parameters() if id(parameter) not in late]
        self.scale = nn.Parameter(torch.ones(()))
        trained += [self.scale] * plan.randrange(2)
        self.optimizer = self._new_optimizer(plan, trained, wrapped and not self.adds_group)
        for parameter in self.first if self.thaw_at else ():
            parameter.requires_grad_(False)
        schedulers = [torch.optim.lr_scheduler.StepLR, torch.optim.lr_scheduler.ExponentialLR]
        kind = plan.randrange(2)
        self.scheduler = schedulers[kind](self.optimizer, (2, 0.9)[kind])
        self.accumulates, self.zeroes = plan.choice([1, 1, 3]), plan.random() < 0.3
        self.evaluates_at, self.drifts_at = plan.randrange(20), plan.randrange(30)
        assigns = plan.random() < 0.5
        self.average = Average(self.net, assigns) if RANK == 0 else None
        self.offset = 0
        self.loader, self.by_epochs = new_loader(plan), plan.random() < 0.5
        self.constant, self.held = torch.ones(2), [[], torch.ones(2), Record(0, [])]
        self.notes = {"from a constant": self.constant, "held": list(self.held), "seen": []}
        self.notes |= {name: new_value(plan, self.net[-1:]) for name in "abc"}
        self.other = {"shared": self.notes["a"]}
        self.fault_at = plan.randrange(EPOCHS * (len(self.loader) + 2 * self.by_epochs))
        self.teacher = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).requires_grad_(False)
        self.taught_at = plan.sample(range(12), plan.choice([0, 1, 2, 12]))
        self.frozen = plan.choice(["keep", "omit"])

    def _new_optimizer(self, plan, trained, may_shard):
        kind = plan.choice(["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "NAdam"])
        if any(map(nn.parameter.is_lazy, trained)) and kind == "Adagrad":
            kind = "Adam"
        options = {"lr": 0.01} | ({"momentum": 0.9} if kind == "SGD" else {})
        if may_shard and plan.random() < 0.3:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(trained, getattr(torch.optim, kind), **options)
        return getattr(torch.optim, kind)(trained, **options)

    def parts(self):
        names = ("notes", "optimizer", "model", "scheduler", "average", "other", "teacher")
        return {name: getattr(self, name) for name in names}

    def step(self, step, batch):
        chance = random.Random(f"{self.seed}/{step}")
        if step == self.thaw_at:
            for parameter in self.first:
                parameter.requires_grad_(True)
            if self.adds_group:
                self.optimizer.add_param_group({"params": self.first, "lr": 0.003})
        if step == self.evaluates_at:
            self.net[:-1].eval()
        if step == self.drifts_at:
            self.net[-1].bias.data[0] += RANK
        if step % self.accumulates == 0:
            self.optimizer.zero_grad(set_to_none=not self.zeroes)
            self.net.zero_grad(set_to_none=not self.zeroes)
        error = self.model(batch + self.offset) * self.scale - self.constant.sum()
        error.square().mean().backward()
        if (step + 1) % self.accumulates == 0:
            self.optimizer.step()
        if self.average:
            self.average.update()
        if step in self.taught_at:
            self.teacher[step % 2].weight.data[1, 2] += batch.sum()
        self.notes["seen"].append(batch.sum().item())
        self.notes["from a constant"] = self.notes["from a constant"] + 1
        change(chance.choice(self.held))
        for _ in range(2):
            one, other = chance.sample("abc", 2)
            action = chance.randrange(5)
            if action == 0:
                self.notes[one] = new_value(chance, self.net[-1:])
            elif action == 1:
                self.notes[one] = self.notes[other]
            elif action == 2:
                self.other["shared"], self.notes[one] = self.notes[one], self.other["shared"]
            else:
                change(self.notes[one])

    def begin_epoch(self, epoch):
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(epoch)

    def top_of_epoch(self):
        self.offset = random.random()
        self.notes["seen"].append(self.offset)

    def run_plainly(self):
        step = 0
        for epoch in range(EPOCHS):
            self.begin_epoch(epoch)
            if self.by_epochs:
                self.top_of_epoch()
            for batch in self.loader:
                self.step(step, batch)
                step += 1
            if self.by_epochs:
                self.scheduler.step()
        return self.outcome()

    def run_with_state(self, fails, **options):
        places, options["frozen"] = iter(range(10**6)), self.frozen

        def maybe_fail():
            if fails and next(places) == self.fault_at:
                if RANKS > 1:
                    dist.barrier()
                raise Fault(self.seed)

        if self.by_epochs:
            state = regroup.State(**self.parts())
            for epoch in state.epochs(EPOCHS, **options):
                self.begin_epoch(epoch)
                self.top_of_epoch()
                maybe_fail()
                for batch in state.batches(self.loader):
                    self.step(state.step, batch)
                    maybe_fail()
                self.scheduler.step()
                maybe_fail()
        else:
            batches = regroup.Batches(self.loader)
            state = regroup.State(**self.parts(), batches=batches)
            for step in state.steps(EPOCHS * len(self.loader), **options):
                self.step(step, next(batches))
                maybe_fail()
        return self.outcome()

    def outcome(self):
        optimizer = getattr(self.optimizer, "optim", self.optimizer)
        flags = [p.requires_grad for p in self.net.parameters()], [m.training for m in self.net]
        parts = self.net.state_dict(), optimizer.state_dict(), self.scheduler.state_dict()
        mine = self.notes, self.other, self.held, self.constant, self.scale
        mine += (self.teacher.state_dict(),)
        return describe((parts, flags, mine, self.average and self.average.shadow), {})


def describe(value, seen):
    """With which objects are one, and which tensors share memory."""
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            return str(value.layout), value.to_dense().tolist()
        address = value.untyped_storage().data_ptr() if value.numel() else len(seen)
        shared = seen.setdefault(("storage", address), (len(seen), value))[0]
        return type(value).__name__, value.requires_grad, shared, repr(value.tolist())
    if isinstance(value, dict | list | Record | collections.deque | numpy.ndarray | random.Random):
        if id(value) in seen:
            return "same", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, Record | random.Random):
        return describe(
            value.getstate()[1][-1] if isinstance(value, random.Random) else vars(value), seen
        )
    if isinstance(value, dict):
        return type(value).__name__, [(repr(k), describe(v, seen)) for k, v in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, [describe(item, seen) for item in value]
    return repr(value)


def from_disk(seed):
    with tempfile.TemporaryDirectory() as folder:
        options = {"directory": folder, "save_every": 1 + seed % 3}
        try:
            Program(seed).run_with_state(True, **options)
        except Fault:
            return Program(seed).run_plainly(), Program(seed).run_with_state(False, **options)
        raise AssertionError("the fault never came")


def from_memory(seed):
    first = regroup.attempt()

    @regroup.restartable
    def train():
        dist.init_process_group("gloo")
        resumed = Program(seed).run_with_state(regroup.attempt() == first, every=1 + seed % 3 // 2)
        return Program(seed).run_plainly(), resumed

    outcomes = train()
    assert regroup.attempt() == first + 1
    return outcomes


def first_difference(ours, theirs, path=()):
    if type(ours) is type(theirs) and isinstance(ours, list | tuple) and len(ours) == len(theirs):
        at = next(
            at for at, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]
        )
        named = isinstance(ours, tuple) and isinstance(ours[0], str)
        return first_difference(ours[at], theirs[at], (*path, ours[0] if named else at))
    return f"at {path}: {str(ours)[:300]} against {str(theirs)[:300]}"


def main(source, first, count):
    warnings.simplefilter("ignore")
    frozen.LEAST = 32  # These weights count as large, and their biases do not.
    sys.stderr = sys.stderr if source == "memory" else io.StringIO()
    wrong = {}
    for seed in range(first, first + count):
        try:
            plain, resumed = (from_memory if source == "memory" else from_disk)(seed)
            if plain != resumed:
                wrong[seed] = first_difference(plain, resumed)
        except Exception:
            if source == "memory":
                raise
            wrong[seed] = traceback.format_exc(limit=-3)
    # In one write, since ranks share the stream.
    print(json.dumps({"programs": count, "wrong": wrong}) + "\n", end="", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
