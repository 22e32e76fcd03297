"""Under the launcher: ranks that differ, loops over epochs, and state that cannot be kept."""

import json
import re

import pytest
from harness import REGROUP, ROOT, TORCHRUN, free_port

MODEL = """
import torch, torch.distributed as dist, regroup
from torch import nn
dist.init_process_group("gloo")
torch.manual_seed(0)
FAULT = "fault" in sys.argv and ATTEMPT == 0
"""
DRIFTS = {
    "one element, on one rank": "RANK and weight[400, 7].add_(1)",
    "a row of each rank's own": "weight[100 + RANK].mul_(2)",
    "all, behind autograd's back": "weight.data.add_(RANK)",
}
DRIFTING = """
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 1)))
optimizer, weight = torch.optim.Adam(model.parameters()), model.module[0].weight
state = regroup.State(model=model, optimizer=optimizer)
for step in state.steps(10, every=1, directory=os.environ.get("KEPT")):
    optimizer.zero_grad()
    model(torch.randn(2, 600)).sum().backward()
    optimizer.step()
    if step == 4:
        with torch.no_grad():
            {}
    dist.barrier()
    assert not (FAULT and step == int(os.environ.get("AT", 5)))
mark(f"sum{{RANK}}", weight.double().sum().item())
dist.destroy_process_group()
"""


def sums(job):
    return [job.ends(0).fact(f"sum{rank}") for rank in range(2)]


def run(jobs, script, *arguments, ranks=2, **env):
    flags = f"--nproc-per-node={ranks}", "--max-restarts=1"
    return jobs.start(*REGROUP, *flags, script, *arguments, env={"PET_PRELOAD": None, **env})


@pytest.mark.parametrize("drift", DRIFTS)
def test_replicas_that_drift_apart(jobs, drift):
    script = jobs.script(MODEL, DRIFTING.format(DRIFTS[drift]))
    unbroken = run(jobs, script)
    assert len(set(sums(unbroken))) == 2 and "the ranks differ in model.0.weight" in unbroken.err
    assert sums(run(jobs, script, "fault")) == sums(unbroken)
    assert sums(run(jobs, script, "fault", AT="8")) == sums(unbroken)


@pytest.mark.slow
def test_they_are_told_apart_under_torchrun_too(jobs):
    script = jobs.script(MODEL, DRIFTING.format(DRIFTS["one element, on one rank"]))
    command = *TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", script
    written = sums(jobs.start(*command, env={"KEPT": "kept"}))
    assert sums(run(jobs, script, KEPT="kept")) == written and len(set(written)) == 2


def test_the_replicas_of_a_dtensor_are_compared_too(jobs):
    script = """
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
    mesh = dist.init_device_mesh("cpu", (2,))
    kept = {"same": DTensor.from_local(torch.zeros(4), mesh, [Replicate()])}
    for step in regroup.State(kept=kept).steps(8, every=1):
        kept["same"].to_local().add_(RANK)
        kept.setdefault("late", distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])).add_(1)
        assert not (FAULT and step == 6)
    mark(f"sum{RANK}", [kept[key].to_local().sum().item() for key in kept])
    dist.destroy_process_group()
    """
    assert sums(run(jobs, jobs.script(MODEL, script), "fault")) == [[0, 27], [32, 23]]


def test_a_ranks_own_values_come_back_under_their_own_placements(jobs):
    script = """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    mesh = dist.init_device_mesh("cpu", (2,))
    def filled(value, placement):
        return DTensor.from_local(torch.full((2,), float(value)), mesh, [placement])
    model = nn.ParameterList([filled(0, Replicate()), filled(0, Shard(0))])
    optimizer = torch.optim.SGD(model.parameters())
    for step in regroup.State(model=model, optimizer=optimizer).steps(4, every=1):
        assert not (FAULT and step == 3)
        if step == 0:  # As SequenceParallel leaves it, and as an optimizer of local shards does.
            model[0].grad = filled(1 + RANK, Partial())
            optimizer.state[model[1]]["average"] = torch.full((2,), float(RANK))
    average = optimizer.state[model[1]]["average"]
    mark(f"sum{RANK}", [model[0].grad.full_tensor()[0].item(), repr(average)])
    dist.destroy_process_group()
    """
    resumed = sums(run(jobs, jobs.script(MODEL, script), "fault"))
    assert resumed == [[3, "tensor([0., 0.])"], [3, "tensor([1., 1.])"]]


