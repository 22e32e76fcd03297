"""Scripts that know nothing of regroup have the results that they have under torchrun."""

from harness import TORCHRUN
from stacks import LIBRARIES

NAMES = ["accelerate", "trainer", "lightning", "fabric", "fsdp2"]
ALL = """
for name, train in STACKS.items():
    mark(f"{name}{RANK}", train())
dist.barrier()
dist.destroy_process_group()
"""

# Each library starts a group of its own here, and is interrupted once.
RESTARTABLE = """
import regroup
def meet(step):
    if step == 2 and RANK == 1 and regroup.attempt() == number:
        raise ValueError(name)

for number, (name, train) in enumerate(STACKS.items()):
    mark(f"again-{name}{RANK}", regroup.restartable(abort_timeout=60)(train)())
"""

# Lightning catches both the victim's error and SIGTERM, so its verdict is the one in doubt.
VERDICT = """
def meet(step):
    if step == 2 and RANK == 1:
        raise ValueError("in Lightning")
with_lightning()
"""


def test_five_stacks(jobs):
    script = jobs.script(LIBRARIES, ALL, name="plain.py")
    theirs = jobs.start(*TORCHRUN, "--standalone", "--nproc-per-node=2", script).ends(0)
    ours = jobs.run(LIBRARIES, ALL, RESTARTABLE, VERDICT, restarts=5).ends(1)
    for fact in (f"{name}{rank}" for name in NAMES for rank in (0, 1)):
        assert ours.fact(fact) == ours.fact(f"again-{fact}") == theirs.fact(fact), fact
    verdicts = [(each["rank"], each["summary"], each["victims"]) for each in ours.incidents]
    assert verdicts == [(1, f"ValueError: {name}", [0]) for name in (*NAMES, "in Lightning")]
    assert [each["recovery"] for each in ours.incidents] == ["in-process"] * 5 + ["none"]
