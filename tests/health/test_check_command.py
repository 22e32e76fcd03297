"""`regroup check`, and the process that a launcher runs to ask NVML."""

import json
import os
import shlex
import signal
import sys
import textwrap

import pytest
from harness import REGROUP, wait_until
from machines import CRASH, GPU_IS_LOST, HANG

from regroup import cli
from regroup.core.health.results import NAMES
from regroup.health import checks

CHECK = (sys.executable, "-m", "regroup", "check")
# Three more devices, which are the CPU: one is wrong in one element, one crashes, one is full.
FAULTY_DEVICES = """
import os, sys, types
if "regroup.health.compute" in sys.orig_argv:
    import torch
    torch.accelerator.current_accelerator = lambda: types.SimpleNamespace(type="cuda")
    torch.cuda.device_count = lambda: 4
    def to(tensor, device):
        if device == "cuda:2":
            os.kill(os.getpid(), 9)
        if device == "cuda:3":
            raise torch.OutOfMemoryError("CUDA out of memory")
        to.device = device
        return tensor
    def matmul(a, b):
        product = (a.float() @ b.float()).to_type(a.dtype)
        product[500, 7] += (to.device, a.dtype) == ("cuda:1", torch.float16)
        return product
    torch.Tensor.to_type, torch.Tensor.to, torch.matmul = torch.Tensor.to, to, matmul
"""


def results(job):
    return {each.pop("name"): each for each in json.loads(job.out)["checks"]}


def with_module(jobs, name, text):
    (jobs.folder / "path").mkdir()
    (jobs.folder / "path" / name).write_text(textwrap.dedent(text))
    return {"PYTHONPATH": str(jobs.folder / "path")}


def test_a_fit_machine(jobs, machine):
    machine.port("mlx5_0", "ACTIVE", "LinkUp")
    flags = ("--json", "--gpus=4", "--directory=ckpt")
    job = jobs.start(*CHECK, *flags, env=machine.env()).ends(0)
    found = results(job)
    assert tuple(found) == NAMES and json.loads(job.out)["fit"] is True and job.err == ""
    assert {found[name]["status"] for name in set(NAMES) - {"shm", "directory"}} == {"ok"}
    assert "the right answer" in found["compute"]["detail"]
    assert " free in ckpt" in found["directory"]["detail"]


def test_each_device_that_computes_wrongly_is_named(jobs, machine):
    env = machine.env() | with_module(jobs, "sitecustomize.py", FAULTY_DEVICES)
    compute = results(jobs.start(*CHECK, "--json", env=env).ends(1))["compute"]
    assert compute["detail"].split("; ") == [
        "cuda:1: 1 of 262,144 elements are wrong in torch.float16",
        "cuda:2: its process was killed by SIGKILL",
        "cuda:3: OutOfMemoryError: CUDA out of memory (warning)",
    ]


def test_a_check_that_dies_before_it_has_named_the_gpus_has_failed(jobs, machine):
    dying = """
    import os, sys
    if "regroup.health.compute" in sys.orig_argv:
        import torch
        torch.accelerator.current_accelerator = lambda: (os.wait(), os.kill(os.getpid(), 9))
    """
    env = machine.env() | with_module(jobs, "sitecustomize.py", dying)
    compute = results(jobs.start(*CHECK, "--json", env=env).ends(1))["compute"]
    assert compute["detail"] == "other devices: the check was killed by SIGKILL"


def test_an_unfit_machine_gives_the_reason_as_text(jobs, machine):
    (jobs.folder / "a\x1b[2J").touch()
    flags = ("--skip-check=compute,xid", "--skip-check=shm", "--directory=a\x1b[2J")
    job = jobs.start(*CHECK, *flags, env=machine.env(gpu1={"every": GPU_IS_LOST})).ends(1)
    assert [line.split()[0] for line in job.out.splitlines()] == list(NAMES)
    assert "xid         skipped  by --skip-check" in job.out and "\x1b" not in job.out + job.err
    assert "is not fit to train: gpu: GPU 1: does not answer (GPU is lost)" in job.err
    assert "directory: a\\x1b[2J: Not a directory" in job.err


