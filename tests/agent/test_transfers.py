"""Shares between launchers, over loopback."""

import contextlib
import ctypes
import gc
import mmap
import os
import queue
import random
import socket
import threading
from concurrent.futures import Future

import msgspec
import pytest

from regroup.agent import share_server
from regroup.agent.event_loop import EventLoop
from regroup.agent.transfers import Transfers
from regroup.core.actions import Transfer
from regroup.core.events import Transferred
from regroup.core.snapshot.manifest import Manifest
from regroup.core.wire.snapshots import NO_MEMORY, BufferId, Remote, SnapshotName
from regroup.process import allocation, linux, memory
from regroup.process.memory import HEAD
from regroup.process.transfer import RemoteReader, TransferError
from regroup.process.transfer_link import Link, Read

KEY = b"k" * 32
PATIENCE_S = 20
NAME, NEXT = SnapshotName("loop", 0, 7), SnapshotName("loop", 0, 8)
OWN, REPLICA, FETCHED = (BufferId("loop", kind, 0) for kind in ("own", "replica", "fetched"))
MB = 1 << 20
REPLICA_END, ROWS_START, END = MB + 13, 5 * MB + 7, 6 * MB + 1


class Node:
    """A launcher's transfers, with its event loop on a thread."""

    def __init__(self, silence_s=PATIENCE_S):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = self.listener.getsockname()
        self.fds, self.events = {}, queue.SimpleQueue()
        self.loop = EventLoop()
        self.transfers = Transfers(self.listener, silence_s, self.loop, self.fd_of)
        self.transfers.identify(KEY)
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def fd_of(self, buffer):
        assert threading.current_thread() is self.thread
        return self.fds.get(buffer)

    def run(self):
        while True:
            self.loop.wait(PATIENCE_S)
            while self.loop.events:
                event = self.loop.events.popleft()
                if event is None:
                    return
                event() if callable(event) else self.events.put(event)

    def on_loop(self, work):
        done = Future()
        self.loop.post_from_thread(lambda: done.set_result(work()))
        return done.result(PATIENCE_S)

    def fd(self, buffer):
        if buffer not in self.fds:
            self.fds[buffer] = linux.memfd("test-share")
        return self.fds[buffer]

    def hold(self, name=NAME, buffer=OWN, note=b""):
        """Fill a buffer as a rank does. Returns all of it."""
        manifest = msgspec.msgpack.encode(Manifest(name.step, {"note": note}, (), (), name=name))
        head = memory.Head(END, len(manifest), REPLICA_END, ROWS_START, name.step + 2, 0)
        body = random.Random(name.step + buffer.rank).randbytes(END - HEAD) + manifest
        os.pwrite(self.fd(buffer), bytes(HEAD) + body, 0)
        os.pwrite(self.fd(buffer), memory.encoded_head(head), 0)
        return memory.encoded_head(head) + body

    def remote(self, buffer=OWN, name=NAME):
        return Remote(self.address, buffer, name)

    def start(self, part, *shares, number=1):
        fds = [self.fd(target) for _, target in shares]
        self.on_loop(lambda: self.transfers.start(Transfer(number, part, shares), fds))

    def copy(self, part, *shares, number=1):
        self.start(part, *shares, number=number)
        return self.events.get(timeout=PATIENCE_S)

    def mapped(self, buffer):
        return mmap.mmap(self.fds[buffer], 0)

    def taken(self, buffer):
        return os.fstat(self.fds[buffer]).st_blocks * 512

    def free(self, *buffers):
        self.on_loop(lambda: self.transfers.forget(buffers))
        for buffer in buffers:
            os.close(self.fds.pop(buffer))

    def close(self):
        self.loop.post_from_thread(None)
        self.thread.join()
        self.listener.close()
        for fd in self.fds.values():
            os.close(fd)


