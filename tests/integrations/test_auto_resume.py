"""What a rank does for --auto-resume. The scripts know nothing of regroup."""

import pytest
from harness import REGROUP, needs_trainer

from regroup.core.snapshot.trainers import Claim, Site, claim

TRAINERS = """
import hashlib, torch, transformers

class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": (super().forward(torch.dropout(x, 0.2, True)) - x).square().mean()}

def digest(model):
    return hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest()

def new_trainer(seed=0, kind=transformers.Trainer, meet=lambda step: None, **settings):
    args = transformers.TrainingArguments(**dict(
        output_dir="out", use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True,
        max_steps=6, per_device_train_batch_size=2, learning_rate=0.01, ddp_backend="gloo",
        ddp_find_unused_parameters=False, logging_strategy="no", seed=seed,
    ) | settings)
    transformers.set_seed(seed)
    trainer = kind(Net(4, 4), args, train_dataset=[{"x": row} for row in torch.randn(32, 4)])
    trainer.model.register_forward_hook(lambda *_: meet(trainer.state.global_step))
    return trainer
"""

# Each case is trained without the flag's help first. Then a fault strikes it, and the restarted
# script skips all that is done.
SEVERAL = """
import regroup, regroup.integrations.callback as base
FLAG = os.environ["REGROUP_AUTO_RESUME"]

class Subclass(transformers.Trainer):
    def train(self):
        self.is_in_train = True
        return self._inner_training_loop(self._train_batch_size, self.args)

def train(name, seed, **settings):
    os.environ["REGROUP_AUTO_RESUME"] = ""
    plain, steps = new_trainer(seed, **settings), []
    plain.train()
    os.environ["REGROUP_AUTO_RESUME"] = json.dumps({**json.loads(FLAG), "every": 1})
    def meet(step):
        steps.append(step)
        if step == 3 and name not in struck:
            struck.add(name)
            mark(f"{where}-{name}-{RANK}"), until(f"{where}-{name}-0")  # Rank 0 has voted by then.
            raise ValueError(name) if RANK else forever()
    trainer = new_trainer(seed, meet=meet, **settings)
    if name == "own":
        from regroup.integrations.transformers import RegroupCallback
        trainer.add_callback(RegroupCallback(1))
    if name == "first" and name in struck:
        trainer.train()
    else:
        trainer.train()
    ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, base.BaseCallback)]
    same = digest(trainer.model) == digest(plain.model)
    done[name] = [same, steps[0], [each.is_automatic for each in ours]]

@regroup.restartable(abort_timeout=60)
def main():
    if "first" not in done:
        train("first", 1)
    if "subclass" not in done:
        train("subclass", 2, kind=Subclass)
    if where == "disk" and "own" not in done:
        train("own", 3)
    for fold in range(2):
        if f"fold{fold}" not in done:
            train(f"fold{fold}", 4 + fold)
    for vague in [object(), object()][sum(name.startswith("twin") for name in done):]:
        twin = sum(name.startswith("twin") for name in done)
        train(f"twin{twin}", 6 + twin)

for where, FLAG in {"disk": FLAG, "memory": "{}"}.items():
    done, struck = {}, {"twin0"}
    main()
    mark(f"{where}{RANK}", done)
mark("imported", [name for name in ("lightning", "pytorch_lightning") if name in sys.modules])
"""


@needs_trainer
def test_each_trainer_resumes_its_own_state(jobs):
    job = jobs.run(TRAINERS, SEVERAL, restarts=12, flags=["--auto-resume-dir=kept"]).ends(0)
    resumed = {name: [True, 3, [True]] for name in ("first", "subclass", "fold0", "fold1")}
    for where in ("disk0", "disk1", "memory0", "memory1"):
        done = job.fact(where)
        assert [done.pop(name)[:2] for name in ("twin0", "twin1")] == [[True, 0]] * 2
        assert done == resumed | ({"own": [True, 3, [False]]} if "disk" in where else {})
    assert "that have nothing to tell them apart. Training goes on without it" in job.err
    assert "did nothing" not in job.err and job.fact("imported") == []


def test_the_flags_say_which_checkpoints_stay(jobs):
    script = """
    options = json.loads(os.environ["REGROUP_AUTO_RESUME"]) | {"every": 1, "save_every": 1}
    os.environ["REGROUP_AUTO_RESUME"] = json.dumps(options)
    def await_checkpoint(step):
        while step and not os.path.exists(f"kept/step-{step:08}"):
            time.sleep(0.01)
    new_trainer(meet=await_checkpoint).train()
    """
    flags = ["--auto-resume-dir=kept", "--auto-resume-keep=1", "--auto-resume-keep-every=4"]
    jobs.run(TRAINERS, script, ranks=1, flags=flags).ends(0)
    assert sorted(int(one.name[5:]) for one in jobs.folder.glob("kept/step-*")) == [4, 6]