def test_what_hangs_fails_at_the_deadline_and_nothing_is_left(jobs, machine):
    env = machine.env({"Init": HANG}) | with_module(
        jobs, "torch.py", "import os, signal; os.fork(); signal.pause()"
    )
    # The shell's child becomes a child of the command, and has to be spared.
    line = 'exec "$@" > >(cat; echo spared >&2)'
    job = jobs.start("bash", "-c", line, "bash", *CHECK, "--json", "--timeout=0.5", env=env)
    assert job.process.wait() == 1
    wait_until(lambda: not job.processes(), "the end of the shell's child")
    found = results(job)
    assert found["gpu"]["detail"] == "asking NVML did not end in 0.5 s (--timeout)"
    assert found["compute"]["detail"].startswith("importing torch did not end")
    assert job.err.endswith("spared\n")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_check_that_is_ended(jobs, machine, signum):
    hanging = jobs.folder / "hanging"
    job = jobs.start(*CHECK, env=machine.env({"Init": HANG, "hanging": hanging}))
    job.wait_for(hanging.exists, "NVML to hang")
    job.signal(signum)
    assert job.process.wait() == (130 if signum == signal.SIGINT else -signum)
    wait_until(lambda: not job.processes(), "the end of the process that asks NVML")


def test_a_crash_in_nvml_is_a_failure_whichever_checks_are_left(jobs, machine):
    env = machine.env({"TotalEccErrors": CRASH})
    found = results(jobs.start(*CHECK, "--json", "--skip-check=compute,gpu", env=env).ends(1))
    assert found["ecc"] == {"status": "failed", "detail": "asking NVML was killed by SIGKILL"}


def test_the_launchers_command_prints_only_its_results(jobs, machine, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", f":/nowhere:{machine.library.parent}")
    skip = frozenset({"nvlink", "xid", "shm"})
    command = checks.gpu_command(skip=skip, gpus=2, since=0.0, launcher_pid=os.getpid())
    faulty = jobs.start(*command, env=machine.env(gpu0={"ecc": 1}, gpu3={"recovery": 1}))
    stub = jobs.start(*command, env=machine.env({"stub": 1}))
    found = {each["name"]: each["status"] for each in json.loads(faulty.ends(0).out)}
    assert found == {"gpu": "ok", "recovery": "warning", "ecc": "failed", "gpu-memory": "ok"}
    assert [each["status"] for each in json.loads(stub.ends(0).out)] == ["skipped"] * 4


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--skip-check=ecc,eec", "there is no check 'eec'; they are gpu, recovery"),
        ("--skip-check=", "there is no check ''"),
        ("--directory=", "--directory is empty"),
        ("--timeout=0", "not a number of seconds above 0"),
        ("--timeout=1e300", "at most 86,400"),
        ("--gpus=-1", "not a whole number"),
    ],
)
def test_bad_flags(capsys, flag, words):
    assert cli.main(["check", flag]) == 2
    assert words in capsys.readouterr().err


def test_as_a_jobs_health_check_it_takes_the_job_for_no_stranger(jobs, machine):
    words = ("sh", "-c", '"$@" > checked', "sh", *CHECK, "--skip-check=compute,shm")
    check = f"--health-check={shlex.join(words)}"
    holding = ("sh", "-c", 'NVML_pid=$$ exec "$@"', "sh")  # The launcher itself holds the memory.
    env = machine.env({"held": 60 * 10**9})
    job = jobs.start(*holding, *REGROUP, check, "--no-python", "echo", "trained", env=env).ends(0)
    assert "trained" in job.out and "held by" not in job.err
    assert "no stranger holds memory" in (jobs.folder / "checked").read_text()
