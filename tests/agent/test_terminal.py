"""A job in a terminal: Ctrl-C, Ctrl-Z and the debugger."""

import contextlib
import fcntl
import os
import pty
import signal
import termios
import threading

import psutil
from harness import wait_until


class Terminal:
    """A job in the foreground of a terminal of its own."""

    def __init__(self, jobs, *parts, **options):
        self.fd, theirs = pty.openpty()
        self.screen = ""
        self.job = jobs.run(
            *parts,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            env={"TERM": "xterm", "NO_COLOR": None},
            **options,
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self.fd, 65536):
                self.screen += data.decode(errors="replace")

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def shows(self, text):
        wait_until(lambda: text in self.screen, repr(text))

    def ends(self, status):
        self.job.ends(status)
        self._reader.join()
        os.close(self.fd)


def test_the_first_ctrl_c_is_graceful_and_the_second_final(jobs):
    terminal = Terminal(
        jobs,
        """
        try:
            mark(f"up{RANK}", [sys.stdout.isatty(), os.getsid(0) == os.getpid()])
            forever()
        finally:
            mark(f"graceful{RANK}")
            if RANK:
                forever()
        """,
        restarts=3,
        flags=["--shutdown-timeout=1000"],
    )
    job = terminal.job
    assert job.fact("up0") == job.fact("up1") == [True, True]
    terminal.type("\x03")
    job.fact("graceful0"), job.fact("graceful1")
    terminal.type("\x03")
    terminal.ends(130)
    assert "Traceback" not in terminal.screen and "\x1b[1;36mregroup:" in terminal.screen
    assert (job.report["outcome"], job.report["attempts"]) == ("stopped", 1)


def test_ctrl_z_suspends_the_ranks_and_fg_resumes_them(jobs):
    terminal = Terminal(jobs, "mark(f'up{RANK}', os.getpid())\nuntil('go')")
    job = terminal.job
    processes = [psutil.Process(pid) for pid in (job.fact("up0"), job.fact("up1"), job.pid)]
    terminal.type("\x1a")
    wait_until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in processes), "the stop")
    job.tell("go")
    job.signal(signal.SIGCONT)
    terminal.ends(0)


def test_breakpoint_works_and_quitting_it_ends_the_job(jobs):
    terminal = Terminal(jobs, "answer = 6\nbreakpoint() if RANK else forever()\npass", restarts=3)
    terminal.shows("(Pdb)")
    terminal.type("p answer * 1111\n")
    terminal.shows("6666")
    terminal.type("q\ny\n")  # Python 3.14 asks again.
    terminal.ends(1)
    assert terminal.job.report["attempts"] == 1 and "debugger was quit" in terminal.screen
