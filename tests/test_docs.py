"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import sys

import pytest
import safetensors.torch
import torch
from harness import GLOO, ROOT, WITH_DYNAMO, needs_trainer

import regroup
from regroup.cli import describe, flags

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def doc(name):
    return ROOT / f"docs/{name}.md"


def commands_of(name):
    text = "".join(blocks_of(doc(name), "sh"))
    return re.findall(r"^regroup .*", text, re.MULTILINE)


def type_in(jobs, command, env=WITH_DYNAMO):
    return jobs.start(sys.executable, "-m", *shlex.split(command, comments=True), env=env).ends(0)


def paste(jobs, *blocks):
    """With none of the imports that the scripts of other tests are given."""
    (jobs.folder / "train.py").write_text("".join(blocks))


def shows(job, sample):
    """The lines of a page's sample, but for the machine, the folder and the times."""
    varying = r"\(\S+, pid \d+\)|File \".*/|\d+\.\d+ s"
    said = re.sub(varying, "", job.err).splitlines()
    assert [line for line in re.sub(varying, "", sample).splitlines() if line not in said] == []


@pytest.mark.parametrize("which", [0, 1], ids=["plain", "with State"])
def test_the_first_jobs(jobs, which):
    paste(jobs, blocks_of(doc("start"), "python")[which])
    [command] = commands_of("start")
    shows(type_in(jobs, command), blocks_of(doc("start"), "text")[which])


@pytest.mark.parametrize(
    ("page", "last"), [("own-loop", "adapter/step-00000010"), ("restartable", "*.log")]
)
def test_a_guide_resumes_as_it_shows(jobs, page, last):
    paste(jobs, *blocks_of(doc(page), "python"))
    [command], [sample] = commands_of(page), blocks_of(doc(page), "text")
    shows(type_in(jobs, command), sample)
    assert (jobs.folder / "checkpoints/step-00000100").is_dir()
    assert list(jobs.folder.glob(last))


def test_what_the_guide_calls_wrong_misses_the_latest_checkpoint(jobs):
    """Its block is marked `py`, so that it is not pasted with the right ones."""
    [wrong] = blocks_of(doc("restartable"), "py")
    given = """
    import functools, regroup, torch.distributed as dist
    from pathlib import Path
    Path("saved").mkdir()
    Path("saved/5.pt").touch()
    os.utime("saved/5.pt", (0, 0))
    """
    restarted = """
    @regroup.restartable
    def main():
        dist.init_process_group("gloo")
        if regroup.attempt() == 0:
            Path("saved/10.pt").touch()
            raise ValueError
        mark("found", [path.name for path in (latest(), resume_from, latest.__wrapped__())])
    main()
    """
    job = jobs.run(given, wrong, restarted, ranks=1, restarts=1).ends(0)
    assert job.fact("found") == ["5.pt", "5.pt", "10.pt"]


def test_checkpoints_are_written_and_exported(jobs, monkeypatch):
    paste(jobs, *blocks_of(doc("checkpoints"), "python"))
    for command in commands_of("checkpoints"):
        type_in(jobs, command)
    assert (jobs.folder / "checkpoints/step-00000100").is_dir()
    [loading] = blocks_of(doc("checkpoints"), "py")
    monkeypatch.chdir(jobs.folder)
    exec(loading, {"model": torch.nn.Linear(8, 1), "safetensors": safetensors})


def test_hydra_resumes_in_a_restart_and_in_a_later_job(jobs):
    pytest.importorskip("hydra")
    [config] = blocks_of(doc("hydra"), "yaml")
    (jobs.folder / "config.yaml").write_text(config)
    paste(jobs, *blocks_of(doc("hydra"), "python"))
    jobs_run = [type_in(jobs, command) for command in commands_of("hydra")]
    resumes = [(one["step"], one["source"]) for job in jobs_run for one in job.report["resumes"]]
    assert resumes == [(40, "memory"), (100, "disk")]
    assert (jobs.folder / "checkpoints/baseline/step-00000150").is_dir()
    # Hydra takes a folder for a config group, and then refuses to override a key of that name.
    assert not [key for key in re.findall(r"(?m)^(\w+):", config) if (jobs.folder / key).is_dir()]


