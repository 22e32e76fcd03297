"""Abort frees every wait, and another block can follow. These run under no launcher of ours."""

import sys

import pytest
from harness import GLOO, REGROUP, TORCHRUN, free_port, needs_torch
from torch.distributed import Store

LIBRARY = """
import datetime, socket, traceback
import torch, torch.distributed as dist
import regroup

def blocked_in_a_call():
    '''The main thread has been asleep at one instruction for a while: it waits for a peer.'''
    main, last = threading.main_thread(), None
    while True:
        frame = sys._current_frames()[main.ident]
        state = open(f"/proc/self/task/{main.native_id}/stat").read().rpartition(")")[2].split()[0]
        seen = (frame.f_code, frame.f_lasti, state)
        if seen == last and state == "S":
            return
        last = seen
        time.sleep(0.05)

def abort_when_blocked(before=lambda: None):
    def run():
        before()
        blocked_in_a_call()
        regroup.abort("enough")
    threading.Thread(target=run, daemon=True).start()

def works(**arguments):
    with regroup.process_group("gloo", **arguments):
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        assert total.item() == dist.get_world_size()
        dist.barrier()
"""


def start_ranks(jobs, *parts, ranks=2):
    """Each rank by hand, as Slurm or mp.spawn would; rank 0 hosts the store."""
    script = jobs.script(LIBRARY, *parts)
    (jobs.folder / "shared").mkdir()
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
        "TEST_FACTS": str(jobs.folder / "shared"),
    }
    started = [
        jobs.start(sys.executable, script, env=env | {"RANK": str(rank)}) for rank in range(ranks)
    ]
    for job in started:
        job.ends(0)
    return started


