"""Every check of this node, for `regroup check`. What may hang is a process with a deadline."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import msgspec
import psutil

from regroup.core import config
from regroup.core.health import gpus
from regroup.core.health.results import GPU_NAMES, NAMES, Finding, Result, Status, combined
from regroup.core.text import one_line, signal_name
from regroup.health import checks
from regroup.process import channel, linux

_MAX_OUTPUT = 1 << 20


def check(
    skip: frozenset[str], directories: Sequence[str], expected_gpus: int, timeout_s: float
) -> list[Result]:
    linux.become_subreaper()
    results = []
    if not skip.issuperset(GPU_NAMES):
        results += _ask_nvml(skip, expected_gpus, timeout_s)
    if "compute" not in skip:
        # Work on a GPU that does not answer would only wait out the deadline.
        cpu_only = any(each.name == "gpu" and each.status == "failed" for each in results)
        results.append(combined("compute", _compute(cpu_only, timeout_s)))
    results += checks.of_files(skip, directories, expected_gpus, "failed", timeout_s)
    found = {each.name: each for each in results if each.name not in skip}
    return [found.get(name) or Result(name, "skipped", "by --skip-check") for name in NAMES]


def _ask_nvml(skip: frozenset[str], expected_gpus: int, timeout_s: float) -> list[Result]:
    since = time.time() - config.RECENT_XID_S
    command = checks.nvml_command(skip, expected_gpus, since, _launcher(), "failed")
    out, trouble = _run(command, timeout_s)
    if not trouble:
        return msgspec.json.decode(out, type=list[Result])
    if "gpu" in skip:  # The failure must not go with it.
        return [Result(name, "failed", f"asking NVML {trouble}") for name in GPU_NAMES]
    return gpus.without_nvml("failed", f"asking NVML {trouble}")


def _launcher() -> int:
    """As a job's --health-check we run beside its ranks, which are no strangers."""
    jobs = channel.jobs_of_this_user()
    return next((each.pid for each in psutil.Process().parents() if each.pid in jobs), os.getpid())


def _compute(cpu_only: bool, timeout_s: float) -> list[Finding]:
    if importlib.util.find_spec("torch") is None:
        return [("skipped", f"torch is not installed for {sys.executable}")]
    command = [sys.executable, "-m", "regroup.health.compute", *["cpu"] * cpu_only]
    out, trouble = _run(command, timeout_s)
    devices: dict[str, Finding] = {}
    for line in out.splitlines():
        device, status, words = msgspec.json.decode(line, type=tuple[str, Status | None, str])
        devices[device] = (status, words) if status else ("failed", trouble or "gave no answer")
    if not devices:
        return [("failed", f"importing torch {trouble}")]
    if trouble and all(status != "failed" for status, _ in devices.values()):
        devices["other devices"] = "failed", f"the check {trouble}"
    if cpu_only:
        devices["GPUs"] = "skipped", "they have failed already"
    alike: dict[Finding, list[str]] = {}
    for device, finding in devices.items():
        alike.setdefault(finding, []).append(device)
    return [(status, f"{', '.join(some)}: {words}") for (status, words), some in alike.items()]


def _run(command: list[str], timeout_s: float) -> tuple[bytes, str]:
    """Its output, and what went wrong. Not through pipes: a process may be beyond killing."""
    parent = os.getpid()
    with open(linux.memfd("check"), "a+b") as out, open(linux.memfd("check"), "a+b") as err:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=lambda: linux.die_with_parent(parent),
        )
        try:
            status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end_group(process)
        said = os.pread(out.fileno(), _MAX_OUTPUT, 0)
        tail = max(os.fstat(err.fileno()).st_size - _MAX_OUTPUT, 0)
        last = os.pread(err.fileno(), _MAX_OUTPUT, tail).strip().rpartition(b"\n")[2]
    if status is None:
        return said, f"did not end in {timeout_s:g} s (--timeout)"
    if status < 0:
        return said, f"was killed by {signal_name(-status)}"
    return said, f"failed: {one_line(last.decode(errors='replace'))}" if status else ""


def _end_group(leader: subprocess.Popen[bytes]) -> None:
    """Not every child of ours: a shell's `> >(tee log)` is one too."""
    deadline = time.monotonic() + config.EXIT_S
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.killpg(leader.pid, signal.SIGKILL)
        while time.monotonic() < deadline:
            if leader.poll() is None or not os.waitpid(-leader.pid, os.WNOHANG)[0]:
                time.sleep(config.POLL_S)
