"""The keeper: one worker's parent, which outlasts every descendant of that worker.

It passes signals on, reports the worker's death, and then sweeps: SIGTERM for all that is left,
and SIGKILL a little later. If the agent goes, or the node's fence comes, it kills all at once.
"""

import contextlib
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import NoReturn

import psutil

from regroup.core import config
from regroup.core.diagnosis.evidence import Death
from regroup.core.member.fence import Countdown
from regroup.core.spec import WARNINGS
from regroup.core.wire import messages as m
from regroup.process import linux, signals, tree
from regroup.process.cards import Cards
from regroup.process.channel import Channel


def fork_worker(
    agent: Channel, unkillable_s: float, stand_by: Callable[[Channel], m.Start | None]
) -> m.Start:
    """Become a keeper. Returns in its worker alone, once that has been told to start."""
    os.setsid()
    linux.become_subreaper()
    name, keeper = linux.get_name(), os.getpid()
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if pid:
        theirs.close()
        linux.set_name("keeper")
        Keeper(agent, pid, Channel(ours, m.FromStandby), unkillable_s).run()
    agent.close()
    ours.close()
    linux.die_with_parent(keeper)
    os.setsid()
    linux.set_name("standby")
    gate = Channel(theirs, m.ToStandby)
    start = stand_by(gate)
    if start is None:
        os._exit(0)
    linux.set_name(name)
    signals.drop_shield()
    gate.socket.shutdown(socket.SHUT_RDWR)  # An import may have forked.
    gate.close()
    return start


