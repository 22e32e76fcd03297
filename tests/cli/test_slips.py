"""Guessed commands, and flags that are empty, given twice, or written as for etcdctl."""

import pytest
from harness import REGROUP

from regroup.cli import flags, main
from regroup.cli.describe import describe
from regroup.core.spec import Refusal

WITH_VALUES = [name for name, takes_value in flags._takes_value(flags._OURS).items() if takes_value]


def described(*words):
    return describe(*flags.parse([*words, "x"], {}), {})[0]


def etcd(endpoint, conf=""):
    words = "--nnodes=2", "--rdzv-backend=etcd", "--rdzv-id=a", f"--rdzv-conf={conf}"
    return described(*words, f"--rdzv-endpoint={endpoint}").cluster


@pytest.mark.parametrize("blank", ["", " "])
@pytest.mark.parametrize("flag", sorted({*WITH_VALUES} - {"--report", "--preload"}))
def test_an_empty_value_is_refused(flag, blank):
    with pytest.raises(Refusal, match=flag):
        described(flag, blank)


@pytest.mark.parametrize(
    ("line", "status", "advice"),
    [
        ("stop", 2, "`kill` the PID"),
        ("rollback 40", 2, "`regroup restart --from STEP`"),
        ("train.py", 2, "`regroup run SCRIPT`"),
        ("report", 2, "a running job's pid"),
        ("restart step-00000040", 1, "goes after --from"),
    ],
)
def test_a_guessed_command_says_what_to_type(line, status, advice, capfd):
    assert main(line.split()) == status
    assert advice in capfd.readouterr().err


def test_exec_refuses_it_too():
    with pytest.raises(Refusal, match="--interface is empty"):
        flags.parse_exec(["--interface", "", "--", "x"])


def test_empty_values_that_were_released_or_are_torchruns_still_work():
    words = ["--report", "", "--preload=", "--rdzv-endpoint=", "--log-dir", ""]
    spec = described(*words)
    assert (spec.report, spec.preload) == (None, described().preload)
    assert flags.ignored([*words, "x", "--trace="]) == [
        f"{flag} is empty, and has no effect" for flag in ("--report", "--preload")
    ]
    assert flags.parse(["x"], {"PET_INTERFACE": ""})[0].interface is None


def test_the_last_of_two_counts_and_a_notice_quotes_neither():
    words = ["--nnodes=2", "--rdzv_conf", "join_timeout=7", "--rdzv-c=last_call_timeout=8"]
    assert described(*words).cluster == described(words[0], words[-1]).cluster
    assert flags.ignored([*words, "x"]) == [
        "--rdzv-conf is given 2 times, and only the last counts; join them with commas"
    ]


@pytest.mark.parametrize(
    "line",
    [
        "--max-restarts=1 --max-restarts=2 x",
        "--rdzv-conf=a=1 --rdzv-conf=a=1 x",
        "--rdzv-conf= --rdzv-conf=a=1 x",
        "--rdzv-conf=a=1 x --rdzv-conf=b=2",
    ],
)
def test_no_notice_where_nothing_is_lost_by_surprise(line):
    assert flags.ignored(line.split()) == []


@pytest.mark.parametrize(
    ("variable", "value", "line", "loses"),
    [
        ("PET_RDZV_CONF", "user=me,protocol=https", "--rdzv_conf join_timeout=7 x", True),
        ("PET_RDZV_CONF", "user=me", "--rdzv-conf= x", True),
        ("PET_RDZV_CONF", "join_timeout=1", "--rdzv-conf=user=me,join_timeout=7 x", False),
        ("PET_RDZV_CONF", "user=me", "x --rdzv-conf=join_timeout=7", False),
        ("PET_RDZV_CONF", "", "--rdzv-conf=join_timeout=7 x", False),
        ("PET_NO_RESTART_ON", "2,3", "--no-restart-on=2 x", True),
        ("PET_NO_RESTART_ON", "2,3", "--no-restart-on=2 --no-restart-on=3 x", False),
        ("PET_MAX_RESTARTS", "2", "--max-restarts=3 x", False),
    ],
)
def test_a_list_in_a_variable_that_loses_an_item_to_its_flag(variable, value, line, loses):
    notices = flags.replaced(line.split(), {variable: value})
    assert [variable in one and value not in one for one in notices] == [True] * loses


def test_the_launcher_prints_the_notices(jobs):
    words = "--on-incident=true", "--on-incident=false", "--rdzv-conf=join_timeout=7"
    job = jobs.start(*REGROUP, *words, "--no-python", "true", env={"PET_RDZV_CONF": "user=me"})
    assert "--on-incident is given 2 times, and only the last counts" in job.ends(0).err
    assert "--rdzv-conf replaces all of PET_RDZV_CONF" in job.err


def test_etcds_endpoints_may_be_urls():
    assert etcd("http://a:1, HTTP://[::1]:2/,http://b") == etcd("a:1,[::1]:2,b:2379")
    assert etcd("https://a,b") == etcd("https://a,b", "protocol=https") != etcd("a,b")
    assert etcd("https://a,b") == etcd("a,b", "protocol=https")


@pytest.mark.parametrize(
    ("endpoint", "conf", "why"),
    [
        ("http://a,https://b", "", "both http:// and https://"),
        ("http://a", "protocol=https", "asks for TLS"),
        ("http://a", f"cacert={__file__}", "asks for TLS"),
        ("https://a", "protocol=http", "asks for http"),
        ("etcd://a:1", "", "without etcd://"),
        ("etcd://a", "", "without etcd://"),
    ],
)
def test_a_url_that_is_refused(endpoint, conf, why):
    with pytest.raises(Refusal, match=why):
        etcd(endpoint, conf)


@pytest.mark.parametrize("files", [f"cacert={__file__}", f"cert={__file__},key={__file__}"])
@pytest.mark.parametrize(("conf", "tls"), [("{},protocol=http", False), ("protocol=http,{}", True)])
def test_tls_files_that_protocol_http_switches_off_are_named(files, conf, tls):
    words = "--nnodes=2", "--rdzv-backend=etcd", "--rdzv-id=a", f"--rdzv-conf={conf.format(files)}"
    spec, notices = describe(*flags.parse([*words, "x"], {}), {})
    assert spec.cluster.tls == tls
    assert any("not encrypted" in notice for notice in notices) != tls


def test_another_back_end_says_what_to_leave_out():
    with pytest.raises(Refusal, match="without http://"):
        described("--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=http://a:1")
