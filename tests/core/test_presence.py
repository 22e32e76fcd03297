"""Several launchers on a clock of our own, over an imaginary backend, with imaginary ranks."""

import math
import signal
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regroup.core import config
from regroup.core.diagnosis.evidence import Death, RankEvidence
from regroup.core.job import assigning
from regroup.core.job.assigning import Member, arrange
from regroup.core.member import membership
from regroup.core.member import state as s
from regroup.core.snapshot.coordinator import Whole
from regroup.core.snapshot.placement import Kept, is_usable, replica_peer, sources
from regroup.core.spec import ClusterSpec, JobSpec
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k

TIMEOUT_S = 10.0


class Launcher:
    def __init__(self, world, number):
        self.world = world
        member = Member(f"n{number}", pid=number, node_rank=number, terms=world.spec.terms)
        self.state = s.new_membership(world.spec, member, world.now)
        self.status = None
        self.inbox, self.outbox = deque([s.Available()]), deque()
        self.frozen = self.cut = self.lagging = False
        self.slept_s = self.hold = 0.0
        self.running = self.place = self.death = None  # The attempt whose ranks are alive.
        self.cursor, self.term, self.next = math.inf, 0, 0

    @property
    def report(self):
        return self.state.report

    @property
    def awake(self):
        return self.status is None and not self.frozen

    def step(self):
        """One move of the link's, or of the agent's. False if there was none to make."""
        world = self.world
        if self.running is not None and world.now >= self.hold:
            self.fail(Death(-9, fenced=True))
        if self.outbox and not self.cut:
            self.ask_backend(self.outbox.popleft())
        elif world.boxes.get(self.term) and not self.cut:
            self.inbox.append(world.boxes[self.term].popleft())
        elif self.cursor < len(world.log) and not (self.cut or self.lagging):
            self.inbox.append(k.Entry(self.cursor, world.log[self.cursor]))
            self.cursor += 1
        elif self.inbox or membership.deadline(self.state) <= world.now - self.slept_s:
            event = self.inbox.popleft() if self.inbox else s.Tick()
            if isinstance(event, k.Renewed):
                self.hold = max(self.hold, event.at + config.FENCE * TIMEOUT_S)
            self.state, actions = membership.decide(self.state, event, world.now - self.slept_s)
            for action in actions:
                self.carry_out(action)
        else:
            return False
        return True

    def ask_backend(self, order):
        world = self.world
        match order:
            case k.Join(forsaken=""):
                self.inbox.append(k.Connected("nonce", not world.claims, "here"))
                world.claims[order.node], self.cursor = world.now + TIMEOUT_S, order.start
            case k.Join():
                self.status = "founds another job"
            case k.Post():
                heard = k.Heard(order.term, order.node, order.fact)
                world.boxes.setdefault(order.term, deque()).append(heard)
            case k.Publish() if order.after is not None or order.term == self.term:
                self.next = self.next if order.after is None else order.after
                self.term = order.term if self.next == len(world.log) else 0
                world.log += [order.decisions] if self.term else []
                self.next += 1
            case k.Renew():
                world.claims[order.node] = world.now + TIMEOUT_S
                self.inbox.append(k.Renewed(order.node, world.now))
            case k.Check():
                absent = (name for name in order.nodes if world.claims.get(name, 0) <= world.now)
                self.inbox.append(k.Checked(tuple(absent), world.now))
            case k.Retire():
                world.claims[order.node] = 0
                self.inbox.append(k.Retired())

    def carry_out(self, action):
        match action:
            case s.Obey():
                self.obey(action.decision)
            case s.Evict():
                self.running = None
                self.inbox.append(s.Available())
            case s.Exit():
                self.status, self.running = action.status, None
            case s.Say() | s.Show() | s.Spare():
                pass
            case _:
                self.outbox.append(action)

    def obey(self, decision):
        if isinstance(decision, p.StartAttempt):
            assert self.running is None
            if (index := assigning.index_of(decision.assignments, self.state.name)) is not None:
                self.place = assigning.place(decision.assignments, index, decision.attempt, 0)
                self.running, self.death = decision.attempt, None
                self.tell(p.Training(decision.attempt, "warm"))
        elif isinstance(decision, p.Testify):
            self.tell(
                p.Account(decision.attempt, (RankEvidence(self.place.first, death=self.death),))
            )
        elif isinstance(decision, p.EndAttempt | p.Stop):
            self.clear()
        elif isinstance(decision, p.Settle):
            self.tell(p.Settled(decision.attempt, decision.save))

    def clear(self):
        if self.running is not None or self.death:
            self.running = self.death = None
            self.tell(p.Cleared(self.place.attempt, ()))

    def fail(self, death):
        if self.running is not None:
            self.running, self.death = None, death
            self.tell(p.Trouble(self.place.attempt))

    def tell(self, fact):
        self.inbox.append(s.Tell(fact))


