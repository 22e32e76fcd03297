"""How long a node waits for evidence before it answers the job's Testify."""

import math

from msgspec.structs import replace

from regroup.core import messages as m
from regroup.core import node_state as n
from regroup.core import protocol as p
from regroup.core.diagnosis import has_failed, is_suspect
from regroup.core.node_state import Node, Rank, Step

SILENCE_S = 0.25  # For a rank that holds the GIL, when the cause is known anyway.
LINGER_S = 1.0  # For slower ranks to meet the same error, when no restart waits on it.
UNEXPLAINED_S = 5.0  # For a rank that is still dying: its peers notice before its keeper does.


def begin(node: Node, testify: p.Testify, now: float) -> Step:
    asked = [replace(rank, asked=True) for rank in node.ranks if rank.alive and rank.probes]
    node = replace(node.having(asked), inquiry=n.Inquiry(now, testify.linger), troubled=True)
    return node, [n.TellProbes(rank.worker, m.Ask()) for rank in asked]


def deadline(node: Node, now: float) -> float:
    if node.inquiry is None:
        return math.inf
    explained = any(is_suspect(rank.evidence) for rank in node.ranks)
    linger = node.inquiry.linger and any(
        is_suspect(rank.evidence) and rank.evidence.testimony.status for rank in node.ranks
    )
    return node.inquiry.since + max(_patience_s(rank, explained, linger) for rank in node.ranks)


def conclude(node: Node, now: float) -> Step:
    if now < deadline(node, now):
        return node, []
    return replace(node, inquiry=None), [n.TellJob(p.Account(node.attempt, node.evidence))]


def _patience_s(rank: Rank, explained: bool, linger: bool) -> float:
    said = rank.evidence.testimony
    if not rank.alive or has_failed(rank.evidence):
        return 0.0
    if not explained:
        status_to_come = said.ended_at is not None and said.status is None
        return UNEXPLAINED_S if rank.asked or not rank.probes or status_to_come else 0.0
    if linger and not said.waiting and said.ended_at is None:
        return LINGER_S
    return SILENCE_S if rank.asked else 0.0
