"""A node's ranks: the node's machine, with the hands that carry out what it says."""

import os
import socket
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from regroup.agent.clock import Clock
from regroup.agent.event_loop import EventLoop
from regroup.agent.output import Output
from regroup.agent.ports import Listeners
from regroup.agent.queries import Queries
from regroup.agent.snapshots import Snapshots
from regroup.agent.stores import Stores
from regroup.agent.template import Template
from regroup.agent.workers import Workers
from regroup.core import config
from regroup.core.job import assigning
from regroup.core.member import state as s
from regroup.core.node import ranks
from regroup.core.node import state as n
from regroup.core.report import Injection
from regroup.core.snapshot import node_snapshots
from regroup.core.spec import JobSpec, rank_environment
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as k
from regroup.process import channel, linux


class Ranks:
    """`hear` takes what the node has to say to its membership in the job."""

    def __init__(
        self,
        spec: JobSpec,
        listeners: Listeners,
        board: EventLoop,
        clock: Clock,
        output: Output,
        hear: Callable[[s.Event], None],
    ) -> None:
        self._spec = spec
        self._clock = clock
        self._output = output
        self._hear = hear
        self._events: deque[n.Event] = deque()
        self._oom_kills = 0
        self._held_until: float | None = None
        self.post = post = self._events.append
        self.node = ranks.new_node(spec, socket.gethostname())
        address = channel.new_address()
        listener = channel.listen(address)
        self.template = template = Template(spec, address, board, post)
        self._queries = Queries(spec, board, lambda: output.report, lambda: self.node.place, post)
        self.workers = Workers(listener, template, board, post, self._queries.take)
        self._stores = Stores(spec, listeners.store, template, board, self._store_lost)
        self.snapshots = Snapshots(
            listeners.peers,
            config.OUT_OF_REACH * spec.cluster.node_timeout_s,
            template,
            board,
            self._tell_rank,
            output.say,
            clock.now,
            on_broken=lambda: post(n.Broke(self.node.attempt)),
            on_stranger=lambda: hear(k.Ignored()),
        )
        hear(s.Offer(self._stores.next_port))

    def work(self) -> None:
        """Take every event that has come."""
        while self._events:
            self._take(self._events.popleft())
        if self.node.saving and not self.snapshots.writing:
            self._take(n.WritesDone())

    def obey(self, decision: p.Decision, name: str) -> None:
        if isinstance(decision, p.StartAttempt):
            assignments, index = (
                decision.assignments,
                assigning.index_of(decision.assignments, name),
            )
            self.snapshots.begin(decision, index)
            if index is not None:
                self.post(
                    assigning.place(assignments, index, decision.attempt, decision.store_port)
                )
        elif isinstance(decision, p.Dropped):
            self.snapshots.tell(
                node_snapshots.Dropped(decision.member.name, self.snapshots.writing)
            )
        else:
            self.post(decision)

    def hold(self, until: float) -> None:
        """Let the ranks live until then, by the machine's clock."""
        self._held_until = until - self._clock.behind_s
        for rank in self.node.ranks:
            self._pass_hold(rank.worker)

    def _pass_hold(self, worker: int) -> None:
        if self._held_until is not None:
            self.workers.tell_keeper(worker, m.Fence(self._held_until + self._clock.behind_s))

    def _take(self, event: n.Event) -> None:
        self.node, actions = ranks.decide(self.node, event, self._clock.now())
        for action in actions:
            self._carry_out(action)

    def _tell_rank(self, local_rank: int, message: m.ToProbe) -> None:
        self.workers.tell_probes(self.node.ranks[local_rank].worker, message)

    def _store_lost(self) -> None:
        words = "the process that held the store was killed"
        self.post(n.Broke(self.node.attempt, words))

    def _carry_out(self, action: n.Action) -> None:
        match action:
            case n.Fork():
                self.workers.fork(action.worker)
            case n.ForkStore():
                self._stores.prepare()
            case n.OpenAttempt():
                if action.place.node_rank == 0:
                    self._stores.open()
                    self._hear(s.Offer(self._stores.next_port))
                self._oom_kills = linux.oom_kills()
                self._output.open_attempt(action.place)
            case n.CloseStore():
                self._stores.close()
            case n.StartWorker():
                self._start_worker(action)
            case n.TellKeeper():
                self.workers.tell_keeper(action.worker, action.message)
            case n.TellProbes():
                self.workers.tell_probes(action.worker, action.message)
            case n.Examine():
                self.workers.examine(action.worker, action.wake)
            case n.ReadExaminations():
                self.post(self.workers.read_examinations())
            case n.AnswerUser():
                self._queries.answer(action.ranks)
            case n.GiveUp():
                self.workers.give_up(action.worker)
            case n.TellJob(fact=p.Cleared() as cleared):
                self._hear(s.Tell(replace(cleared, wholes=self.snapshots.report())))
            case n.TellJob():
                self._hear(s.Tell(action.fact))
            case n.Announce():
                self._hear(s.Available())
            case n.TellCustody():
                self.snapshots.tell(action.event)
            case Injection():
                self._hear(action)
            case n.Say():
                self._output.say(action.text, once=action.once)

    def _start_worker(self, action: n.StartWorker) -> None:
        spec, files = self._spec, self._output.rank_files[action.local_rank]
        run_id = self._output.report.run_id
        variables = rank_environment(spec, run_id, self.node.place, action.local_rank)
        variables["TORCHELASTIC_ERROR_FILE"] = files.error
        start = m.Start(
            action.local_rank,
            {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            os.fsencode(files.stdout),
            os.fsencode(files.stderr),
            os.fsencode(files.folder),
            action.cold,
            spec.cpus[action.local_rank] if spec.cpus else (),
        )
        order = m.Resume(start) if action.in_place else start
        self.workers.start(action.worker, order, files.error, self._oom_kills)
        self._pass_hold(action.worker)