class World:
    def __init__(self, low, high, launchers, budget=99):
        cluster = ClusterSpec("etcd", (("e", 1),), "id", low, high, join_timeout_s=100)
        self.spec = JobSpec("id", ("train.py",), max_restarts=budget, cluster=cluster)
        self.now, self.log, self.boxes, self.claims = 1.0, [], {}, {}
        self.launchers = []
        for _ in range(launchers):
            self.move("come")
        self.wait(1)

    def decisions(self, kind):
        return [one for entry in self.log for one in entry if isinstance(one, kind)]

    def run(self, rounds=100_000):
        for _ in range(rounds):
            if not [node for node in self.launchers if node.awake and node.step()]:
                return
            training = {n.running for n in self.launchers if n.awake and self.now < n.hold}
            leaders = [lead.term for lead in self.decisions(p.Lead)]
            assert leaders == list(range(1, len(leaders) + 1))
            # A machine that wakes from a freeze runs until it has read the log, with no peer.
            stale = {n.running for n in self.launchers if n.slept_s and n.inbox}
            assert len(training - stale - {None}) <= 1, "two attempts train at once"
        assert rounds < 100_000, "it never comes to rest"

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.run()
            self.now += 0.5
            for node in self.launchers:
                node.slept_s += 0.5 * node.frozen
        self.run()

    def move(self, name, number=0):
        if name == "come":
            self.launchers.append(Launcher(self, len(self.launchers)))
            return
        node = self.launchers[number % len(self.launchers)]
        if name == "wait":
            self.wait([1, 4, 9, 12, 25][number % 5])
        elif name == "steps":
            self.run(number + 1)
        elif name == "fail":
            node.fail(Death(3))
        elif name == "kill":
            node.status = node.status or "killed"
        elif name in ("frozen", "cut", "lagging"):
            setattr(node, name, not getattr(node, name))
        elif name == "stop":
            node.tell(p.StopAsked(signal.SIGTERM))

    @property
    def assignments(self):
        changes = [start for start in self.decisions(p.StartAttempt) if start.assignments]
        return [assignment.member.pid for assignment in changes[-1].assignments]


def test_a_verdict_waits_until_every_node_has_answered_or_expired():
    world = World(2, 3, 3)
    world.move("frozen", 2), world.move("fail", 1), world.wait(7)
    assert world.decisions(p.Testify) and not world.decisions(p.EndAttempt)
    world.wait(4)
    [incident] = world.launchers[0].report.incidents
    assert (incident.rank, incident.kind, world.assignments) == (1, "exit", [0, 1])


def test_a_spare_that_comes_in_the_middle_of_a_restart_waits():
    world = World(1, 3, 2)
    world.wait(31)
    world.move("fail", 0), world.move("frozen", 1), world.move("come"), world.wait(4)
    assert len(world.decisions(p.Admitted)) == 3 and len(world.decisions(p.StartAttempt)) == 1
    world.move("frozen", 1), world.wait(2)
    assert world.assignments == [0, 1, 2] and len(world.decisions(p.Recovered)) == 1
    assert world.launchers[2].report == world.launchers[0].report


@pytest.mark.parametrize("moment", range(0, 40, 2))
def test_the_leader_can_die_at_any_moment_of_a_restart(moment):
    world = World(2, 2, 3)
    world.move("fail", 1), world.run(moment), world.move("kill", 0), world.wait(25)
    _, second, third = world.launchers
    assert second.running == third.running == second.report.attempts - 1
    assert second.report == third.report and second.report.incidents


def test_a_latecomer_does_not_take_the_nodes_of_long_ago_for_the_job():
    world = World(1, 1, 1)
    for number in range(3):
        world.move("come"), world.wait(1), world.move("kill", number), world.wait(25)
    world.move("come")
    late = world.launchers[-1]
    while late.cursor == math.inf or late.cursor < len(world.log):
        while late.inbox or late.outbox or membership.deadline(late.state) <= world.now:
            log, world.log = world.log, []  # Its checks are answered sooner than the log comes.
            late.step()
            world.log = log
        late.step()
        world.now += 0.1
    world.wait(1)
    assert late.state.admitted and late.report == world.launchers[-2].report


def test_facts_that_reach_a_new_leader_before_its_own_lead_are_not_lost():
    world = World(2, 2, 0)
    world.move("come"), world.move("lagging", 0), world.move("come"), world.wait(1)
    world.move("lagging", 0), world.wait(1)
    assert world.assignments == [0, 1]


def test_a_second_ctrl_c_is_final_also_when_no_leader_answers():
    world = World(2, 2, 2)
    world.move("frozen", 0)
    for _ in range(2):
        world.launchers[1].tell(p.StopAsked(signal.SIGINT))
    world.wait(1)
    assert world.launchers[1].status == 130


def test_a_leader_that_leaves_once_its_ranks_are_done_is_not_taken_for_lost():
    world = World(1, 2, 2)
    world.launchers[0].clear(), world.wait(1), world.move("stop", 0), world.wait(15)
    world.launchers[1].clear(), world.wait(1)
    assert [node.status for node in world.launchers] == [143, 0]
    assert world.launchers[1].report.attempts == 1


