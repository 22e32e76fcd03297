"""A node's snapshots: its custody, with the memory, peers and writers that carry it out."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from regroup.agent.buffers import Buffers
from regroup.agent.directories import Directories
from regroup.agent.event_loop import EventLoop
from regroup.agent.peers import Peers
from regroup.agent.tally import Tally
from regroup.agent.template import Template
from regroup.agent.writers import Writers
from regroup.core.snapshot import coordinator, node_snapshots
from regroup.core.snapshot.manifest import Sharing
from regroup.core.wire import messages as m
from regroup.core.wire import peers, signing
from regroup.core.wire import protocol as p


class Snapshots:
    def __init__(
        self,
        listener: socket.socket | None,
        silence_s: float,
        template: Template,
        board: EventLoop,
        tell_rank: Callable[[int, m.ToProbe], None],
        say: Callable[[str], None],
        now: Callable[[], float],
        on_broken: Callable[[], None],
        on_stranger: Callable[[], None],
    ) -> None:
        self._alone = listener is None
        self._tell_rank = tell_rank
        self._on_broken = on_broken
        self._peers = Peers(listener, silence_s, board, self._take, self._cut_off, on_stranger)
        self._tally = Tally(self._peers.send, self._commit, self._counted, say, now)
        self._writers = Writers(template, board, self._to_coordinator)
        self._directories = Directories(board)
        self._shelves: defaultdict[str, Buffers] = defaultdict(Buffers)
        self._custody = node_snapshots.Custody()
        self._attempt = -1
        self._job = ""
        self.latest: tuple[int, float] | None = None  # A whole step, and when it became so.

    @property
    def writing(self) -> bool:
        return self._tally.writing

    def identify(self, name: str, key: bytes) -> None:
        self._job = signing.sign(key, "directory", b"").hex()
        self._peers.identify(name, key)

    def begin(self, start: p.StartAttempt, index: int | None) -> None:
        """`index` is this node's assignment."""
        if not self._alone:  # The last attempt's connections go, and what was on its way with them.
            self._writers.disown()
        wants = [
            (node, state, want)
            for state in {*self._shelves, *start.kept}
            if index is not None
            for node, want in self._shelves[state].begin(
                start.kept.get(state), start.assignments, index
            )
        ]
        self._attempt = start.attempt
        self._custody = new = node_snapshots.begin(
            start, index, frozenset(want[1] for want in wants)
        )
        self._peers.begin(start.attempt, new.assignments)
        self._tally.begin(new.assignments if index == 0 else (), new.first, anew=not self._alone)
        self._peers.take_early()
        for want in wants:
            self._peers.send(*want)

    def check_peers(self) -> None:
        self._peers.check()

    def report(self) -> dict[str, coordinator.Whole]:
        self._custody, wholes = node_snapshots.report(self._custody)
        return wholes

    def tell(self, event: node_snapshots.Event) -> None:
        if isinstance(event, node_snapshots.FromRank) and isinstance(event.word, coordinator.Open):
            self._open(event, event.word.directory)
        else:
            self._decide(event)

    def _open(self, event: node_snapshots.FromRank, directory: bytes) -> None:
        attempt = self._attempt

        def claimed(refusal: str) -> None:
            if attempt != self._attempt:
                return
            if refusal:
                local_rank = event.rank - self._custody.assignment.first
                self._tell_rank(local_rank, m.Granted(event.state, refusal=refusal))
            else:
                self._decide(event)

        self._directories.claim(event.state, directory, self._job, claimed)

    def _decide(self, event: node_snapshots.Event) -> None:
        self._custody, actions = node_snapshots.decide(self._custody, event)
        for action in actions:
            self._carry_out(action)

    def _carry_out(self, action: node_snapshots.Action) -> None:
        match action:
            case node_snapshots.ToBuddy(state=state, relay=relay):
                if action.copy_of:
                    relay = replace(relay, copy=self._shelves[state].small_part(*action.copy_of))
                self._peers.send(action.node, state, relay)
            case node_snapshots.ToCoordinator():
                self._to_coordinator(action.state, action.event)
            case node_snapshots.KeepCopy():
                self._shelves[action.state].keep_copy(action.local_rank, action.buffer, action.copy)
            case node_snapshots.Advance():
                self.latest = action.step, time.monotonic()
                self._shelves[action.state].drop_fetched()
            case node_snapshots.TellRank(state=state, local_rank=local_rank):
                opened = self._opened(state, local_rank) if action.opens else None
                self._tell_rank(local_rank, m.Granted(state, action.grant, opened))
            case node_snapshots.FailAttempt():
                self._on_broken()
            case coordinator.Abandon():
                self._tally.hear("", action)

    def _take(self, message: peers.PeerMessage) -> None:
        state, body = message.state, message.body
        match body:
            case None:
                pass
            case peers.Relay():
                self._decide(node_snapshots.Relayed(state, body))
            case coordinator.Tell():
                self._decide(node_snapshots.Granted(state, body.rank, body.grant))
            case coordinator.Write():
                self._write(state, body)
            case peers.Want():
                self._peers.send(message.sender, state, self._shelves[state].serve(body))
            case peers.Chunk():
                if want := self._shelves[state].take(body):
                    self._peers.send(message.sender, state, want)
                elif self._shelves[state].is_complete:
                    self._decide(node_snapshots.Fetched(state))
            case _:
                self._tally.hear(state, body)

    def _counted(self, state: str, whole: coordinator.Whole) -> None:
        self._decide(node_snapshots.Counted(state, whole))

    def _cut_off(self) -> None:
        self._decide(node_snapshots.Disconnected(self.writing))

    def _to_coordinator(self, state: str, event: peers.ToCoordinator) -> None:
        if self._custody.assignments:
            self._peers.send(self._custody.assignments[0].name, state, event)

    def _opened(self, state: str, local_rank: int) -> m.Opened:
        shelf, ours = self._shelves[state], self._custody
        sharing = Sharing(
            local_rank, ours.assignment.member.nproc, ours.index, len(ours.assignments)
        )
        buffers = shelf.path(local_rank, 0), shelf.path(local_rank, 1)
        return m.Opened(buffers, sharing, *shelf.shares())

    @property
    def _draft(self) -> str:
        return "writer" if self._alone else f"{self._job[:8]}_{self._attempt}"

    def _write(self, state: str, write: coordinator.Write) -> None:
        assignment, shelf = self._custody.assignment, self._shelves[state]
        buffers = tuple(
            shelf.path(rank, write.whole.buffer) for rank in range(assignment.member.nproc)
        )
        write = self._directories.here(state, write)
        self._writers.order(state, m.WriteShares(write, self._draft, assignment.first, buffers))

    def _commit(self, state: str, commit: coordinator.Commit) -> None:
        commit = replace(commit, write=self._directories.here(state, commit.write))
        self._writers.order(state, m.CommitShares(commit, self._draft))
