"""A node's rules for `--inject`."""

import math
import signal

from msgspec.structs import replace

from regroup.core import config
from regroup.core.drill.faults import Mark, Plan, arm, fire, target
from regroup.core.node import state as n
from regroup.core.node.state import Node, Step
from regroup.core.report import Injection
from regroup.core.spec import Place
from regroup.core.wire import messages as m


def deadline(node: Node) -> float:
    return min(node.arm_at, node.caught_at, *(_due(node, plan) for plan in node.plans))


def marks(node: Node, place: Place) -> tuple[Mark, ...]:
    """The steps that this attempt's ranks have to tell of."""
    seed, found = _seed(node, place), []
    for plan in node.plans:
        fault = plan.fault
        if fault.step is not None and (fault.every_s or not plan.fired):
            rank = target(fault, place.world_size, seed) if fault.by_step_alone else None
            found.append(Mark(fault.step, rank))
    return tuple(found)


def notice_caught(node: Node, now: float) -> Step:
    if not node.healthy or now < node.caught_at:
        return node, []
    text = (
        f"--inject raise has failed no rank in {config.CAUGHT_S:g} s; the script may have caught it"
    )
    return replace(node, caught_at=math.inf), [n.Say(text)]


def unfired(node: Node) -> list[str]:
    """For when the job has ended."""
    return [
        f"--inject {fault.kind} did not fire: the job ended first"
        + f"; step={fault.step} counts the steps of a regroup.State" * (fault.step is not None)
        for fault in (plan.fault for plan in node.plans if not plan.fired)
    ]


def inject(node: Node, now: float) -> Step:
    if not node.healthy or not node.plans:
        return node, []
    if not node.armed:
        overdue = now >= node.arm_at
        node = replace(node, arm_at=math.inf) if overdue else node
        if all(rank.joined for rank in node.ranks) or (overdue and not node.uses_groups):
            plans = tuple(arm(plan, now) for plan in node.plans)
            node = replace(node, armed=True, arm_at=math.inf, plans=plans)
    actions: list[n.Action] = []
    seed = _seed(node, node.place)
    for index, plan in enumerate(node.plans):
        if now < _due(node, plan):
            continue
        plan, number = fire(plan, now, node.place.world_size, seed)
        node = replace(node, plans=(*node.plans[:index], plan, *node.plans[index + 1 :]))
        if not 0 <= number - node.place.first < len(node.ranks):
            continue  # Another node's.
        rank, kind = node.ranks[number - node.place.first], plan.fault.kind
        if rank.evidence.diagnostics.own and rank.evidence.diagnostics.ended_at is not None:
            continue  # Its script is over.
        reachable = rank.alive and (kind == "kill" or bool(rank.probes))
        actions.append(Injection(node.attempt, kind, number, reachable))
        if not reachable:
            actions.append(n.Say(f"cannot inject {kind}: rank {number} is not running Python"))
            continue
        node = node.having([replace(rank, evidence=replace(rank.evidence, injected=True))])
        if kind == "kill":
            actions.append(n.TellKeeper(rank.worker, m.Signal(signal.SIGKILL)))
        elif kind == "freeze":
            actions.append(n.TellKeeper(rank.worker, m.Signal(signal.SIGSTOP, rank.probes)))
        elif kind == "raise":
            node = replace(node, caught_at=now + config.CAUGHT_S)
            actions.append(n.TellProbes(rank.worker, m.Raise()))
        else:
            actions.append(n.TellProbes(rank.worker, m.Hang()))
    return node, actions


def _due(node: Node, plan: Plan) -> float:
    # Each rank tells of a step after its snapshot, so once all have, that snapshot is whole.
    if any(rank.step < (plan.fault.step or 0) for rank in node.ranks):
        return math.inf
    if plan.fault.by_step_alone:
        return math.inf if plan.fired else 0.0
    return plan.due if node.armed else math.inf


def _seed(node: Node, place: Place) -> str:
    return f"{node.spec.cluster.job_id or node.spec.run_id}/{place.attempt}"  # Alike on all nodes.
