"""What `regroup status` says first."""

import json
import os
import signal
import sys
from pathlib import Path

import msgspec
import pytest
from harness import GLOO
from made_up import TIME
from msgspec.structs import replace

from regroup.cli import main
from regroup.core.report import Time
from regroup.core.status import JobStatus, Query
from regroup.process import channel
from regroup.process.jobs import named
from regroup.report.status import job_text

HEADS = "PID RUN ID NODE RANKS ATTEMPT INCIDENTS UP COMMAND"
RELEASED = {
    "run_id": "run",
    "pid": 42,
    "command": ["train.py", "--fast"],
    "world_size": 2,
    "attempt": 1,
    "incidents": 1,
    "uptime_s": 61.0,
    "ranks": [],
    "node_rank": 0,
}
OLD = channel.decoder(JobStatus).decode(msgspec.msgpack.encode(RELEASED))
PLAIN = replace(OLD, failed_writes=0, restarts_left=2, max_restarts=3, spares=0)
TRAINING = replace(PLAIN, step=12345, step_s=0.0534, snapshot_step=12340, snapshot_age_s=0.25)


def first(job):
    row, overview, _ = job_text(job).split("\n\n")
    assert row.split()[:9] == HEADS.split()
    return [" ".join(line.split()) for line in overview.splitlines()]


def test_the_step_the_speed_the_ages_and_what_is_left():
    job = replace(TRAINING, checkpoint_step=12000, checkpoint_age_s=125, failed_writes=2)
    assert first(replace(job, spares=1, time=TIME)) == [
        "Step: 12345, at 53.4 ms a step",
        "Snapshot: step 12340, 0.25 s ago",
        "Checkpoint: step 12000, 2 min 5 s ago; 2 writes failed",
        "Restarts: 2 of 3 left",
        "Spares: 1 node",
        "Useful time: 70.0% of 10 min 0 s",
    ]


@pytest.mark.parametrize(
    ("job", "line"),
    [
        (TRAINING, "Checkpoint: none"),
        (replace(TRAINING, checkpoint_age_s=90), "Checkpoint: none yet, after 1 min 30 s"),
        (replace(TRAINING, step=0, step_s=None), "Step: 0"),
        (replace(TRAINING, step_s=0.9999), "Step: 12345, at 1.00 s a step"),
        (replace(TRAINING, restarts_left=0), "Restarts: 0 of 3 left"),
        (replace(PLAIN, max_restarts=0), "Restarts: none allowed (see --max-restarts)"),
        (replace(PLAIN, node_rank=None), "Step: not known on a node that runs no ranks"),
    ],
)
def test_what_has_not_happened_yet(job, line):
    assert line in first(job)


def test_a_job_that_stands_still_does_not_only_show_its_speed():
    assert first(replace(TRAINING, idle_s=240))[1] == "Progress: none for 4 min 0 s"
    for usual in (replace(TRAINING, idle_s=1), replace(TRAINING, idle_s=240, step_s=100)):
        assert first(usual)[1].startswith("Snapshot")


def test_a_spare_says_that_it_is_one():
    waiting = replace(PLAIN, node_rank=None, attempt=0, incidents=0)
    row, _, last = job_text(replace(waiting, spares=1, time=TIME)).split("\n\n")
    assert row.splitlines()[1].split()[2] == "waiting" and last.startswith("This node is a spare.")
    assert "This node has no ranks" in job_text(replace(waiting, time=TIME))
    for starting in (waiting, replace(PLAIN, spares=1, time=TIME)):
        assert job_text(starting).endswith("No rank has started yet.")


@pytest.mark.parametrize("words", [[], ["--stacks"], ["--json"]])
def test_ranks_that_are_not_told_of_do_not_pass_for_unstarted(monkeypatch, capsys, words):
    monkeypatch.setattr("regroup.process.jobs.every", lambda: {"address": TRAINING})
    monkeypatch.setattr("regroup.process.jobs.ask", lambda *_: None)
    assert main(["status", *words]) == 0
    out, err = capsys.readouterr()
    assert "train.py" in out and "No rank has started" not in out
    assert "pid 42 has not said what its ranks are doing" in err


def test_a_spare_has_no_time_of_its_own_while_the_job_runs():
    assert "This node is a spare." in job_text(replace(PLAIN, node_rank=None, spares=1, time=None))


