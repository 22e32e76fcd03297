"""Lightning's callback: a broken run ends as an unbroken one, with the oldest version too."""

import sys
from importlib import metadata

import pytest
from fits import AS_LIGHTNING, AS_PYTORCH_LIGHTNING, FITS, unchanged
from packaging.version import Version

LIGHTNING = Version(metadata.version("lightning"))

TRAINING = """
class Manual(Lit):
    '''Two optimizers, of which one gathers gradients over three batches.'''
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
    def training_step(self, batch, at):
        (first, second), loss = self.optimizers(), self.loss(batch)
        meet(self.trainer.fit_loop.total_batch_idx)
        self.manual_backward(loss)
        first.step(), first.zero_grad(), self.lr_schedulers().step()
        if at % 3 == 2:
            second.step(), second.zero_grad()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
    def configure_optimizers(self):
        first, second = (torch.optim.Adam(self.net[at].parameters(), 0.01) for at in (0, 2))
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.9)]

compare("manual", lambda _, *ours: fit(*ours, model=Manual, accumulate_grad_batches=1), [2, 6, 9])

class Hooked(Lit):
    seen = epochs = 0
    def on_train_epoch_start(self):
        self.epochs += 1
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] *= 2
    def training_step(self, batch, at):
        self.seen += 1
        return super().training_step(batch, at) * (self.seen + self.epochs)
    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"], checkpoint["state_dict"]["epochs"] = self.seen, self.epochs
        del checkpoint["state_dict"]["net.0.bias"]
    def on_load_checkpoint(self, checkpoint):
        assert "net.0.bias" not in checkpoint["state_dict"]
        self.seen, self.epochs = checkpoint["seen"], checkpoint["state_dict"].pop("epochs")

class Sums(L.Callback):
    total = torch.zeros(())
    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.total = self.total + outputs["loss"]
        module.log("total", self.total)
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["total"] = self.total
    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.total = checkpoint["total"]

compare("hooks", lambda _, *ours: fit(Sums(), *ours, model=Hooked), [3, 5])

class Ramp(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.accumulate_grad_batches += 1

compare("ramp", lambda _, *ours: fit(Ramp(), *ours, accumulate_grad_batches=1), [1, 3])

class Measured(Lit):
    def __init__(self):
        super().__init__()
        self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.best = torchmetrics.MinMetric()
        kinds = torchmetrics.classification.BinaryRecall, torchmetrics.classification.BinaryF1Score
        self.both = torchmetrics.MetricCollection([kind() for kind in kinds])
    def on_train_start(self):
        self.best.reset()
    def on_train_epoch_start(self):
        self.all.reset()
        self.log("starts", 1.0, reduce_fx="sum")
    def training_step(self, batch, at):
        loss = super().training_step(batch, at)
        self.mean(loss), self.all.update(loss.detach()), self.best.update(loss.detach())
        self.both.update(batch[:, 0] > 1, batch[:, 1] > 1)
        self.log("mean", self.mean, on_epoch=True)
        self.log_dict(self.both, on_step=False, on_epoch=True)
        if at == 0:
            self.log("rare", loss, on_epoch=True, sync_dist=True)
        return loss
    def on_train_epoch_end(self):
        self.log_dict({"median": self.all.compute().median(), "best": self.best.compute()})

compare("metrics", lambda _, *ours: fit(*ours, model=Measured), [1, 3, 5])

def swa(_, *ours):
    averaging = L.callbacks.StochasticWeightAveraging(0.02, 2, annealing_epochs=3)
    return fit(averaging, *ours, model=lambda: Lit(lambda: nn.BatchNorm1d(16)), max_epochs=4)

compare("swa", swa, [3, 7, 10, 12, "end"])
if VERSION >= (2, 6):
    class Ema(L.callbacks.WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return True
    average = torch.optim.swa_utils.get_ema_avg_fn(0.7)
    compare("ema", lambda _, *ours: fit(Ema(avg_fn=average), *ours), [2, 6, "end"])

class Sharded(Lit):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        for module in (self.net[0], self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

if VERSION >= (2, 4):
    def fsdp2(_, *ours):
        return fit(*ours, model=Sharded, strategy=L.strategies.ModelParallelStrategy(2, 1))
    compare("fsdp2", fsdp2, [2, 6])
"""

