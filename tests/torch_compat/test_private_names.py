"""Where torch moves a private name, a test here says which, and a job only loses a feature."""

import ast
import functools
import importlib
import sys

import pytest
import torch
import torch.distributed as dist
from harness import ROOT, needs_torch
from torch.distributed.tensor import DeviceMesh, Replicate, distribute_tensor

from regroup.torch_compat import private, torch_reset, world

newest = needs_torch("2.13", "some of them are lacking")
OF_CUDA = {"contexts", "nccl"}  # tests/nccl asks for these.
SOURCE = ROOT / "src/regroup"
# Python's own, and those of the optional libraries.
NOT_TORCHS = {
    "_exit",
    "_getframe",
    "_replace",
    "_asdict",
    "_get_values",
    "_fields",
    "_current_frames",
}
NOT_TORCHS |= {"_current_exceptions", "_register_atexit", "_run_module_as_main", "_children"}


@pytest.fixture(scope="module")
def things():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield {
        "ddp": torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)),
        "module-tree": torch.nn.Module(),
        "shards": distribute_tensor(torch.ones(1), DeviceMesh("cpu", [0]), [Replicate()]),
    }
    dist.destroy_process_group()


@newest
@pytest.mark.parametrize("feature", sorted(private.FEATURES.keys() - OF_CUDA))
def test_torch_has_each_name(feature, things):
    assert private.missing(feature, things.get(feature)) == [], private.FEATURES[feature][0]


@newest
@pytest.mark.parametrize(("module", "path"), torch_reset.CACHES)
def test_torch_has_each_cache_that_a_restart_in_place_clears(module, path):
    assert callable(functools.reduce(getattr, path.split("."), importlib.import_module(module)))


def test_the_default_store_is_found_where_torch_has_no_public_way_to_it(things, monkeypatch):
    world.default_store().set("key", "value")
    monkeypatch.delattr(dist.ProcessGroup, "get_group_store", raising=False)
    assert world.default_store().check(["key"])


def test_each_test_that_is_listed_for_other_torches_exists():
    """CI does not run `make test-torch`, so a rename would go unnoticed."""
    lines = (ROOT / "tests/each_torch.txt").read_text().splitlines()
    for line in (line for line in lines if not line.startswith("#")):
        path, _, name = line.partition("[")[0].partition("::")
        assert (f"def {name}(" if name else "def test_") in (ROOT / path).read_text(), line


def test_only_torch_compat_reaches_for_private_attributes():
    found = {
        f"{path.relative_to(SOURCE)}: {ast.unparse(node)}"
        for path in SOURCE.rglob("*.py")
        if path.relative_to(SOURCE).parts[0] not in ("torch_compat", "integrations")
        and path.name != "singletons.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr[:1] == "_" != node.attr[1:2]
        and node.attr not in NOT_TORCHS
        and ast.unparse(node.value) != "self"
    }
    assert found == set()


@pytest.mark.slow
def test_a_job_goes_on_without_any_of_them(jobs):
    job = jobs.run(
        """
        from regroup.torch_compat import private
        for _, names in private.FEATURES.values():
            names.insert(0, "torch:_moved")
        import regroup, torch, torch.distributed as dist
        @regroup.restartable
        def main():
            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            for step in regroup.State(model=model).steps(6, every=1, directory="kept"):
                model(torch.ones(1)).sum().backward()
                mark(f"step{regroup.attempt()}-{step}")
                assert (regroup.attempt(), RANK, step) != (0, 1, 4)
        main()
        """,
        restarts=1,
        flags=["--cold"],
    ).ends(0)
    assert (job.incident["rank"], job.incident["recovery"]) == (1, "cold")
    assert job.has("step1-5") and not job.has("step1-2") and "has no _moved; groups" in job.err
    assert (jobs.folder / "kept/step-00000006/regroup.json").exists()


def test_torch_wraps_the_excepthook_under_this_name(things):
    assert sys.excepthook.__name__ == private.EXCEPTHOOK
