"""One attempt's TCPStore."""

import socket

from torch.distributed import TCPStore

from regroup.process.channel import Channel


def serve(listener_fd: int, agent: Channel) -> None:
    """Serve on a socket that the agent bound, until the agent closes our channel."""
    listener = socket.socket(fileno=listener_fd)
    host, port = listener.getsockname()[:2]
    store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    agent.take()
    del store
