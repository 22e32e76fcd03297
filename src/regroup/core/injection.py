"""A node's rules for `--inject`."""

import math
import signal

from msgspec.structs import replace

from regroup.core import messages as m
from regroup.core import node_state as n
from regroup.core.faults import arm, fire
from regroup.core.node_state import Node, Step
from regroup.core.story import Injection

CAUGHT_S = 5.0


def deadline(node: Node) -> float:
    return min(node.arm_at, node.caught_at, *(plan.due for plan in node.plans if node.armed))


def notice_caught(node: Node, now: float) -> Step:
    if not node.healthy or now < node.caught_at:
        return node, []
    text = f"--inject raise has failed no rank in {CAUGHT_S:g} s; the script may have caught it"
    return replace(node, caught_at=math.inf), [n.Say(text)]


def unfired(node: Node) -> list[str]:
    """For when the job has ended."""
    kinds = (plan.fault.kind for plan in node.plans if not plan.fired)
    return [f"--inject {kind} did not fire: the job ended first" for kind in kinds]


def inject(node: Node, now: float) -> Step:
    if not node.healthy or not node.plans:
        return node, []
    if not node.armed:
        overdue = now >= node.arm_at
        node = replace(node, arm_at=math.inf) if overdue else node
        if not (all(rank.joined for rank in node.ranks) or (overdue and not node.uses_groups)):
            return node, []
        plans = tuple(arm(plan, now) for plan in node.plans)
        node = replace(node, armed=True, arm_at=math.inf, plans=plans)
    actions: list[n.Action] = []
    seed = f"{node.spec.cluster.job_id or node.spec.run_id}/{node.attempt}"  # Alike on all nodes.
    for index, plan in enumerate(node.plans):
        if now < plan.due:
            continue
        plan, number = fire(plan, now, node.place.world_size, seed)
        node = replace(node, plans=(*node.plans[:index], plan, *node.plans[index + 1 :]))
        if not 0 <= number - node.place.first < len(node.ranks):
            continue  # Another node's.
        rank, kind = node.ranks[number - node.place.first], plan.fault.kind
        if rank.evidence.testimony.own and rank.evidence.testimony.ended_at is not None:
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
            node = replace(node, caught_at=now + CAUGHT_S)
            actions.append(n.TellProbes(rank.worker, m.Raise()))
        else:
            actions.append(n.TellProbes(rank.worker, m.Hang()))
    return node, actions
