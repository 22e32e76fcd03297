"""Carries out the launcher's actions on snapshots: their messages, directories and writers."""

import contextlib
import os
import signal
import socket
from pathlib import Path

from regroup.agent.background import Background
from regroup.agent.buffers import Buffers
from regroup.agent.event_loop import EventLoop
from regroup.agent.peers import Peers
from regroup.agent.template import Template
from regroup.core import actions as a
from regroup.core import config
from regroup.core import events as e
from regroup.core.errors import StateError
from regroup.core.snapshot.generations import Token
from regroup.core.spec import JobSpec
from regroup.core.text import one_line
from regroup.core.wire import messages as m
from regroup.core.wire import signing
from regroup.core.wire.snapshots import WriterLost
from regroup.process import generations, lock
from regroup.process.channel import Channel


class Snapshots:
    def __init__(
        self,
        spec: JobSpec,
        listener: socket.socket | None,
        template: Template,
        loop: EventLoop,
        buffers: Buffers,
    ) -> None:
        self._cluster = spec.cluster
        self._template = template
        self._loop = loop
        self._peers = Peers(listener, config.OUT_OF_REACH * spec.cluster.node_timeout_s, loop)
        self._buffers = buffers
        self._writers: dict[str, Channel] = {}
        self._writer_pids: dict[Channel, int] = {}
        self._disk = Background()
        self._locks: dict[bytes, int] = {}  # By real path.
        self._job = self._node = ""

    def carry_out(self, action: a.ForSnapshots) -> None:
        match action:
            case a.SendToPeer():
                self._peers.send(action.node, action.address, self._buffers.attached(action))
            case a.SendToMember():
                self._peers.send_to_member(action.node, action.address, action.message)
            case a.TellWriter():
                self._tell_writer(action)
            case a.KillWriter():
                self._kill_writer(action.state)
            case a.LockDirectory() as order:
                self._disk.submit(lambda: self._loop.post_from_thread(self._lock(order)))
            case a.Identify():
                key = signing.job_key(self._cluster.secret, self._cluster.job_id, action.nonce)
                self._job = signing.sign(key, "directory", b"").hex()
                self._node = signing.sign(key, action.node, b"").hex()
                self._peers.identify(action.node, key)
                self._buffers.identify(key)
            case a.ResetPeers():
                self._peers.reset(action.attempt)
            case a.CheckPeers():
                self._peers.check()

    def token(self, generation: int) -> Token:
        return Token(self._job[:8], generation)

    def _tell_writer(self, tell: a.TellWriter) -> None:
        whole, place = tell.write.whole, tell.place
        # No writer of another attempt may have the same draft. On one node a write can span them.
        writers = str(place.attempt) if place.nodes > 1 else self._node[:8]
        draft = str(
            Token(self._job[:8], tell.generation, "last" if tell.write.salvage else writers)
        )
        order: m.ToWriter
        if tell.commit:
            order = m.CommitShares(tell.commit, draft)
        else:
            path = self._buffers.path
            shares = tuple((rank, path(buffer), how) for rank, buffer, how in tell.shares)
            own = ((rank, buffer) for rank, buffer, _ in tell.shares if buffer.kind == "own")
            frozen = tuple((rank, path(buffer.frozen)) for rank, buffer in own)
            order = m.WriteShares(tell.write, draft, shares, self._job, frozen)
        self._loop.send(self._writer(whole.name.state), order)

    def _writer(self, state: str) -> Channel:
        def on_message(message: m.FromWriter, descriptors: list[int]) -> None:
            if isinstance(message, m.Working):
                self._writer_pids[channel] = message.pid
            self._loop.post(e.FromWriter(state, message))

        def on_end() -> None:
            self._writer_pids.pop(self._writers.pop(state), None)
            self._loop.post(e.FromWriter(state, WriterLost()))

        if state not in self._writers:
            sock = self._template.fork(m.ForkWriter())
            self._writers[state] = self._loop.connect(sock, m.FromWriter, on_message, on_end)
        channel = self._writers[state]
        return channel

    def _kill_writer(self, state: str) -> None:
        if channel := self._writers.pop(state, None):
            if pid := self._writer_pids.pop(channel, None):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._loop.close(channel)

    def _lock(self, order: a.LockDirectory) -> e.DirectoryLocked:
        refusal = ""
        try:
            real = os.path.realpath(order.directory)
            if real in self._locks and not lock.is_current(self._locks[real], os.fsdecode(real)):
                lock.release(self._locks.pop(real))
            held = self._locks.get(real) or lock.acquire(os.fsdecode(real), self._job)
            if held is not None:  # Else another node has it, and this one asks again next time.
                self._locks[real] = held
            generations.begin(Path(os.fsdecode(real)), self.token(order.generation))
        except (StateError, OSError, ValueError) as error:
            refusal = one_line(str(error))
        return e.DirectoryLocked(order.directory, refusal, order.generation)