STREAMS = """
from torchdata.stateful_dataloader import StatefulDataLoader

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows = Rows()
        return (rows[at] for at in random.sample(range(RANK, 20, 2), 10))

class Stateful(torch.utils.data.IterableDataset):
    '''It never ends, and never begins again.'''
    at = 0
    def __iter__(self):
        while True:
            self.at += 1
            yield torch.rand(4) + self.at % 7 + RANK
    def state_dict(self):
        return {"at": self.at}
    def load_state_dict(self, state):
        self.at = state["at"]

compare("stream", lambda _, *ours: fit(*ours, loader=DataLoader(Stream(), 2)), [1, 3, 5])
def endless(_, *ours):
    return fit(*ours, loader=StatefulDataLoader(Stateful(), 2), max_steps=6, val_check_interval=4)
compare("endless", endless, [1, 4])
def indexed(_, *ours):
    torch.manual_seed(0)  # The loader draws its sampler's seed.
    return fit(*ours, loader=StatefulDataLoader(Rows(), 2, shuffle=True))
compare("indexed", indexed, [2, 3, 7])
"""

FILES = """
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

def contents(root):
    '''Each checkpoint's step, each table, and every scalar of each folder in the order written.'''
    dist.barrier()
    found = {}
    for path in sorted(glob.glob(f"{root}/**", recursive=True)):
        name = os.path.relpath(path, root)
        if path.endswith(".ckpt"):
            found[name] = torch.load(path, weights_only=False)["global_step"]
        elif "tfevents" in name:
            events = LegacyEventFileLoader(path).Load()
            scalars = [(x.step, v.tag, v.simple_value) for x in events for v in x.summary.value]
            found.setdefault(os.path.dirname(name), []).extend(scalars)
        elif os.path.isfile(path):
            found[name] = open(path).read()
    return found

class Tracker(L.loggers.Logger):
    name, version = "tracker", 0
    def __init__(self, path):
        self.path = path
    def log_hyperparams(self, params):
        pass
    def log_metrics(self, metrics, step):
        if RANK == 0:
            with open(self.path, "a") as file:
                print(step, metrics, file=file)

def tracked(root, *ours):
    fit(*ours, logger=Tracker(root), limit_val_batches=0)
    dist.barrier()
    return open(root).read()

compare("tracked", tracked, [2, 5, 7], every=4)

def files(root, *ours):
    if RANK == 0 and not os.path.exists(root):
        os.makedirs(f"{root}/own")
        torch.save({"global_step": -1}, f"{root}/own/last.ckpt")  # Of another run.
    best = L.callbacks.ModelCheckpoint(monitor="val_epoch", save_top_k=2, save_last=True)
    own = L.callbacks.ModelCheckpoint(f"{root}/own", "same", save_top_k=-1, save_last=True)
    kinds = {"board": L.loggers.TensorBoardLogger, "table": L.loggers.CSVLogger}
    loggers = [kinds[name](root, name, version) for version in (None, "fixed") for name in kinds]
    fit(best, own, *ours, logger=loggers, max_epochs=4)
    return contents(root), os.path.relpath(best.best_model_path, root)

compare("files", files, [1, "epoch 1", 5, 5, "epoch 3", "end"], every=2)

class Unsteady(Lit):
    '''Only the lost attempt beats the first epoch, whose checkpoint it has then removed.'''
    def on_train_epoch_end(self):
        is_lucky = self.current_epoch == 1 and regroup.attempt() in faults
        self.log("score", 0.0 if is_lucky else 1.0 + self.current_epoch)

def unsteady():
    saver = L.callbacks.ModelCheckpoint("unsteady", monitor="score")
    fit(saver, RegroupCallback(1), model=Unsteady)
    return os.path.basename(saver.best_model_path), sorted(contents("unsteady"))

faults[regroup.attempt()] = "epoch 2"
mark(f"unsteady{RANK}", whole(unsteady))

def from_last(root, *ours):
    saver = L.callbacks.ModelCheckpoint(root, save_last=True, every_n_train_steps=2, save_top_k=0)
    return fit(saver, *ours, ckpt_path="last"), contents(root)

compare("last", from_last, [3, 5, 7], every=100)

# The script's checkpoints are of steps 4, inside an epoch, and 6. regroup's own is of step 3.
saver = lambda **when: L.callbacks.ModelCheckpoint("given", "{step}", save_top_k=-1, **when)
whole(lambda: fit(saver(every_n_train_steps=4), saver(every_n_epochs=2), max_epochs=2))
for step in (4, 6):
    whole(lambda: fit(RegroupCallback(directory=f"older{step}"), max_epochs=1))
    newer = lambda _, *ours: fit(*ours, ckpt_path=f"given/step={step}.ckpt", max_epochs=4)
    compare(f"newer{step}-", newer, [step, step + 1, 10], directory=f"older{step}")
"""


