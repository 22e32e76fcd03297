"""What a node takes for whole, and what it lets be overwritten."""

import pytest

from regroup.core.job.assigning import Assignment, Member
from regroup.core.snapshot import coordinator
from regroup.core.snapshot import node_snapshots as c
from regroup.core.snapshot.coordinator import Grant, Whole
from regroup.core.snapshot.placement import Kept
from regroup.core.wire import protocol as p
from regroup.core.wire.peers import Relay

ASSIGNMENTS = (Assignment(Member("a", nproc=2), 0), Assignment(Member("b", nproc=2), 2))
THREE, FOUR = Whole(3, 0), Whole(4, 1)


class Node:
    """The second assignment, in an attempt that begins at step 3."""

    def __init__(self, fetching=(), taken_by=ASSIGNMENTS):
        start = p.StartAttempt(1, ASSIGNMENTS, kept={"s": Kept(THREE, taken_by)})
        self.state = c.begin(start, 1, frozenset(fetching))

    def __call__(self, event):
        self.state, actions = c.decide(self.state, event)
        return actions


def vote_of_rank_1(known):
    return c.Relayed(
        "s", Relay(coordinator.FromRank(1, coordinator.Vote(known.step + 1)), known, b"copy")
    )


@pytest.mark.parametrize(
    ("vote", "copy_of"),
    [
        (coordinator.Vote(4), (1, 1)),
        (coordinator.Vote(4, bound=True), None),
        (coordinator.Vote(4, unable="no memory"), None),
    ],
)
def test_a_vote_goes_to_the_replica_peer_with_a_copy_of_the_free_buffer(vote, copy_of):
    [sent] = Node()(c.FromRank("s", 3, vote))
    assert (sent.node, sent.relay.known, sent.copy_of) == ("a", THREE, copy_of)


def test_a_copy_is_kept_before_its_vote_is_passed_on():
    keep, advance, onward = Node()(vote_of_rank_1(FOUR))
    assert (keep.local_rank, keep.buffer, advance.step, onward.event.rank) == (1, 0, 4, 1)


def test_the_step_that_the_job_was_told_of_is_never_overwritten():
    node = Node()
    node.state, taken = c.report(node.state)
    assert taken == {} and node(vote_of_rank_1(FOUR)) == []
    assert node(vote_of_rank_1(THREE))[0].buffer != THREE.buffer


def test_the_same_step_taken_again_replaces_one_of_other_assignments():
    node, again = Node(taken_by=ASSIGNMENTS[:1]), Whole(3, 1)
    assert node(c.Counted("s", again)) == [c.Advance("s", 3)]
    assert node(c.Counted("s", Whole(2, 0))) == [] and c.report(node.state)[1] == {"s": again}


def test_a_loop_opens_only_once_its_shares_have_come():
    node, grant = Node(fetching="s"), Grant(THREE, 1)
    node(c.FromRank("s", 2, coordinator.Open(1)))
    assert node(c.Granted("s", 2, grant)) == []
    assert node(c.Fetched("s")) == [c.TellRank("s", 0, grant, opens=True)]
    assert node(c.Granted("s", 2, grant)) == [c.TellRank("s", 0, grant, opens=False)]


def test_a_lost_connection_fails_the_attempt_only_if_a_loop_needs_it():
    node = Node()
    assert node(c.Disconnected(writing=False)) == []
    assert isinstance(*node(c.Flush()), coordinator.Abandon)
    assert c.FailAttempt() in node(c.FromRank("s", 2, coordinator.Open(1)))
    assert node(c.Disconnected(writing=False)) == [c.FailAttempt()]
