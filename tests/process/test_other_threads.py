"""Reading a running thread's frames."""

import gc
import sys
import threading

from harness import OUR_SOURCE, ROOT

from regroup.process import other_threads

READS = """
import gc, traceback
from regroup.process import other_threads
class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0.0002)  # It drops the GIL, as torch's destructors do.
def narrow(left):
    return narrow(left - 1) + 1 if left else sum(range(50))
def wide(left):
    a = b = c = d = e = [left]
    return wide(left - 1) if left else 0
def read(main=threading.get_ident()):
    for turn in range(1000):
        Garbage(), [[] for _ in range(turn % 23)]
        frame = other_threads.frame_of(main) if turn % 2 else other_threads.frames()[main]
        assert [one.f_code.co_name for one, _ in traceback.walk_stack(frame)][-1] == "<module>"
        time.sleep(0)
    mark("read", gc.isenabled())
gc.set_threshold(20), sys.setswitchinterval(1e-4)
(reader := threading.Thread(target=read)).start()
while reader.is_alive():
    narrow(40), wide(25)
"""


def test_no_destructor_lets_the_thread_leave_a_frame_that_is_being_read(jobs):
    assert jobs.start(sys.executable, jobs.script(READS)).ends(0).fact("read") is True


def test_a_collector_that_the_script_has_switched_off_stays_off():
    gc.disable()
    try:
        assert threading.get_ident() in other_threads.frames() and not gc.isenabled()
    finally:
        gc.enable()


def test_the_readers_own_thread_stands_where_it_called():
    own = threading.get_ident()
    assert other_threads.frames()[own] is other_threads.frame_of(own) is sys._getframe()


def test_nothing_else_reads_other_threads():
    sources = (ROOT / OUR_SOURCE).rglob("*.py")
    assert [one.name for one in sources if "sys._current_" in one.read_text()] == [
        "other_threads.py"
    ]
