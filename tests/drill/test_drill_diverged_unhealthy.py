"""The faults `diverged` and `unhealthy`, of `--inject` and in a drill."""

import re
import sys

import pytest
from msgspec.structs import replace

from regroup.core.diagnosis.incident import Incident
from regroup.core.drill import runs
from regroup.core.drill.faults import Fault, Mark, parse_marks, spell_marks
from regroup.core.drill.runs import Finding, Run
from regroup.core.drill.trail import Note
from regroup.core.report import Injection, Report, Span
from regroup.core.snapshot import divergence
from regroup.core.wire.snapshots import Checkpoint, Nonfinite, SnapshotName, Vote
from regroup.drill.text import explanation

NAN, UNFIT = Fault("diverged", 1, step=1), Fault("unhealthy", 0, 2.0)
FOUND = Incident(kind="diverged", rank=1, summary="", injected=True, downtime_s=0.1)
FAILED = Incident(kind="unhealthy", ranks=(0, 1), summary="", injected=True)
STEPS = {(0, 1): [Note("0", 1), Note("0", 2)]}
NO_STEP_LEFT = {(0, rank): [Note("0", 50, restored=True)] for rank in (0, 1)}


def report(*incidents, ranks=2, fired=True, **more):
    more = {"attempts": 1, "injections": (Injection(0, "diverged", 1, True),) * fired} | more
    return Report(run_id="", incidents=incidents, timeline=(Span(0, 0, 1, ranks, 1),), **more)


def ended(incident=FAILED, status=1, left=(), **more):
    return Run(report(incident, outcome="failed", **more), left, status=status)


@pytest.mark.parametrize(
    ("fault", "run", "result", "failed"),
    [
        (NAN, Run(report(FOUND)), "recovered", False),
        (NAN, Run(report(replace(FOUND, rank=None), ranks=1)), "recovered", False),
        (NAN, Run(report(replace(FOUND, rank=None))), "wrong-verdict", True),
        (NAN, Run(report(replace(FOUND, injected=False))), "wrong-verdict", True),
        (NAN, Run(report(), trail=STEPS), "unnoticed", True),
        (NAN, Run(report(fired=False)), "needs-state", False),
        (NAN, Run(report(), trail={(0, 1): [Note("0", 1, unchecked="x")]}), "unchecked", False),
        (UNFIT, ended(), "ended", False),
        (UNFIT, ended(status=0), "not-ended", True),
        (UNFIT, ended(attempts=2), "not-ended", True),
        (UNFIT, Run(report(FAILED)), "not-ended", True),
        (UNFIT, ended(replace(FAILED, kind="signal")), "wrong-verdict", True),
        (UNFIT, ended(last_checkpoints=(Checkpoint(3, "kept", "full"),)), "unsaved", True),
        (UNFIT, ended(left=("pid 7",)), "leftovers", True),
    ],
)
def test_judging(fault, run, result, failed):
    finding = runs.judge(fault, run)
    assert (finding.result, finding.failed) == (result, failed)
    assert runs.excused(finding) == finding and bool(explanation(finding)) == (
        result != "recovered"
    )


def test_a_script_that_the_first_four_runs_have_used_up_still_passes():
    def passes(fault, report, trail=NO_STEP_LEFT):
        return not runs.excused(runs.judge(fault, Run(report, trail=trail))).failed

    done, own = report(outcome="succeeded", fired=False), Incident(kind="exception", summary="")
    assert passes(NAN, done) and passes(UNFIT, done) and passes(NAN, report(own, fired=False))
    assert not passes(Fault("kill", 1, step=1), done)
    assert not passes(NAN, report(own, fired=False), STEPS)
    assert not passes(NAN, report(outcome="succeeded"), STEPS)  # The NaN was not found.


def test_a_script_that_has_shown_no_state_is_not_run_for_a_nan():
    def after(trail):
        return runs.skipped(NAN, 2, [Finding(UNFIT, "recovered", run=Run(report(), trail=trail))])

    assert after({}).result == "needs-state" and after(STEPS) is None


