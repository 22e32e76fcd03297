"""`regroup report`: its figures, its words, and what it makes of bad files."""

import copy
import io
import json
import signal
import socket
import sys

import msgspec
import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import SHORT, TIME, month, unhealthy
from msgspec.structs import replace

from regroup.agent.queries import Queries
from regroup.cli import main
from regroup.core import figures
from regroup.core.diagnosis.incident import Incident, OtherError, Party
from regroup.core.intervention import Intervention
from regroup.core.overview import Overview
from regroup.core.report import Report, Span, Time
from regroup.core.spec import JobSpec, Place
from regroup.core.status import JobStatus, Query
from regroup.core.wire.progress import Spent
from regroup.process.channel import MAX_MESSAGE, Channel
from regroup.report import reading
from regroup.report.page import page
from regroup.report.summary import report_text

STORED = (ROOT / "tests/formats/report-1.json").read_text()
REPORT = json.loads(STORED)
TIMED = json.loads(msgspec.json.encode(SHORT))


@pytest.fixture
def report(tmp_path, capfd):
    def run(content, *flags):
        path = tmp_path / "report.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return main(["report", str(path), *map(str, flags)]), *capfd.readouterr()

    return run


def with_incident(**keys):
    return REPORT | {"incidents": [REPORT["incidents"][-1] | keys]}


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_stored_report_of_format_1_opens_whole(report):
    opened = reading.read_report(io.BytesIO(STORED.encode()))
    assert holds(json.loads(msgspec.json.encode(opened)), REPORT)
    status, out, _ = report(REPORT)
    assert status == 0 and "succeeded; 5 attempts, 4 incidents" in out
    assert "the true share is not known" in out and "Lost to incidents: not known" in out
    assert "Uptime: 99.2% of 37.6 s" in out
    assert all(incident["summary"] in out for incident in REPORT["incidents"])
    assert "in train_step" in report(REPORT, "--attempt", 2)[1]
    assert report(REPORT, "--attempt", 4)[0] == 1


def test_only_the_promised_keys_or_more_of_them(report, tmp_path):
    keys = "attempt kind rank host summary traceback victims recovery downtime_s"
    least = {key: REPORT[key] for key in ("format", "run_id", "outcome", "attempts")}
    least["incidents"] = [{key: i[key] for key in keys.split()} for i in REPORT["incidents"]]
    status, out, _ = report(least, "--html", tmp_path / "page.html")
    assert status == 0 and "Downtime: 0.31 s" in out and "no timeline" in out
    assert "None" not in out + (tmp_path / "page.html").read_text()
    assert report(with_incident(gpu={"xid": [79]}) | {"more": 1}) == report(with_incident())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_saved_again_on_windows(report, encoding):
    assert report(STORED.replace("\n", "\r\n").encode(encoding)) == report(REPORT)


