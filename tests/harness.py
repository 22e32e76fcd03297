"""Real jobs for tests: start one, wait for facts about it, and prove that it left nothing."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.version import Version

ROOT = Path(__file__).parent.parent
OUR_SOURCE = f"{ROOT}/src/regroup/"
REGROUP = (sys.executable, "-m", "regroup", "run")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
TORCH = Version(Version(metadata.version("torch")).base_version)
DEVELOPED_ON = Version("2.13")
PATIENCE_S = 120  # Only bounds a test that is failing.
# For `env`. What the template imports once, no rank and no standby has to import.
WITH_DYNAMO = {"PET_PRELOAD": None}  # Optimizers and DDP import it.
WITH_TRAINER = {"PET_PRELOAD": "transformers.trainer"}

# Scripts begin with this. `mark` states a fact for the test or a peer, `until` waits for one.
PRELUDE = """\
import atexit, json, os, pathlib, signal, subprocess, sys, threading, time
__import__("gc").set_threshold(700, 10, 1000)  # Full collections take a tenth of an import's time.
RANK = int(os.environ.get("RANK", 0))
ATTEMPT = sum(int(os.environ.get(x, 0)) for x in ("TORCHELASTIC_RESTART_COUNT", "REGROUP_REPEATS"))
FACTS = pathlib.Path(os.environ["TEST_FACTS"])
if sys.version_info >= (3, 14):  # These scripts have no guard, which its forkserver needs.
    __import__("multiprocessing").set_start_method("fork", force=True)
def mark(name, value=None):
    draft = FACTS / f".{name}.{os.getpid()}"
    draft.write_text(json.dumps(value))
    draft.rename(FACTS / name)
def until(*names):
    while not all((FACTS / name).exists() for name in names):
        time.sleep(0.005)
def forever():
    while True:
        time.sleep(3600)
"""
GLOO = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
"""
LOADER = """\
from torch.utils.data import DataLoader
batches = iter(DataLoader(range(10**9), num_workers=1))
next(batches)
"""


def needs_torch(version, why):
    return pytest.mark.skipif(Version(version) > TORCH, reason=f"before torch {version}, {why}")


needs_recorder = needs_torch("2.8", "Gloo's collectives are not recorded")
needs_queues = needs_torch("2.8", "a TCPStore has no queues")
needs_trainer = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="transformers 5.27 needs 3.11"
)


def wait_until(condition, what, timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.005)
    return result


_ports_given = set()


def free_port():
    """Never the same twice, since the first may not be bound yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            if (port := server.getsockname()[1]) not in _ports_given:
                _ports_given.add(port)
                return port


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _read(path):
    """Without the lines that are right on an older torch."""
    text, older = path.read_text(errors="replace"), r".*(this torch has no _C|\[Gloo\] Rank).*\n"
    return text if TORCH >= DEVELOPED_ON else re.sub(older, "", text)


class Job:
    """A command in a session of its own. All that it starts inherits TEST_MARK."""

    def __init__(self, folder, command, env=None, facts=None, **popen):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        self.facts = facts or folder / f"facts-{self.mark}"
        self.facts.mkdir(exist_ok=True)
        self.report_path = folder / f"{self.mark}.json"
        self.temp = Path(tempfile.mkdtemp())  # Short, because loaders bind sockets in it.
        self._out, self._err = folder / f"{self.mark}.out", folder / f"{self.mark}.err"
        dropped = ("PET_", "OMP_", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "PYTEST_")
        variables = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
        variables |= {
            "TEST_MARK": self.mark,
            "TEST_FACTS": str(self.facts),
            "TMPDIR": str(self.temp),
            "GLOO_SOCKET_IFNAME": "lo",
            "PET_REPORT": str(self.report_path),
            "PET_PRELOAD": "-torch._dynamo",  # Halves the launch; most scripts here have no model.
            **(env or {}),
        }
        self.env = {key: value for key, value in variables.items() if value is not None}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": folder}
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=self.env,
                **{"start_new_session": True, **defaults, **popen},
            )
        self.pid = self.process.pid

    @property
    def out(self):
        return _read(self._out)

    @property
    def err(self):
        return _read(self._err)

    @property
    def report(self):
        return json.loads(self.report_path.read_text())

    @property
    def incidents(self):
        return self.report["incidents"]

    @property
    def incident(self):
        [only] = self.incidents
        return only

    def wait_for(self, condition, what):
        def holds():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"ended before {what}:\n{self.out}\n{self.err}"
            return result

        return wait_until(holds, what)

    def fact(self, name):
        """Wait for a `mark` of the script's, and return its value."""
        self.wait_for((self.facts / name).exists, name)
        return json.loads((self.facts / name).read_text())

    def has(self, name):
        return (self.facts / name).exists()

    def tell(self, name):
        (self.facts / name).write_text("null")

    def said(self, text):
        self.wait_for(lambda: text in self.err, repr(text))

    def signal(self, signum):
        os.kill(self.pid, signum)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark and not is_gone(process.pid):
                    found.append(process)
        return found

    def named(self, name):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] if process.name() == name else []
        return found

    def ends(self, status):
        """Wait for the end. Nothing of the job may be there once the launcher has gone."""
        assert self.process.wait(PATIENCE_S) == status, f"{self.out}\n{self.err}"
        assert self.processes() == []
        return self

    def clean_up(self):
        left = self.processes()
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        shutil.rmtree(self.temp, ignore_errors=True)
        return left


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def script(self, *parts, name="train.py"):
        text = "".join(textwrap.dedent(part) for part in parts)
        (self.folder / name).write_text(PRELUDE + text)
        return name

    def start(self, *command, **options):
        self.started.append(Job(self.folder, command, **options))
        return self.started[-1]

    def run(self, *parts, ranks=2, restarts=0, flags=(), **options):
        """`regroup run` on a script made of these parts."""
        sizes = (f"--nproc-per-node={ranks}", f"--max-restarts={restarts}")
        return self.start(*REGROUP, *sizes, *flags, self.script(*parts), **options)
