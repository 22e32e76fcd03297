"""What a restart in place resets, and what it keeps."""

import pytest
from in_place import START, restart_modes


def test_memory_threads_and_descriptors_stay_flat(jobs):
    job = jobs.run(
        START,
        """
        import psutil, weakref
        from regroup.torch_compat import threads
        me, tensors = psutil.Process(), []
        @regroup.restartable
        def main():
            attempt = join()
            assert all(tensor() is None for tensor in tensors)
            circle = [torch.ones(10_000_000), dist.new_group()]
            circle.append(circle)
            tensors.append(weakref.ref(circle[0]))
            dist.barrier(circle[1])
            if attempt in (5, 40):
                # Old groups and their connections go on threads of their own. Wait for those.
                loops = lambda: sum(b"gloo_tcp" in open(f"/proc/self/task/{t}/comm", "rb").read()
                                    for t in os.listdir("/proc/self/task"))
                while True:
                    try:
                        if loops() == 2 and not threads._running: break
                    except OSError: pass
                mark(f"use{attempt}-{RANK}", [me.num_fds(), me.num_threads(), me.memory_info().rss])
            dist.barrier()
            if attempt < 40 and RANK == attempt % 2:
                raise ValueError(attempt)
            dist.barrier()
        main()
        """,
        restarts=40,
    ).ends(0)
    assert restart_modes(job) == ["in-process"] * 40
    (fds, threads, rss), late = job.fact("use5-0"), job.fact("use40-0")
    assert late[0] == fds and late[1] <= threads + 2 and late[2] < rss + 20e6


def test_ddp_fsdp_tensor_parallelism_and_compile_work_after_a_restart(jobs):
    job = jobs.run(
        START,
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
        from torch.distributed.tensor.parallel import parallelize_module
        compiles = []
        def backend(graph, inputs):
            compiles.append(regroup.attempt())
            return graph
        class Net(torch.nn.Sequential):
            def forward(self, x):
                return self[1](self[0](x).relu())
        def net():
            torch.manual_seed(0)
            return Net(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))
        @regroup.restartable
        def main():
            attempt = join()
            mesh = init_device_mesh("cpu", (2,))
            x = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
            assert (x + x).device_mesh is mesh
            models = [
                torch.nn.parallel.DistributedDataParallel(net()),
                fully_shard(net(), mesh=mesh),
                parallelize_module(net(), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()}),
                torch.compile(torch.nn.parallel.DistributedDataParallel(net()), backend=backend),
            ]
            losses = []
            for model in models:
                optimizer = torch.optim.AdamW(model.parameters())
                for _ in range(2):
                    loss = model(torch.ones(2, 4)).square().sum()
                    loss.backward()
                    optimizer.step()
                losses.append(loss.item())
            mark(f"losses{attempt}-{RANK}", [losses, list(compiles)])
            dist.barrier()
            if attempt < len(models):
                assert RANK == 0, attempt
                while True:
                    models[attempt](torch.ones(2, 4)).sum().backward()
        main()
        """,
        restarts=4,
        env={"PET_PRELOAD": None},
    ).ends(0)
    assert restart_modes(job) == ["in-process"] * 4
    first = job.fact("losses0-0")
    assert first[1] and all(job.fact(f"losses{attempt}-0") == first for attempt in range(1, 5))


def test_one_tracker_run_on_rank_zero_however_often_the_job_restarts(jobs):
    pytest.importorskip("tensorboard", reason="only the dev extra has it")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = jobs.run(
        START,
        """
        from torch.utils.tensorboard import SummaryWriter
        @regroup.restartable
        def main():
            attempt = join()
            writer = regroup.on_rank_zero(lambda: SummaryWriter(f"runs/{regroup.run_id()}"))
            assert (writer is None) == (RANK > 0)
            print(f"rank {RANK} speaks\\n", end="")
            if writer:
                writer.add_scalar("attempt", attempt, attempt)
                writer.flush()
            dist.barrier()
            if (attempt, RANK) == (1, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            assert attempt or RANK
        main()
        """,
        restarts=2,
        flags=["--rdzv-id=mine"],
    ).ends(0)
    [events] = jobs.folder.glob("runs/*/*")
    scalars = EventAccumulator(str(events)).Reload().Scalars("attempt")
    assert events.parent.name == "mine" and [scalar.step for scalar in scalars] == [0, 1, 2]
    assert job.out.count("rank 1 speaks") == 3


def test_looking_through_all_objects_compares_no_class_of_the_scripts(jobs):
    job = jobs.run(
        START,
        """
        import types
        class Unit(type):
            def __eq__(cls, other): return cls.symbol == other.symbol
            def __hash__(cls): return hash(cls.symbol)
        class Metre(metaclass=Unit): symbol = "m"
        engines = sys.modules["deepspeed.runtime.engine"] = types.ModuleType("engine")
        engines.DeepSpeedEngine = type("DeepSpeedEngine", (), {})
        lengths = []
        @regroup.restartable
        def main():
            lengths.append(Metre())
            if join() == 0:
                forever() if RANK else 1 / 0
        main()
        """,
        restarts=1,
    ).ends(0)
    assert restart_modes(job) == ["in-process"]