BAD = {
    "is empty": [b"", b"\xef\xbb\xbf\r\n"],
    "cut short": [STORED.encode()[:900], STORED.encode()[:-3], STORED.encode("utf-16")[:901]],
    "not a report": [b"step,loss\n", b"\x89PNG\0", [REPORT], {"format": 1}, {"format": "pt"}],
    "has format 2": [{"format": 2, "incidents": "of another shape"}],
    "is negative": [with_incident(downtime_s=-1), REPORT | {"attempts": -1}],
    "`lost_s` in": [with_incident(lost_s=-1), with_incident(lost_s=1e300)],
    "in `time`": [
        TIMED | {"time": TIMED["time"] | {k: v}} for k in TIMED["time"] for v in (-1, 1e12)
    ],
    "in `interventions`": [
        TIMED | {"interventions": [{"attempt": 0, "kind": "swap", "at": 1e300}]}
    ],
    "JSON is malformed": [TIMED | {"time": {"total_s": float(odd)}} for odd in ("nan", "inf")],
    "too large": [with_incident(at=1e300), with_incident(rank=2**62)],
    "is damaged": [with_incident(at=float("nan")), with_incident(summary=7), STORED.encode() * 2],
    "too deeply": [b'{"format": 1, "x": ' + b"[" * 1_000_000],
    "UTF-8": [STORED.replace("shard", "é").encode("cp1252")],
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_gets_one_line(report, words):
    for content in BAD[words]:
        status, out, err = report(content)
        assert (status, out, err.count("\n")) == (1, "", 1) and words in err


def test_bad_names_and_sizes(report, tmp_path, capfd, monkeypatch):
    assert "the report itself" in report(REPORT, "--html", tmp_path / "report.json")[2]
    assert "cannot write" in report(REPORT, "--html", tmp_path / "no/page.html")[2]
    monkeypatch.setattr(reading, "MAX_BYTES", 1 << 20)
    for name, words in (tmp_path / "no", "neither"), (tmp_path, "directory"), ("/dev/zero", "MiB"):
        assert main(["report", str(name)]) == 1 and words in capfd.readouterr().err


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


EDGES = st.sampled_from([0, 5e-324, 1e11, 2**31, 10**400, "running", [], {}, None])
VALUES = EDGES | st.floats() | st.floats(0, 2e9) | st.integers() | st.text()


@pytest.mark.parametrize("sound", [REPORT, TIMED], ids=["stored", "timed"])
@settings(max_examples=150)
@given(st.data())
def test_absurd_values_are_refused_or_shown_sanely(sound, data):
    changes = data.draw(st.lists(st.tuples(st.sampled_from([*places(sound)]), VALUES), max_size=3))
    changed = copy.deepcopy(sound)
    for (*path, last), value in sorted(changes, key=lambda change: -len(change[0])):
        holder = changed
        for key in path:
            holder = holder[key]
        holder[last] = value
    try:
        report = reading.read_report(io.BytesIO(json.dumps(changed).encode()))
    except reading.Unreadable:
        return
    html, times = page(report), figures.times(report)
    assert len(html.encode()) < 30_000 and "nan%" not in html and ":-" not in html.split("<body")[1]
    assert report_text(report).encode() and 0 <= ((times and times.uptime) or 0) <= 1


def test_users_text_stays_text_in_the_terminal(report):
    text = "\x1b[2J\r\u202e[red]\nJob forged: succeeded"
    odd = with_incident(summary=text, host=text, traceback=text, notes=[text])
    odd["incidents"] *= 2
    out = report(odd | {"interventions": [{"attempt": 0, "kind": "drain", "host": text}]})[1]
    assert not set(out) & set("\x1b\r\u202e") and "[red]" in out and "\nJob forged" not in out


def test_control_characters_and_lone_surrogates_are_spelt_out_in_the_page():
    text = "<b>\x1b\u202e\udcff{{ 1 }}"
    others = {"parties": (Party((0,), text, text),), "other_errors": (OtherError((0,), "", text),)}
    odd = Incident(kind="exit", summary=text, host=text, traceback=text, notes=(text,), **others)
    for count in (1, 1000):
        incidents = (replace(odd, at=1),) * count
        html = page(Report(run_id=text, incidents=incidents, timeline=(Span(0, 0, 2, 1, 1),)))
        assert not set(html) & set("\x1b\u202e\udcff") and "<b>\\x1b" not in html
        assert r"<pre>&lt;b&gt;\x1b\u202e\udcff{{ 1 }}</pre>" in html


def test_when_the_job_was_down():
    def incident(attempt, at, downtime_s=None):
        return Incident(attempt=attempt, kind="exit", summary="", at=at, downtime_s=downtime_s)

    # A recovery; a node that joins; an attempt that never comes up; and one that still runs.
    spans = [(100, 111), (112, 130), (132, 141), (141, 146), (146, None)]
    report = Report(
        run_id="",
        timeline=tuple(Span(n, *span, 2, 1) for n, span in enumerate(spans)),
        incidents=(incident(0, 110, 5), incident(2, 140), incident(3, 145, 5)),
    )
    times = figures.times(report, now=200)
    assert times.down == ((110, 115), (130, 132), (140, 150))
    assert times.uptime == pytest.approx(0.83)
    assert figures.shares_in(times.down, times, 4) == pytest.approx([0.2, 0.48, 0, 0])
    assert figures.times(report).end == 150


def test_a_spare_that_fails_its_check_is_no_downtime_and_a_drain_is():
    assert figures.times(SHORT).down == ((1200, 1202), (1400, 1404), (1500, 1503))
    slow = replace(SHORT.interventions[0], downtime_s=50)
    assert "longest 50.0 s" in report_text(replace(SHORT, interventions=(slow,)))


def cells(text, first):
    [line] = [line for line in text.splitlines() if line.startswith(f"{first}  ")]
    return [cell.strip() for cell in line.split("  ") if cell]


def test_useful_time_then_what_was_lost_then_downtime(report):
    out = report(TIMED)[1]
    assert out.splitlines()[2:5] == [
        "Useful: 70.0% of 10 min 0 s.",
        "Lost to incidents: 2 min 11 s (median 1 min 6 s, longest 1 min 50 s).",
        "Downtime: 9.00 s (median 3.00 s, longest 4.00 s).",
    ]
    assert cells(out, "Stalled")[1:3] == ["1 min 30 s", "15.0%"] and "Uptime" not in out
    assert "\nLost by attempt: 0 (21.0 s), 1 (1 min 50 s)\n\nATTEMPT " in out
    assert cells(out, "2")[-2:] == ["3.00 s", "drained node-b at step 700"]
    assert out.index("\nnode-b ") < out.index("\nnode-a ") < out.index("\nspare ")
    both = report(TIMED, "--attempt", 0)[1]
    assert "spare: 2 errors" in both and both.endswith("Lost: 21.0 s. Downtime: 2.00 s.\n")


def test_scripts_find_the_released_columns_and_heads(report):
    out = report(TIMED)[1]
    heads = ["ATTEMPT", "AT (UTC)", "KIND", "RANK", "HOST", "RECOVERY", "DOWNTIME", "SUMMARY"]
    assert cells(report(REPORT)[1], "ATTEMPT") == heads
    assert cells(out, "1")[2:] == ["hang", "2", "node-b", "warm", "4.00 s", "a hang"]
    assert "\nBy rank: rank 2 (1), rank 1 (1), no rank blamed (1)\n" in out
    assert "\nBy host: node-b (1), node-a (1), spare (1)\n" in out
    assert "\nUseful: 99.2% of 37.6 s" in report(REPORT)[1]
    long = report_text(month(30, 4))
    assert cells(long, "TIMES") == ["TIMES", "KIND", "DOWNTIME", "CAUSE"]
    assert long.index("\nLost by kind: ") < long.index("\nTIMES ")


@pytest.mark.parametrize(
    ("progress_s", "training", "restarted", "lost"),
    [
        (20, True, True, ((1020, 1099),)),
        (20, False, True, ((1020, 1099),)),
        (20, True, False, ((1020, 1099),)),
        (98, True, True, ()),
        (20, False, False, ()),  # The script's own work, after its loop.
        (None, False, True, ()),
    ],
)
def test_a_stall_that_no_incident_has_ended_is_drawn_as_lost(progress_s, training, restarted, lost):
    spent = Spent(begun_s=5, progress_s=progress_s, ended_s=99, training=training, final=True)
    restart = Intervention(attempt=0, kind="restart", at=1099, downtime_s=1)
    timeline = (Span(0, 1000, 1100, 2, 1, spent),)
    report = Report(run_id="", timeline=timeline, interventions=(restart,) * restarted)
    assert figures.times(report).lost == lost
    assert ('"gap loss" title="1 min 19 s lost"' in page(report)) == bool(lost)


BOUND = "10 min 0 s at most; the true share is not known"


@pytest.mark.parametrize(
    ("time", "useful", "row"),
    [
        (Time(600, None, 30, 90, 24), f"76.0% of {BOUND} without regroup.State.", "76.0%"),
        (Time(600), f"100.0% of {BOUND} without regroup.State.", "100.0%"),
        (replace(TIME, total_s=1200), "35.0% of 20 min", "Not accounted for 10 min 0 s 50.0%"),
        (
            replace(TIME, total_s=420),
            f"98.5% of {BOUND} (the parts add up to 10 min 0 s, not 7",
            "0 s - on",
        ),
        (replace(TIME, total_s=599.999), "70.0% of", "Useful 7 min 0 s 70.0%"),
        (Time(600, 600.001), "100.0% of", "100.0%"),
        (Time(1e6, 1e6 - 1), "over 99.9% of", "over 99.9%"),
        (Time(600, 0, 600), "0.0% of", "Start-up 10 min 0 s 100.0%"),
        (Time(0, 0), f"98.5% of {BOUND} (no time has passed)", ""),
    ],
)
def test_useful_time_does_not_flatter(time, useful, row):
    text = report_text(replace(SHORT, time=time))
    assert f"Useful: {useful}" in text and row in " ".join(text.split("\n\n")[1].split())
    html = page(replace(SHORT, time=time))
    assert f"<strong>{'not known' if 'known' in useful else useful.split(' of')[0]}<" in html
    for shown in (text, html):
        assert ("leaves out steps that were done again" in shown) == (time.redone_s is None)


def test_incidents_that_share_a_loss_count_it_once():
    *_, hang = SHORT.incidents
    again = replace(hang, attempt=2, at=1405)
    report = replace(SHORT, incidents=(*SHORT.incidents, again))
    assert "Lost to incidents: 2 min 11 s" in report_text(report)
    assert figures.times(report).lost == ((1189, 1210), (1300, 1410))
    assert figures.lost([replace(one, back_at=None) for one in (hang, again)]).each_s == [110, 110]


def test_a_loss_that_is_not_known_is_not_taken_for_none():
    fatal = Incident(attempt=3, kind="exit", summary="", host="node-a", at=1599)
    text = report_text(replace(SHORT, incidents=(*SHORT.incidents, fatal)))
    assert "Lost to incidents: over 2 min 11 s" in text and "not known for 1 incident)" in text
    assert cells(text, "node-a")[1:3] == ["2", "over 21.0 s"]


def test_a_job_whose_nodes_all_failed_their_checks():
    incidents = tuple(unhealthy(0, host, 1000) for host in ("node-a", "node-b"))
    report = Report(run_id="", outcome="failed", incidents=incidents)
    for shown in (report_text(report), page(report)):
        assert "node-a" in shown and "node-b: 2 errors" in shown and "None" not in shown


def test_a_months_text_is_short_and_begins_its_hosts_with_the_worst():
    report = month(3000, 400)
    unblamed = (Incident(kind="hang", summary=""),) * 500
    text = report_text(replace(report, incidents=unblamed + report.incidents))
    worst = [one for one in report.incidents if one.host == "gpu-007.rack-0"]
    rows = text.split("\nHOST ")[1].splitlines()
    assert rows[1].split()[:2] == ["gpu-007.rack-0", str(len(worst))]
    assert rows[9].startswith("and 393 more") and text.count("\n") < 80


def test_all_ranks_that_failed_alike_are_named(report):
    _, out, _ = report(with_incident(kind="exception", rank=1, ranks=[0, 1, 2]))
    assert "That goes for each of ranks 0-2." in out


def test_a_running_job_by_its_pid(jobs):
    job = jobs.run(
        "assert ATTEMPT, 'first try'\nmark('again')\nforever()",
        ranks=1,
        restarts=1,
        env={"PET_REPORT": None},
    )
    job.fact("again")
    out = jobs.start(sys.executable, "-m", "regroup", "report", job.pid).ends(0).out
    assert "running; 2 attempts, 1 incident." in out and "AssertionError: first try" in out
    job.signal(signal.SIGTERM)
    job.ends(143)


def test_a_report_may_outgrow_a_message():
    class Board:
        send = staticmethod(Channel.send)

    incident = Incident(kind="exception", summary="", traceback="x" * 32_000)
    report = Report(run_id="", incidents=(incident,) * (MAX_MESSAGE // 32_000 + 1))
    queries = Queries(JobSpec("", ("x",)), Board, lambda: report, lambda: Place(0), Overview)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        queries.take(Channel(theirs, Query), Query(report=True))
        _, [descriptor] = Channel(ours, JobStatus).take()
    with open(descriptor, "rb") as file:
        assert reading.read_report(file) == report
