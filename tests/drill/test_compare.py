"""`regroup drill --compare`: its judging by table, its digests, and real scripts."""

import random
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from regroup import Batches
from regroup.core.drill import comparing
from regroup.core.drill.faults import Fault
from regroup.core.drill.trail import UNREADABLE, Note
from regroup.state.drilling import digests_of

WEIGHT, PYTHON, FOLDER = ("model", "weight"), ("_generators", "python"), ("trainer", "folder")


def notes(steps, state="0", odd=None, since=0, value="b"):
    """The first of the steps is restored. The `odd` key has another value from a step on."""
    keys = (WEIGHT, PYTHON, FOLDER)
    return [
        Note(
            state,
            step,
            step == steps[0],
            keys,
            "".join((value if key == odd and step >= since else "a") * 16 for key in keys),
        )
        for step in steps
    ]


def run(end=8, **oddity):
    return {(0, 0): notes(range(5), **oddity), (1, 0): notes(range(4, end + 1), **oddity)}


def whole(**oddity):
    return {(0, 0): notes(range(9), **oddity)}


@pytest.mark.parametrize(
    ("struck", "again", "kind", "where"),
    [
        (run(), None, "same", None),
        (run(odd=PYTHON), None, "same", None),  # It was never seeded.
        (run(odd=FOLDER), whole(odd=FOLDER, value="c"), "same", None),
        (run(odd=FOLDER, since=6), whole(), "differs", (6, (FOLDER,))),
        (run(odd=PYTHON, since=5), whole(), "differs", (5, (PYTHON,))),
        (run(odd=WEIGHT, since=6), whole(), "differs", (6, (WEIGHT,))),
        (run(odd=WEIGHT, since=6), whole(odd=WEIGHT, since=7), "unrepeatable", (7, (WEIGHT,))),
        (run(odd=WEIGHT, since=2), whole(), "unrepeatable", (2, (WEIGHT,))),
        (run(end=6), whole(), "differs", (7, ())),
        (run(end=9), whole(), "differs", (9, ())),
        (whole() | {(1, 0): notes([8])}, whole(), "nothing-compared", None),
    ],
)
def test_judging(struck, again, kind, where):
    outcome = comparing.judge(comparing.reference(whole(), 1, ended=True), struck, again)
    found = outcome.difference
    assert (outcome.kind, found and (found.point[1], found.keys)) == (kind, where)


def test_where_the_faults_go():
    def place(*of_rank, faults=comparing.DEFAULT_FAULTS):
        unbroken = comparing.reference({(0, 0): of_rank}, 1, ended=True)
        return [(fault.step, state) for fault, state in comparing.place(faults, unbroken)]

    assert place(*notes(range(21))) == [(10, "0"), (11, "0")]
    assert place(*notes(range(3))) == [(1, "0"), (1, "0")]
    assert place(*notes(range(2))) == []
    assert place(*notes(range(5)), *notes(range(9), "1")) == [(2, "0"), (5, "1")]
    assert place(*notes(range(9)), faults=[Fault("kill", step=7)]) == [(7, None)]


def test_when_a_run_of_an_endless_script_has_shown_enough():
    def enough(steps, seconds, step=None):
        trail = {(0, 0): notes(range(steps + 1))}
        return comparing.has_run_enough(trail, seconds, [Fault("kill", step=step)], 1)

    assert enough(4, 20) and not enough(3, 99) and not enough(99, 19)
    assert enough(52, 20, step=50) and not enough(50, 99, step=50)
    unbroken = comparing.reference(whole(), 1, ended=False)
    caught_up = [comparing.has_caught_up(unbroken, run(end), 1) for end in (7, 8, 9)]
    assert caught_up == [False, True, True]
    assert comparing.judge(unbroken, run(9), None).kind == "same"


def digests(state, name="part"):
    return digests_of([SimpleNamespace(name=name, state=lambda: state)])


def test_digests_name_what_differs_and_nothing_else():
    grid = torch.arange(6.0).view(2, 3)
    one = digests({"groups": [{"lr": 1.0, "eps": 0.0}], "t": grid.t(), "set": {0, 8}, "z": grid})
    two = digests(
        {"set": {8, 0}, "t": grid.t().contiguous(), "groups": [{"eps": 0.0, "lr": 0.5}], "z": -grid}
    )
    assert [key for _, key in one if one["part", key] != two["part", key]] == ["groups.0.lr", "z"]
    assert digests({"a": 1}, name="_buckets") == {}


