"""From flags to a frozen job description, and a notice for each flag that has no effect."""

import argparse
import importlib.util
import json
import os
import re
import signal
import sys
from collections.abc import Mapping

from regroup.cli import addresses, check, machine, rendezvous, user_commands
from regroup.cli.parser import numbers, seconds
from regroup.core.drill.faults import Fault, parse_fault
from regroup.core.spec import AUTO_RESUME_VARIABLE, JobSpec, LogSpec, Mode, Refusal
from regroup.core.text import install_extra

MAX_RANKS = 4096
_DEFAULTS = JobSpec("", ())
_DEFAULT_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
_NEVER_STOPS = ("SIGKILL", "SIGSTOP", "SIGTSTP", "SIGCONT", "SIGCHLD", "SIGCLD", "SIGPIPE")
_DEFAULT_PRELOAD = ["torch._dynamo"]  # Optimizers and DDP import it, and it is as slow as torch.
_NO_MEANING = {
    "monitor_interval": "regroup is told of each exit, and does not poll",
    "start_method": "workers fork from a warm process, unless --cold",
    "event_log_handler": "events are in --report",
    "logs_specs": "logs have torchrun's default layout",
}
_IGNORED_VARIABLES = (
    "TORCHELASTIC_ENABLE_FILE_TIMER",
    "TORCHELASTIC_HEALTH_CHECK_PORT",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE",
)


