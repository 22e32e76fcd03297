"""What the default interval between snapshots goes by."""

from regroup.core.overlap import Costs


def test_an_unusual_snapshot_counts_only_while_no_other_is_known():
    costs = Costs()
    costs.note(6.0, unusual=True)
    assert costs.mean_s == 6.0
    costs.note(1.0)
    costs.note(6.0, unusual=True)
    costs.note(2.0)
    assert costs.mean_s == 1.5


# Counted, those 2 s would put the next snapshot off for longer than the loop lasts.
SLOW_AFTER_THE_RESTART = """\
import regroup
kept, step = set(), None
class Part:
    def state_dict(self):
        if step is not None:
            time.sleep(2 * (ATTEMPT and not kept))
            kept.add(step)
        return {}
    def load_state_dict(self, state):
        pass
for step in regroup.State(part=Part()).steps(3000):
    time.sleep(0.01)
    if len(kept) == 3:
        assert ATTEMPT, "a fault on purpose"
        mark("kept", sorted(kept))
        break
"""


def test_the_slow_first_snapshot_after_a_restart_does_not_put_off_the_next_ones(jobs):
    job = jobs.run(SLOW_AFTER_THE_RESTART, ranks=1, restarts=1).ends(0)
    assert len(job.incidents) == 1 and job.has("kept")
