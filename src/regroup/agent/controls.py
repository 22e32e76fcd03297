"""The agent's side of `regroup restart` and `regroup drain`."""

import os
from collections.abc import Callable
from pathlib import Path

from regroup.agent.background import Background
from regroup.agent.event_loop import EventLoop
from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.errors import StateError
from regroup.core.intervention import Reply, Request, Subject
from regroup.core.snapshot.generations import Token
from regroup.core.snapshot.state import Snapshots, current_directories
from regroup.core.spec import JobSpec
from regroup.core.text import one_line, plain
from regroup.core.wire import interventions as i
from regroup.process.channel import Channel


class Controls:
    def __init__(self, spec: JobSpec, loop: EventLoop, snapshots: Callable[[], Snapshots]) -> None:
        self._spec = spec
        self._loop = loop
        self._snapshots = snapshots
        self._asking: dict[str, Channel] = {}
        self._disk: Background | None = None

    def take(self, channel: Channel, request: Request) -> None:
        if request.dry:
            snapshots = self._snapshots()
            has_ranks, directories = bool(snapshots.nodes), current_directories(snapshots)
            script, cwd = os.fsencode(self._spec.command[0]), b"/proc/%d/cwd" % os.getpid()
            self._loop.send(channel, Subject(script, self._spec.mode, cwd, has_ranks, directories))
        else:
            self._asking[request.id] = channel
            self._loop.post(e.Requested(request))

    def reply(self, reply: Reply) -> None:
        if channel := self._asking.get(reply.id):
            self._loop.send(channel, reply)
        if reply.status is not None:
            self._asking.pop(reply.id, None)

    def set_aside(self, action: a.SetAside, ours: Token) -> None:
        self._disk = self._disk or Background()
        self._disk.submit(lambda: self._loop.post_from_thread(_set_aside(action, ours)))


def _set_aside(action: a.SetAside, ours: Token) -> i.SetAside:
    from regroup.state.checkpoint import rollback

    request, directory = action.request, Path(os.fsdecode(action.request.directory))
    try:
        folders = rollback.set_aside(directory, request.from_step or 0, ours)
    except (OSError, StateError) as error:
        return i.SetAside(action.attempt, request.id, error=one_line(plain(str(error))))
    return i.SetAside(action.attempt, request.id, tuple(folders))