def test_a_spare_that_breaks_goes_alone():
    world = World(2, 2, 2)
    world.move("come"), world.wait(1)
    world.launchers[2].tell(p.Broken(1)), world.wait(5)
    assert [(node.status, node.running) for node in world.launchers] == [(None, 0)] * 2 + [
        (1, None)
    ]


def test_too_few_nodes_for_too_long_end_the_job():
    world = World(2, 2, 2)
    world.move("kill", 1), world.wait(120)
    assert world.launchers[0].status == 1 and "1 of 2 nodes" in world.decisions(p.GiveUp)[0].reason


NAMES = ["wait", "steps", "steps", "fail", "fail", "kill", "frozen", "cut", "stop", "come"]


@settings(max_examples=150)
@given(
    st.sampled_from([(1, 3), (2, 2), (2, 3)]),
    st.sampled_from([1, 99]),
    st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, 11)), max_size=16),
)
def test_whatever_happens_one_side_trains_and_all_end_with_one_report(sizes, budget, moves):
    world = World(*sizes, 4, budget)
    for move in moves:
        world.move(*move)
    for node in world.launchers:
        node.frozen = node.cut = node.lagging = False
    for _ in range(5):
        world.wait(35)
        if all(node.status is not None for node in world.launchers):
            break
        for node in world.launchers:
            node.clear()
    assert [node.status for node in world.launchers if node.status is None] == []
    attempts = [start.attempt for start in world.decisions(p.StartAttempt)]
    assert attempts == list(range(len(attempts))) and len(world.decisions(p.Finish)) <= 1
    verdicts = [over.verdict for over in world.decisions(p.AttemptOver) if over.verdict]
    assert sum(verdict.then == "restart" for verdict in verdicts) <= budget
    assert len({node.report for node in world.launchers if node.status == 0}) <= 1


def assigned(names, before=(), shunned=(), **cluster):
    """A capital letter is a node with two ranks."""
    roster = {name: Member(name, nproc=1 + name.isupper()) for name in names}
    spec = ClusterSpec(**{"min_nodes": 2, "max_nodes": 3, **cluster})
    return arrange(spec, roster, before, shunned, grow=True)


@pytest.mark.parametrize(
    ("before", "roster", "shunned", "after"),
    [
        ("abc", "acd", "", "adc"),
        ("abc", "bc", "", "cb"),
        ("abc", "ab", "", "ab"),
        ("aBc", "acdE", "", "aEc"),
        ("ab", "abcd", "", "abc"),
        ("abc", "abcd", "b", "adc"),
        ("abc", "abc", "b", "abc"),
        ("abc", "a", "", None),
    ],
)
def test_assignments(before, roster, shunned, after):
    assignments = assigned(roster, assigned(before), list(shunned))
    assert (assignments and "".join(assignment.name for assignment in assignments)) == after


NODES = st.lists(st.sampled_from("abcDEF"), min_size=1, max_size=5, unique=True)


@given(NODES, NODES)
def test_a_usable_snapshot_is_restored_only_from_nodes_that_hold_it(first, second):
    old = assigned(first, min_nodes=1, max_nodes=4)
    new = assigned(second, old, min_nodes=1, max_nodes=4)
    kept, present = Kept(Whole(7, 0), old), {assignment.name for assignment in new}
    lost = [assignment for assignment in old if assignment.name not in present]
    assert is_usable(kept, new) or len(lost) > 1 or len(old) == 1
    assert is_usable(Kept(Whole(7, 0, bound=True), old), new) == (old == new)
    same_size = assigning.world_size(old) == assigning.world_size(new)
    for index, assignment in enumerate(new if is_usable(kept, new) else ()):
        found = sources(kept, new, index)
        assert [source.rank for source in found if source.full] in [list(s.ranks) for s in old]
        assert {source.rank for source in found} >= set(assignment.ranks if same_size else [0])
        for source in found:
            [home] = [at for at, one in enumerate(old) if source.rank in one.ranks]
            holders = {old[home].name} | (set() if source.full else {replica_peer(old, home)})
            assert source.node in holders & present


@pytest.mark.parametrize(
    ("imported_at", "ends_at", "words"), [(50, 60, "check the endpoint"), (None, 600, "torch is")]
)
def test_a_slow_import_is_not_held_against_the_endpoint(imported_at, ends_at, words):
    cluster = ClusterSpec("tcpstore", (("127.0.0.1", 1),), "id", 2, 2, join_timeout_s=10)
    state = s.new_membership(JobSpec("id", ("train.py",), cluster=cluster), Member("a"), 0)
    state, _ = membership.decide(state, s.Tick(), 49)
    if imported_at:
        state, _ = membership.decide(state, s.Available(), imported_at)
    assert membership.deadline(state) == ends_at
    said, ended = membership.decide(state, s.Tick(), ends_at)[1]
    assert words in said.text and ended == s.Exit(1)
