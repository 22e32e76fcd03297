"""Looking from outside at a rank."""

import os
import sys

import psutil
from harness import wait_until

from regroup.agent.examine import Examination

BUSY = """
from regroup.worker.launch import exits
def deep(left):
    return left and sum(deep(left - 1) for _ in (0,))
def churn():
    while True:
        (thread := threading.Thread(target=deep, args=(30,))).start(), thread.join()
def freezes():
    mark("started", [exits.catch_crashes(), other.native_id])
    while True:
        os.kill(os.getpid(), signal.SIGSTOP)
(other := threading.Thread(target=churn, daemon=True)).start()
freezes()
"""


def test_a_stopped_rank_is_woken_for_its_stack_and_no_running_threads_is_read(jobs):
    job = jobs.start(sys.executable, jobs.script(BUSY))
    number, thread = job.fact("started")
    process = psutil.Process(job.pid)
    with open(f"/proc/{job.pid}/fd/{number}") as dumps:
        for _ in range(20):
            job.wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "a stop")
            size = os.fstat(dumps.fileno()).st_size
            examination = Examination(job.pid, thread, dumps.fileno(), wake=True)
            wait_until(lambda: b"<module>" in os.pread(dumps.fileno(), 9999, size), "a stack")  # noqa: B023
            assert [frame.function for frame in examination.read().stack][-1:] == ["freezes"]
        assert "churn" not in dumps.read()
    job.process.kill()
    job.ends(-9)
