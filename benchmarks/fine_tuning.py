"""An unchanged TRL job under --auto-resume: its restart, phase by phase, beside torchrun's."""

import subprocess
import sys
from dataclasses import replace
from statistics import median

from benchmarks.harness import (
    REGROUP,
    TORCHRUN,
    BenchmarkError,
    Job,
    Launcher,
    Listing,
    met,
    running,
    spread,
)

WORKLOAD = "trl_lora.py"
JOB = "SFTTrainer with LoRA on distilgpt2, 2 ranks"
RANKS = 2
GOAL = 5
STANDBYS_READY_S = 20  # They import on the cores that the ranks train on.
PHASES = {
    "begun": "Until the script's first line",
    "imported": "Imports",
    "grouped": "`SFTConfig`, with the process group",
    "loaded": "`from_pretrained`",
    "built": "`SFTTrainer()`: tokenizing, LoRA",
    "restored": "`train()` up to its first step: DDP, the checkpoint",
    "stepped": "The first step",
}
WHOLE = "Fault to the next finished step"
_DOWNLOAD = (
    "from huggingface_hub import snapshot_download as get\n"
    "get('distilbert/distilgpt2', allow_patterns=['*.json', '*.txt', 'model.safetensors'],"
    " ignore_patterns=['*/*'])"
)


def trl_restart(runs: int) -> Listing:
    require_distilgpt2()
    ours = _restarts(REGROUP, runs, STANDBYS_READY_S, "--auto-resume")
    peers = _restarts(TORCHRUN, runs, 1)
    rows = []
    for label in ours[0]:
        both = [[one[label] for one in restarts] for restarts in (ours, peers)]
        rows.append([label, *(spread(samples, "s") for samples in both)])
    ratio = median(one[WHOLE] for one in peers) / median(one[WHOLE] for one in ours)
    notes = [
        f"Ratio (torchrun / regroup): {ratio:.3g}. Target: ≥ {GOAL}. Met: {met(ratio >= GOAL)}.",
        f"Under regroup a rank is killed {STANDBYS_READY_S} s into each attempt's training, when"
        " the next ranks have their imports. torchrun prepares nothing, so there it is killed after"
        " 1 s, once there is a checkpoint. The steps that it does again are not counted. A phase"
        " ends when the slower rank has ended it.",
    ]
    return Listing(f"trl-restart: {JOB}", rows, ("Figure", REGROUP.name, TORCHRUN.name), notes)


def require_distilgpt2() -> None:
    done = subprocess.run([sys.executable, "-c", _DOWNLOAD], capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"distilgpt2 could not be downloaded: {done.stderr[-300:]}")


def offline(launcher: Launcher) -> Launcher:
    """Else each restart would also time its questions to the Hub."""
    return replace(launcher, environment={**launcher.environment, "HF_HUB_OFFLINE": "1"})


def _restarts(launcher: Launcher, faults: int, after_s: int, *flags: str) -> list[dict[str, float]]:
    arguments, flags = (str(faults), str(after_s)), (*flags, f"--max-restarts={faults}")
    with running(offline(launcher), WORKLOAD, *arguments, ranks=RANKS, flags=flags) as job:
        return [_restart(job, attempt) for attempt in range(faults)]


def _restart(job: Job, attempt: int) -> dict[str, float]:
    fault = job.stamp(f"fault-{attempt}")
    ranks = [job.result(f"phases-{attempt + 1}-{rank}") for rank in range(RANKS)]
    ends = [max(rank[phase] for rank in ranks) for phase in PHASES]
    spans = zip(PHASES.values(), [fault, *ends], ends, strict=False)
    return {
        WHOLE: ends[-1] - fault,
        **{label: end - start for label, start, end in spans},
    }
