"""What the command line has to ask of this machine before a job can start."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from typing import Any

from regroup.core.spec import JobSpec, Refusal


def check_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise Refusal(f"torch is not installed for {sys.executable}; run `pip install torch`", 1)


def check_command(spec: JobSpec) -> None:
    check_torch()
    target = spec.command[0]
    if spec.mode == "program":
        if shutil.which(target) is None:
            mend = f"write ./{target}, and make it executable" if os.path.isfile(target) else ""
            raise Refusal(
                f"cannot run {target}: {mend or 'there is no such program; check the path'}"
            )
        return
    if shutil.which(spec.python) is None:
        raise Refusal(f"PYTHON_EXEC={spec.python}: there is no such program; mend or unset it")
    if spec.mode != "module":
        if not os.path.exists(target):
            raise Refusal(f"there is no script {target}; check the path, or use -m for a module")
        if not os.access(target, os.R_OK):
            raise Refusal(f"cannot read the script {target}; check its permissions")
    elif spec.python == sys.executable and not _has_module(target):
        raise Refusal(f"there is no module {target} here or installed; check the name")


def _has_module(name: str) -> bool:
    """Without importing any of it. A package may extend its own path, so the first name decides."""
    root = name.partition(".")[0]
    if not root or name.endswith(".py") or os.sep in name:
        return False
    return bool(PathFinder.find_spec(root, [os.getcwd()]) or importlib.util.find_spec(root))


def ask_devices(flag: str, *question: str) -> Any:
    """In a process of its own, so that neither the agent nor the template touches a device."""
    check_torch()
    answer = subprocess.run(
        [sys.executable, "-m", "regroup.comm.devices", *question],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if answer.returncode:
        raise Refusal(f"{flag}: {(answer.stderr.splitlines() or ['torch failed'])[-1]}")
    return json.loads(answer.stdout.splitlines()[-1])
