"""A node's standbys: a worker for each rank of the next attempt, and what each is to import."""

import itertools
import math
from collections.abc import Iterable

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core import config
from regroup.core.node.state import Node, Running, Standby, Step, Template
from regroup.core.spec import Place
from regroup.core.wire import messages as m


def stock(node: Node, local_ranks: Iterable[int]) -> Step:
    lacking = (local_rank for local_rank in local_ranks if local_rank not in node.standbys)
    new = {rank: Standby(worker) for worker, rank in enumerate(lacking, node.workers_made)}
    node = replace(node, standbys={**node.standbys, **new})
    node = replace(node, workers_made=node.workers_made + len(new))
    return node, [a.Fork(standby.worker) for standby in new.values()]


def restock(node: Node, running: Running, now: float) -> Step:
    if now < running.stock_at:
        return node, []
    node = replace(node, phase=replace(running, stock_at=math.inf))
    node, reload = renew_template(node, now)
    if node.restarts >= node.spec.max_restarts:
        return node, reload
    new = [rank for rank in range(node.spec.nproc) if rank not in node.standbys]
    node, outputs = stock(node, new)
    outputs += [
        a.TellKeeper(node.standbys[rank].worker, m.CopyAhead(node.ranks[rank].evidence.pid))
        for rank in new
        if node.ranks[rank].warm
    ]
    return node, [*reload, *([] if node.place.node_rank else [a.Store("prepare")]), *outputs]


def renew_template(node: Node, now: float) -> Step:
    """If its imports have changed on disk. Forks that are ordered from now on wait for that."""
    if not (node.template.stale and node.template.loaded):
        return node, []
    node, kills = discard(node, list(node.standbys))
    template = Template(asked_at=now, tries=node.template.tries)
    return replace(node, template=template), [*kills, a.Template("reload")]


def prepare(node: Node, running: Running, now: float) -> Step:
    """Each standby is to import what its rank has, up to the first module that cannot be.

    With --standby-context, it also gets a CUDA context where its rank has one.
    """
    outputs, barred = list[a.Output](), node.cannot_preimport
    for local_rank, standby in () if node.cold else node.standbys.items():
        rank = node.ranks[local_rank]
        if rank.imports and not standby.up_to_date:
            ahead = itertools.takewhile(lambda one: one.module not in barred, rank.imports)
            outputs.append(a.TellKeeper(standby.worker, m.Preimport(tuple(ahead))))
            node = _changed(node, local_rank, has_imports=True, up_to_date=True)
        if rank.devices and node.spec.standby_context and not standby.has_contexts:
            outputs.append(a.TellKeeper(standby.worker, rank.devices))
            node = _changed(node, local_rank, has_contexts=True)
    return node, outputs


def outdate(node: Node, local_rank: int) -> Node:
    return _changed(node, local_rank, up_to_date=False) if local_rank in node.standbys else node


def move(node: Node, place: Place) -> Step:
    """What was imported for one rank number is of no use to another."""
    if place.reload:  # Whatever stood in the way of an import may have been mended.
        node = replace(node, cannot_preimport=frozenset())
    then = replace(node.place, attempt=place.attempt, generation=place.generation, marks=())
    then = replace(then, repeats=place.repeats)
    if replace(then, store_port=place.store_port, reload=place.reload, mixed=place.mixed) == place:
        return node, []
    return discard(node, [rank for rank, standby in node.standbys.items() if standby.has_imports])


def hear(node: Node, local_rank: int, message: object, now: float) -> Step:
    if isinstance(message, m.Forked):
        return _changed(node, local_rank, pid=message.pid), []
    node, outputs = discard(node, [local_rank])
    stock_at = now + config.RESTOCK_AFTER_DEATH_S
    if isinstance(message, m.CannotPreimport):
        node, said = note_cannot_preimport(node, message.module, message.reason)
        stock_at, outputs = now, outputs + said
    if isinstance(running := node.phase, Running):
        node = replace(node, phase=replace(running, stock_at=min(running.stock_at, stock_at)))
    return node, outputs


def note_went_cold(node: Node, went: m.WentCold) -> Step:
    """An edit or a new release explains one difference. The next standby learns from this rank."""
    if not went.recorded:
        return go_cold(node, went.reason)
    if not node.place.reload and (went.late or not went.moved):
        return note_cannot_preimport(node, went.recorded, went.reason)
    text = f"{went.recorded} is imported anew, and this restart is cold: {went.reason}"
    return node, [a.Say(text, once=True)]


def note_cannot_preimport(node: Node, module: str, reason: str) -> Step:
    text = f"restarts will import {module}, and what follows it, themselves: {reason}"
    node = replace(node, cannot_preimport=node.cannot_preimport | {module})
    return node, [a.Say(text, once=True)]


def go_cold(node: Node, reason: str) -> Step:
    """If there is a reason."""
    if node.cold or not reason:
        return node, []
    return replace(node, cold=True), [a.Say(f"starting workers cold: {reason}")]


def _changed(node: Node, local_rank: int, **changes: object) -> Node:
    standby = replace(node.standbys[local_rank], **changes)
    return replace(node, standbys={**node.standbys, local_rank: standby})


def discard(node: Node, local_ranks: list[int]) -> Step:
    kills: list[a.Output] = [a.TellKeeper(node.standbys[r].worker, m.Kill()) for r in local_ranks]
    standbys = {rank: standby for rank, standby in node.standbys.items() if rank not in local_ranks}
    return replace(node, standbys=standbys), kills
