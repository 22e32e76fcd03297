"""The template's loop: it only forks."""

import os
import shutil
import signal
import socket
import traceback
from collections.abc import Callable

from regroup.core import messages as m
from regroup.process import keeper, linux
from regroup.process.channel import Channel, close_all


def serve(
    agent: Channel,
    load: m.Load,
    serve_store: Callable[[int, Channel], None],
    prepare: Callable[[], None],
) -> tuple[int, m.Start]:
    """Fork on the agent's orders. Returns in workers alone: which one, and how it is to start."""
    name = linux.get_name()
    linux.set_name("template")
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps for us.
    linux.outlive_parent()
    folders = []
    while taken := agent.take():
        order, descriptors = taken
        if isinstance(order, m.RemoveAtEnd):
            folders.append(order.folder)
            continue
        try:
            pid = os.fork()
        except OSError:
            traceback.print_exc()  # The agent sees the channel close, as if the child had died.
            pid = -1
        if pid:
            close_all(descriptors)
            continue
        try:
            agent.close()
            signal.signal(signal.SIGCHLD, on_child)
            channel = Channel(socket.socket(fileno=descriptors[0]), m.ToKeeper)
            if isinstance(order, m.ForkWorker):
                linux.set_name(name)
                return order.worker, keeper.fork_worker(channel, load.unkillable_s, prepare)
            linux.set_name("store")
            serve_store(descriptors[1], channel)
        except BaseException:
            traceback.print_exc()
        linux.exit_later()
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
