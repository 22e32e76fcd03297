"""The checks that the launcher makes. They touch no device context."""

import os
import sys
import threading
import time
from collections.abc import Sequence

from regroup.core import config
from regroup.core.health import ports, room, visible
from regroup.core.health.results import GPU_NAMES, Finding, Result, Status, combined
from regroup.core.text import clip
from regroup.health import system
from regroup.process import allocation

_MAX_PATH = 200
_were_active: set[str] = set()  # InfiniBand ports, in this launcher's earlier checks.


def beside_job(*, skip: frozenset[str], directories: Sequence[str], gpus: int) -> list[Result]:
    """Those that only read files. It starts no process."""
    return of_files(skip, directories, gpus, "warning", config.STORAGE_ANSWER_S)


def gpu_command(
    *, skip: frozenset[str], gpus: int, since: float, launcher_pid: int
) -> list[str] | None:
    """A process that asks NVML and prints a JSON list of results; None if there is nothing to ask.

    The kernel log's clock drifts from the wall's, so `since` should lie well before the incident.
    """
    hidden = not visible.entries(os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if hidden or skip.issuperset(GPU_NAMES) or not system.has_nvidia_driver():
        return None
    return nvml_command(skip, gpus, since, launcher_pid, "warning")


def nvml_command(
    skip: frozenset[str], gpus: int, since: float, launcher_pid: int, doubt: Status
) -> list[str]:
    words = (",".join(sorted(skip)), gpus, since, launcher_pid, doubt)
    return [sys.executable, "-m", "regroup.health.nvml", *map(str, words)]


def of_files(
    skip: frozenset[str], directories: Sequence[str], ranks: int, doubt: Status, timeout_s: float
) -> list[Result]:
    results = []
    if "infiniband" not in skip:
        found = list(system.ports())
        results.append(ports.judge(found, _were_active, os.environ, doubt))
        _were_active.update(port.name for port in found if port.active)
    if "memory" not in skip:
        results.append(combined("memory", [room.memory(allocation.available(), ranks, doubt)]))
    if "shm" not in skip:
        results.append(combined("shm", [_shm(doubt)]))
    if "directory" not in skip:
        none: list[Finding] = [("skipped", "no checkpoint directory is given")]
        results.append(combined("directory", _directories(directories, doubt, timeout_s) or none))
    return results


def _shm(doubt: Status) -> Finding:
    try:
        return room.shm(*_free_and_total("/dev/shm"), doubt)
    except OSError as error:
        return "skipped", f"/dev/shm: {error.strerror}"


def _directories(paths: Sequence[str], doubt: Status, timeout_s: float) -> list[Finding]:
    """On threads, since a call to storage that has died may never return."""
    found = {
        path: (doubt, f"{clip(path, _MAX_PATH)} gave no answer in {timeout_s:g} s")
        for path in paths
    }

    def look(path: str) -> None:
        found[path] = _directory(path, doubt)

    threads = [threading.Thread(target=look, args=(path,), daemon=True) for path in found]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return list(found.values())


def _directory(path: str, doubt: Status) -> Finding:
    """One that is not there yet will be made, so the nearest folder above it counts."""
    shown = clip(path, _MAX_PATH)
    try:
        folder = os.path.realpath(path)
        while True:
            try:
                free, total = _free_and_total(folder + "/")
                break
            except FileNotFoundError:
                folder = os.path.dirname(folder)
    except OSError as error:
        return doubt, f"{shown}: {error.strerror}"
    if not os.access(folder, os.W_OK | os.X_OK):
        return doubt, f"{shown} cannot be written; check its permissions and its mount"
    return room.directory(shown, free, total, doubt)


def _free_and_total(path: str) -> tuple[int, int]:
    stat = os.statvfs(path)
    no_inodes = stat.f_files > 0 and stat.f_favail == 0
    return 0 if no_inodes else stat.f_bavail * stat.f_frsize, stat.f_blocks * stat.f_frsize