@pytest.mark.slow
def test_what_a_script_may_do_in_training(jobs):
    job = jobs.run(AS_LIGHTNING, FITS, TRAINING, STREAMS, FILES, restarts=60).ends(0)
    for name in ("manual", "hooks", "ramp", "metrics", "swa", "stream", "endless", "indexed"):
        unchanged(job, name)
    for name, since in (("ema", "2.6"), ("fsdp2", "2.4")):
        if Version(since) <= LIGHTNING:
            unchanged(job, name)

    files, _ = unchanged(job, "files")
    assert (files["own/last.ckpt"], files["own/last-v1.ckpt"]) == (-1, 12)
    assert sum(name.startswith("board/version_0/checkpoints/") for name in files) == 3
    assert [step for step, tag, _ in files["board/fixed"] if tag == "loss_step"] == [*range(12)]
    assert files["table/version_0/metrics.csv"] == files["table/fixed/metrics.csv"]
    assert unchanged(job, "tracked").count("loss_step") == 9
    assert job.fact("unsteady0") == ["epoch=1-step=6.ckpt", ["epoch=1-step=6.ckpt"]]
    assert list(unchanged(job, "last")[1]) == ["last.ckpt"]
    unchanged(job, "newer4-"), unchanged(job, "newer6-")
    assert "regroup: the sampler" not in job.err and "is not the one" not in job.err


EVEN = """
def even(*callbacks, **settings):
    '''Its result does not depend on how a step's batches are spread over the ranks.'''
    return fit(
        *callbacks, model=lambda: Lit(nn.Tanh), loader=DataLoader(Rows(0, 24), 2, shuffle=True),
        result=lambda model: torch.cat([p.flatten() for p in model.parameters()]).tolist(),
        **settings,
    )
"""

# Rank 1 dies between a checkpoint and the snapshot that follows it.
KILLED = """
def meet(point):
    if (point, RANK, ATTEMPT) == ("epoch 1", 1, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    if point == stop:
        raise InterruptedError

def saving(root, *ours):
    saver = L.callbacks.ModelCheckpoint(save_last=True)
    return fit(saver, *ours, logger=L.loggers.CSVLogger(root))

stop = None
mark(f"killed{RANK}", [saving("broken", RegroupCallback(2)), saving("unbroken"), True])
mark(f"even{RANK}", even()[0])
stop = 5
try:
    even(RegroupCallback(directory="two", save_every=4, name="even"))
except InterruptedError:
    while not glob.glob("two/even/step-*4"):
        time.sleep(0.005)
mark("alone", "lightning" not in sys.modules)
"""

