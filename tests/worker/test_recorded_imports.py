"""Standbys import what the running ranks have, and see what they would have seen cold."""

import os

import pytest
from harness import GLOO

LIBRARY = """
import json, os, pathlib, sys
import sysconfig; sysconfig.get_config_vars(), dict(os.environ)
seen = {seen}
print("hello from", __name__, os.environ["RANK"])
pathlib.Path(os.environ["TEST_FACTS"], f"{{__name__}}-{{os.getpid()}}").touch()
"""


@pytest.fixture
def install(jobs):
    folder = jobs.folder / "site-packages"
    folder.mkdir()

    def install(**libraries):
        for name, seen in libraries.items():
            (folder / f"{name}.py").write_text(LIBRARY.format(seen=seen))
        paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(paths)}

    return install


def imports_of(job, name):
    return {int(path.name.rpartition("-")[2]) for path in job.facts.glob(f"{name}-*")}


def test_a_library_is_imported_ahead_with_its_rank_and_the_scripts_settings(jobs, install):
    env = install(heavy='[os.environ["RANK"], os.environ.get("MODE"), sys.argv, os.getcwd()]')
    job = jobs.run(
        """
        import torch
        os.environ["MODE"] = "fast" if (ATTEMPT, RANK) != (1, 2) else "changed"
        os.chdir(FACTS)
        early = "heavy" in sys.modules
        import heavy
        mark(f"seen{ATTEMPT}-{RANK}", [early, *heavy.seen])
        mark(f"pid{ATTEMPT}-{RANK}", os.getpid())
        if ATTEMPT == 0:
            until("fail")
            sys.exit(1)
        """,
        ranks=3,
        restarts=1,
        env=env,
    )
    job.wait_for(lambda: len(imports_of(job, "heavy")) == 6, "the standbys' imports")
    ahead = imports_of(job, "heavy")
    assert job.out.count("hello from") == 3
    job.tell("fail")
    job.ends(0)
    assert {job.fact(f"pid1-{rank}") for rank in range(3)} < ahead
    assert [job.fact(f"seen1-{rank}") for rank in range(3)] == [
        [False, str(rank), mode, ["train.py"], str(job.facts)]
        for rank, mode in enumerate(["fast", "fast", "changed"])
    ]
    assert job.out.count("hello from") == 6 and "its import reads MODE" in job.err


@pytest.mark.parametrize("seen", ["None", "os.getcwd()"])
def test_a_new_folder_at_each_start_is_warm_unless_the_import_uses_it(jobs, install, seen):
    job = jobs.run(
        """
        os.mkdir(folder := FACTS / f"outputs{time.time_ns()}")
        os.chdir(folder)
        sys.path += ["."]
        (folder / "own.py").write_text(f"attempt = {ATTEMPT}")
        import heavy, own
        mark(f"seen{ATTEMPT}", [os.getpid(), os.getcwd(), heavy.seen, own.attempt])
        if ATTEMPT == 0:
            until("fail")
            sys.exit(1)
        """,
        ranks=1,
        restarts=1,
        env=install(heavy=seen),
    )
    job.wait_for(lambda: len(imports_of(job, "heavy")) == 2, "the standby's import")
    ahead = imports_of(job, "heavy")
    job.tell("fail")
    pid, folder, found, own = job.ends(0).fact("seen1")
    assert pid in ahead and own == 1 and job.report["attempts"] == 2
    if seen == "None":
        assert job.incident["recovery"] == "warm" and "restarts will" not in job.err
    else:
        assert found == folder and "its import depends on the working folder" in job.err


def test_what_would_go_otherwise_ahead_of_time_is_left_to_the_restart(jobs, install):
    cases = {
        "counts": 'os.environ["TORCHELASTIC_RESTART_COUNT"]',
        "groups": '__import__("torch").distributed.is_initialized()',
        "plugs": '__import__("mine").value',
        "logs": '__import__("logging").root.hasHandlers()',
    }
    (jobs.folder / "mine.py").write_text("value = 'old'")
    job = jobs.run(
        f"""
        import importlib, logging, torch.distributed as dist
        dist.init_process_group("gloo")
        logging.basicConfig()
        mark(f"seen{{ATTEMPT}}-{{RANK}}", importlib.import_module({list(cases)}[RANK]).seen)
        if ATTEMPT == 0:
            until("fail")
            sys.exit(1)
        dist.barrier()
        """,
        ranks=4,
        restarts=1,
        env=install(**cases),
    )
    for name in cases:
        job.said(f"restarts will import {name}")
    (jobs.folder / "mine.py").write_text("value = 'edited'")
    job.tell("fail")
    assert job.ends(0).report["attempts"] == 2 and job.incident["recovery"] == "warm"
    assert [job.fact(f"seen1-{rank}") for rank in range(4)] == ["1", True, "edited", True]


def test_a_mode_that_an_import_sets_is_not_there_before_it(jobs, install):
    job = jobs.run(
        """
        import torch
        before = torch.is_grad_enabled()
        import infers
        mark(f"gradients{ATTEMPT}", [before, torch.is_grad_enabled()])
        if ATTEMPT == 0:
            until("fail")
            sys.exit(1)
        """,
        ranks=1,
        restarts=1,
        env=install(infers='__import__("torch").set_grad_enabled(False)'),
    )
    job.wait_for(lambda: len(imports_of(job, "infers")) == 2, "the standby's import")
    job.tell("fail")
    assert job.ends(0).fact("gradients1") == [True, False]
    assert "its import sets one of torch's modes" in job.err


def test_deepspeeds_default_argument_is_no_look_at_the_group(jobs, install):
    env, package = install(follows="None"), jobs.folder / "site-packages/deepspeed/comm"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").write_text("import deepspeed.comm.torch")
    (package / "torch.py").write_text(
        "import torch\nclass TorchBackend:\n"
        "    def barrier(self, group=torch.distributed.GroupMember.WORLD): pass"
    )
    job = jobs.run(GLOO, "import deepspeed, follows\nuntil('end')", ranks=1, restarts=1, env=env)
    job.wait_for(lambda: len(imports_of(job, "follows")) == 2 or "restarts will" in job.err, "it")
    job.tell("end")
    assert "restarts will" not in job.ends(0).err


@pytest.mark.parametrize(("flags", "hooks"), [([], 1), (["--no-learn-imports"], 0)])
def test_it_can_be_turned_off(jobs, flags, hooks):
    script = "mark('hooks', [type(hook).__name__ for hook in sys.meta_path])"
    job = jobs.run(script, ranks=1, restarts=1, flags=flags).ends(0)
    assert job.fact("hooks").count("ImportRecorder") == hooks