LIGHTNING = """
import importlib, torch
pl = importlib.import_module(sys.argv[1])

class Lit(pl.LightningModule):
    def __init__(self, own):
        super().__init__()
        self.net, self.own, self.steps = torch.nn.Linear(4, 4), own, []
    def training_step(self, batch):
        self.steps.append(self.global_step)
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def configure_callbacks(self):
        ours = f"regroup.integrations.{sys.argv[1].partition('.')[0]}"
        return [importlib.import_module(ours).RegroupCallback()] if self.own else []

def fit(own):
    global trainer
    model = Lit(own)
    trainer = pl.Trainer(accelerator="cpu", max_steps=6, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 4), 2))
    ours = [each.is_automatic for each in trainer.callbacks if hasattr(each, "is_automatic")]
    return [model.steps[0], ours]

mark("results", [fit(False), fit(True)])
mark("imported", [name for name in ("lightning", "pytorch_lightning") if name in sys.modules])

# As if the temporary folder were another disk, and the copy from there were cut short.
import contextlib, shutil
trainer.save_checkpoint(last := f"{sys.argv[1]}/last.ckpt")
shutil.move = lambda source, target: (open(target, "w").close(), 1 / 0)
with contextlib.suppress(ZeroDivisionError):
    trainer.save_checkpoint(last)
mark("last", torch.load(last, weights_only=False)["global_step"])
"""


def test_lightning_under_either_name(jobs):
    flags = ("--auto-resume", "--max-restarts=1", "--inject=kill:step=3")
    script = jobs.script(LIGHTNING)
    preloaded = jobs.start(*REGROUP, *flags, "--preload=lightning", script, "lightning.pytorch")
    warm = jobs.start(*REGROUP, *flags, script, "pytorch_lightning")
    for job, name in ((preloaded, "lightning"), (warm, "pytorch_lightning")):
        assert job.ends(0).fact("results") == [[3, [True]], [0, [False]]]
        assert job.fact("imported") == [name] and job.fact("last") == 6


# Enough of transformers to be hooked, and too little for the callback.
MOVED = {
    "__init__.py": "",
    "trainer_callback.py": """
import types
class CallbackHandler:
    callbacks = []
    def on_train_begin(self):
        return "trained"
class Trainer:
    callback_handler = CallbackHandler()
    args = types.SimpleNamespace(output_dir="out", device=types.SimpleNamespace(type="cpu"))
    def _inner_training_loop(self):
        return self.callback_handler.on_train_begin()
""",
}
ON_MOVED = """
from transformers.trainer_callback import Trainer
if (child := os.fork()) == 0:
    Trainer()._inner_training_loop()
    sys.exit()
os.waitpid(child, 0)
mark("result", [Trainer()._inner_training_loop() for _ in range(2)])
"""


def test_a_version_that_has_moved_in_a_cold_worker(jobs, tmp_path):
    for package, files in {"transformers": MOVED, "accelerate": {"data_loader.py": ""}}.items():
        (tmp_path / package).mkdir()
        for name, text in {"__init__.py": "", **files}.items():
            (tmp_path / package / name).write_text(text)
    job = jobs.run(ON_MOVED, ranks=1, flags=["--auto-resume", "--cold"]).ends(0)
    assert job.fact("result") == ["trained"] * 2
    [line] = [line for line in job.err.splitlines() if "--auto-resume" in line]
    assert "cannot resume a run with this version of transformers (ImportError" in line


def test_a_flag_that_did_nothing(jobs):
    job = jobs.run("if os.fork() == 0: sys.exit()\nos.wait()", flags=["--auto-resume"]).ends(0)
    assert job.err.count("--auto-resume did nothing: train.py trained with no Trainer") == 1
    used = "import regroup\nlist(regroup.State(plain={}).steps(1))"
    assert "did nothing" not in jobs.run(used, ranks=1, flags=["--auto-resume"]).ends(0).err


A, B, C = (Site(lines, "", "out") for lines in "abc")
VAGUE = Site("a", "", "out", in_loop=True, is_vague=True)


@pytest.mark.parametrize(
    ("claims", "site", "folder"),
    [
        ([Claim(A, "", ended=True)], A, ""),
        ([Claim(A, "", ended=True)], B, "trainer-2"),
        ([Claim(A, "")], B, ""),
        ([Claim(A, "", ended=True), Claim(B, "trainer-2")], C, "trainer-3"),
        ([Claim(A, "")], Site("a", "", "elsewhere"), ""),
        ([Claim(A, "")], Site("a", "", "elsewhere", in_loop=True), "trainer-2"),
        ([Claim(A, "")], Site("a", "fold=1", "out", in_loop=True), "trainer-2"),
        ([Claim(VAGUE, "")], VAGUE, ""),
        ([Claim(VAGUE, "", ended=True)], VAGUE, None),
    ],
)
def test_whose_folder_a_trainer_gets(claims, site, folder):
    found = claim(claims, site, taken=())
    assert (None if found.has_twins else found.folder) == folder