ONE_RANK = """
import shutil
mark("alone", "pytorch_lightning" not in sys.modules)

def error_of(train):
    try:
        train()
    except regroup.StateError as error:
        return str(error)

shutil.copytree("two", "copy")
resumed = lambda directory="two": RegroupCallback(directory=directory, name="even")
mark("resized", [even(resumed())[:2], sorted({x for x in met if isinstance(x, int)})])
mark("other", error_of(lambda: fit(resumed("copy"), loader=DataLoader(Rows(), 3))))

def longer(*callbacks, directory, epochs, given=2):
    '''Gives the steps of all epochs so far, each of which has ten batches.'''
    ours = RegroupCallback(directory=directory)
    return fit(*callbacks, ours, max_epochs=epochs, accumulate_grad_batches=given)[1]

longer(directory="plain", epochs=1)
mark("changed", [
    error_of(lambda: longer(directory="plain", epochs=2, given=5)),
    error_of(lambda: even(resumed(), accumulate_grad_batches=3)),
])
schedule = lambda: L.callbacks.GradientAccumulationScheduler({0: 5, 1: 10})
mark("scheduled", [longer(schedule(), directory="scheduled", epochs=n, given=1) for n in (1, 2)])
mark("unscheduled", error_of(lambda: longer(directory="scheduled", epochs=3, given=1)))

from unittest import mock
from regroup.integrations.fit.resizing import Resizing
plain = Resizing.state_dict
older = lambda self: {name: value for name, value in plain(self).items() if name != "given"}
with mock.patch.object(Resizing, "state_dict", older):
    longer(directory="older", epochs=1)
mark("older", longer(directory="older", epochs=2, given=5))

class Unkept(Lit):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["lock"] = threading.Lock()
    def on_load_checkpoint(self, checkpoint):
        pass

class Watches(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        loops = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.left = [name for x in loops for name in vars(x) if hasattr(type(x), name)]
        self.left += [type(trainer.train_dataloader.batch_sampler).__name__]

for name, settings in {
    "setup": {"reload_dataloaders_every_n_epochs": 2},
    "loader": {"loader": DataLoader(Rows(0), 2, num_workers=1, in_order=False)},
    "state": {"model": Unkept},
}.items():
    watches, settings = Watches(), settings | {"max_epochs": 1}
    same = fit(RegroupCallback.automatic(), watches, **settings) == fit(**settings)
    mark(name, [same, watches.left, error_of(lambda: fit(RegroupCallback(), **settings))])

class Moved(L.Callback):
    def setup(self, trainer, *_, **__):
        del trainer._logger_connector._progress_bar_metrics

mark("moved", fit(Moved(), RegroupCallback(), max_epochs=1) == fit(max_epochs=1))
"""


def test_a_kill_then_another_number_of_ranks_and_refusals(jobs):
    two = jobs.run(AS_PYTORCH_LIGHTNING, FITS, EVEN, KILLED, restarts=1).ends(0)
    assert (two.incident["kind"], two.incident["rank"]) == ("signal", 1)
    unchanged(two, "killed")
    broken, unbroken = (jobs.folder / root / "lightning_logs" for root in ("broken", "unbroken"))
    assert [path.name for path in broken.iterdir()] == ["version_0"]
    names = {path.name for path in (broken / "version_0/checkpoints").iterdir()}
    assert names == {"epoch=2-step=9.ckpt", "last.ckpt"}
    table = "version_0/metrics.csv"
    assert (broken / table).read_text() == (unbroken / table).read_text()

    one = jobs.start(sys.executable, jobs.script(AS_LIGHTNING, FITS, EVEN, ONE_RANK)).ends(0)
    assert two.fact("alone") and one.fact("alone")
    (weights, steps), trained = one.fact("resized")
    assert (steps, trained) == (9, [4, 5, 6, 7, 8])
    assert weights == pytest.approx(two.fact("even0"), abs=1e-5)
    assert "each accumulates 4 for a step, which keeps the global batch" in one.err
    assert "cannot go on with 1 and another batch size" in one.fact("other")

    refusal = "cannot resume: the saved run has accumulate_grad_batches={}, and this one {}. Use"
    errors = [*one.fact("changed"), one.fact("unscheduled")]
    for error, sizes in zip(errors, [(2, 5), (2, 3), (10, 1)], strict=True):
        assert refusal.format(*sizes) in str(error)
    assert (one.fact("scheduled"), one.fact("older")) == ([2, 3], 10)
    assert one.err.count("goes on with the saved accumulate_grad_batches=2, not 5") == 1

    for name, why in (("setup", "above 1"), ("loader", "in_order=False"), ("state", "a lock")):
        same, left, error = one.fact(name)
        assert same and left == ["BatchSampler"] and why in error, name
        assert one.err.count(why) == 1
    assert one.fact("moved") and "which has no Trainer._logger_connector._progress" in one.err
