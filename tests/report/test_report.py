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

from regroup.agent.queries import Queries
from regroup.cli import main
from regroup.core import figures
from regroup.core.diagnosis.incident import Incident, OtherError, Party
from regroup.core.report import Report, Span
from regroup.core.spec import JobSpec, Place
from regroup.core.status import JobStatus, Query
from regroup.process.channel import MAX_MESSAGE, Channel
from regroup.report import reading
from regroup.report.page import page
from regroup.report.summary import report_text

STORED = (ROOT / "tests/formats/report-1.json").read_text()
REPORT = json.loads(STORED)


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
    assert status == 0 and "succeeded; 5 attempts, 4 incidents" in out and "99.2% of 37.6 s" in out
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


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(list(places(REPORT))), VALUES), max_size=3))
def test_absurd_values_are_refused_or_shown_sanely(changes):
    changed = copy.deepcopy(REPORT)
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
    assert report_text(report).encode() and 0 <= ((times and times.useful) or 0) <= 1


def test_users_text_stays_text_in_the_terminal(report):
    text = "\x1b[2J\r\u202e[red]\nJob forged: succeeded"
    out = report(with_incident(summary=text, host=text, traceback=text, notes=[text]))[1]
    assert not set(out) & set("\x1b\r\u202e") and "[red]" in out and "\nJob forged" not in out


def test_control_characters_and_lone_surrogates_are_spelt_out_in_the_page():
    text = "<b>\x1b\u202e\udcff{{ 1 }}"
    others = {"parties": (Party((0,), text, text),), "other_errors": (OtherError((0,), "", text),)}
    odd = Incident(kind="exit", summary=text, host=text, traceback=text, notes=(text,), **others)
    for count in (1, 1000):
        incidents = (msgspec.structs.replace(odd, at=1),) * count
        html = page(Report(run_id=text, incidents=incidents, timeline=(Span(0, 0, 2, 1, 1),)))
        assert not set(html) & set("\x1b\u202e\udcff") and "<b>\\x1b" not in html
        assert r"<pre>&lt;b&gt;\x1b\u202e\udcff{{ 1 }}</pre>" in html


def test_where_the_time_went():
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
    assert times.useful == pytest.approx(0.83)
    assert figures.down_shares(times, 4) == pytest.approx([0.2, 0.48, 0, 0])
    assert figures.times(report).end == 150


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
    queries = Queries(JobSpec("", ("x",)), Board, lambda: report, lambda: Place(0))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        queries.take(Channel(theirs, Query), Query(report=True))
        _, [descriptor] = Channel(ours, JobStatus).take()
    with open(descriptor, "rb") as file:
        assert reading.read_report(file) == report
