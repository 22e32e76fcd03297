import math
import re
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from harness import GLOO, REGROUP, ROOT, free_port, wait_until
from scraping import liveness, scrape

from regroup.agent.event_loop import EventLoop
from regroup.core import config
from regroup.core.diagnosis.incident import Incident
from regroup.core.intervention import Intervention
from regroup.core.overview import Overview
from regroup.core.report import Report, Span, Time
from regroup.report import metrics

ALERTS = ROOT / "examples/alerts.yml"


def names_in(path):
    return set(re.findall(r"(?<!#)\bregroup_[a-z_]+", path.read_text()))


@pytest.fixture
def served():
    served = metrics.Metrics("127.0.0.1", 0)
    yield served
    served.server.shutdown()
    served.server.server_close()


def test_metrics_follow_the_job(jobs):
    port, run_id = free_port(), 'a "run" <b>\\n'
    job = jobs.run(
        GLOO,
        """
        import regroup
        for step in regroup.State().steps(7, every=1, directory="ckpt"):
            if (ATTEMPT, RANK, step) == (0, 0, 3):
                raise ValueError("x\\nregroup_attempt 99")
            dist.barrier()
        until("end") if RANK else None
        dist.barrier()
        """,
        restarts=3,
        flags=[f"--metrics-port={port}", f"--rdzv-id={run_id}"],
    )
    job.wait_for(lambda: scrape(port).get(("regroup_waited_for_rank_seconds", "1"), 0) > 1, "it")
    job.wait_for(lambda: scrape(port).get(("regroup_checkpoint_step",)) == 7, "the checkpoint")
    job.wait_for(lambda: scrape(port)["regroup_lost_seconds_total",], "training to be back")
    found = scrape(port)
    assert found["regroup_job_info", run_id] == found["regroup_attempt",] == 1
    assert [found["regroup_incidents_total", kind] for kind in ("exception", "hang")] == [1, 0]
    assert found["regroup_downtime_seconds_total",] == job.incident["downtime_s"]
    assert found["regroup_last_step",] == 7 and found["regroup_snapshot_age_seconds",] > 1
    assert found["regroup_waited_for_rank_seconds", "0"] == 0
    assert found["regroup_rank_waiting_seconds_total", "0"] > 1
    assert found["regroup_step",] == 7
    assert 0 < found["regroup_checkpoint_age_seconds",] < found["regroup_elapsed_seconds",]
    assert found["regroup_restarts_left",] == 2
    assert names_in(ALERTS) <= {name for name, *_ in found}
    job.wait_for(lambda: scrape(port)["regroup_launcher_busy_seconds",] == 0, "the loop to sleep")
    assert liveness(port) == (200, "ok\n")
    job.tell("end")
    assert found["regroup_lost_seconds_total",] == job.ends(0).incident["lost_s"] > 0


def test_each_figure_has_its_own_name_and_the_manual_lists_them_all(served):
    incidents = tuple(Incident(kind="hang", summary="", lost_s=s) for s in (1.5, None, 2.0))
    drained = (Intervention(attempt=0, kind="drain"),)
    time = Time(100, useful_s=79, startup_s=6, stalled_s=5, recovery_s=4, redone_s=3, snapshot_s=3)
    span = Span(0, 0.0, None, 2, 1)
    report = Report(
        run_id="x", timeline=(span,), incidents=incidents, interventions=drained, time=time
    )
    saves = {"checkpoint_step": 40, "checkpoint_age_s": 12.5, "failed_writes": 2}
    left = {"restarts_left": 7, "max_restarts": 9, "spares": 1}
    snapshot = {"snapshot_step": 41, "snapshot_age_s": 0.5}
    now = Overview(step=42, step_s=0.25, idle_s=8.5, **left, **saves, **snapshot)
    served.read = lambda: metrics.Reading(report, {0: 1.0, 1: 2.0}, 39, now)
    found = scrape(served.server.server_port)
    expected = {
        "step": 42,
        "step_seconds": 0.25,
        "idle_seconds": 8.5,
        "last_step": 41,
        "snapshot_age_seconds": 0.5,
        "last_replicated_step": 39,
        "checkpoint_step": 40,
        "checkpoint_age_seconds": 12.5,
        "failed_writes_total": 2,
        "restarts_left": 7,
        "max_restarts": 9,
        "spares_left": 1,
        "lost_seconds_total": 3.5,
        "elapsed_seconds": 100,
        "useful_seconds": 79,
    }
    assert {name: found[f"regroup_{name}",] for name in expected} == expected

    def labelled(wanted):
        return {key[1]: value for key, value in found.items() if key[0] == wanted}

    parts = {"startup": 6, "stalled": 5, "recovery": 4, "redone": 3, "snapshot": 3}
    assert labelled("regroup_overhead_seconds") == parts
    assert labelled("regroup_interventions_total") == {"restart": 0, "drain": 1, "swap": 0}
    assert {name for name, *_ in found} == names_in(ROOT / "docs/reference/report.md")


def test_what_cannot_be_known_is_absent(served):
    served.read = lambda: metrics.Reading(Report(run_id="x", time=Time(9, startup_s=2)), {})
    found = scrape(served.server.server_port)
    assert [key for key in found if re.search("step|idle|useful|checkpoint|overhead", key[0])] == [
        ("regroup_overhead_seconds", "startup")
    ]


def test_a_loop_that_sleeps_is_alive_and_one_that_is_stuck_is_not(served, monkeypatch):
    monkeypatch.setattr(config, "LIVE_S", 0.0)
    loop, free, port = EventLoop(), threading.Event(), served.server.server_port
    served.busy_s = loop.busy_s
    thread = threading.Thread(target=loop.wait, args=(math.inf,), daemon=True)
    thread.start()
    wait_until(lambda: liveness(port) == (200, "ok\n"), "it to sleep")
    loop.call_from_thread(free.wait)
    wait_until(lambda: liveness(port)[0] == 503, "it to be stuck")
    assert "the launcher has been stuck for" in liveness(port)[1]
    free.set()
    thread.join()


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_alerts_and_each_fires_in_its_case():
    cases = ALERTS.with_name("alerts_test.yml")
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    alerts, tested = (re.findall(r"- alert\w*: (\w+)", f.read_text()) for f in (ALERTS, cases))
    assert alerts and set(alerts) == set(tested)


def test_a_port_that_is_taken_is_refused_before_anything_starts(jobs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = jobs.run("mark('ran')", flags=[f"--metrics-port={taken.getsockname()[1]}"]).ends(1)
    assert "it is in use" in job.err and not job.has("ran") and not job.report_path.exists()


@pytest.mark.parametrize(
    ("module", "flags", "extra"),
    [
        ("prometheus_client", "--metrics-port=1", "metrics"),
        ("requests", "--nnodes=2 --rdzv-backend=etcd --rdzv-id=x", "etcd"),
    ],
)
def test_a_missing_extra_names_the_install_command(jobs, module, flags, extra):
    without = f"import sys, regroup.cli as c; sys.modules['{module}'] = None; sys.exit(c.main())"
    job = jobs.start(sys.executable, "-c", without, REGROUP[-1], *flags.split(), jobs.script(""))
    assert f"pip install '.[{extra}]'" in job.ends(1).err