def test_trouble_with_the_back_end_comes_first():
    away = replace(TRAINING, backend_trouble="out-of-reach", backend_silent_s=75)
    assert first(away)[0].startswith("Back end: out of reach for 1 min 15 s; no attempt can start")
    assert first(replace(TRAINING, backend_trouble="full"))[0].startswith("Back end: full;")


def test_the_pid_of_exec_names_the_launcher_below_it_and_no_other_does(jobs, monkeypatch, capsys):
    script = "echo $$ > draft; mv draft pid; exec sleep 1000"
    job = jobs.start(sys.executable, "-m", "regroup", "exec", "--", "sh", "-c", script)
    job.wait_for((job.folder / "pid").exists, "the command")
    launchers, answers = {os.getpid(): "another's"}, {"another's": OLD}
    monkeypatch.setattr(channel, "jobs_of_this_user", lambda: launchers)
    monkeypatch.setattr("regroup.process.jobs.ask", lambda address, _: answers.get(address))
    assert main(["status", str(job.pid)]) == 1 and "no launcher running" in capsys.readouterr().err
    launchers[int((job.folder / "pid").read_text())] = "its"
    assert main(["status", str(job.pid)]) == 1 and "does not answer" in capsys.readouterr().err
    answers["its"] = TRAINING
    assert named(str(job.pid)) == {"its": TRAINING}
    assert not any(named(str(other)) for other in (os.getppid(), -1, 10**30))
    job.signal(signal.SIGTERM)
    job.ends(143)


def test_without_state():
    assert first(replace(PLAIN, time=Time(60, startup_s=6))) == [
        "Step: not known: no loop of regroup.State has taken one",
        "Restarts: 2 of 3 left",
        "Useful time: not known without regroup.State; at most 90.0% of 1 min 0 s",
    ]


def test_a_query_is_sent_as_the_released_version_reads_it():
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(Query(True, True, True)))
    assert sent == {"type": "Query", "ranks": True, "stacks": True, "story": True}


def test_a_launcher_of_the_released_version_is_not_said_to_have_no_restarts():
    [line] = first(OLD)
    assert "earlier version" in line


def test_a_list_has_the_step_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("regroup.process.jobs.every", lambda: {"a": TRAINING, "b": OLD})

    def lines(*flags):
        assert main(["status", *flags]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    row = "42 run 0 2 1 1 0:01:01 {}train.py --fast"
    assert lines() == [HEADS, row.format(""), row.format("")]
    new, old = json.loads("".join(lines("--json")))
    assert (new["step"], old["step"]) == (12345, None) and old.items() >= RELEASED.items()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert lines() == [HEADS.replace("UP", "UP STEP"), row.format("12345 "), row.format("- ")]


def test_a_real_job_that_has_failed_once_and_then_stands_still(jobs, capsys):
    job = jobs.run(
        GLOO,
        """
        import regroup
        state = regroup.State(model=torch.nn.Linear(2, 2))
        for step in state.steps(100, every=1, directory=FACTS / "saved", save_every=5):
            assert ATTEMPT or step < 2
            time.sleep(0.02)
            if step == 7:
                forever()
        """,
        ranks=1,
        restarts=3,
        flags=["--rdzv-id=98765432-standing"],
    )

    def asked(*flags):
        main(["status", str(job.pid), *flags])
        return capsys.readouterr().out

    def seen():
        return next(iter(json.loads(asked("--json") or "[]")), {})

    wanted = {"step": 7, "snapshot_step": 7, "checkpoint_step": 5, "restarts_left": 2}
    job.wait_for(lambda: seen().items() >= wanted.items(), "step 7")
    status = seen()
    assert (status["max_restarts"], status["spares"], status["failed_writes"]) == (3, 0, 0)
    assert min(status["snapshot_age_s"], status["checkpoint_age_s"], status["step_s"]) > 0
    assert status["idle_s"] >= 0
    assert 0 < status["time"]["useful_s"] < status["time"]["total_s"]
    [directory] = status["checkpoint_directories"]
    assert Path(directory, "step-00000005").is_dir()
    shown = " ".join(asked().split())
    assert "Step: 7, at " in shown and f"Directory: {directory} " in shown
    # A step without --from is not taken for the beginning of the run id.
    assert main(["status", "98765432"]) == 0
    assert main(["restart", "98765432", "--wait=1"]) == 1
    assert "goes after --from" in capsys.readouterr().err
    job.signal(signal.SIGINT)
    job.ends(130)
