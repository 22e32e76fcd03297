"""The agent: it turns sockets, signals and time into the launcher's events, and carries out its
actions. It decides nothing.
"""

import contextlib
import hashlib
import os
import signal
import socket
import termios
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from regroup.agent import addresses, ports
from regroup.agent.buffers import Buffers
from regroup.agent.clock import Clock
from regroup.agent.controls import Controls
from regroup.agent.event_loop import EventLoop
from regroup.agent.health import Health
from regroup.agent.hooks import Hooks
from regroup.agent.output import Output
from regroup.agent.ports import Listeners
from regroup.agent.queries import Queries
from regroup.agent.rendezvous import Client, Echo
from regroup.agent.snapshots import Snapshots
from regroup.agent.stores import Stores
from regroup.agent.template import Template
from regroup.agent.trace import Trace
from regroup.agent.watches import Watches
from regroup.agent.workers import Workers
from regroup.core import actions as a
from regroup.core import config, descriptors
from regroup.core import events as e
from regroup.core.intervention import Reply
from regroup.core.job.assigning import Member
from regroup.core.launcher import Launcher, new_parts
from regroup.core.overview import Overview, overview
from regroup.core.progress import node_progress
from regroup.core.report import Report
from regroup.core.spec import WARNINGS, JobSpec, rank_environment
from regroup.core.status import Query
from regroup.core.wire import messages as m
from regroup.core.wire.rendezvous import Renewed
from regroup.process import channel, linux, tree
from regroup.process.signals import SignalPipe

if TYPE_CHECKING:
    from regroup.report.metrics import Reading


def run(spec: JobSpec, notices: Sequence[str], under_exec: bool = False) -> int:
    """Run the job and return its exit status. A Refusal comes before anything has started."""
    notices = [*notices, *descriptors.check(spec, linux.descriptor_limits()[1])]
    linux.allow_all_descriptors()
    spec = addresses.settled(spec)
    with contextlib.ExitStack() as stack:
        listeners, metrics, trace = ports.open_all(spec), None, None
        if spec.metrics:
            from regroup.report.metrics import Metrics  # It needs the extra.

            metrics = Metrics(*spec.metrics)
        signals = _catch_signals(spec, config.SAME_SIGNAL_S * under_exec)
        output = stack.enter_context(contextlib.closing(Output(spec)))
        if spec.trace:
            trace = stack.enter_context(contextlib.closing(Trace(spec.trace, output.say)))
        stack.enter_context(_terminal_kept())
        for notice in notices:
            output.say(notice)
        linux.become_subreaper()
        stack.callback(tree.kill_all, config.EXIT_S)
        agent = Agent(spec, output, trace, signals, listeners)
        if metrics:
            metrics.read, metrics.busy_s = agent.reading, agent.busy_s
        return agent.run()


