"""Hangs and mismatches on NCCL, and healthy jobs that must not be taken for either."""

import pytest
from cards import CUDA, PLAIN, RESTARTABLE, blames, either_way

SOON = ["--hang-timeout=3"]
RING = """
def ring():
    send = dist.P2POp(dist.isend, ones(), (RANK + 1) % SIZE)
    receive = dist.P2POp(dist.irecv, ones(), (RANK - 1) % SIZE)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
def uneven():
    dist.all_gather([ones(rank + 1) for rank in range(SIZE)], ones(RANK + 1))
def transfer():
    (dist.send if RANK else dist.recv)(ones(), 1 - RANK)
"""


@pytest.mark.parametrize(
    ("call", "flags"),
    [(PLAIN, []), (RESTARTABLE, []), (RESTARTABLE, ["--hang-timeout=1000"])],
    ids=["plain", "restartable", "longer-hang-timeout"],
)
def test_a_hang_ends_at_torchs_timeout(jobs, backend, call, flags):
    script = """
    def main():
        join(timeout_s=100 if regroup.attempt() else 5)  # A new process may be slow to come.
        for step in range(4):
            if first_try(1) and step == 2:
                forever()
            assert total() == 2
    """
    job = jobs.run(CUDA, script, call, restarts=1, flags=flags).ends(0)
    assert blames(job) == ("hang", 1) and "all_reduce" in job.incident["summary"]
    assert "forever" in job.incident["traceback"] and job.incident["other_errors"] == []


@pytest.mark.parametrize(("late", "eager"), [(0, False), (1, False), (1, True)])
def test_a_rank_that_never_reaches_its_first_collective(jobs, backend, late, eager):
    script = f"""
    def main():
        join(eager={eager})
        if first_try({late}):
            forever()
        DDP(new_model().to(DEVICE))
    """
    env = {"PET_PRELOAD": None}  # Or a new process would be late too, for DDP's imports.
    job = jobs.run(CUDA, script, RESTARTABLE, restarts=1, flags=SOON, env=env).ends(0)
    assert blames(job) == ("hang", late)


@pytest.mark.parametrize(
    "group",
    [
        "dist.split_group(split_ranks=[[0, 1], [2, 3]])",
        "dist.device_mesh.init_device_mesh('cuda', (2, 2)).get_group(1)",
    ],
    ids=["split_group", "mesh"],
)
def test_groups_that_are_split_off(jobs, backend, group):
    script = f"""
    join(eager=True)
    pair = {group}
    for step in range(5):
        if (RANK, step) == (3, 3):
            forever()
        total(pair), total()
    """
    job = jobs.run(CUDA, script, ranks=4, flags=SOON).ends(124)
    assert blames(job) == ("hang", 3) and job.incident["ranks"] == [3]


def test_hosts_that_run_ahead_in_a_mesh(jobs, backend):
    script = """
    join(eager=True)
    mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2))
    rows, columns = mesh.get_group(1), mesh.get_group(0)
    total(rows), total(columns)
    x = ones()
    dist.all_reduce(x, group=rows)
    if RANK == 3:
        x.item(), forever()
    if RANK == 1:  # All that it waits for has been queued by its peer, behind other work.
        dist.all_reduce(x, group=rows)
        x.item(), forever()
    if RANK == 2:
        dist.all_reduce(x, group=rows)
    dist.all_reduce(x, group=columns)
    if RANK == 0:
        dist.all_reduce(x, group=rows)
    x.item()
    """
    job = jobs.run(CUDA, script, ranks=4, flags=SOON).ends(124)
    assert blames(job) == ("hang", 3) and job.incident["ranks"] == [3]


@pytest.mark.parametrize(
    ("before", "stuck"),
    [
        ("[transfer] * 2 + [total] * 9", "transfer"),
        ("[total] * 2 + [transfer] * 9", "total"),
        ("[total] * 2 + [transfer] * 3", "total"),
        ("[total, ring, uneven]", "total"),
        ("[total, ring]", "ring"),
        ("[total]", "transfer"),
    ],
    ids=["recv", "collective", "equal-counts", "after-coalesced", "batch", "first-recv"],
)
def test_a_group_with_transfers_and_collectives(jobs, backend, before, stuck):
    script = f"""
    join(timeout_s=6)
    for call in {before}:
        call()
    torch.cuda.synchronize()
    if RANK == 1:
        forever()
    {stuck}()
    torch.cuda.synchronize()
    """
    job = jobs.run(CUDA, RING, script).ends(124)
    if backend == "nccl2" and stuck != "total" and before != "[total]":
        assert blames(job) == ("hang", None) and "culprit is unknown" in job.err
    else:
        assert blames(job) == ("hang", 1)


