"""Everything that one launcher decides, with no I/O and no clock.

It has four parts, each a pure function `decide(state, event, now) -> (state, outputs)`:

    membership   joins the job, keeps its lease, follows the job's log, and may lead
    node         starts and ends this machine's ranks
    snapshots    knows which snapshot is whole, and what may be overwritten
    progress     follows the ranks' steps, and keeps account of the time

An output is either an action for the agent or news for the other parts: facts go from the node to
the membership, and decisions come back. A part hears whatever is in its `Input`, in the one order
in which it came about.
"""

import functools
from collections import deque
from typing import Any, get_args

from msgspec.structs import replace

from regroup.core import events as e
from regroup.core import last_words
from regroup.core.actions import Action, Exit, Say
from regroup.core.job.assigning import Member
from regroup.core.job.state import Over
from regroup.core.last_words import Shown
from regroup.core.member import membership
from regroup.core.member.state import Joining, Membership
from regroup.core.node import injection, ranks
from regroup.core.node.state import Node
from regroup.core.progress import node_progress
from regroup.core.progress.node_progress import NodeProgress
from regroup.core.report import Report
from regroup.core.snapshot import node_snapshots
from regroup.core.snapshot.state import Snapshots
from regroup.core.spec import JobSpec
from regroup.core.wire.progress import Progress
from regroup.core.wire.protocol import AttemptOver, Cleared
from regroup.core.wire.record import Record

_ACTIONS = frozenset(get_args(Action))


@functools.cache
def _hearers(kind: type) -> tuple[bool, ...]:
    """To test each event against these unions takes longer than most rules do."""
    parts = node_progress.Input, node_snapshots.Input, ranks.Input, membership.Input
    return tuple(issubclass(kind, inputs) for inputs in parts)


class Parts(Record, frozen=True):
    membership: Membership
    node: Node
    snapshots: Snapshots
    progress: NodeProgress
    shown: Shown = Shown()


def new_parts(spec: JobSpec, member: Member, now: float) -> Parts:
    return Parts(
        Membership(spec, member, Joining(now), Report(run_id=spec.run_id)),
        ranks.new_node(spec, member.host, now),
        Snapshots(spec.grace_s),
        NodeProgress(spec, now),
    )


class Launcher:
    def __init__(self, parts: Parts) -> None:
        self.membership = parts.membership
        self.node = parts.node
        self.snapshots = parts.snapshots
        self.progress = parts.progress
        self.shown = parts.shown
        self._progress_at = node_progress.deadline(self.progress)
        self._membership_at = membership.deadline(self.membership)
        self._node_at = ranks.deadline(self.node)
        self._snapshots_at = node_snapshots.deadline(self.snapshots)

    @property
    def parts(self) -> Parts:
        return Parts(self.membership, self.node, self.snapshots, self.progress, self.shown)

    @property
    def report(self) -> Report | None:
        """None until it is sure that the job which it has found is its own."""
        return None if isinstance(self.membership.phase, Joining) else self.membership.report

    @property
    def deadline(self) -> float:
        """When it next needs a Tick."""
        return min(self._membership_at, self._node_at, self._snapshots_at, self._progress_at)

    def handle(self, event: e.Event, now: float) -> list[Action]:
        actions: list[Action] = []
        due: deque[object] = deque([event])
        while due:
            item = due.popleft()
            if isinstance(item, Exit):
                self.membership, said = last_words.on_exit(
                    self.shown, self.membership, self.node, now
                )
                return [*actions, *said, *map(Say, injection.unfired(self.node)), item]
            if type(item) in _ACTIONS:
                actions.append(item)  # type: ignore[arg-type]
            else:
                due += self._pass_on(item, now)
        return actions

    def _pass_on(self, item: Any, now: float) -> list[object]:
        outputs: list[object] = []
        if isinstance(item, AttemptOver):
            self.shown, said = last_words.on_attempt_over(self.shown, self.node, item)
            outputs += said
        elif isinstance(item, e.Evicted):
            self.shown, said = last_words.on_eviction(self.shown, self.node)
            outputs += said
        elif isinstance(item, e.Available):
            self.shown, said = last_words.on_available(self.shown, self.node)
            outputs += said
        tick = isinstance(item, e.Tick)
        for_progress, for_snapshots, for_node, for_membership = _hearers(item.__class__)
        if isinstance(item, e.FromWorker) and isinstance(item.message, Progress):
            for_node = False  # It has no rule for these, which are nearly all of a healthy job's.
        if for_progress and (not tick or now >= self._progress_at):
            before = self.progress
            self.progress, more = node_progress.decide(before, item, self.membership.report, now)
            if self.progress is not before:
                self._progress_at = node_progress.deadline(self.progress)
            outputs += more
            if isinstance(item, Cleared):
                item = node_progress.with_account(self.progress, item)
        if for_snapshots and (not tick or now >= self._snapshots_at):
            self.snapshots, more = node_snapshots.decide(self.snapshots, item, now)
            self._snapshots_at = node_snapshots.deadline(self.snapshots)
            outputs += more
        if for_node and (not tick or now >= self._node_at):
            self.node, more = ranks.decide(self.node, item, now)
            self._node_at = ranks.deadline(self.node)
            outputs += more
        if for_membership and (not tick or now >= self._membership_at):
            was_running = self.membership.report.outcome == "running"
            self.membership, more = membership.decide(self.membership, item, now)
            if was_running and self.membership.report.outcome != "running":
                self.shown, self.membership, more = last_words.in_own_verdict(
                    self.shown, self.membership, self.node, more, now
                )
                self._close_account(now)
            self._membership_at = membership.deadline(self.membership)
            outputs += more
        return outputs

    def _close_account(self, now: float) -> None:
        """A node that ends before the job's log does has only its own account of the attempt."""
        if not isinstance(self.membership.job.phase, Over):
            report = node_progress.with_own(self.membership.report, self.progress, now)
            self.membership = replace(self.membership, report=report)
