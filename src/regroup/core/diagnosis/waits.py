"""Who waits for whom. Ranks that wait for the same thing share one `Meeting`, so the work grows
with the number of ranks and not with its square.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.wait_snapshot import Wait, WaitSnapshot, unpack

_NO_WAIT_SNAPSHOT = WaitSnapshot()


@dataclass(eq=False)
class Meeting:
    wait: Wait  # That of the rank which has waited longest.
    waiters: list[int] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)


def wait_snapshot_of(rank: RankEvidence) -> WaitSnapshot:
    return rank.diagnostics.wait_snapshot or _NO_WAIT_SNAPSHOT


class Graph:
    def __init__(self, ranks: Sequence[RankEvidence]) -> None:
        self.ranks = {rank.rank: rank for rank in ranks}
        meetings: dict[object, Meeting] = {}
        blocked: list[tuple[int, Meeting]] = []
        for rank in ranks:
            for wait in () if rank.death else wait_snapshot_of(rank).waits:
                alone = wait.kind in ("send", "recv")
                key = (
                    wait.kind,
                    wait.group or wait.op,
                    wait.seq,
                    alone and (rank.rank, wait.peers),
                )
                meeting = meetings.get(key) or meetings.setdefault(key, Meeting(wait))
                meeting.waiters.append(rank.rank)
                if (wait.blocked, wait.waited_s) > (meeting.wait.blocked, meeting.wait.waited_s):
                    meeting.wait = wait
                if wait.blocked:
                    blocked.append((rank.rank, meeting))
        for meeting in meetings.values():
            meeting.missing = [
                peer for peer in self.peers(meeting) if not self._came(peer, meeting)
            ]
        self.unsure = [meeting for meeting in meetings.values() if meeting.wait.unsure]
        # A collective that may have ended cannot have, if a member has not come to it.
        explained = {rank for meeting in self.unsure if meeting.missing for rank in meeting.waiters}
        for meeting in meetings.values():
            if meeting.wait.kind == "device":
                meeting.waiters = [rank for rank in meeting.waiters if rank not in explained]
        self.meetings = [
            meeting
            for meeting in meetings.values()
            if meeting.waiters and (meeting.missing or not meeting.wait.unsure)
        ]
        self.blocked_in: dict[int, list[Meeting]] = {}
        real = set(self.meetings)
        for number, meeting in blocked:
            if meeting in real and not (meeting.wait.kind == "device" and number in explained):
                self.blocked_in.setdefault(number, []).append(meeting)

    def peers(self, meeting: Meeting) -> Iterable[int]:
        if meeting.wait.kind == "init" and not meeting.wait.peers:
            return self.ranks
        return (peer for peer in unpack(meeting.wait.peers) if peer in self.ranks)

    def follow(self, start: Meeting) -> tuple[list[int], list[Meeting]]:
        """The ranks at the ends of the chains from here, and the way to the nearest end.

        With no such rank, the way leads to a meeting that everyone has come to, or it is empty.
        """
        came_from: dict[Meeting, Meeting | None] = {start: None}
        seen: set[int] = set()
        ends: list[int] = []
        nearest = complete = None
        queue = deque([start])
        while queue:
            meeting = queue.popleft()
            complete = complete or (None if meeting.missing else meeting)
            for rank in meeting.missing:
                if rank in seen:
                    continue
                seen.add(rank)
                if rank not in self.blocked_in:
                    ends.append(rank)
                    nearest = nearest or meeting
                for onward in self.blocked_in.get(rank, ()):
                    if onward not in came_from:
                        came_from[onward] = meeting
                        queue.append(onward)
        way, step = [], nearest or complete
        while step:
            way.append(step)
            step = came_from[step]
        return ends, way[::-1]

    def hopeless(self) -> list[Meeting]:
        """Those from which no chain leads to a rank that is free, or to a complete meeting."""
        awaited_at: dict[int, list[Meeting]] = {}
        for meeting in self.meetings:
            for rank in meeting.missing:
                awaited_at.setdefault(rank, []).append(meeting)
        hopeful = {meeting for meeting in self.meetings if not meeting.missing}
        queue = [rank for rank in awaited_at if rank not in self.blocked_in]
        queue += [rank for meeting in hopeful for rank in meeting.waiters]
        while queue:
            for meeting in awaited_at.pop(queue.pop(), ()):
                if meeting not in hopeful:
                    hopeful.add(meeting)
                    queue += meeting.waiters
        return [meeting for meeting in self.meetings if meeting not in hopeful]

    def cycle(self, start: Meeting) -> list[Meeting]:
        """The circle that a hopeless meeting leads into."""
        order: dict[Meeting, int] = {}
        while start not in order:
            order[start] = len(order)
            start = self.blocked_in[start.missing[0]][0]
        return list(order)[order[start] :]

    def _came(self, peer: int, meeting: Meeting) -> bool:
        wait, snapshot = meeting.wait, wait_snapshot_of(self.ranks[peer])
        if wait.kind == "collective":
            history = snapshot.histories.get(wait.group)
            if history is None:
                return False
            # The host runs ahead of its device. But a rank that has left waits for nothing.
            said = self.ranks[peer]
            behind = (
                history.queued and snapshot.waits and not (said.death or said.diagnostics.returned)
            )
            return (history.finished if behind else history.entered) >= wait.seq
        if wait.kind == "init":
            building = any(
                own.kind == "init" and own.group == wait.group for own in snapshot.posted
            )
            return building or wait.group in snapshot.built
        return any(
            other.kind in ("send", "recv")
            and other.kind != wait.kind
            and (other.group, other.seq) == (wait.group, wait.seq)
            and any(meeting.waiters[0] in range(*run) for run in other.peers)
            for other in snapshot.posted
        )
