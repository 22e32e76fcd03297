"""The frozen description of a job, and the environment that it gives each rank."""

from collections.abc import Mapping
from typing import Literal

from regroup.core.faults import Fault
from regroup.core.record import Record

Mode = Literal["script", "module", "run-path", "program"]


class Refusal(Exception):
    """The job cannot start. The text is one line that names the cause and the mend."""

    def __init__(self, reason: str, status: int = 2) -> None:
        super().__init__(reason)
        self.status = status


class LogSpec(Record, frozen=True):
    """`redirects` and `tee` hold a mask for each local rank: 1 is stdout, 2 is stderr."""

    directory: str | None = None
    redirects: tuple[int, ...] = ()
    tee: tuple[int, ...] = ()
    console_ranks: frozenset[int] | None = None
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()
    prefix: str = "[${role_name}${local_rank}]:"


class JobSpec(Record, frozen=True):
    run_id: str
    command: tuple[str, ...]
    nproc: int = 1
    mode: Mode = "script"
    python: str = ""
    role: str = "default"
    master_addr: str = "127.0.0.1"
    master_port: int = 0
    max_restarts: int = 0
    no_restart_on: frozenset[int] = frozenset()
    hang_timeout_s: float | None = None
    grace_s: float = 30.0
    unkillable_s: float = 10.0
    stop_signals: tuple[int, ...] = ()
    cold: bool = False
    preload: tuple[str, ...] = ()
    environment: Mapping[str, str] = {}  # What every rank gets on top of the launcher's own.
    visible_devices: tuple[str, ...] | None = None  # One for each rank: --virtual-local-rank.
    cpus: tuple[tuple[int, ...], ...] | None = None  # One set for each rank: --numa-binding.
    logs: LogSpec = LogSpec()
    report: str | None = None
    faults: tuple[Fault, ...] = ()


def rank_environment(spec: JobSpec, rank: int, attempt: int, port: int) -> dict[str, str]:
    """The variables that torchrun sets for one worker of a job on one node."""
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": 0,
        "WORLD_SIZE": spec.nproc,
        "LOCAL_WORLD_SIZE": spec.nproc,
        "ROLE_WORLD_SIZE": spec.nproc,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": spec.role,
        "MASTER_ADDR": spec.master_addr,
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCHELASTIC_RUN_ID": spec.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    if spec.visible_devices is not None:
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": spec.visible_devices[rank]}
    return {name: str(value) for name, value in variables.items()}