class Relay:
    """A link on which `alter(bytes, how many came before)` sees all that the holder sends."""

    def __init__(self, node, alter=lambda data, _: data):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.remote = Remote(self.listener.getsockname(), OWN, NAME)
        self.asked, self.answered = bytearray(), bytearray()
        self.over = threading.Event()
        threading.Thread(target=self.run, args=(node, alter), daemon=True).start()

    def run(self, node, alter):
        reader, holder = self.listener.accept()[0], socket.create_connection(node.address)
        with self.listener, reader, holder:
            up = (reader, holder, self.asked, lambda data, _: data)
            threading.Thread(target=self.pump, args=up, daemon=True).start()
            self.pump(holder, reader, self.answered, alter)
        self.over.set()

    def pump(self, source, sink, seen, alter):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and (data := alter(data, len(seen))):
                seen += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def flipping(*places):
    def alter(data, before):
        data = bytearray(data)
        for at in places:
            if 0 <= at - before < len(data):
                data[at - before] ^= 1
        return data

    return alter


class Stall:
    """For a Relay: holds back all that follows the first half megabyte."""

    def __init__(self):
        self.reached, self.go_on = threading.Event(), threading.Event()

    def __call__(self, data, before):
        if before > MB // 2:
            self.reached.set()
            self.go_on.wait(PATIENCE_S)
        return data


def held():
    """What this process has open or mapped of sockets and shares."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{fd}"
            if os.readlink(path).startswith(("socket:", "/memfd:test-share")):
                found.add(os.stat(path).st_ino)
    with open("/proc/self/maps") as maps:
        return found | {int(line.split()[4]) for line in maps if "test-share" in line}


@contextlib.contextmanager
def nothing_left():
    """No thread, socket or share that is made in the block outlasts it, even with no collector."""
    threads, before = set(threading.enumerate()), held()
    gc.disable()
    try:
        yield
        for thread in set(threading.enumerate()) - threads:
            thread.join(PATIENCE_S)
        assert set(threading.enumerate()) <= threads
        assert held() <= before
    finally:
        gc.enable()


@pytest.fixture
def nodes():
    made = []
    yield lambda **options: made.append(Node(**options)) or made[-1]
    for node in made:
        node.close()


@pytest.fixture
def source(nodes):
    return nodes()


@pytest.fixture
def target(nodes):
    return nodes()


@pytest.fixture
def mute():
    """A share on a machine that accepts connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Remote(listener.getsockname(), OWN, NAME)


def connect(remote, key=KEY, check=lambda: None):
    return RemoteReader(remote, key, PATIENCE_S, check)


def read(reader, start, length):
    into = ctypes.create_string_buffer(length)
    reader.read_into(ctypes.addressof(into), start, length)
    return into.raw


def failure(work, *arguments):
    with pytest.raises(TransferError) as caught:
        work(*arguments)
    return caught.value.cause, str(caught.value)


def test_a_reader_gets_the_head_the_manifest_and_any_stretch(source):
    share = source.hold()
    reader = connect(Remote(("localhost", source.address[1]), OWN, NAME))
    assert (reader.head, reader.manifest) == (memory.head_of(share), share[END:])
    for start, length in [(HEAD, 1), (99, 0), (101, 32 << 10), (77, 2 * MB + 5), (END - 3, 3)]:
        assert read(reader, start, length) == share[start : start + length]
    assert failure(read, reader, END, MB) == ("damaged", "it is cut short")


def test_a_replica_is_intact_and_can_be_read_and_copied_on(source, target, nodes):
    share = source.hold()
    assert target.copy("replica", (source.remote(), REPLICA)) == Transferred(1)
    replica = target.mapped(REPLICA)
    assert memory.is_intact(replica)
    assert replica[HEAD:REPLICA_END] == share[HEAD:REPLICA_END]
    assert (memory.get_manifest(replica).name, memory.head_of(replica).steps) == (NAME, 9)
    assert read(connect(target.remote(REPLICA)), 100, MB - 100) == share[100:MB]
    third = nodes()
    assert third.copy("replica", (target.remote(REPLICA), REPLICA)) == Transferred(1)
    assert third.mapped(REPLICA)[:] == replica[:]