def describe(
    flags: argparse.Namespace,
    command: list[str],
    variables: Mapping[str, str],
    needs_moment: bool = True,  # Of each fault. `drill --compare` finds one by itself.
) -> tuple[JobSpec, list[str]]:
    notices = [
        f"--{name.replace('_', '-')} has no effect: {why}"
        for name, why in _NO_MEANING.items()
        if getattr(flags, name) not in (None, "")
    ]
    notices += [f"{name} has no effect here" for name in _IGNORED_VARIABLES if name in variables]
    rdzv = rendezvous.describe(flags, variables, notices)
    nproc = _nproc(flags.nproc_per_node or "1")
    mode = _mode(flags)
    python = variables.get("PYTHON_EXEC", sys.executable) if mode != "run-path" else sys.executable
    if mode != "program" and python != sys.executable and not flags.cold:
        notices.append("starting workers cold: PYTHON_EXEC names another interpreter")
    cold = bool(flags.cold) or mode == "program" or python != sys.executable
    if cold and flags.preload:
        notices.append("--preload has no effect: workers start cold")
    if cold and flags.standby_context:
        notices.append("--standby-context has no effect: workers start cold")
    signals = _DEFAULT_SIGNALS if flags.signals_to_handle is None else flags.signals_to_handle
    environment = {
        "TORCHELASTIC_SIGNALS_TO_HANDLE": signals,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if nproc > 1 and "OMP_NUM_THREADS" not in variables:
        environment["OMP_NUM_THREADS"] = "1"
    interface = "" if rdzv.cluster.alone else addresses.interface(flags)
    # Without the =, NCCL takes a name for a prefix.
    for name, value in ("GLOO_SOCKET_IFNAME", interface), ("NCCL_SOCKET_IFNAME", f"={interface}"):
        if interface and not variables.get(name):
            environment[name] = value
    if (options := _auto_resume(flags)) is not None:
        environment[AUTO_RESUME_VARIABLE] = json.dumps(options)
    # The flight recorder is off by default before 2.13. From 2.8 its older variable gets a warning.
    older, newer = sizes = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    version = None if variables.keys() & sizes else machine.torch_version()
    if version and version < (2, 13):
        environment[older if version < (2, 8) else newer] = "2000"
    grace_s = flags.shutdown_timeout
    if grace_s is None:
        grace_s = _seconds(variables, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _DEFAULTS.grace_s)
    unkillable_s = _seconds(variables, "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT", 0)
    most_ranks = nproc + (rdzv.cluster.max_nodes - 1) * MAX_RANKS
    spec = JobSpec(
        run_id=rdzv.run_id,
        command=tuple(command),
        nproc=nproc,
        mode=mode,
        python=python,
        role=flags.role or "default",
        master_addr=rdzv.master_addr,
        master_port=rdzv.master_port,
        max_restarts=flags.max_restarts or 0,
        no_restart_on=frozenset(numbers("--no-restart-on", flags.no_restart_on or [], 1, 255)),
        earn_restart_s=flags.earn_restart_every,
        hang_timeout_s=flags.hang_timeout,
        progress_timeout_s=flags.progress_timeout,
        swap_stragglers=bool(flags.swap_stragglers),
        health_check=user_commands.split("--health-check", flags.health_check),
        health_timeout_s=flags.health_timeout or _DEFAULTS.health_timeout_s,
        skip_checks=check.skipped(flags.skip_check or []),
        on_incident=user_commands.split("--on-incident", flags.on_incident),
        grace_s=grace_s,
        unkillable_s=unkillable_s or _DEFAULTS.unkillable_s,
        stop_signals=_stop_signals(signals, notices),
        cold=cold,
        preload=_preload(flags.preload or []),
        learn=not flags.no_learn_imports,
        standby_context=bool(flags.standby_context),
        environment=environment,
        visible_devices=_visible_devices(nproc, variables) if flags.virtual_local_rank else None,
        cpus=_cpus(flags.numa_binding, nproc),
        logs=_logs(flags, nproc, variables, notices),
        report=os.path.abspath(flags.report) if flags.report else None,
        trace=os.path.abspath(flags.trace) if flags.trace else None,
        metrics=_metrics(flags.metrics_port) if flags.metrics_port is not None else None,
        faults=tuple(_fault(text, most_ranks, needs_moment) for text in flags.inject or []),
        cluster=rdzv.cluster,
        interface=interface,
        port_range=addresses.port_range(flags.port_range) if flags.port_range else None,
    )
    if spec.port_range and spec.port_range[1] - spec.port_range[0] < spec.ports_needed - 1:
        raise Refusal(
            f"--port-range {flags.port_range}: each launcher needs {spec.ports_needed} ports;"
            " give a wider range"
        )
    return spec, notices


def _mode(flags: argparse.Namespace) -> Mode:
    if flags.run_path:
        return "run-path"
    if flags.module and flags.no_python:
        raise Refusal("-m runs a Python module and --no-python a program; give one of them")
    return "module" if flags.module else "program" if flags.no_python else "script"


def _auto_resume(flags: argparse.Namespace) -> dict[str, object] | None:
    options: dict[str, object] = {}
    if (folder := flags.auto_resume_dir) is not None:
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise Refusal(f"--auto-resume-dir {folder!r} is no folder; name one, new or old")
        options["directory"] = os.path.abspath(folder)
    for name in ("keep", "keep_every"):
        if number := getattr(flags, f"auto_resume_{name}"):
            if folder is None:
                flag = f"--auto-resume-{name.replace('_', '-')}"
                raise Refusal(f"{flag} says which checkpoints stay; give --auto-resume-dir too")
            options[name] = number
    if flags.auto_resume_frozen == "omit":
        options["frozen"] = "omit"
    return options if options or flags.auto_resume or flags.auto_resume_frozen else None


def _nproc(text: str) -> int:
    if text == "cpu":
        return len(os.sched_getaffinity(0))
    if text.isidentifier():
        return int(machine.ask_devices(f"--nproc-per-node {text}", "count", text))
    if "," in text:
        raise Refusal(f"--nproc-per-node {text}: give one number")
    return numbers("--nproc-per-node", [text], 1, MAX_RANKS)[0]


def _seconds(variables: Mapping[str, str], name: str, default: float) -> float:
    try:
        return seconds(variables[name]) if variables.get(name) else default
    except argparse.ArgumentTypeError as error:
        raise Refusal(f"{name}: {error}") from None


def _stop_signals(names: str, notices: list[str]) -> tuple[int, ...]:
    found = []
    for name in filter(None, (name.strip() for name in names.split(","))):
        if name in ("SIGUSR1", "SIGUSR2"):
            notices.append(f"{name} is always passed on to the ranks, and does not stop the job")
        elif name in signal.Signals.__members__ and name not in _NEVER_STOPS:
            found.append(int(signal.Signals[name]))
        else:
            notices.append(f"--signals-to-handle: {name} cannot be handled, and is left out")
    return tuple(found)


def _preload(lists: list[str]) -> tuple[str, ...]:
    names = [name.strip() for text in lists for name in text.split(",") if name.strip()]
    for name in names:
        if not all(part.isidentifier() for part in name.removeprefix("-").split(".")):
            raise Refusal(f"--preload {name}: give the names of modules, like scipy,torch.onnx")
    wanted = (name for name in (*_DEFAULT_PRELOAD, *names) if f"-{name}" not in names)
    return tuple(dict.fromkeys(name for name in wanted if not name.startswith("-")))


def _visible_devices(nproc: int, variables: Mapping[str, str]) -> tuple[str, ...]:
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    devices = list(map(str, range(nproc))) if visible is None else visible.split(",")
    if len(devices) < nproc:
        raise Refusal(
            f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} names under {nproc} GPUs"
        )
    return tuple(device.strip() for device in devices[:nproc])