def test_the_fragments_of_the_readme_the_reference_and_the_kernels_page_run(jobs):
    """With the host where the last has a GPU."""
    given = """
    import regroup
    model, optimizer, loader = torch.nn.Linear(1, 1), {}, torch.utils.data.DataLoader(range(7))
    device, launch_receive, seen = "cpu", print, []
    train_step = seen.append
    """
    pages = ROOT / "README.md", doc("reference/python"), doc("kernels")
    [readme], [reference], [kernels] = (blocks_of(page, "python") for page in pages)
    kernels = kernels.replace("nccl", "gloo").replace("device_address(device)", "address")
    parts = GLOO, given, readme, "dist.destroy_process_group()\n", reference, kernels
    job = jobs.run(*parts, "mark('seen', [int(batch) for batch in seen])", ranks=1).ends(0)
    assert job.fact("seen") == [step % 7 for step in range(1000)]
    assert (jobs.folder / "checkpoints/step-00001000").is_dir()


def test_the_reference_has_every_public_name():
    index = doc("reference/python").read_text().partition("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", index)) == {*regroup.__all__, "regroup", "RegroupCallback"}


# What each fragment of the frameworks' pages takes for granted.
GIVEN = [
    """
    import lightning, regroup, torch, transformers
    from transformers import Trainer
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    args = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, report_to="none")
    dataset = [{"input_ids": [1, 2], "labels": [1, 2]}] * 4
    """,
    """
    from torch.utils.data import DataLoader, DistributedSampler
    class Model(lightning.LightningModule):
        def training_step(self, batch):
            self.trainer.should_stop = True
            return (self.weight * batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
    data = torch.randn(64, 1)
    model, loader = Model(), DataLoader(data, 16)
    model.weight = torch.nn.Parameter(torch.ones(1))
    """,
    """
    from accelerate import Accelerator
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = DataLoader(data, 16)
    loss_of = lambda batch: model(batch).square().mean()
    """,
]


@pytest.mark.slow
@needs_trainer
def test_the_frameworks_fragments_run(jobs):
    """Under the command that both guides open with, each after a Trainer that has no callback."""
    [trainer], [lightning], (accelerate, *_) = (
        blocks_of(doc(page), "python") for page in ("trainer", "lightning", "engines")
    )
    blocks = (
        f"Trainer(model, args, train_dataset=dataset).train()\n{trainer}",
        f"lightning.Trainer(devices=2).fit(model, loader)\n{lightning}",
        accelerate.replace("checkpoints", "accelerated"),
    )
    jobs.script(*(part for pair in zip(GIVEN, blocks, strict=True) for part in pair))
    [command] = {commands_of(page)[0] for page in ("trainer", "lightning")}
    type_in(jobs, command, env={"PET_NO_LEARN_IMPORTS": "1"})  # Nothing fails here.
    for folder in ("checkpoints", "own-checkpoints", "checkpoints/trainer-2", "fit-checkpoints"):
        assert list((jobs.folder / folder).glob("step-*")), folder
    assert (jobs.folder / "accelerated/step-00001000").is_dir()


def test_every_command_line_of_regroup_run_is_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)  # Some name a program in examples/.
    text = "".join(block for page in PAGES for block in blocks_of(page, "sh"))
    lines = re.findall(r"regroup run (.*)", text.replace("\\\n", ""))
    assert len(lines) > 5
    for line in lines:
        words = ["--nproc-per-node=4", *shlex.split(line, comments=True)]
        assert describe.describe(*flags.parse(words, {}), {})[1] == [], line


def test_the_page_on_slurm_shows_the_script_that_is_tested():
    script = (ROOT / "examples/train.sbatch").read_text()
    assert blocks_of(ROOT / "docs/slurm.md", "bash")[0] == script


def anchors_of(page):
    """As GitHub makes them of the headings."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_links():
    pattern = r"\]\(([\w./#-]+)\)"
    links = [(page, to) for page in PAGES for to in re.findall(pattern, page.read_text())]
    assert len(links) > 10
    assert [(page.name, to) for page, to in links if not leads_somewhere(page, to)] == []
