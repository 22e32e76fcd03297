"""A node's parked workers: one for each rank of the next attempt, and what each is to import."""

import itertools
import math
from collections.abc import Iterable

from msgspec.structs import replace

from regroup.core import config
from regroup.core.node import state as n
from regroup.core.node.state import Node, Standby, Step
from regroup.core.spec import Place
from regroup.core.wire import messages as m
from regroup.core.wire.imports import RecordedImport


def stock(node: Node, local_ranks: Iterable[int]) -> Step:
    lacking = (local_rank for local_rank in local_ranks if local_rank not in node.standbys)
    new = {rank: Standby(worker) for worker, rank in enumerate(lacking, node.workers_made)}
    node = replace(
        node, standbys={**node.standbys, **new}, workers_made=node.workers_made + len(new)
    )
    return node, [n.Fork(standby.worker) for standby in new.values()]


def restock(node: Node, now: float) -> Step:
    if not node.healthy or now < node.stock_at:
        return node, []
    node = replace(node, stock_at=math.inf)
    if node.restarts >= node.spec.max_restarts:
        return node, []
    new = [rank for rank in range(node.spec.nproc) if rank not in node.standbys]
    node, actions = stock(node, new)
    actions += [
        n.TellKeeper(node.standbys[rank].worker, m.CopyAhead(node.ranks[rank].evidence.pid))
        for rank in new
        if node.ranks[rank].warm
    ]
    return node, actions if node.place.node_rank else [n.ForkStore(), *actions]


def teach(node: Node, now: float) -> Step:
    """Each standby is to import what its rank has, up to the first module that cannot be."""
    if not node.healthy or node.cold:
        return node, []
    unfit, actions = node.unfit, list[n.Action]()

    def is_fit(recorded: RecordedImport) -> bool:
        return recorded.module not in unfit

    for local_rank, standby in node.standbys.items():
        imports = node.ranks[local_rank].imports
        if imports is not standby.imports and imports:
            fit = itertools.takewhile(is_fit, imports)
            actions.append(n.TellKeeper(standby.worker, m.Preimport(tuple(fit))))
            standbys = {**node.standbys, local_rank: replace(standby, imports=imports)}
            node = replace(node, standbys=standbys)
    return node, actions


def make_contexts(node: Node, now: float) -> Step:
    """With --standby-context, each standby gets a CUDA context where its rank has one."""
    if not node.healthy or node.cold or not node.spec.standby_context:
        return node, []
    actions = list[n.Action]()
    for local_rank, standby in node.standbys.items():
        if (devices := node.ranks[local_rank].devices) and not standby.has_contexts:
            actions.append(n.TellKeeper(standby.worker, devices))
            standbys = {**node.standbys, local_rank: replace(standby, has_contexts=True)}
            node = replace(node, standbys=standbys)
    return node, actions


def move(node: Node, place: Place) -> Step:
    """What was imported for one rank number is of no use to another."""
    old = replace(node.place, attempt=place.attempt, store_port=place.store_port)
    if old == place:
        return node, []
    return _discard(node, [rank for rank, standby in node.standbys.items() if standby.imports])


def hear(node: Node, local_rank: int, message: object, now: float) -> Step:
    if isinstance(message, m.Forked):
        standby = replace(node.standbys[local_rank], pid=message.pid)
        return replace(node, standbys={**node.standbys, local_rank: standby}), []
    node, actions = _discard(node, [local_rank])
    if not isinstance(message, m.Unfit):
        return replace(
            node, stock_at=min(node.stock_at, now + config.RESTOCK_AFTER_DEATH_S)
        ), actions
    node, said = note_unfit(replace(node, stock_at=now), message.module, message.reason)
    return node, actions + said


def note_unfit(node: Node, module: str, reason: str) -> Step:
    text = f"restarts will import {module}, and what follows it, themselves: {reason}"
    return replace(node, unfit=node.unfit | {module}), [n.Say(text, once=True)]


def _discard(node: Node, local_ranks: list[int]) -> Step:
    kills: list[n.Action] = [n.TellKeeper(node.standbys[r].worker, m.Kill()) for r in local_ranks]
    standbys = {rank: standby for rank, standby in node.standbys.items() if rank not in local_ranks}
    return replace(node, standbys=standbys), kills
