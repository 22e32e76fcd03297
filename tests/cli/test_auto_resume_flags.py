"""The launcher's side of --auto-resume: what ranks are given, and which nodes are admitted."""

import json
import os
import sys

import pytest

from regroup.cli.describe import describe
from regroup.cli.flags import parse
from regroup.core.job.assigning import Member, objection
from regroup.core.spec import Refusal


def spec_of(line, **variables):
    return describe(*parse([*line.split(), "x"], variables), variables)[0]


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", None),
        ("--auto-resume", {}),
        ("--auto-resume-frozen keep", {}),
        ("--auto_resume_frozen omit", {"frozen": "omit"}),
        ("--auto-resume-dir ckpt", {"directory": os.path.abspath("ckpt")}),
        (
            "--auto-resume-dir /a --auto-resume-keep 1 --auto-resume-keep-every 500",
            {"directory": "/a", "keep": 1, "keep_every": 500},
        ),
    ],
)
def test_the_flags_become_the_callbacks_arguments(line, options):
    environment = spec_of(line, REGROUP_AUTO_RESUME='{"every": 5}').environment
    assert json.loads(environment.get("REGROUP_AUTO_RESUME", "null")) == options


@pytest.mark.parametrize("flag", ["--auto-resume-keep", "--auto-resume-keep-every"])
def test_keeping_needs_a_folder_and_a_number_above_zero(flag):
    with pytest.raises(Refusal, match=f"{flag} says .* give --auto-resume-dir too"):
        spec_of(f"--auto-resume {flag} 2")
    for number in ("0", "-1", "all"):
        with pytest.raises(Refusal, match="is not a whole number, 1 or more"):
            spec_of(f"--auto-resume-dir /a {flag}={number}")


@pytest.mark.parametrize(
    ("node", "job", "words"),
    [
        ("", "", ""),
        ("--auto-resume", "--auto-resume-frozen keep", ""),
        ("--auto-resume", "", "this node has --auto-resume and the job has no --auto-resume;"),
        ("", "--auto-resume", "this node has no --auto-resume and the job has --auto-resume;"),
        ("--auto-resume-dir /a", "--auto-resume-dir /b", '"/a"'),
    ],
)
def test_nodes_have_to_agree(node, job, words):
    member = Member("name", "host", 1, 1, terms=spec_of(node).terms)
    reason = objection(member, spec_of(job).terms, {}, begun=False)
    assert words in reason and bool(words) == bool(reason)


def test_a_drill_leaves_the_real_directory_alone(jobs):
    script = jobs.script("""
        mark("options", json.loads(os.environ["REGROUP_AUTO_RESUME"]))
        forever()
    """)
    drill = (sys.executable, "-m", "regroup", "drill", "--log-dir=logs", "--inject=kill:after=99")
    job = jobs.start(*drill, script, env={"PET_AUTO_RESUME_DIR": "real"})
    assert job.fact("options")["directory"].startswith(f"{jobs.folder}/logs/regroup-drill-")
    job.process.terminate()
    job.ends(143)