def test_a_rank_is_not_given_another_ranks_shard(jobs):
    script = """
    from torch.distributed.fsdp import fully_shard
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=tuple(sys.argv[1:]))
    model = fully_shard(nn.Linear(4, 4), mesh=mesh["shard"])
    for _ in regroup.State(model=model).steps(1, directory="kept"):
        pass
    dist.destroy_process_group()
    """
    script = jobs.script(MODEL, script)
    run(jobs, script, "stage", "shard", ranks=4).ends(0)
    swapped = run(jobs, script, "shard", "stage", ranks=4).ends(1)
    assert re.search(r"saved shard . of 2 along 'shard' of 'model', and now holds", swapped.err)


@pytest.mark.parametrize("part", ["zero", "zero.optim"])
def test_zero(jobs, part):
    script = f"""
    from torch.distributed.optim import ZeroRedundancyOptimizer
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*[nn.Linear(9, 9) for _ in range(4)]))
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    for step in regroup.State(model=model, zero={part}).steps(9, 1, os.environ.get("KEPT")):
        zero.zero_grad()
        model(torch.randn(4, 9) + RANK).square().mean().backward()
        assert not (FAULT and step == 6)
        zero.step()
    mark(f"sum{{RANK}}", sum(p.double().sum().item() for p in model.parameters()))
    from regroup.state.capture.parts import Parts
    from regroup.state.capture.taking import Capture
    from regroup.state.parts.choose import parts_of
    capture = Capture(Parts(parts_of({{"model": model, "zero": zero}})), None)
    assert capture.take(0, 0, lambda size, _: bytearray(size)).footprint.fixed
    dist.destroy_process_group()
    """
    script = jobs.script(MODEL, script)
    assert sums(run(jobs, script, "fault")) == sums(run(jobs, script, KEPT="kept"))
    refused = run(jobs, script, ranks=1, KEPT="kept").ends(1)
    assert "StateError: cannot resume" in refused.incident["summary"]


def test_a_value_that_cannot_be_kept_costs_snapshots_only_while_it_is_there(jobs):
    script = """
    import regroup
    kept = {"steps": []}
    for step in regroup.State(kept=kept).steps(9, every=1):
        mark(f"did{ATTEMPT}-{step}")
        kept["steps"].append(step)
        kept["hook"] = print if RANK and step in (2, 3) else None
        assert ATTEMPT or step < 8
    assert kept["steps"] == list(range(9))
    """
    job = jobs.run(script, restarts=1).ends(0)
    assert job.err.count("kept.hook cannot be kept") == 1 and "go back to step 2" in job.err
    assert "step 5 is kept again" in job.err and not job.has("did1-5")


def test_an_error_of_state_that_must_repeat_spends_no_restart(jobs):
    job = jobs.run("import regroup\nregroup.State(kept={'a': print})", restarts=5).ends(1)
    assert job.report["attempts"] == 1 and "would meet the same error" in job.err


EPOCHS = """
from torch.utils.data import DataLoader, DistributedSampler
sampler, kept = DistributedSampler(range(48)), {"rate": 1}
loader, state = DataLoader(range(48), 2, sampler=sampler), regroup.State(kept=kept)
def log(*event):
    with open(f"log{RANK}", "a") as file:
        print(json.dumps(event), file=file)
for epoch in state.epochs(3, every=1, directory="kept", save_every=1):
    sampler.set_epoch(epoch)
    for batch in state.batches(loader):
        dist.barrier()
        if (epoch, state.batch, dist.get_world_size()) == (1, 3, 3):
            mark(f"paused{RANK}"), forever()
        log(epoch, batch.tolist())
    dist.barrier()
    assert not (FAULT and epoch == 1), batch
    kept["rate"] /= 2
    log(epoch, "validated")
assert kept["rate"] == 1 / 8
dist.destroy_process_group()
"""


def logged(jobs, rank="*"):
    lines = (
        line for path in jobs.folder.glob(f"log{rank}") for line in path.read_text().split("\n")
    )
    return [json.loads(line) for line in lines if line]


