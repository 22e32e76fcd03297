"""The stand-in's own manners, with plain torch. pytest must be started under fakegpu.py.

Errors are sticky, so each scenario has processes of its own, which run this file.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.standin

MB = 1 << 20
FOR_EVER = 10**15  # For torch.cuda._sleep.
NOT_READY, ASSERT, CAPTURING = 600, 710, 900
USE_AFTER_FREE = "fakegpu: use after free"
cuda = ctypes.CDLL(None)


@pytest.fixture
def run(tmp_path):
    """Runs a script or a scenario on so many ranks, and returns all that they printed."""

    def run(scenario, ranks=1, **variables):
        arguments = [scenario] if isinstance(scenario, Path) else [__file__, scenario.__name__]
        log = tmp_path / "log"
        with contextlib.ExitStack() as stack:
            output, processes = stack.enter_context(log.open("w")), []
            for rank in range(ranks):
                own = {name: value.format(rank=rank) for name, value in variables.items()}
                own |= {"RANK": str(rank), "WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
                own["INIT_METHOD"] = f"file://{tmp_path}/store"
                command, env = [sys.executable, *arguments], os.environ | own
                process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            stack.callback(lambda: print(log.read_text()))
            until(lambda: None not in (codes := [p.poll() for p in processes]) or any(codes), 120)
            assert [process.poll() for process in processes] == [0] * ranks
        return log.read_text()

    return run


def until(fact, seconds=30):
    deadline = time.monotonic() + seconds
    while not fact():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def on_a_thread(function, *arguments):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments).result()


def recorded_event():
    event = ctypes.c_void_p()
    assert cuda.cudaEventCreateWithFlags(ctypes.byref(event), 2) == 0
    assert cuda.cudaEventRecord(event, None) == 0
    return event


def join_group():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    method = os.environ["INIT_METHOD"]
    dist.init_process_group("nccl", method, rank=rank, world_size=size, device_id=device)
    dist.all_reduce(x := torch.ones(2, device=device))
    assert x.tolist() == [size, size]
    return rank, dist.distributed_c10d._get_default_store()


def runtime_calls():
    def contexts():
        return [device for device in range(4) if torch._C._cuda_hasPrimaryContext(device)]

    assert on_a_thread(cuda.cudaSetDevice, 2) == 0 and contexts() == [2]
    assert on_a_thread(cuda.cudaFree, None) == 0 and contexts() == [0, 2]

    memory = mmap.mmap(-1, 8192)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    first, second = ctypes.c_void_p(start), ctypes.c_void_p(start + 4096)
    assert cuda.cudaHostRegister(second, ctypes.c_size_t(4096), 0) == 0
    assert cuda.cudaHostRegister(first, ctypes.c_size_t(8192), 0) == 712
    assert on_a_thread(cuda.cudaGetLastError) == 0
    assert [cuda.cudaGetLastError(), cuda.cudaGetLastError()] == [712, 0]
    assert [cuda.cudaHostUnregister(second), cuda.cudaHostUnregister(second)] == [0, 713]
    os.environ["FAKEGPU_PIN_FAILS"] = "1"
    assert cuda.cudaHostRegister(first, ctypes.c_size_t(8192), 0) == cuda.cudaGetLastError() == 2

    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    assert torch.ones(2, device="cuda").sum().item() == 2

    torch.cuda._sleep(FOR_EVER)
    event = recorded_event()
    assert on_a_thread(cuda.cudaEventQuery, event) == cuda.cudaStreamQuery(None) == NOT_READY
    assert cuda.cudaGetLastError() == 0
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cuda.cudaDeviceSynchronize)
        cuda.fakegpu_fail(214)
        assert waiting.result() == cuda.cudaEventQuery(event) == 214
    cuda.cudaGetErrorString.restype = ctypes.c_char_p
    assert cuda.cudaGetErrorString(214) == b"uncorrectable ECC error encountered"
    with pytest.raises(RuntimeError, match="uncorrectable ECC error"):
        torch.ones(2, device="cuda")


def test_the_runtime_answers_through_ctypes(run):
    run(runtime_calls)


def device_asserts():
    def embedding(table, index):
        return torch.nn.functional.embedding(index, table)

    def queued(table, index):
        torch.cuda._sleep(100_000_000)
        return embedding(table, index)

    def assertion(_, index):
        torch._assert_async((index < 3).all())
        return index

    for device, fail in enumerate([embedding, queued, torch.nn.CrossEntropyLoss(), assertion]):
        torch.cuda.set_device(device)
        cuda.cudaGetLastError()  # The thread still has that of the device before.
        event = recorded_event()
        result = fail(torch.ones(2, 3, device="cuda"), torch.tensor([0, 7], device="cuda")).sum()
        with pytest.raises(RuntimeError, match="CUDA error: device-side assert triggered"):
            result.item()
        assert cuda.cudaStreamQuery(None) == on_a_thread(cuda.cudaEventQuery, event) == ASSERT


def test_a_device_assert_is_asynchronous_and_sticky(run):
    run(device_asserts)


def misused_communicator():
    class UniqueId(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_char * 128)]

    unique, comm = UniqueId(), ctypes.c_void_p()
    cuda.ncclGetUniqueId(ctypes.byref(unique))
    with ThreadPoolExecutor() as pool:
        pool.submit(cuda.ncclCommInitRank, ctypes.byref(comm), 2, unique, 0)
        until(lambda: unique.bytes in Path("/proc/net/unix").read_bytes())  # It awaits its peer.
        cuda.ncclCommAbort(comm)
    cuda.ncclCommGetAsyncError(comm, ctypes.byref(ctypes.c_int()))
    cuda.ncclCommDestroy(comm)


def test_a_use_after_free_is_reported(run):
    lines = [line for line in run(misused_communicator).splitlines() if USE_AFTER_FREE in line]
    calls = [word for line in lines for word in line.split() if word.startswith("nccl")]
    assert calls == ["ncclCommAbort", "ncclCommGetAsyncError", "ncclCommDestroy"]


def freed_peer():
    """Rank 2 never comes, and rank 0 aborts."""
    rank, store = join_group()
    if rank < 2:
        dist.all_reduce(x := torch.ones(2, device="cuda"))
        assert not torch.cuda.current_stream().query()
        store.set(f"entered {rank}", "")
        store.wait(["entered 0", "entered 1"])
        if rank == 0:
            dist.group.WORLD.abort()
        assert x.tolist() == [1, 1]
        store.set(f"ended {rank}", "")
    store.wait(["ended 0", "ended 1"])
    dist.group.WORLD.abort()


def test_an_abort_can_free_its_peers_with_nothing_reduced(run):
    assert USE_AFTER_FREE not in run(freed_peer, 3, FAKEGPU_ABORT_FREES_PEERS="1")


def shared_card():
    import pynvml as nvml

    def held():
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(card)
        return {process.pid: process.usedGpuMemory // MB for process in processes}

    if not (child := os.fork()):
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        _kept = torch.empty(400 * MB, dtype=torch.uint8, device="cuda")
        time.sleep(120)
        os._exit(1)
    try:
        nvml.nvmlInit()
        card = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(1).uuid}")
        until(lambda: held() == {child: 700})
        torch.cuda.set_device(1)
        assert torch.cuda.mem_get_info() == (200 * MB, 1200 * MB)
        assert nvml.nvmlDeviceGetMemoryInfo(card).used == 1000 * MB
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(400 * MB, dtype=torch.uint8, device="cuda")
    finally:
        killed = time.monotonic()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    until(lambda: held() == {os.getpid(): 300})
    assert time.monotonic() - killed > 1
    torch.empty(400 * MB, dtype=torch.uint8, device="cuda")
    nvml.nvmlShutdown()


def test_memory_is_counted_across_processes_and_released_late(run, tmp_path):
    state = str(tmp_path / "state")
    run(shared_card, FAKEGPU_STATE=state, FAKEGPU_MEMORY_MB="1200", FAKEGPU_RELEASE_S="2")


def abort_under_a_graph():
    join_group()
    x = torch.ones(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(x.add_(1))
    graph.replay()
    graph.replay()
    assert x.tolist() == [10, 10]
    abort = threading.Thread(target=dist.group.WORLD.abort, daemon=True)
    abort.start()
    abort.join(1)
    assert abort.is_alive()
    graph.reset()
    until(lambda: not abort.is_alive())


@pytest.mark.parametrize("nccl2", ["0", "1"])
def test_a_graph_replays_and_holds_up_an_abort(run, nccl2):
    assert USE_AFTER_FREE not in run(abort_under_a_graph, 2, TORCH_DIST_USE_NCCL2=nccl2)


def queries_during_a_capture():
    def relaxed(query, argument):
        mode = ctypes.c_int(2)
        assert cuda.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == mode.value == 0
        return query(argument)

    x, event = torch.ones(2, device="cuda"), recorded_event()
    queries = [(cuda.cudaEventQuery, event), (cuda.cudaStreamQuery, None)]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        assert [on_a_thread(relaxed, *query) for query in queries] == [0, 0]
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        codes = [on_a_thread(*query) for query in queries]
    assert codes == [CAPTURING, CAPTURING]


def test_a_query_invalidates_a_capture_unless_its_thread_is_relaxed(run):
    run(queries_during_a_capture)


def refused_group():
    with pytest.raises(dist.DistBackendError, match=r"(?s)ncclInvalidUsage.*the same GPU"):
        join_group()


def test_two_ranks_on_one_card_are_refused(run):
    assert "Duplicate GPU detected" in run(refused_group, 2, FAKEGPU_DEVICES="1")


def test_the_selftest_passes_on_one_card_with_distinct_host_ids(run):
    selftest = Path(__file__).parent / "standin/selftest.py"
    output = run(selftest, 2, FAKEGPU_DEVICES="1", NCCL_HOSTID="rank{rank}")
    assert "ok check_contexts" in output and "fakegpu:" not in output


if __name__ == "__main__":
    globals()[sys.argv[1]]()
