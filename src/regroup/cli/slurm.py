"""What `srun` tells its tasks, as the rendezvous flags that it stands for."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from regroup.core.spec import Refusal

_LAST_STEP = 0xFFFFFFF0  # Higher numbers mark the batch script and an interactive shell.
_PORTS = range(20000, 30000)  # Below those that the kernel hands out.


class Step(NamedTuple):
    nodes: int
    node_rank: int
    host: str
    port: int
    job_id: str


def step(variables: Mapping[str, str]) -> Step | None:
    """None unless this process is one of several tasks of a job step."""
    names = ("JOB_ID", "STEP_ID", "STEP_NUM_NODES", "STEP_NUM_TASKS", "NODEID")
    words = [variables.get(f"SLURM_{name}", "") for name in names]
    first = _first_host(variables.get("SLURM_STEP_NODELIST", ""))
    if not first or not all(re.fullmatch("[0-9]{1,10}", word) for word in words):
        return None
    job, number, nodes, tasks, node_rank = map(int, words)
    if number >= _LAST_STEP or tasks < 2:
        return None
    if tasks != nodes:
        raise Refusal(
            f"srun started {tasks} launchers on {nodes} nodes; give it --ntasks-per-node=1, and"
            " regroup --nproc-per-node (or --standalone, for a job in each task)"
        )
    port = _PORTS[(job * 101 + number) % len(_PORTS)]
    return Step(nodes, node_rank, first, port, f"{job}.{number}" if number else str(job))


def _first_host(hosts: str) -> str:
    """Of a list such as `rack[1-2]-gpu[01-04,07],login`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", hosts).partition(",")[0]
