"""The same script under torchrun and regroup. docs/torchrun.md lists what may differ."""

import re

import pytest
from harness import REGROUP, TORCHRUN, free_port, needs_torch

SCRIPT = """
print("out", RANK); print("needle, out", RANK); print("err", RANK, file=sys.stderr)
mark(f"seen{RANK}", {"argv": sys.argv[1:], "name": __name__, "env": dict(os.environ)})
"""
PER_RUN = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "_")


def observe(job, logs, ranks):
    seen = [job.fact(f"seen{rank}") for rank in range(ranks)]
    for one in seen:
        added = {key: value for key, value in one["env"].items() if job.env.get(key) != value}
        one["env"] = {key: "*" if key in PER_RUN else value for key, value in added.items()}
    files = {
        re.sub("^[^/]+", "RUN", str(path.relative_to(logs))): path.is_file()
        and sorted(path.read_text().splitlines())
        for path in logs.rglob("*")
    }
    errors = [line for line in job.err.splitlines() if re.search(r"err \d$", line)]
    return seen, files, sorted(job.out.split()), sorted(errors)


@pytest.mark.parametrize(
    ("ranks", "command", "env"),
    [
        (
            2,
            "--nproc_per_node 2 --role=chef --max-r 2 -t3 train.py -- x ${local_rank} -- --t 1",
            {},
        ),
        (
            3,
            "--nproc-per 3 -r 0:1,2:3 --tee=1:3,0:2 --local_ranks_filter 0,1"
            " --duplicate-stdout-filters needle,,,x --duplicate_stderr_filters err -m train",
            {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank}/${role_name}>"},
        ),
        (
            2,
            "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 -r3 train.py",
            {
                "PET_NPROC_PER_NODE": "2",
                "PET_VIRTUAL_LOCAL_RANK": "1",
                "CUDA_VISIBLE_DEVICES": "5,3",
            },
        ),
        (1, f"--no-python --signals-to-handle SIGTERM {REGROUP[0]} train.py a", {}),
        (1, "--run-path train.py a", {"OMP_NUM_THREADS": "2"}),
    ],
    ids=["arguments", "logs", "variables", "no-python", "run-path"],
)
@needs_torch("2.13", "torchrun has other flags and variables")
def test_both_launchers_give_the_same(jobs, ranks, command, env):
    jobs.script(SCRIPT)
    results = []
    for name, launcher in (("theirs", TORCHRUN), ("ours", REGROUP)):
        flags = [f"--log-dir={name}", f"--master-port={free_port()}", *command.split()]
        job = jobs.start(*launcher, *flags, env=env)
        assert job.process.wait() == 0
        results.append(observe(job, jobs.folder / name, ranks))
    job.ends(0)
    assert results[1] == results[0]


@needs_torch("2.10", "torchrun lacks some of these flags")
def test_every_flag_and_spelling_of_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    from regroup.cli.flags import parse

    itself = ("help", "print_completion")  # They are about torchrun, and start no job.
    actions = [a for a in get_args_parser()._actions if a.option_strings and a.dest not in itself]
    assert len(actions) > 25
    for action in actions:
        value = [] if action.nargs == 0 else [str(next(iter(action.choices or "1")))]
        for spelling in action.option_strings:
            flags, command = parse([spelling, *value, "train.py"], {})
            assert getattr(flags, action.dest) is not None and command == ["train.py"]
        if action.dest not in ("logs_specs", "numa_binding"):
            flags, _ = parse(["train.py"], {f"PET_{action.dest.upper()}": (value or ["1"])[0]})
            assert getattr(flags, action.dest) is not None