def test_abort_frees_every_kind_of_wait_and_the_peer_that_waits_for_it(jobs):
    """Rank 2 never comes. Rank 0 aborts, and rank 1 is in a receive from rank 0."""
    first, *_ = start_ranks(
        jobs,
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        one = lambda: torch.ones(3)
        many = lambda: [one() for _ in range(3)]
        def ddp():
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
            return lambda: model(one()).sum().backward()
        def fsdp():
            model = fully_shard(torch.nn.Linear(3, 3), mesh=init_device_mesh("cpu", (3,)))
            return lambda: model(one())
        def subgroup():
            group = dist.new_group([0, 2])
            return lambda: dist.all_reduce(one(), group=group)
        WAITS = {
            "all_reduce": lambda: lambda: dist.all_reduce(one()),
            "broadcast": lambda: lambda: dist.broadcast(one(), 2),
            "all_gather": lambda: lambda: dist.all_gather(many(), one()),
            "all_to_all": lambda: lambda: dist.all_to_all_single(one(), one()),
            "barrier": lambda: dist.barrier,
            "send": lambda: lambda: dist.send(one(), 2),
            "recv": lambda: lambda: dist.recv(one(), 2),
            "work": lambda: lambda: regroup.wait(dist.irecv(one(), 2), timeout=None),
            "new_group": lambda: dist.new_group,
            "ddp": ddp, "fsdp": fsdp, "subgroup": subgroup,
        }
        if not hasattr(dist.Store, "clone"):  # The next block would wait behind the aborted one.
            del WAITS["new_group"]
        for name, prepare in WAITS.items():
            try:
                with regroup.process_group("gloo"):
                    wait = prepare()
                    mark(f"{name}-ready{RANK}")
                    if RANK == 0:
                        abort_when_blocked(lambda: until(f"{name}-ready1", f"{name}-ready2"))
                        wait()
                    elif RANK == 1:
                        dist.recv(one(), 0)
                    else:
                        until(f"{name}-freed0", f"{name}-freed1")
                        raise KeyError
            except (regroup.Aborted, RuntimeError, KeyError) as error:
                assert type(error) is [regroup.Aborted, RuntimeError, KeyError][RANK], repr(error)
                assert RANK or error.reason == "enough"
                assert not dist.is_initialized() and sys.excepthook is sys.__excepthook__
                mark(f"{name}-freed{RANK}")
                print(name)
        works()
        """,
        ranks=3,
    )
    assert len(first.out.split()) == 11 + hasattr(Store, "clone")


SECOND_BLOCK = """
def fail_then_work(**arguments):
    def deep():
        raise ValueError("the original")
    for _ in range(3):
        try:
            with regroup.process_group("gloo", **arguments):
                dist.barrier()
                deep() if dist.get_rank() == 1 else dist.recv(torch.ones(1), 1)
        except ValueError as error:
            names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            assert names == ["fail_then_work", "deep"] and error.__context__ is None
        except RuntimeError:
            pass
        works(**arguments)
    print("done")
"""


@pytest.mark.parametrize("launcher", [REGROUP, TORCHRUN], ids=["regroup", "torchrun"])
def test_a_second_block_works_under_a_launcher(jobs, launcher):
    script = jobs.script(LIBRARY, SECOND_BLOCK, "fail_then_work()")
    job = jobs.start(*launcher, "--nproc-per-node=2", f"--master-port={free_port()}", script)
    assert job.ends(0).out.count("done") == 2


def test_a_second_block_works_under_spawn_with_every_kind_of_store(jobs):
    script = jobs.script(
        LIBRARY,
        SECOND_BLOCK,
        f"""
        def main(rank):
            place = {{"rank": rank, "world_size": 2}}
            fail_then_work(init_method="tcp://127.0.0.1:{free_port()}", **place)
            mine = dist.TCPStore("127.0.0.1", {free_port()}, 2, rank == 0)
            fail_then_work(store=mine, **place)
            mine.set("still", "mine")
            fail_then_work(store=dist.FileStore("given", 2), **place)
            fail_then_work(init_method=f"file://{{os.getcwd()}}/named", **place)
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
        """,
    )
    assert jobs.start(sys.executable, script).ends(0).out.count("done") == 8


def test_a_group_can_be_aborted_while_it_is_built_and_never_registers_later(jobs):
    start_ranks(
        jobs,
        f"""
        from torch.distributed.distributed_c10d import _world
        from regroup.torch_compat import threads
        def aborted(build):
            abort_when_blocked()
            try:
                build()
            except regroup.Aborted:
                assert not dist.is_initialized() and not _world.pg_map and not _world.group_count
            else:
                raise AssertionError("it was built")
        def block(**arguments):
            return lambda: regroup.process_group("gloo", **arguments).__enter__()

        # The store is not there.
        aborted(block(init_method="tcp://127.0.0.1:{free_port()}", rank=1, world_size=2, timeout=1))
        # A peer never comes, to a store that we host.
        aborted(block(init_method="tcp://127.0.0.1:{free_port()}", rank=0, world_size=2, timeout=1))
        # A peer gives its address and never connects. With the higher address, that is its part.
        store, before = dist.HashStore(), set(threads._running)
        class Halfway(dist.Store):
            def set(self, key, value):
                store.set(key, value)
                mark("halfway")
                forever()
        halfway, options = Halfway(), dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.2")]
        peer = (dist.PrefixStore("cpu/", dist.PrefixStore("0/", halfway)), 1, 2, options)
        threading.Thread(target=dist.ProcessGroupGloo, args=peer, daemon=True).start()
        until("halfway")
        # Plain torch calls are covered too, and the builder does not wait out its 30 minutes.
        aborted(lambda: dist.init_process_group("gloo", store=store, rank=0, world_size=2))
        while threads._running - before:
            time.sleep(0.005)
        # A peer comes after the abort: the builder that was left behind gets its group, too late.
        store, before = dist.HashStore(), set(threads._running)
        aborted(lambda: dist.init_process_group("gloo", store=store, rank=0, world_size=2))
        try:
            late = dist.PrefixStore("cpu/", dist.PrefixStore("0/", store))
            dist.ProcessGroupGloo(late, 1, 2, datetime.timedelta(seconds=0.5))
        except RuntimeError:
            pass  # The builder may already have hung up.
        while threads._running - before:
            time.sleep(0.005)
        assert not _world.pg_map and not _world.pg_names and not dist.is_initialized()
        works(store=dist.HashStore(), rank=0, world_size=1)
        os._exit(0)
        """,
        ranks=1,
    )


def test_the_users_sockets_and_files_are_never_touched(jobs):
    start_ranks(
        jobs,
        """
        import selectors
        server = socket.create_server(("127.0.0.1", 0))
        selector, pairs, built = selectors.EpollSelector(), [], threading.Event()
        def keep_opening():
            while not built.is_set() and len(pairs) < 200:
                pair = socket.create_connection(server.getsockname()), server.accept()[0]
                selector.register(pair[1], selectors.EVENT_READ)
                pairs.append(pair)
                time.sleep(0.001)
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, RANK == 0)
        opener = threading.Thread(target=keep_opening)
        opener.start()
        threading.Thread(target=selector.select, daemon=True).start()
        log = open(f"log{RANK}", "w")
        try:
            with regroup.process_group("gloo", store=store, rank=RANK, world_size=2):
                dist.new_group()
                built.set()
                opener.join()
                regroup.abort()
        except (regroup.Aborted, RuntimeError):
            built.set()
            opener.join()
        assert pairs
        for near, far in pairs:
            near.sendall(b"x")
            assert far.recv(1) == b"x"
        print("fine", file=log, flush=True)
        store.set(f"mine{RANK}", "works")
        mark(f"done{RANK}")
        until("done0", "done1")
        """,
    )


@pytest.mark.slow
@needs_torch("2.8", "Gloo ends the process if a peer hangs up while it connects")
def test_cycles_with_the_abort_at_random_moments_leave_nothing(jobs):
    start_ranks(
        jobs,
        """
        import gc, itertools, psutil, random
        chance, me, meetings = random.Random(RANK), psutil.Process(), itertools.count()
        def meet():
            number = next(meetings)
            mark(f"met{number}-{RANK}")
            until(f"met{number}-{1 - RANK}")
        def keep_aborting(over, delay):
            while not over.wait(delay):
                regroup.abort()
        works()
        meet()
        before = me.num_fds(), me.num_threads()
        for _ in range(100):
            over = threading.Event()
            aborter = threading.Thread(target=keep_aborting, args=(over, chance.random() / 70))
            aborter.start()
            try:
                # A builder that Gloo's own retries have left waiting ends by this timeout.
                with regroup.process_group("gloo", timeout=2):
                    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
                    dist.recv(torch.ones(1), 1 - RANK, group=group)
            except (regroup.Aborted, RuntimeError):
                over.set()
            aborter.join()
            meet()
        group = None
        works()
        meet()
        while me.num_fds() > before[0] or me.num_threads() > before[1]:
            gc.collect()
        meet()
        """,
    )


def test_under_regroup_run_an_abort_is_an_incident(jobs):
    job = jobs.run(
        GLOO,
        """
        import regroup
        def check_loss():
            regroup.abort("loss is NaN")
        try:
            mark(f"there{ATTEMPT}{RANK}")
            if RANK == 1:
                until(f"there{ATTEMPT}0")
                check_loss()
                check_loss()
            dist.barrier() if ATTEMPT else forever()
        finally:
            mark(f"flag{ATTEMPT}{RANK}", regroup.abort_flag().is_set())
        """,
        restarts=1,
    ).ends(1)
    assert [(i["kind"], i["rank"], i["summary"]) for i in job.incidents] == [
        ("abort", 1, "loss is NaN")
    ] * 2
    assert "in check_loss" in job.incidents[0]["traceback"] and job.fact("flag00")


def test_the_agent_sets_the_flag_of_a_rank_that_holds_the_gil(jobs):
    job = jobs.run(
        """
        import ctypes, regroup
        if RANK == 0:
            until("up")
            raise ValueError
        # A futex wait sleeps while the word is zero. PyDLL keeps the GIL meanwhile.
        import platform
        futex = {"x86_64": 202, "aarch64": 98}[platform.machine()]
        flag, nap = ctypes.c_void_p(regroup.abort_flag().address), (ctypes.c_long * 2)(0, 10**6)
        libc, sees = ctypes.PyDLL(None), regroup.abort_flag().is_set
        mark("up")
        sys.setswitchinterval(1000)
        while not sees():
            libc.syscall(futex, flag, 0, 0, nap)
        os.mkdir(FACTS / "seen")
        """
    ).ends(1)
    assert job.has("seen")