def test_rows_keep_their_offsets_and_the_holes_cost_nothing(source, target):
    owns = [BufferId("loop", "own", rank) for rank in range(6)]
    shares = [source.hold(buffer=own) for own in owns]
    pairs = [(source.remote(own), BufferId("loop", "fetched", own.rank)) for own in owns]
    assert target.copy("rows", *pairs) == Transferred(1)
    for share, (_, fetched) in zip(shares, pairs, strict=True):
        assert target.mapped(fetched)[ROWS_START : len(share)] == share[ROWS_START:]
        assert memory.head_of(target.mapped(fetched)) == memory.head_of(share)
        assert target.taken(fetched) < END - ROWS_START + MB // 8


def test_a_buffer_is_filled_again_and_never_gets_shorter(source, target):
    sizes = []
    for step, note in enumerate([b"", bytes(MB), b""]):
        name = SnapshotName("loop", 0, step)
        share = source.hold(name, note=note)
        assert target.copy("replica", (source.remote(name=name), REPLICA)) == Transferred(1)
        replica = target.mapped(REPLICA)
        assert memory.is_intact(replica) and memory.get_manifest(replica).parts["note"] == note
        assert replica[HEAD:REPLICA_END] == share[HEAD:REPLICA_END]
        sizes.append(len(replica))
    assert sizes[0] < sizes[1] == sizes[2]


def test_only_the_snapshot_that_was_asked_for_is_served(source):
    assert failure(connect, source.remote()) == ("damaged", "it holds no snapshot")
    source.hold(NEXT)
    assert failure(connect, source.remote()) == ("damaged", "it holds another snapshot")
    memory.clear_manifest(source.mapped(OWN))
    assert failure(connect, source.remote(name=NEXT)) == ("damaged", "it holds no snapshot")
    os.pwrite(source.fd(OWN), memory.encoded_head(memory.Head(END, 1 << 40, HEAD, HEAD, 0, 0)), 0)
    assert failure(connect, source.remote()) == ("damaged", "its head is damaged")


@pytest.mark.parametrize("length", [10, MB])
@pytest.mark.parametrize("finished", [False, True])
def test_a_buffer_that_is_written_over_is_not_taken_for_what_it_was(source, length, finished):
    source.hold()
    reader = connect(source.remote())
    if finished:
        source.hold(NEXT)
        os.pwrite(source.fd(OWN), memory.encoded_head(reader.head), 0)
    else:
        memory.clear_manifest(source.mapped(OWN))
    assert failure(read, reader, HEAD, length) == ("damaged", "it holds another snapshot")


def test_a_rank_may_count_steps_meanwhile(source):
    share = source.hold()
    reader = connect(source.remote())
    os.pwrite(source.fd(OWN), memory.encoded_head(reader.head._replace(steps=50)), 0)
    assert read(reader, HEAD, 10) == share[HEAD:][:10]


@pytest.mark.parametrize("at", [HEAD, REPLICA_END - 1, REPLICA_END, REPLICA_END + 6])
def test_a_replica_with_a_flipped_bit_is_refused(source, target, at):
    source.hold()
    target.copy("replica", (source.remote(), REPLICA))
    target.mapped(REPLICA)[at] ^= 1
    assert failure(connect, target.remote(REPLICA)) == ("damaged", "it fails its checksum")


