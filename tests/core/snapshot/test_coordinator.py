"""The snapshot protocol, with a kill at every point."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from regroup.core.snapshot import coordinator as c
from regroup.core.snapshot.checksums import name_of
from regroup.core.snapshot.manifest import Piece, overlap, share_out
from regroup.core.wire import peers
from regroup.core.wire import snapshots as w

RANKS = 3


class World:
    """Each move is one act of a rank or the writer. A buffer holds (step, attempt) or junk."""

    def __init__(self):
        self.coordinator = c.Coordinator(RANKS)
        self.buffers = [[None, None] for _ in range(RANKS)]
        self.attempt, self.disk, self.reading, self.published = -1, [], None, []
        self.drifting, self.voted = set(), {}
        self.restart()

    def restart(self):
        self.attempt += 1
        self.grants, self.inboxes = {}, [[] for _ in range(RANKS)]
        self.ranks = [self.life(rank) for rank in range(RANKS)]
        self.feed(c.NewAttempt(RANKS, whole=self.coordinator.whole))

    def life(self, rank):
        self.inboxes[rank].append(w.Open(1, b"folder", timed_saves=False))
        step, apart = None, False
        while True:
            while rank not in self.grants:
                yield
            grant = self.grants.pop(rank)
            if grant.buffer is None:
                return
            if step is None:
                step = grant.whole.name.step if grant.whole else 0
                for buffers in self.buffers if grant.whole else ():  # A restore reads every rank's.
                    yield
                    assert buffers[grant.whole.buffer][0] == step
            step += 1
            self.buffers[rank][grant.buffer] = "junk"
            yield
            self.buffers[rank][grant.buffer] = (step, self.attempt)
            yield
            apart = apart or bool(grant.unequal)
            checksums = {} if apart else {name_of("weight", ""): int(rank in self.drifting)}
            vote = w.Vote(
                w.SnapshotName("s", self.attempt, step),
                buffer=grant.buffer,
                save=step % 2 == 0,
                checksums=checksums,
                thorough=bool(grant.void),
            )
            self.voted[step, self.attempt, rank] = checksums
            self.inboxes[rank].append(vote)

    def feed(self, event):
        self.coordinator, actions = c.decide(self.coordinator, [event], 1.0)
        for action in actions:
            if isinstance(action, peers.Tell):
                self.grants |= dict.fromkeys(action.ranks, action.grant)
            elif isinstance(action, w.Write):
                self.reading = [action, []]
            elif isinstance(action, w.Commit):
                self.feed(w.Committed(action.write.serial))

    def move(self, name, rank):
        if name == "act":
            next(self.ranks[rank], None)
        elif name == "deliver" and self.inboxes[rank]:
            self.feed(peers.FromRanks((rank,), self.inboxes[rank].pop(0)))
        elif name == "all":
            for rank in list(range(RANKS)) * 3:
                self.move("act", rank), self.move("deliver", rank)
        elif name == "write" and self.reading:
            self.write()
        elif name == "kill":
            self.ranks[rank], self.inboxes[rank] = iter(()), []
            self.feed(peers.Gone((rank,)))
        elif name == "drift":
            self.drifting ^= {rank}
        elif name == "restart":
            self.restart()
        elif name == "kill writer" and self.reading:
            self.reading = None
            self.feed(w.WriterLost())
        if whole := self.coordinator.whole:
            [(step, attempt)] = {buffers[whole.buffer] for buffers in self.buffers}
            first, *others = (self.voted[step, attempt, rank] for rank in range(RANKS))
            assert all(other == first for other in others), "one copy is kept of what differs"
            assert step == whole.name.step >= max(self.published, default=0)
            self.published.append(step)

    def write(self):
        order, read = self.reading
        whole = order.whole
        if len(read) < RANKS:
            read.append(self.buffers[len(read)][whole.buffer])
            if len(read) == RANKS:
                self.feed(w.Copied(order.serial))
        else:
            assert len(set(read)) == 1 and read[0][0] == whole.name.step
            self.disk.append(whole.name.step)
            self.reading = None
            self.feed(w.Written(order.serial))


NAMES = (
    ["act"] * 6
    + ["deliver", "all", "write"] * 3
    + ["kill", "restart", "restart", "kill writer", "drift"]
)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, RANKS - 1)), max_size=80))
def test_one_step_is_always_whole_and_only_whole_steps_reach_the_disk(moves):
    world = World()
    for move in [("all", 0)] * 3 + moves:
        world.move(*move)
    assert world.published


def test_a_kill_at_every_point_of_a_run_leaves_the_newest_whole_step_for_the_disk():
    run = [
        (name, rank)
        for _ in range(20)
        for rank in range(RANKS)
        for name in ("act", "deliver", "write")
    ]
    for point in range(len(run)):
        for victim in range(RANKS):
            world = World()
            for move in [*run[:point], ("kill", victim), *run[:9], ("restart", 0), *run]:
                world.move(*move)
            world.feed(peers.Flush())
            while world.reading:
                world.write()
            assert world.disk[-1] == world.coordinator.whole.name.step > 2


def test_snapshots_go_on_once_ranks_keep_their_own_of_what_differs():
    world = World()
    for move in [("all", 0)] * 3 + [("drift", 1)]:
        world.move(*move)
    before = world.coordinator.whole.name.step
    for _ in range(12):
        world.move("all", 0), world.move("write", 0)
    assert world.coordinator.whole.name.step > before + 3


def test_the_default_interval_costs_under_two_percent():
    coordinator = c.Coordinator(1)
    coordinator, [tell] = c.decide(
        coordinator, [peers.FromRanks((0,), w.Vote(w.SnapshotName("s", 0, 1), 0.1, 0.25))], 0.0
    )
    assert 0.01 < 0.1 / (tell.grant.interval * 0.25) < 0.02


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=6), st.integers(1, 5))
def test_every_row_of_replicated_state_is_copied_by_exactly_one_rank(shapes, ranks):
    tensors = [(tuple(shape), 4 * math.prod(shape)) for shape in shapes]
    shares = [share_out(tensors, rank, ranks) for rank in range(ranks)]
    for index, (shape, size) in enumerate(tensors):
        rows = [row for share in shares for row in share[index]]
        assert rows == list(range((shape[0] if shape else 1) * bool(size)))


def test_overlap():
    piece = Piece("key", (2, 0), (4, 3))
    assert overlap(piece, (5, 1), (9, 1)) == (
        (slice(3, 4), slice(1, 2)),
        (slice(0, 1), slice(0, 1)),
    )
    assert overlap(piece, (6, 0), (1, 3)) is None


def test_a_write_that_a_restart_cuts_begins_again():
    coordinator = c.Coordinator(1, settings=w.Open(1, b"folder", timed_saves=False))
    coordinator, [first, _] = c.decide(
        coordinator, [peers.FromRanks((0,), w.Vote(w.SnapshotName("s", 0, 4), save=True))], 0.0
    )
    coordinator, [*_, again] = c.decide(
        coordinator, [c.NewAttempt(1, 2, coordinator.whole, anew=True)], 1.0
    )
    assert (again.whole, again.serial) == (first.whole, first.serial + 1)


def test_votes_for_different_snapshots_make_none():
    coordinator = c.Coordinator(2)
    for rank, name in enumerate([w.SnapshotName("s", 0, 4), w.SnapshotName("s", 0, 4, epoch=1)]):
        coordinator, actions = c.decide(coordinator, [peers.FromRanks((rank,), w.Vote(name))], 0.0)
    assert coordinator.whole is None and "different steps" in actions[-1].text


def test_a_snapshot_that_has_timed_no_step_leaves_the_interval_as_it_is():
    def interval_after(coordinator, *vote):
        coordinator, [tell] = c.decide(coordinator, [peers.FromRanks((0,), w.Vote(*vote))], 0.0)
        return coordinator, tell.grant.interval

    coordinator, first = interval_after(c.Coordinator(1), w.SnapshotName("s", 0, 0), 5.0, 0.0)
    coordinator, usual = interval_after(coordinator, w.SnapshotName("s", 0, 1), 0.1, 0.25)
    coordinator, _ = c.decide(coordinator, [c.NewAttempt(1, whole=coordinator.whole)], 0.0)
    _, resumed = interval_after(coordinator, w.SnapshotName("s", 1, 24), 5.0, 0.0)
    assert first == 1 < usual == resumed
