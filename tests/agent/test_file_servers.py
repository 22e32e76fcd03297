"""Storage that never answers holds up the rank that touches it, and never the launcher."""

import signal

from harness import REGROUP

# While a file is leased, the kernel makes whoever else opens it wait.
LEASE = """
import fcntl
def stall(path):
    signal.signal(signal.SIGIO, lambda *_: mark("stalled"))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    fcntl.fcntl(os.open(path, os.O_RDWR | os.O_CREAT), fcntl.F_SETLEASE, fcntl.F_WRLCK)
"""


def test_a_stop_is_heard_while_the_directorys_lock_is_awaited(jobs):
    script = """
    import regroup
    stall("kept/.regroup.lock")
    list(regroup.State().steps(1, directory="kept"))
    mark("done")
    """
    job = jobs.run(LEASE, script, ranks=1)
    job.fact("stalled")
    job.signal(signal.SIGTERM)
    assert not job.ends(143).has("done")


def test_a_stop_is_heard_while_the_next_attempts_log_is_awaited(jobs):
    script = """
    folder = os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"]).replace("pt_0", "pt_1")
    mark(f"log{ATTEMPT}", os.path.join(folder, "stdout.log"))
    until("leased")
    sys.exit(3)
    """
    flags = ["--log-dir=logs", "--redirects=1", "--shutdown-timeout=1"]
    job = jobs.run(script, ranks=1, restarts=1, flags=flags)
    holding = jobs.script(LEASE, "stall(sys.argv[1]), mark('leased'), until('end')", name="hold.py")
    holder = jobs.start(REGROUP[0], holding, job.fact("log0"), facts=job.facts)
    job.fact("stalled")
    job.signal(signal.SIGTERM)
    assert not job.ends(143).has("log1")
    holder.tell("end")
    holder.ends(0)


def test_an_error_file_that_cannot_be_opened_is_done_without(jobs):
    job = jobs.run("os.mkfifo(os.environ['TORCHELASTIC_ERROR_FILE']), os._exit(7)", ranks=1)
    assert job.ends(7).incident["kind"] == "exit"


def test_a_rank_whose_log_folder_cannot_be_made_writes_to_the_console(jobs):
    script = """
    print("in attempt", ATTEMPT)
    if path := os.environ["TORCHELASTIC_ERROR_FILE"]:
        (pathlib.Path(path).parents[2] / "attempt_1").touch()
        raise ValueError
    """
    job = jobs.run(script, ranks=1, restarts=1, flags=["--log-dir=logs", "--tee=1"]).ends(0)
    assert "in attempt 1" in job.out and "cannot make the log folder" in job.err
