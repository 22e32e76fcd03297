"""What makes a warm start quick leaves memory as it was."""

import platform
import re
import sys

import pytest

KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


@pytest.mark.skipif(KERNEL < (5, 14), reason="this kernel cannot take page faults ahead of time")
def test_a_fork_takes_its_twins_faults_ahead_and_none_of_its_data(jobs):
    script = """
    import mmap, resource
    from regroup.process import pages
    PAGES = 4096
    heap = mmap.mmap(-1, PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    heap.write(b"p" * len(heap))
    pages.gather()
    def write(letter, start):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for page in range(start, PAGES, 2):
            heap[page * mmap.PAGESIZE] = ord(letter)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    if (twin := os.fork()) == 0:
        write("t", 0), mark("written"), until("standby"), os._exit(0)
    if os.fork() == 0:
        until("written")
        pages.copy_ahead(twin)
        mark("standby", [heap.find(b"t"), write("s", 0) / PAGES, write("s", 1) / PAGES])
        os._exit(0)
    os.wait(), os.wait()
    """
    found, copied, shared = jobs.start(sys.executable, jobs.script(script)).ends(0).fact("standby")
    assert found == -1 and copied < 0.05 and shared >= 0.5