def test_a_fault_in_validation_costs_the_epochs_last_batch(jobs):
    run(jobs, jobs.script(MODEL, EPOCHS), "fault").ends(0)
    events = logged(jobs, 0)
    assert [epoch for epoch, what in events if what == "validated"] == [0, 1, 2]
    assert len(events) == 3 * 13 + 1


def test_each_sample_is_seen_once_across_a_change_of_size(jobs):
    first = run(jobs, script := jobs.script(MODEL, EPOCHS), ranks=3)
    [first.fact(f"paused{rank}") for rank in range(3)]
    first.signal(15), first.ends(143)
    assert "an epoch now has 12 batches, not 8" in run(jobs, script).ends(0).err
    for epoch in range(3):
        batches = (what for at, what in logged(jobs) if at == epoch and what != "validated")
        assert sorted(index for batch in batches for index in batch) == list(range(48))
    assert not list(jobs.folder.glob("kept/*replaced*"))


@pytest.mark.slow
def test_the_example_has_the_weights_of_its_plain_loop(jobs):
    example = ROOT / "examples/train_epochs.py"
    plain, count = re.subn(r"state = .*# 1\n", "", example.read_text())
    plain = re.sub(r"state\.epochs\(.*# 2", "range(args.epochs):", plain)
    (jobs.folder / "plain.py").write_text(plain.replace("state.batches(loader)", "loader"))
    sizes, path = ("--epochs=3", "--samples=160"), str(example.parent)
    unbroken = run(jobs, "plain.py", *sizes, PYTHONPATH=path).ends(0)
    broken = run(jobs, example, *sizes, PET_INJECT="kill:step=8").ends(0)
    assert count == 1 and broken.incident["injected"]
    assert broken.out.splitlines()[-1] == unbroken.out.splitlines()[-1]


ACCUMULATING = """
import contextlib
from torch.distributed.fsdp import fully_shard
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
model = fully_shard(net) if "fsdp" in sys.argv else nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(RANK)
state = regroup.State(model=model, optimizer=optimizer)
for epoch in state.epochs(2, every=1):
    for batch in state.batches(torch.randn(6, 5, 4)):
        syncs = state.batch % 3 == 2
        if "fsdp" in sys.argv:
            model.set_requires_gradient_sync(syncs)
        with contextlib.nullcontext() if syncs or "fsdp" in sys.argv else model.no_sync():
            model(batch).square().mean().backward()
        dist.barrier()
        assert not (FAULT and state.step == 11)
        if syncs:
            optimizer.step(), optimizer.zero_grad()
local = (getattr(t, "to_local", t.detach)() for t in net.state_dict().values())
mark(f"sum{RANK}", [tensor.double().sum().item() for tensor in local])
dist.destroy_process_group()
"""


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_resume_among_steps_that_do_not_synchronize(jobs, kind):
    script = jobs.script(MODEL, ACCUMULATING)
    assert sums(run(jobs, script, kind, "fault", ranks=3)) == sums(run(jobs, script, kind, ranks=3))


def test_epochs_of_different_lengths_end_the_snapshots_and_not_the_job(jobs):
    script = """
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    state = regroup.State(model=model)
    for epoch in state.epochs(2, every=2):
        with model.join():
            for batch in state.batches(torch.ones(2 + 4 * RANK, 1)):
                model(batch).backward()
    dist.destroy_process_group()
    """
    assert "differ in their number of batches" in run(jobs, jobs.script(MODEL, script)).ends(0).err


def test_a_restore_in_place_reuses_only_memory_that_the_script_has_let_go(jobs):
    script = """
    import torch, regroup
    held = []
    @regroup.restartable
    def main():
        model = torch.nn.Linear(9, 9)
        optimizer = torch.optim.Adam(model.parameters())
        for step in regroup.State(model=model, optimizer=optimizer).steps(4, every=1):
            model(torch.ones(9)).sum().backward(), optimizer.step()
            if (regroup.attempt(), step) == (0, 2):
                moments = optimizer.state[model.weight]
                held.extend([moments["exp_avg"].fill_(7), moments["exp_avg_sq"].fill_(7)[0]])
                raise KeyError
    main()
    assert all((tensor == 7).all() for tensor in held)
    """
    assert jobs.run(script, ranks=1, restarts=1).ends(0).incident["recovery"] == "in-process"
