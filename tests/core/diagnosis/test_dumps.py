"""Reading what faulthandler has written."""

from regroup.core.diagnosis import stacks

DUMP = """
Current thread 0x01 (most recent call first):
  File "/src/regroup/worker/monitor/spots.py", line 30 in spot_of
  File "/src/regroup/worker/monitor/probe.py", line 196 in _run

Thread 0x02 (most recent call first):
  File "train.py", line 7 in <module>
  File "/src/regroup/worker/boot.py", line 9 in run
"""


def test_our_frames_are_shown_only_for_a_crash_on_a_thread_of_our_own():
    assert [one.function for one in stacks.read_dump(DUMP, current=True)] == ["_run", "spot_of"]
    assert [one.function for one in stacks.read_dump(DUMP, current=False)] == ["<module>"]