class Keeper:
    def __init__(self, agent: Channel, worker: int, gate: Channel, unkillable_s: float) -> None:
        self._agent = agent
        self._worker = worker
        self._gate = gate
        self._gate.socket.setblocking(False)  # A standby does not read while it imports.
        self._held: list[m.Signal | m.Warn] = []
        self._unkillable_s = unkillable_s
        self._worker_gone = False
        self._spared: list[psutil.Process] = []
        self._spared_until = 0.0
        self._termed: set[int] = set()  # Those who have had the sweep's SIGTERM.
        self._kill_at = math.inf
        self._give_up_at = math.inf
        self._warnings: list[tuple[float, m.Warn]] = []
        self._fence = Countdown()
        self._fenced = self._paused = False
        self._cards = Cards()

    def run(self) -> NoReturn:
        try:
            self._agent.send(m.Forked(self._worker, os.getpid()))
            stuck = self._watch()
            held = (
                self._cards.await_release(self._worker) if self._worker_gone and not stuck else ()
            )
            self._agent.send(m.Swept(stuck, held))
        finally:
            tree.kill_all(0.0 if self._give_up_at < time.monotonic() else self._unkillable_s)
            linux.exit_later()

    def _watch(self) -> tuple[str, ...]:
        """Returns when the tree or the agent has gone, or with those that cannot be killed."""
        children = signals.SignalPipe([signal.SIGCHLD])
        poll = select.poll()
        poll.register(children, select.POLLIN)
        poll.register(self._agent, select.POLLIN)
        while True:
            statuses, any_left = tree.reap()
            now = time.monotonic()
            if self._worker in statuses:
                self._worker_gone = True
                self._agent.send(m.Died(Death(statuses[self._worker], now, fenced=self._fenced)))
            if not any_left:
                return ()
            if now >= self._give_up_at:
                if not self._worker_gone:
                    self._agent.send(m.Died(Death(-signal.SIGKILL, now)))
                return tree.describe(tree.descendants())
            self._fence = self._fence.at(now, self._paused)
            if now >= self._fence.until:
                self._fence, self._fenced = Countdown(), True
                self._obey(m.Kill(everything=True), now)
            wake_at = min(
                self._fence.wake_at(self._paused),
                self._sweep(now),
                self._warn(now),
                self._give_up_at,
            )
            if not self._gate.ended:
                poll.register(self._gate, select.POLLIN | select.POLLOUT * self._gate.backlog)
            ready = dict(poll.poll(None if wake_at == math.inf else max(wake_at - now, 0) * 1000))
            children.take()
            if self._gate.fileno() in ready:
                poll.unregister(self._gate)
                self._tend_gate()
            if self._agent.fileno() in ready:
                taken = self._agent.take()
                if taken is None:
                    return ()
                self._obey(taken[0], time.monotonic())

    def _tend_gate(self) -> None:
        """The worker closes it once it has started."""
        self._gate.flush()
        while taken := self._gate.take():
            self._agent.send(taken[0])
        if self._gate.ended:
            self._gate.close()
            for signum in WARNINGS:
                signals.take_pending(signum)
            for order in self._held:
                self._obey(order, time.monotonic())

    def _obey(self, order: m.ToKeeper, now: float) -> None:
        match order:
            case m.Start() | m.CopyAhead() | m.Preimport() | m.OnDevices() if not self._gate.ended:
                self._gate.send(order)
            case m.Signal() | m.Warn() if not self._gate.ended:
                self._held.append(order)  # A standby drops the signals that it gets.
            case m.Signal():
                targets = self._targets(order.pids, order.group)
                tree.send(targets, order.signum)
                if order.signum != signal.SIGSTOP:  # A stopped process would never take it.
                    tree.send(targets, signal.SIGCONT)
                if order.grace_s:
                    self._spared, self._spared_until = targets, now + order.grace_s
            case m.Warn():
                self._warnings.append((now + config.WARNING_DELAY_S, order))
            case m.Kill():
                tree.send(self._targets((), group=False), signal.SIGKILL)
                self._spared = []
                self._kill_at = min(
                    self._kill_at, now + (0 if order.everything else config.SWEEP_GRACE_S)
                )
            case m.WatchCards():
                self._cards.watch(order.uuids)
            case m.Fence():
                self._fence = self._fence.renewed(order.until, now)
            case m.Ping():
                self._agent.send(m.Pong())
            case m.Pause():
                self._paused = order.paused
                # SIGTSTP would be discarded: the worker's process group counts as orphaned.
                tree.send(tree.descendants(), signal.SIGSTOP if order.paused else signal.SIGCONT)

    def _targets(self, pids: tuple[int, ...], group: bool) -> list[psutil.Process]:
        if not pids and not group:
            return [] if self._worker_gone else [psutil.Process(self._worker)]
        found = []
        for process in tree.descendants():
            with contextlib.suppress(OSError):
                if process.pid in pids if pids else os.getpgid(process.pid) == self._worker:
                    found.append(process)
        return found

    def _warn(self, now: float) -> float:
        while self._warnings and self._warnings[0][0] <= now:
            _, order = self._warnings.pop(0)
            if signals.take_pending(order.signum):
                continue  # The sender signals every process, so the rank has had it.
            targets = self._targets(order.pids, order.group)
            hearing = [target for target in targets if linux.catches(target.pid, order.signum)]
            tree.send(hearing, order.signum)
            if targets and not hearing:
                self._agent.send(m.Unheard(order.signum))
        return self._warnings[0][0] if self._warnings else math.inf

    def _sweep(self, now: float) -> float:
        """Returns when to look again."""
        if now < self._spared_until and any(map(tree.running, self._spared)):
            self._kill_at = math.inf
            return now + config.KILL_AGAIN_S if self._worker_gone else math.inf
        if now >= self._kill_at:
            self._give_up_at = min(self._give_up_at, now + self._unkillable_s)
            tree.send(tree.descendants(), signal.SIGKILL)
            return now + config.KILL_AGAIN_S
        if self._worker_gone:
            self._kill_at = min(self._kill_at, now + config.SWEEP_GRACE_S)
            new = [process for process in tree.descendants() if process.pid not in self._termed]
            self._termed.update(process.pid for process in new)
            tree.send(new, signal.SIGTERM, signal.SIGCONT)
        return self._kill_at