def _cpus(mode: str | None, nproc: int) -> tuple[tuple[int, ...], ...] | None:
    if mode is None:
        return None
    return tuple(map(tuple, machine.ask_devices("--numa-binding", "cpus", mode, str(nproc))))


def _metrics(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    [number] = numbers("--metrics-port", [port.replace(",", " ")], 1, 65535)
    if importlib.util.find_spec("prometheus_client") is None:
        raise Refusal(f"--metrics-port needs prometheus-client: {install_extra('metrics')}", 1)
    return addresses.host("--metrics-port", host) or "127.0.0.1", number


def _fault(text: str, nproc: int, needs_moment: bool) -> Fault:
    try:
        fault = parse_fault(text, needs_moment)
    except ValueError as error:
        raise Refusal(f"--inject {text}: {error}") from None
    if fault.rank is not None and fault.rank >= nproc:
        raise Refusal(f"--inject {text}: the ranks are 0 to {nproc - 1}")
    return fault


def _logs(
    flags: argparse.Namespace, nproc: int, variables: Mapping[str, str], notices: list[str]
) -> LogSpec:
    shown = None
    if flags.local_ranks_filter:
        shown = frozenset(numbers("--local-ranks-filter", [flags.local_ranks_filter], 0, MAX_RANKS))
    logs = LogSpec(
        directory=os.path.abspath(flags.log_dir) if flags.log_dir else None,
        redirects=_masks("--redirects", flags.redirects or "0", nproc),
        tee=_masks("--tee", flags.tee or "0", nproc),
        console_ranks=shown,
        stdout_filters=_texts(flags.duplicate_stdout_filters),
        stderr_filters=_texts(flags.duplicate_stderr_filters),
        prefix=flags.log_line_prefix_template
        or variables.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        or LogSpec().prefix,
    )
    if logs.directory == os.devnull and (any(logs.redirects) or any(logs.tee) or shown):
        notices.append("--log-dir /dev/null: all output goes to the console as it is")
    elif (logs.stdout_filters or logs.stderr_filters) and not any(logs.tee):
        notices.append("the --duplicate-*-filters have no effect without --tee")
    return logs


def _masks(flag: str, text: str, nproc: int) -> tuple[int, ...]:
    if re.fullmatch("[0-3]", text):
        return (int(text),) * nproc
    pairs = [re.fullmatch("([0-9]{1,9}):([0-3])", item.strip()) for item in text.split(",")]
    if not all(pairs):
        raise Refusal(f"{flag} {text}: give 0, 1, 2 or 3, or one for each rank, like 0:1,1:3")
    masks = {int(pair[1]): int(pair[2]) for pair in pairs if pair}
    return tuple(masks.get(rank, 0) for rank in range(nproc))


def _texts(text: str | None) -> tuple[str, ...]:
    """Separated by commas; two in a row stand for a comma."""
    items = text.replace(",,", "\0").split(",") if text else []
    return tuple(item.replace("\0", ",") for item in items)