class Agent:
    def __init__(
        self,
        spec: JobSpec,
        output: Output,
        trace: Trace | None,
        signals: SignalPipe,
        listeners: Listeners,
    ) -> None:
        self._spec = spec
        self._output = output
        self._trace = trace
        self._signals = signals
        self._clock = Clock()
        self._behind_s = 0.0  # As the launcher was last told.
        launcher = Launcher(new_parts(spec, _member(spec, listeners), self._clock.now()))
        self._launcher = launcher
        self._loop = loop = EventLoop()
        self.busy_s = loop.busy_s
        loop.watch(signals, self._take_signals)
        address = channel.new_address()
        listener = channel.listen(address)
        self._template = template = Template(spec, address, loop)
        self._queries = Queries(
            spec, loop, self._report, lambda: launcher.node.place, self._overview
        )
        self._controls = Controls(spec, loop, lambda: launcher.snapshots)
        self._workers = Workers(listener, template, loop, self._take_query)
        self._stores = Stores(listeners.store, template, loop)
        silence_s = config.OUT_OF_REACH * spec.cluster.node_timeout_s
        self._buffers = Buffers(listeners.transfers, silence_s, loop, self._workers)
        self._snapshots = Snapshots(spec, listeners.peers, template, loop, self._buffers)
        self._watches = Watches(loop)
        self._health = Health(spec, template, loop)
        self._hooks = Hooks(spec, template, loop, output.say)
        client = Client(listeners.backend, template, loop)
        self._rendezvous = Echo(spec.master_addr, loop) if spec.cluster.alone else client
        if output.folders.temporary:
            template.remove_at_end(output.folders.root)

    def run(self) -> int:
        events, launcher = self._loop.events, self._launcher
        while True:
            self._loop.wait(0 if events else self._clock.sleep_until(launcher.deadline))
            if self._clock.now() >= launcher.deadline:
                events.append(e.Tick())
            while events:
                for action in self._ask(events.popleft()):
                    if isinstance(action, a.Exit):
                        self._hooks.finish()
                        return action.status
                    self._carry_out(action)

    def reading(self) -> "Reading":
        """For the metrics' own thread."""
        from regroup.report.metrics import Reading

        waited_s, safe_step = self._launcher.node.waited_s, self._launcher.snapshots.safe_step
        return Reading(self._report(), waited_s, safe_step, self._overview())

    def _report(self) -> Report:
        """With its account of the time brought up to this moment."""
        return node_progress.up_to(self._output.report, self._launcher.progress, self._clock.peek())

    def _overview(self) -> Overview:
        return overview(self._launcher.parts, self._clock.peek())

    def _take_query(self, asker: channel.Channel, query: Query) -> None:
        if query.request:
            self._controls.take(asker, query.request)
        else:
            self._queries.take(asker, query)

    def _ask(self, event: e.Event) -> list[a.Action]:
        launcher, now = self._launcher, self._clock.now()
        if self._clock.behind_s > self._behind_s:
            self._behind_s = self._clock.behind_s
            self._loop.events.appendleft(event)
            event = e.Suspended()
        if isinstance(event, Renewed):
            event = replace(event, at=event.at - self._clock.behind_s)
        before, actions = launcher.parts, []
        try:
            actions = launcher.handle(event, now)
        finally:  # An event that crashes the launcher is the one that a maintainer needs.
            if self._trace:
                self._trace.add(before, event, actions, now)
        if launcher.report:
            self._output.keep(launcher.report)
        return actions

    def _carry_out(self, action: a.Action) -> None:
        match action:
            case a.TellKeeper(message=m.Fence(until=until)):
                self._workers.tell_keeper(action.worker, m.Fence(until + self._clock.behind_s))
            case a.TellKeeper():
                self._workers.tell_keeper(action.worker, action.message)
            case a.TellProbes():
                self._workers.tell_probes(action.worker, action.message)
            case a.Fork():
                self._workers.fork(action.worker)
            case a.StartWorker():
                self._start_worker(action)
            case a.KillKeeper():
                self._workers.give_up(action.worker, "stuck")
            case a.Examine():
                self._workers.examine(action.worker, action.wake)
            case a.ReadExaminations():
                self._workers.read_examinations()
            case a.OpenAttempt(place=place):
                if place.node_rank == 0:
                    self._stores.open(place.attempt)
                self._workers.count_oom_kills()
                self._output.open_attempt(place)
            case a.Store(do="prepare"):
                self._stores.prepare()
            case a.Store():
                self._stores.close()
            case a.Template():
                self._template.obey(action)
            case a.CheckHealth():  # Its threads would take the GIL while ranks are being started.
                self._loop.call_later(0, lambda: self._health.check(action))
            case a.RunHook():
                self._hooks.run(action, self._output.report.run_id)
            case a.Watch():
                self._watches.open(action.node, *action.address)
            case a.Unwatch():
                self._watches.close(action.node)
            case a.AnswerUser():
                self._queries.answer(action.ranks)
            case Reply():
                self._controls.reply(action)
            case a.SetAside():
                self._controls.set_aside(action, self._snapshots.token(action.generation))
            case a.Say():
                self._output.say(action.text, once=action.once)
            case a.Show():
                self._output.show(action.decision)
            case _ if isinstance(action, a.ForBuffers):
                self._buffers.carry_out(action)
            case _ if isinstance(action, a.ForSnapshots):
                self._snapshots.carry_out(action)
            case _ if not isinstance(action, a.Exit):
                self._rendezvous.send(action)

    def _start_worker(self, action: a.StartWorker) -> None:
        spec, files = self._spec, self._output.rank_files[action.local_rank]
        place, run_id = self._launcher.node.place, self._output.report.run_id
        variables = rank_environment(spec, run_id, place, action.local_rank)
        variables["TORCHELASTIC_ERROR_FILE"] = files.error
        start = m.Start(
            action.local_rank,
            {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            os.fsencode(files.stdout),
            os.fsencode(files.stderr),
            os.fsencode(files.folder),
            action.cold,
            spec.cpus[action.local_rank] if spec.cpus else (),
            place.reload,
            place.mixed,
        )
        self._workers.start(
            action.worker, m.Resume(start) if action.in_place else start, files.error
        )

    def _take_signals(self) -> None:
        for signum in self._signals.take():
            if signum == signal.SIGCHLD:
                tree.reap()
            elif signum == signal.SIGTSTP:
                self._workers.pause(True)
                os.kill(os.getpid(), signal.SIGSTOP)
                self._workers.pause(False)
            else:
                self._loop.post(e.Signalled(signum))


def _member(spec: JobSpec, listeners: Listeners) -> Member:
    host, cluster = socket.gethostname(), spec.cluster
    arguments = hashlib.sha256(ascii(spec.command[1:]).encode()).hexdigest()[:16]
    return Member(
        f"{os.getpid()}-{os.urandom(6).hex()}",
        host,
        os.getpid(),
        spec.nproc,
        peer_port=listeners.peers.getsockname()[1] if listeners.peers else 0,
        node_rank=cluster.node_rank,
        hosts_backend=listeners.backend is not None,
        terms=spec.terms,
        arguments="" if cluster.any_arguments or cluster.static else arguments,
        transfer_port=listeners.transfers.getsockname()[1] if listeners.transfers else 0,
        has_hook=bool(spec.on_incident),
    )


def _catch_signals(spec: JobSpec, same_s: float) -> SignalPipe:
    wanted = {*spec.stop_signals, *WARNINGS, signal.SIGCHLD, signal.SIGTSTP}
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # nohup
        wanted.discard(signal.SIGHUP)
    if signal.SIGINT not in wanted:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return SignalPipe(wanted, same_s)


@contextlib.contextmanager
def _terminal_kept() -> Iterator[None]:
    """A rank that is killed at a debugger's prompt leaves the terminal without its echo."""
    modes = None
    with contextlib.suppress(termios.error, OSError):
        if os.tcgetpgrp(0) == os.getpgrp():
            modes = termios.tcgetattr(0)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error, OSError):
            if modes and os.tcgetpgrp(0) == os.getpgrp():
                termios.tcsetattr(0, termios.TCSANOW, modes)
