"""The guides to running a job do what they say, and the references leave nothing out."""

import contextlib
import importlib
import json
import os
import re
import shutil
import signal
import sys
import urllib.request
from pathlib import Path

import msgspec
import pytest
from harness import GLOO, ROOT, free_port, needs_queues, needs_recorder
from servers import NO_ETCD, Etcd

from regroup import cli
from regroup.cli.parser import Parser
from regroup.core.report import Report
from regroup.core.status import JobStatus
from regroup.core.wire.progress import Spent

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def text_of(page):
    return (ROOT / f"docs/{page}.md").read_text()


def first(language, page):
    return re.search(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)[1]


def paste(jobs, lines, **env):
    """The last command takes the shell's place, so that a signal to the job reaches it."""
    script = re.sub(r"^regroup ", "exec regroup ", lines, flags=re.MULTILINE)
    return jobs.start("bash", "-ec", script, env={"PATH": PATH, "no_proxy": "*", **env})


def shape(text):
    """Without what differs from run to run."""
    text = re.sub(r"\(\S+, pid", "(HOST, pid", text)
    return re.sub(r"\d[\d.]*", "N", re.sub(r"/[\w./-]*/train.py", "train.py", text))


def test_moving_from_torchrun(jobs):
    jobs.script("mark(f'ran{ATTEMPT}{RANK}')\nassert ATTEMPT or not RANK")
    job = paste(jobs, first("sh", "torchrun")).ends(0)
    assert job.incident["rank"] == 1 and job.has("ran10") and job.has("ran11")


@needs_recorder
def test_the_hang_that_is_shown(jobs):
    (jobs.folder / "train.py").write_text(first("python", "failures"))
    job = paste(jobs, first("sh", "failures")).ends(124)
    assert shape(first("text", "failures")) in shape(job.err)


def test_the_restart_that_is_shown(jobs):
    jobs.script(GLOO, "ATTEMPT or forever()")
    job = paste(jobs, first("sh", "restarts")).ends(0)
    assert shape(first("text", "restarts")) in shape(job.err)


def test_a_job_is_monitored_and_asked_how_it_stands(jobs):
    jobs.script(
        GLOO,
        """
        import regroup
        for step in regroup.State(kept={}).steps(10**6, every=1, directory="checkpoints"):
            assert ATTEMPT or not RANK or step < 3
            if step == 5:
                mark(f"training{RANK}")
                forever()
            dist.barrier()
        """,
    )
    port = free_port()
    job = paste(jobs, first("sh", "monitoring").replace("9400", str(port)))
    job.fact("training0"), job.fact("training1")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as reply:
        assert b'regroup_incidents_total{kind="exception"} 1' in reply.read()

    status = paste(jobs, f"{first('sh', 'on-call').strip()} {job.pid}").ends(0)
    shown = first("text", "on-call")
    assert status.out.split()[:9] == shown.split()[:9]
    heads = re.compile(r"^[A-Z][a-z ]+:", re.MULTILINE)
    assert set(heads.findall(shown)) <= set(heads.findall(status.out))

    job.signal(signal.SIGTERM)
    job.ends(143)
    assert json.loads((jobs.folder / "incidents.jsonl").read_text())["then"] == "restart"
    assert "AssertionError" in paste(jobs, "regroup report report.json").ends(0).out


def test_checking_a_machine(jobs):
    """Whether this machine's GPUs and ports are fit is not the manual's affair."""
    hidden = {"CUDA_VISIBLE_DEVICES": "", "NCCL_IB_DISABLE": "1"}
    job = paste(jobs, first("sh", "health"), **hidden).ends(0)
    listed = re.findall(r"^\| `([\w-]+)` \|", text_of("health"), re.MULTILINE)
    assert re.findall(r"^([\w-]+) +(?:ok|warning|skipped)", job.out, re.MULTILINE) == listed


@needs_queues
def test_two_nodes_on_one_machine_with_a_secret(jobs):
    jobs.script("mark(f'ran{RANK}', 'REGROUP_SECRET' in os.environ)")
    make, export = first("sh", "security").splitlines(keepends=True)
    home = {"HOME": str(jobs.folder)}
    paste(jobs, make, **home).ends(0)
    assert (jobs.folder / ".regroup-secret").stat().st_mode & 0o77 == 0
    [trial] = re.findall(r"^regroup run .*127.0.0.1.*", text_of("clusters"), re.MULTILINE)
    trial = trial.replace("127.0.0.1", f"127.0.0.1:{free_port()}")
    nodes = [paste(jobs, export + trial, **home) for _ in range(2)]
    facts = [path for node in nodes for path in node.ends(0).facts.iterdir()]
    assert {path.name: path.read_text() for path in facts} == {"ran0": "false", "ran1": "false"}


@pytest.mark.skipif(not shutil.which("etcd"), reason=NO_ETCD)
def test_a_node_in_etcd_and_within_a_range_of_ports(jobs, tmp_path):
    """With one node for eight, and loopback for the cluster's hosts and interface."""
    jobs.script("mark('port', int(os.environ['MASTER_PORT']))")
    with contextlib.closing(Etcd(tmp_path)) as etcd:
        for page in ("etcd", "networks"):
            line = first("sh", page).replace("--nnodes 8", "--nnodes 1").replace("ib0", "lo")
            line = line.replace("e1,e2,e3", etcd.endpoints).replace("run7", page)
            port = paste(jobs, line).ends(0).fact("port")
            assert page == "etcd" or 30000 <= port <= 30009


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)) - {"-h", "--help"}


def flags_of(command, monkeypatch, capsys):
    def show(parser, *_):
        print(*(flag for action in parser._actions for flag in action.option_strings))
        sys.exit()

    monkeypatch.setattr(Parser, "parse_args", show)
    with contextlib.suppress(SystemExit):
        importlib.import_module(f"regroup.cli.{command}").main(["--help"])
    return flags_in(capsys.readouterr().out)  # drill prints a help of its own.


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_the_reference_has_each_flag_of_a_command_and_no_other(command, monkeypatch, capsys):
    section = text_of("reference/cli").split(f"\n## `regroup {command}`\n")[1].split("\n## ")[0]
    listed = flags_in(" ".join(re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE)))
    assert listed and listed == flags_of(command, monkeypatch, capsys)


@pytest.mark.parametrize("document", [Report, JobStatus])
def test_the_reference_has_each_key(document):
    records = msgspec.json.schema(document)["$defs"]
    private = msgspec.json.schema(Spent)
    public = [record for name, record in records.items() if name not in private["$defs"]]
    keys = {key for record in public for key in record["properties"]}
    assert keys and keys - set(re.findall(r"`(\w+)`", text_of("reference/report"))) == set()
