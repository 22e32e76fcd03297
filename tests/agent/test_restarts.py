"""Each attempt starts clean."""

import psutil
from harness import GLOO, free_port


def test_twenty_restarts_never_see_an_earlier_store_and_the_agent_stays_flat(jobs):
    port = free_port()
    job = jobs.run(
        """
        import torch, torch.distributed as dist
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        assert store.add(f"visits{RANK}", 1) == 1
        if RANK == ATTEMPT % 3:  # It is late: the others are already in init.
            until(*(f"init{ATTEMPT}-{rank}" for rank in range(3) if rank != RANK))
        mark(f"init{ATTEMPT}-{RANK}", int(os.environ["MASTER_PORT"]))
        dist.init_process_group("gloo")
        dist.barrier()
        if ATTEMPT in (2, 19):
            until(f"go{ATTEMPT}")
        if RANK == 0 and ATTEMPT < 20:
            raise ValueError(f"fault {ATTEMPT}")
        dist.barrier()
        """,
        ranks=3,
        restarts=20,
        flags=[f"--master-port={port}"],
    )
    counts = []
    for attempt in (2, 19):
        job.said(f"attempt {attempt} is up")
        job.wait_for(lambda: len(job.named("standby")) == 3, "the standbys")
        listeners = [
            connection.laddr.ip
            for store in job.named("store")
            for connection in store.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert set(listeners) == {"127.0.0.1"}
        counts.append(psutil.Process(job.pid).num_fds())
        job.tell(f"go{attempt}")
    job.ends(0)
    assert [i["summary"] for i in job.incidents] == [f"ValueError: fault {n}" for n in range(20)]
    ports = [job.fact(f"init{attempt}-0") for attempt in range(21)]
    assert ports[0] == port and len(set(ports)) == 21
    assert abs(counts[1] - counts[0]) <= 2  # The report's file may be open, or a new socket.


def test_a_listed_status_ends_the_job_whatever_the_budget(jobs):
    job = jobs.run("sys.exit(40 + ATTEMPT)", restarts=9, flags=["--no-restart-on=7,41"]).ends(41)
    assert job.report["attempts"] == 2 and "--no-restart-on" in job.err


def test_the_same_failure_backs_off_and_a_stop_ends_the_wait(jobs):
    job = jobs.run(GLOO, "assert RANK == 0, 'outage'\ndist.barrier()", restarts=100)
    job.said("Restarting in 2 s")
    job.process.terminate()
    assert job.ends(143).err.count("Restarting (") == 2 and "Restarting in 1 s" in job.err
