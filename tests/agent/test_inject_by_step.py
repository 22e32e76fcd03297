"""`--inject` with step=."""

import re

import pytest

from regroup.core.drill.faults import Fault, parse_fault, spell_fault

# No collective and no pause: nothing but the fault's own wait keeps a rank at its step.
FAST = """
import regroup
for step in regroup.State().steps(50, every=1000):
    if ATTEMPT and not (FACTS / f"first{ATTEMPT}-{RANK}").exists():
        mark(f"first{ATTEMPT}-{RANK}", step)
"""


def test_spelling():
    fault = parse_fault("kill:step=3,after=0.5")
    assert fault == Fault("kill", after_s=0.5, step=3) == parse_fault(spell_fault(fault))


@pytest.mark.parametrize("step", ["0", "-1", "1.5", "", "²", "9" * 10])
def test_a_step_is_a_whole_number(step):
    with pytest.raises(ValueError, match="1 or more"):
        parse_fault(f"kill:step={step}")


def test_each_fault_strikes_once_at_its_step_and_the_job_resumes_there(jobs):
    flags = ["--inject=kill:rank=1,step=7", "--inject=raise:step=20", "--inject=kill:step=51"]
    job = jobs.run(FAST, restarts=3, flags=flags).ends(0)
    assert [(one["kind"], one["injected"]) for one in job.incidents] == [
        ("signal", True),
        ("exception", True),
    ]
    assert [job.fact(f"first{at}-{rank}") for at in (1, 2) for rank in (0, 1)] == [7, 7, 20, 20]
    assert re.findall(r'File ".*/(.*)"', job.incidents[1]["traceback"]) == ["train.py"]
    assert "did not fire: the job ended first; step=51" in job.err


def test_with_after_it_waits_for_both(jobs):
    script = """
    import regroup, torch.distributed as dist
    dist.init_process_group("gloo")
    for step in regroup.State().steps(4, every=1):
        if ATTEMPT:
            mark("first", step)
            break
        forever() if step == 3 else time.sleep(0.1)  # Long enough for after= alone to strike.
    """
    job = jobs.run(script, ranks=1, restarts=1, flags=["--inject=kill:after=0,step=3"]).ends(0)
    assert job.fact("first") == 3