def test_what_the_link_spoils_is_asked_for_again_twice(source):
    share = source.hold()
    twice, thrice = (Relay(source, flipping(*range(MB // 2, n * MB, MB))) for n in (2, 3))
    assert read(connect(twice.remote), HEAD, MB) == share[HEAD:][:MB]
    assert failure(read, connect(thrice.remote), HEAD, MB) == ("damaged", "it fails its checksum")


def test_a_peer_lost_in_mid_copy_leaves_nothing_that_looks_whole(source, target):
    source.hold()
    target.copy("replica", (source.remote(), REPLICA))
    relay = Relay(source, lambda data, before: data if before < MB // 2 else b"")
    lost = Transferred(2, "the connection was closed", "unreachable")
    assert target.copy("replica", (relay.remote, REPLICA), number=2) == lost
    assert target.mapped(REPLICA)[:HEAD] == bytes(HEAD)


def test_a_refusal_and_a_silence_are_unreachable(nodes, mute):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        closed = Remote(bound.getsockname(), OWN, NAME)
        assert failure(connect, closed) == ("unreachable", "Connection refused")
    silent = Transferred(1, "it has not answered for 0.05 s", "unreachable")
    assert nodes(silence_s=0.05).copy("rows", (mute, FETCHED)) == silent


def test_one_share_that_fails_ends_the_transfer_with_its_reason(source, target, mute):
    shares = (mute, FETCHED), (source.remote(), REPLICA)
    assert target.copy("rows", *shares) == Transferred(1, "it holds no snapshot", "damaged")
    assert target.copy("rows", number=2) == Transferred(2)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BrokenPipeError()])
def test_what_check_raises_passes_through(mute, error):
    def check():
        raise error

    with pytest.raises(type(error)) as caught:
        connect(mute, check=check)
    assert caught.value is error


def test_without_room_nothing_is_taken(source, target, monkeypatch):
    source.hold()
    monkeypatch.setattr(allocation, "_RANKS_AT_ONCE", 1 << 12)
    rooms = iter([1 << 30, 1 << 30])
    monkeypatch.setattr(allocation, "available", lambda: next(rooms, 0))
    assert target.copy("replica", (source.remote(), REPLICA)) == Transferred(1, NO_MEMORY, "memory")
    assert target.taken(REPLICA) <= 2 * mmap.PAGESIZE


def test_a_buffer_that_has_its_pages_needs_no_room(source, target, monkeypatch):
    source.hold()
    target.copy("replica", (source.remote(), REPLICA))
    target.on_loop(lambda: target.transfers.forget([REPLICA]))
    monkeypatch.setattr(allocation, "available", lambda: 0)
    assert target.copy("replica", (source.remote(), REPLICA)) == Transferred(1)


def test_a_cancelled_transfer_neither_answers_nor_writes_after_the_next(source, target, nodes):
    source.hold()
    stall = Stall()
    relay, other = Relay(source, stall), nodes()
    share = other.hold(NEXT)
    target.start("replica", (relay.remote, REPLICA))
    assert stall.reached.wait(PATIENCE_S)
    target.on_loop(target.transfers.cancel)
    assert target.copy("replica", (other.remote(name=NEXT), REPLICA), number=2) == Transferred(2)
    stall.go_on.set()
    assert relay.over.wait(PATIENCE_S)
    assert target.mapped(REPLICA)[HEAD:REPLICA_END] == share[HEAD:REPLICA_END]
    assert memory.is_intact(target.mapped(REPLICA)) and target.events.empty()


def test_a_peer_that_goes_silent_in_mid_copy_is_given_up(source, nodes):
    target, stall = nodes(silence_s=0.5), Stall()
    with nothing_left():
        source.hold()
        answer = target.copy("replica", (Relay(source, stall).remote, REPLICA))
        assert answer == Transferred(1, "it has not answered for 0.5 s", "unreachable")
        assert target.mapped(REPLICA)[:HEAD] == bytes(HEAD)
        stall.go_on.set()
        source.free(OWN)
        target.free(REPLICA)


def test_a_reader_that_stops_reading_is_given_up(nodes):
    source = nodes(silence_s=0.2)
    source.hold()
    before = set(threading.enumerate())
    reader = connect(source.remote())
    [serving] = set(threading.enumerate()) - before
    for _ in range(20):  # More than the sockets hold.
        reader._link.tell(Read(HEAD, END - HEAD))
    serving.join(PATIENCE_S)
    assert not serving.is_alive()


@pytest.mark.parametrize("change", ["freed", "grown"])
@pytest.mark.parametrize("end", ["source", "target"])
def test_a_buffer_may_be_freed_or_grown_in_mid_copy(source, target, end, change):
    node, buffer = (source, OWN) if end == "source" else (target, REPLICA)
    stall = Stall()
    with nothing_left():
        share = source.hold()
        target.start("replica", (Relay(source, stall).remote, REPLICA))
        assert stall.reached.wait(PATIENCE_S)
        if change == "freed":
            node.free(buffer)
        else:
            os.ftruncate(node.fd(buffer), 2 * END)
            with contextlib.suppress(TransferError):  # Whoever asks has it mapped anew.
                connect(node.remote(buffer))
        stall.go_on.set()
        assert target.events.get(timeout=PATIENCE_S) == Transferred(1)
        if REPLICA in target.fds:
            assert read(connect(target.remote(REPLICA)), HEAD, MB - HEAD) == share[HEAD:MB]
        elif change == "freed":
            assert failure(connect, target.remote(REPLICA)) == ("damaged", "it holds no snapshot")
        source.free(*source.fds)
        target.free(*target.fds)


def test_a_share_that_is_written_over_in_mid_copy_gives_no_replica(source, target, monkeypatch):
    def send(link, data):
        sends(link, data)
        if len(data) > MB // 2:
            source.hold(NEXT)

    sends = Link.send
    monkeypatch.setattr(Link, "send", send)
    source.hold()
    answer = target.copy("replica", (source.remote(), REPLICA))
    assert answer == Transferred(1, "it holds another snapshot", "damaged")
    assert target.mapped(REPLICA)[:HEAD] == bytes(HEAD)


@pytest.mark.parametrize("ending", ["done", "refused", "lost", "memory", "cancelled"])
def test_however_it_ends_no_thread_descriptor_or_mapping_is_left(
    source, target, monkeypatch, ending
):
    stall = Stall()
    links = {"lost": lambda data, before: data if before < MB // 2 else b"", "cancelled": stall}
    if ending == "memory":
        monkeypatch.setattr(allocation, "available", lambda: 0)
    with nothing_left():
        source.hold(NEXT if ending == "refused" else NAME)
        remote = Relay(source, links[ending]).remote if ending in links else source.remote()
        target.start("replica", (remote, REPLICA), (source.remote(), FETCHED))
        if ending == "cancelled":
            assert stall.reached.wait(PATIENCE_S)
            target.on_loop(target.transfers.cancel)
            stall.go_on.set()
        else:
            assert bool(target.events.get(timeout=PATIENCE_S).error) == (ending != "done")
        source.free(OWN)
        target.free(REPLICA, FETCHED)


def test_a_reader_that_is_collected_hangs_up(source):
    source.hold()
    relay = Relay(source)
    gc.disable()
    try:
        connect(relay.remote)
        assert relay.over.wait(PATIENCE_S)
    finally:
        gc.enable()


def rest(sock):
    sock.settimeout(PATIENCE_S)
    with contextlib.suppress(ConnectionResetError):
        return b"".join(iter(lambda: sock.recv(MB), b""))
    return b""


def test_another_key_gets_nothing_and_neither_side_can_be_replayed(source):
    source.hold()
    assert failure(connect, source.remote(), b"x" * 32)[0] == "unreachable"
    relay = Relay(source)
    read(connect(relay.remote), HEAD, 100)
    assert relay.over.wait(PATIENCE_S)
    with socket.create_connection(source.address) as again:
        challenge = again.recv(MB)
        again.sendall(relay.asked)
        assert rest(again) == b""
    recorded = iter([relay.answered[: len(challenge)], relay.answered[len(challenge) :]])
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def play():
            with listener.accept()[0] as sock, contextlib.suppress(OSError):
                for part in recorded:
                    sock.sendall(part)
                    sock.recv(MB)

        threading.Thread(target=play, daemon=True).start()
        impostor = Remote(listener.getsockname(), OWN, NAME)
        assert failure(connect, impostor) == ("unreachable", "what answers there is not this job")


def test_strangers_cost_no_thread_and_keep_nobody_out(source, monkeypatch):
    monkeypatch.setattr(share_server, "_MAX_UNKNOWN", 8)
    share, before = source.hold(), set(threading.enumerate())
    with contextlib.ExitStack() as stack:
        strangers = []
        for _ in range(20):
            strangers.append(stack.enter_context(socket.create_connection(source.address)))
            assert strangers[-1].recv(MB)
        strangers[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        strangers[-2].sendall(b"\x40")
        assert rest(strangers[0]) == rest(strangers[-1]) == b""
        assert set(threading.enumerate()) <= before
        assert read(connect(source.remote()), HEAD, 10) == share[HEAD:][:10]