class Noise:
    def __init__(self, own):
        self.own = own

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_generators_that_batches_keeps_are_compared_only_if_seeded():
    def note(step, python=0, own=0, of_torch=0):
        random.seed(python), torch.manual_seed(of_torch)
        batches = Batches(DataLoader(Noise(random.Random(own)), num_workers=1))
        next(batches)
        found = digests(batches.state_dict(), "batches")
        return Note("0", step, False, tuple(found), "".join(found.values()))

    def judge(before, after):
        unbroken = comparing.reference({(0, 0): [note(1), note(2)]}, 1, ended=True)
        struck = {(0, 0): [note(1, **before)], (1, 0): [note(2, **after)]}
        outcome = comparing.judge(unbroken, struck, None)
        return outcome.kind, outcome.difference and outcome.difference.keys

    unseeded = {"python": 1, "own": 1}
    assert judge(unseeded, unseeded) == ("same", None)
    assert judge({}, {"own": 1}) == ("differs", (("_generators", "batches.dataset.own"),))
    in_worker = unseeded | {"of_torch": 1}
    assert judge(unseeded, in_worker) == ("differs", (("batches", "feed.workers.0"),))


def test_what_cannot_be_encoded_is_marked_and_raises_nothing():
    ring = {}
    ring["left"] = ring["right"] = ring
    assert digests(ring) == {("part", ""): UNREADABLE}
    found = digests({"file": sys.stdin, "count": 1})
    assert found["part", "file"] == UNREADABLE != found["part", "count"]


TRAIN = """
import regroup, torch, torch.distributed as dist
dist.init_process_group("gloo")
def train(steps, seed=0, forget=(), **options):
    torch.seed() if seed is None else torch.manual_seed(seed)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state = regroup.State(**{name: part for name, part in parts.items() if name not in forget})
    for step in state.steps(steps, **options):
        optimizer.zero_grad()
        model(torch.randn(2, 4) + RANK).square().mean().backward()
        optimizer.step(), scheduler.step()
    dist.barrier()
"""


def compare(jobs, *parts, flags="--nproc-per-node 2"):
    command = (sys.executable, "-m", "regroup", "drill", *flags.split(), "--compare")
    return jobs.start(*command, jobs.script(*parts), env={"PET_REPORT": None, "PET_PRELOAD": None})


def test_a_right_script_with_two_states_is_the_same_and_its_directory_is_untouched(jobs):
    job = compare(jobs, TRAIN, "train(6, directory='ckpt')\ntrain(20, directory='more')").ends(0)
    first, second = job.out.splitlines()[3:]
    assert "the same" in first and "steps 4 to 6 of State 1 and steps 1 to 20 of State 2" in first
    assert "the same" in second and second.endswith("at steps 12 to 20 of State 2.")
    assert not (jobs.folder / "ckpt").exists() and not list(job.temp.glob("regroup-drill-*"))


def test_a_forgotten_scheduler_is_found_though_one_fault_falls_on_its_period(jobs):
    job = compare(jobs, TRAIN, "train(20, forget=['scheduler'])", flags="").ends(1)
    assert "differs first at step 15, on rank 0, in optimizer (param_groups.0.lr)" in job.out
    assert "DIFFERS" in job.out and "the same" not in job.out


def test_an_unseeded_model_is_not_blamed_on_the_resume(jobs):
    job = compare(jobs, TRAIN, "train(8, seed=None)", flags="").ends(1)
    assert "Two unbroken runs differ already, first at the start" in job.out
    assert "model (weight, bias)" in job.out and "not run" in job.out


@pytest.mark.parametrize(
    ("script", "words"),
    [("", "needs a script with regroup.State"), ("raise KeyError('mine')", "fails by itself")],
)
def test_a_script_that_gives_nothing_to_compare(jobs, script, words):
    job = compare(jobs, script, flags="--cold").ends(1)
    assert words in job.err and job.out == ""


@pytest.mark.slow
def test_an_endless_restartable_script_is_compared_as_far_as_the_unbroken_run_came(jobs):
    script = """
    import regroup, torch, torch.distributed as dist
    @regroup.restartable
    def train(steps):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        kept = {"sum": torch.zeros(())}
        for step in regroup.State(kept=kept).steps(steps):
            kept["sum"] += torch.rand(())
            dist.barrier()
            time.sleep(0.01)
        dist.destroy_process_group()
    train(1), train(10**9)
    """
    job = compare(jobs, script, flags="--nproc-per-node 2 --inject raise").ends(0)
    assert "in-process" in job.out and "the same" in job.out
