"""The two ends of a link, over which a share goes by regroup's transfers and by a bare socket.

    transfer_ends.py hold HOST BYTES                     prints its two ports
    transfer_ends.py copy HOST BYTES SAMPLES PORT PORT   prints the seconds of each way, as JSON

The holder ends with its standard input.
"""

import ctypes
import json
import mmap
import os
import socket
import sys
import threading
import time

import msgspec

from regroup.agent.event_loop import EventLoop
from regroup.agent.transfers import Transfers
from regroup.core.actions import Transfer
from regroup.core.events import Transferred
from regroup.core.snapshot.manifest import Manifest
from regroup.core.wire.snapshots import BufferId, Remote, SnapshotName
from regroup.process import allocation, linux, memory
from regroup.process.transfer import RemoteReader

KEY = b"bench"
SILENCE_S = 30
NAME = SnapshotName("bench", 0, 1)
MANIFEST = msgspec.msgpack.encode(Manifest(NAME.step, {}, (), (), name=NAME))
OWN, REPLICA = BufferId("bench", "own", 0), BufferId("bench", "replica", 0)
SMALL_READS, SMALL_BYTES = 2000, 4096


def hold(host: str, size: int) -> None:
    fd, end = linux.memfd("share"), memory.HEAD + size
    share = allocation.reserve(memory.path_of(fd), end + len(MANIFEST))
    noise = os.urandom(1_000_003)
    for at in range(memory.HEAD, end, len(noise)):
        share[at : min(at + len(noise), end)] = noise[: end - at]
    memory.put_manifest(share, end, MANIFEST, memory.Regions(end, end))
    ours, bare = socket.create_server((host, 0)), socket.create_server((host, 0))

    def serve_bare() -> None:
        while True:
            with bare.accept()[0] as sock, open(fd, "rb", closefd=False) as file:
                if sock.recv(1) == b"f":
                    sock.sendfile(file, memory.HEAD, size)
                else:
                    sock.sendall(memoryview(share)[memory.HEAD : end])

    threading.Thread(target=serve_bare, daemon=True).start()
    loop = EventLoop()
    Transfers(ours, SILENCE_S, loop, {OWN: fd}.get).identify(KEY)
    loop.watch(sys.stdin, sys.exit)
    print(ours.getsockname()[1], bare.getsockname()[1], flush=True)
    while True:
        loop.wait(SILENCE_S)


def copy(host: str, size: int, samples: int, port: int, bare_port: int) -> None:
    loop, fd, remote = EventLoop(), linux.memfd("replica"), Remote((host, port), OWN, NAME)
    transfers = Transfers(None, SILENCE_S, loop, lambda _: None)
    transfers.identify(KEY)
    landing = allocation.reserve(memory.path_of(linux.memfd("bare")), size)

    def transfer() -> None:
        transfers.start(Transfer(0, "replica", ((remote, REPLICA),)), [fd])
        while not loop.events:
            loop.wait(SILENCE_S)
        if (answer := loop.events.popleft()) != Transferred(0):
            sys.exit(f"the transfer failed: {answer}")

    def bare(how: bytes) -> None:
        with socket.create_connection((host, bare_port)) as sock:
            sock.sendall(how)
            left = memoryview(landing)
            while left:
                count = sock.recv_into(left, 0, socket.MSG_WAITALL)
                if not count:
                    sys.exit("the bare socket was closed")
                left = left[count:]

    def small_reads() -> None:
        reader = RemoteReader(remote, KEY, SILENCE_S, lambda: None)
        into = ctypes.create_string_buffer(SMALL_BYTES)
        for number in range(SMALL_READS):
            start = memory.HEAD + number * SMALL_BYTES
            reader.read_into(ctypes.addressof(into), start, SMALL_BYTES)

    ways = {"first": transfer, "ours": transfer}
    ways |= {"send": lambda: bare(b"s"), "sendfile": lambda: bare(b"f")}
    ways["small"] = small_reads
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(samples + 1):
        transfers.forget([REPLICA])
        os.ftruncate(fd, 0)  # So that the first copy has to take its pages.
        for name, way in ways.items():
            began = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - began)
    replica = mmap.mmap(fd, 0)
    brought = memory.digest_of(memoryview(landing), MANIFEST)
    if not memory.is_intact(replica) or memory.head_of(replica).digest != brought:
        sys.exit("the replica is not what the bare socket has brought")
    seconds["small"] = [each / SMALL_READS for each in seconds["small"]]
    print(json.dumps(seconds))


if __name__ == "__main__":
    {"hold": hold, "copy": copy}[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:]))