def test_marks_are_read_as_they_are_spelt():
    marks = [Mark(3), Mark(4, 0), Mark(5, None, True), Mark(6, 1, True)]
    assert parse_marks(spell_marks(marks)) == marks


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("second", [False, True])
def test_an_injected_nan_is_no_repeat_and_makes_none(first, second):
    def incident(injected, earlier):
        vote = Vote(SnapshotName("0", 0, 5), nonfinite=Nonfinite("w", True, injected=injected))
        return divergence.incident({0: vote}, 4, earlier, "restart", ())

    later = incident(second, incident(first, None).divergence)
    assert (later.injected, later.restartable) == (second, first or second)


MODEL = """
import regroup, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 300))
def train(model, steps, **options):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in regroup.State(model=model, optimizer=optimizer).steps(steps, **options):
        optimizer.zero_grad()
        model(torch.randn(2, 300) + RANK).square().mean().backward()
        optimizer.step()
    dist.barrier()
"""


def drill(jobs, flags, *parts):
    command = (sys.executable, "-m", "regroup", "drill", *flags.split(), jobs.script(*parts))
    job = jobs.start(*command, env={"PET_REPORT": None, "PET_PRELOAD": None}).ends(0)
    return job, [re.split("  +", line) for line in job.out.splitlines()[1:]]


def test_a_nan_reaches_neither_the_script_nor_the_disk_and_an_unfit_node_saves(jobs):
    script = """
    try:
        train(torch.nn.parallel.DistributedDataParallel(net), 8, every=100, directory="kept")
    finally:
        mark(f"finite{ATTEMPT}-{RANK}", all(bool(p.isfinite().all()) for p in net.parameters()))
    """
    flags = ["--inject=diverged:rank=1,step=3", "--inject=unhealthy:step=6"]
    job = jobs.run(MODEL, script, restarts=3, flags=flags, env={"PET_PRELOAD": None}).ends(1)
    nan, unfit = job.incidents
    assert (nan["kind"], nan["rank"], nan["injected"]) == ("diverged", 1, True)
    assert nan["summary"] == "model.0.bias became NaN in step 3" and job.fact("finite0-1")
    assert [resume["step"] for resume in job.report["resumes"]] == [3]
    assert "past the NaN that was injected" in job.err and "suspect the machine" not in job.err
    assert (unfit["kind"], unfit["ranks"], unfit["injected"]) == ("unhealthy", [0, 1], True)
    steps = [int(path.name[5:]) for path in (jobs.folder / "kept").glob("step-*")]
    assert max(steps) == 6 and 4 not in steps


@pytest.mark.slow
def test_shards_resume_from_a_nan_to_the_state_of_an_unbroken_run(jobs):
    script = "from torch.distributed.fsdp import fully_shard\ntrain(fully_shard(net), 6)"
    job, rows = drill(jobs, "--nproc-per-node 2 --compare --inject diverged", MODEL, script)
    assert rows[0][1:3] == ["diverged, rank 1", "yes"] and rows[0][-1] == "recovered"
    assert "after step 3: the same as the unbroken run, at steps 4 to 6" in job.out


def test_a_loop_that_ignores_nan_is_skipped_and_an_unfit_node_ends_its_job(jobs):
    script = """
    import regroup
    for step in regroup.State().steps(10**9, directory="kept", on_nan="ignore"):
        if step == 0:  # No run resumes from the one before.
            with open("began", "a") as file:
                file.write("+")
        time.sleep(0.01)
    """
    flags = "--preload=-torch._dynamo --inject diverged:step=1 --inject unhealthy:step=1"
    job, rows = drill(jobs, flags, script)
    assert "really runs" in job.err.partition("[1/2]")[0] and not (jobs.folder / "kept").exists()
    assert (jobs.folder / "began").read_text() == "++"
    assert rows[0][-1] == "skipped" and 'does not apply: the loop has on_nan="ignore"' in job.err
    assert rows[1][1:] == ["unhealthy, this node", "yes", "none", "-", "0", "ended"]
    assert re.search(r"status 1, as it should, with step \d+ on disk", job.err)