@pytest.mark.parametrize("call", ["uneven", "ring"])
def test_coalesced_calls_are_no_mismatch(jobs, backend, call):
    script = f"""
    join()
    total(), {call}()
    for _ in range(15):
        total()
    if RANK == 1:
        until("noticed")
    total()
    dist.destroy_process_group()
    """
    job = jobs.run(CUDA, RING, script, flags=["--hang-timeout=10"])
    job.said("only a notice")
    job.tell("noticed")
    assert job.ends(0).incidents == [] and "still waiting: rank 1" in job.err


@either_way
@pytest.mark.parametrize("odd", ["dist.broadcast(x, 0)", "dist.all_reduce(x := ones(7))"])
def test_a_mismatch(jobs, backend, call, odd):
    script = f"""
    def main():
        join()
        total(), dist.broadcast(x := ones(), 0)
        {odd} if first_try(2) else dist.all_reduce(x)
        x.sum().item()
    """
    job = jobs.run(CUDA, script, call, ranks=3, restarts=1).ends(0)
    assert blames(job) == ("mismatch", 2)


def test_with_blocking_wait(jobs):
    script = """
    join()
    for step in range(4):
        if (RANK, step) == (1, 3):
            forever()
        total()
    """
    job = jobs.run(CUDA, script, flags=SOON, env={"TORCH_NCCL_BLOCKING_WAIT": "1"}).ends(124)
    assert blames(job) == ("hang", 1)


def test_a_stopped_rank_is_not_waited_for(jobs):
    script = """
    def main():
        join(timeout_s=100 if regroup.attempt() else 5)
        total()
        if first_try(1):
            os.kill(os.getpid(), signal.SIGSTOP)
        total()
    """
    job = jobs.run(CUDA, script, RESTARTABLE.replace("100", "1000"), restarts=1).ends(0)
    assert blames(job) == ("hang", 1) and "is stopped" in job.err


def test_the_straggler_is_named_though_every_host_has_work_pending(jobs, backend):
    script = """
    join()
    x = ones()
    while True:
        for _ in range(5):
            time.sleep(0.03 * RANK)
            dist.all_reduce(x.fill_(1))
        x.item()
    """
    job = jobs.run(CUDA, script)
    job.said("is a straggler")
    job.signal(15)
    assert [one["rank"] for one in job.ends(143).report["stragglers"]] == [1]


@pytest.mark.parametrize("last", ["total()", "transfer()"])
def test_a_rank_may_leave_while_its_peers_gpu_is_still_busy(jobs, backend, last):
    script = f"""
    join()
    total(), transfer()
    if RANK == 0 and "{last}" == "transfer()":
        torch.cuda._sleep(4_000_000_000)
    {last}
    if RANK == 0:
        torch.cuda._sleep(4_000_000_000)
    torch.cuda.synchronize()
    dist.destroy_process_group()
    """
    assert jobs.run(CUDA, RING, script).ends(0).incidents == []


def test_a_script_that_ends_ahead_of_a_collective_which_its_peer_never_joins(jobs, backend):
    script = """
    join()
    total()
    if RANK == 0:
        dist.all_reduce(ones())
    """
    assert blames(jobs.run(CUDA, script).ends(1)) == ("exit", 1)


def test_a_hang_behind_which_torch_save_waits(jobs, backend):
    script = """
    join()
    total()
    if RANK == 1:
        forever()
    pathlib.Path("x.pt").write_text("the last good one")
    dist.all_reduce(x := ones())
    torch.save({"x": x}, "x.pt")
    """
    assert blames(jobs.run(CUDA, script, flags=SOON).ends(124)) == ("hang", 1)
    assert (jobs.folder / "x.pt").read_text() == "the last good one"


def test_a_long_queue_of_graphs_is_no_hang_but_one_that_stops_is(jobs, backend):
    script = """
    join(eager=True)
    total()
    x, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(100_000_000)
        dist.all_reduce(x.fill_(1))
    for _ in range(60):
        graph.replay()
    mark(f"through{RANK}", x.item()), total()
    if RANK == 1:
        forever()
    graph.replay()
    x.item()
    """
    job = jobs.run(CUDA, script, flags=SOON).ends(124)
    assert job.has("through0") and job.incident["kind"] == "hang"
