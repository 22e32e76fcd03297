"""The agent's event loop, on a socket pair."""

import socket
import time

from regroup.agent.event_loop import EventLoop
from regroup.core.wire import messages as m


def test_what_does_not_fit_is_sent_once_there_is_room_and_then_the_loop_sleeps():
    loop, (ours, theirs), heard = EventLoop(), socket.socketpair(), []
    sender = loop.connect(ours, m.Edited, lambda *_: None, lambda: None)
    receiver = loop.connect(theirs, m.Edited, lambda one, _: heard.append(one), lambda: None)
    large = m.Edited("x" * (4 << 20))
    for count in (1, 2):
        loop.send(sender, large)
        assert sender.backlog
        deadline = time.monotonic() + 60
        while len(heard) < count and time.monotonic() < deadline:
            loop.wait(1)
        assert heard == [large] * count
        began = time.monotonic()
        loop.wait(0.05)
        assert time.monotonic() - began >= 0.05
    loop.close(sender)
    loop.close(receiver)
