"""The callbacks go on at the same batch, with the same random draws, in one process from disk."""

import shutil
import sys

import pytest
from harness import ROOT, needs_trainer

# tests/formats/checkpoint-1-callbacks is from `train(name, name, fails_at=FAILS_AT)` for each name.
TRAINING = """
import copy, random, lightning, torch, transformers
from torch.utils.data import DataLoader
from regroup.integrations.lightning import RegroupCallback as ForLightning
from regroup.integrations.transformers import RegroupCallback as ForTrainer

FAILS_AT = 8  # Of 18 batches, which is the second step of the second epoch.

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, at):
        return {"x": torch.tensor([at, torch.rand(()), random.random()])}

class Model(lightning.LightningModule):
    def __init__(self, fails_at):
        super().__init__()
        self.weight, self.seen, self.fails_at = torch.nn.Parameter(torch.ones(3)), [], fails_at
    def forward(self, x):
        if len(self.seen) == self.fails_at:
            raise InterruptedError
        self.seen.append([x.tolist(), torch.rand(()).item()])
        return {"loss": (x * self.weight).square().mean()}
    def training_step(self, batch):
        copy.deepcopy(self.trainer.train_dataloader)
        return self(**batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

def train(name, directory=None, fails_at=None, sampler=None, more=()):
    '''Returns each batch that it trained on, and a draw in that step.'''
    transformers.set_seed(0)
    model, kind = Model(fails_at), {"trainer": ForTrainer, "lightning": ForLightning}[name]
    callbacks = [*more, kind(1, directory, keep=1)] if directory else [*more]
    try:
        if name == "trainer":
            args = transformers.TrainingArguments(
                "out", use_cpu=True, report_to="none", save_strategy="no", optim="sgd",
                per_device_train_batch_size=2, gradient_accumulation_steps=2, disable_tqdm=True,
            )
            trainer = transformers.Trainer(model, args, None, Noisy(), callbacks=callbacks)
            if sampler:
                trainer._get_train_sampler = lambda _: sampler()
            trainer.train()
        else:
            order = {"sampler": sampler()} if sampler else {"shuffle": True}
            lightning.Trainer(
                accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, callbacks=callbacks,
                logger=False, enable_checkpointing=False, enable_progress_bar=False,
            ).fit(model, DataLoader(Noisy(), 2, **order))
    except InterruptedError:
        pass
    return model.seen
"""

CASES = """
class DrawsEachTime:
    '''From the generator that the model uses.'''
    def __len__(self):
        return 12
    def __iter__(self):
        return (torch.randint(12, ()).item() for _ in range(12))

class HasItsOwn(DrawsEachTime):
    def __init__(self):
        self.own = random.Random(1)
    def __iter__(self):
        return iter(self.own.sample(range(12), 12))

class Unseeded(DrawsEachTime):
    def __iter__(self):
        return iter(random.Random().sample(range(12), 12))

for name in ("trainer", "lightning"):
    train(name, f"formats/{name}", fails_at=2)
    mark(f"{name}-format-1", [train(name, f"formats/{name}"), train(name)[FAILS_AT + 2 :]])
    for sampler in (DrawsEachTime, HasItsOwn, Unseeded):
        case = f"{name}-{sampler.__name__}"
        print(case, file=sys.stderr)
        first = train(name, case, FAILS_AT, sampler)
        mark(case, [first + train(name, case, None, sampler), train(name, sampler=sampler)])
"""


@pytest.mark.slow
@needs_trainer
def test_format_1_and_unusual_samplers(jobs):
    shutil.copytree(ROOT / "tests/formats/checkpoint-1-callbacks", jobs.folder / "formats")
    job = jobs.start(sys.executable, jobs.script(TRAINING, CASES)).ends(0)
    warning = "does not give this epoch's order again"
    for name in ("trainer", "lightning"):
        for case, batches in (("format-1", 8), ("DrawsEachTime", 18), ("HasItsOwn", 18)):
            resumed, unbroken = job.fact(f"{name}-{case}")
            assert resumed == unbroken and len(resumed) == batches, (name, case)
        assert warning in job.err.partition(f"{name}-Unseeded")[2].partition("lightning-Draws")[0]
    assert job.err.count(warning) == 2


@pytest.mark.slow
@needs_trainer
def test_a_script_may_go_through_its_training_data_in_mid_epoch(jobs):
    script = """
    class InLightning(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            list(trainer.train_dataloader)
    class InTrainer(transformers.TrainerCallback):
        def on_step_end(self, *_, train_dataloader, **__):
            list(train_dataloader.base_dataloader)
    for name, Peeks in (("trainer", InTrainer), ("lightning", InLightning)):
        first = train(name, name, FAILS_AT, more=[Peeks()])
        mark(name, [first + train(name, name, more=[Peeks()]), train(name, more=[Peeks()])])
    """
    job = jobs.start(sys.executable, jobs.script(TRAINING, script)).ends(0)
    for name in ("trainer", "lightning"):
        resumed, unbroken = job.fact(name)
        assert resumed == unbroken and len(resumed) == 18, name
