"""How a node gathers evidence, and how long it waits for it.

Every probe is asked. A rank whose probe stays silent, because it is stopped or holds the GIL, is
examined from outside if stacks are wanted. Whoever has asked by then gets the same answer.
"""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core.diagnosis.cause import has_failed, is_suspect
from regroup.core.diagnosis.evidence import RankEvidence
from regroup.core.diagnosis.waits import wait_snapshot_of
from regroup.core.node import state as n
from regroup.core.node.state import Inquiry, Node, Phase, Rank, Step
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p


def testify(node: Node, order: p.Testify, now: float) -> Step:
    if node.phase is not Phase.RUNNING:
        return node, [n.TellJob(p.Account(node.attempt, node.evidence))]
    # Only what a timeout or a broken transport hides is worth delaying a restart for.
    deep = any(map(_hides_cause, node.ranks))
    asker = node.inquiry is not None and node.inquiry.for_user
    inquiry = Inquiry(now, deep, deep, order, for_user=asker)
    return _ask(replace(node, troubled=True), inquiry)


def look(node: Node, order: p.Look, now: float) -> Step:
    if node.phase is Phase.IDLE:  # Its ranks are done, and others may be waiting for them.
        return node, [n.TellJob(p.Survey(node.attempt, node.evidence))]
    if node.phase is not Phase.RUNNING or node.troubled:
        return node, []  # The job will hear of the trouble, or has.
    asker = node.inquiry is not None and node.inquiry.for_user
    return _ask(node, Inquiry(now, True, order.last, for_watch=True, for_user=asker))


def query(node: Node, now: float) -> Step:
    if node.inquiry:
        return replace(node, inquiry=replace(node.inquiry, for_user=True)), []
    if node.phase is not Phase.RUNNING or node.troubled:
        return node, [n.AnswerUser(node.evidence)]
    return _ask(node, Inquiry(now, deep=True, for_user=True))


def failed_after(node: Node) -> int | None:
    """How many collectives the ranks that have failed by their own fault had made."""
    suspects = (rank.diagnostics for rank in node.evidence if is_suspect(rank))
    return max((said.collectives for said in suspects if said.status), default=None)


def deadline(node: Node) -> float:
    inquiry = node.inquiry
    if inquiry is None or inquiry.read:
        return math.inf
    if inquiry.examined_at is not None:
        return inquiry.examined_at + config.STACK_DUMP_S
    order, linger = inquiry.testify, None
    explained = order is None or order.explained
    explained = explained or any(is_suspect(r.evidence) or _hides_cause(r) for r in node.ranks)
    if order and order.linger:
        counts = (failed_after(node), order.failed_after)
        linger = max((count for count in counts if count is not None), default=None)
    patience_s = max(_patience_s(rank, explained, linger) for rank in node.ranks)
    # A rank that is just about to enter the restartable function can then keep its process too.
    entering = any(r.inside for r in node.ranks) and any(map(_may_enter, node.ranks))
    return inquiry.since + max(patience_s, config.LINGER_S * (order is not None and entering))


def conclude(node: Node, now: float) -> Step:
    inquiry = node.inquiry
    if inquiry and node.phase is not Phase.RUNNING:
        return _answer(node, replace(inquiry, testify=None, for_watch=False), node.evidence)
    if inquiry is None or now < deadline(node):
        return node, []
    silent = [
        rank
        for rank in node.ranks
        if rank.asked and rank.alive and rank.evidence.diagnostics.ended_at is None
    ]
    if inquiry.deep and silent and inquiry.examined_at is None:
        # A stopped rank has to run to write its stack, and so is woken only at the end.
        wake = inquiry.last and not any(wait_snapshot_of(rank).debugging for rank in node.evidence)
        inquiry = replace(inquiry, examined_at=now, evidence=node.evidence)
        return replace(node, inquiry=inquiry), [n.Examine(rank.worker, wake) for rank in silent]
    if inquiry.examined_at is not None:
        return replace(node, inquiry=replace(inquiry, read=True)), [n.ReadExaminations()]
    return _answer(node, inquiry, node.evidence)


def examined(node: Node, found: n.Examinations) -> Step:
    inquiry = node.inquiry
    if inquiry is None or not inquiry.read:
        return node, []
    evidence = list(inquiry.evidence)
    for index, rank in enumerate(node.ranks):
        if seen := found.by_worker.get(rank.worker):
            # A late answer is the better evidence, unless it came only because the rank was woken.
            silent = rank.asked or seen.state == "stopped"
            evidence[index] = replace(evidence[index], examined=seen) if silent else rank.evidence
    return _answer(node, inquiry, tuple(evidence))


def _answer(node: Node, inquiry: Inquiry, evidence: tuple[RankEvidence, ...]) -> Step:
    answers: list[n.Action] = []
    if inquiry.testify:
        answers.append(n.TellJob(p.Account(node.attempt, evidence)))
    if inquiry.for_watch:
        answers.append(n.TellJob(p.Survey(node.attempt, evidence)))
    if inquiry.for_user:
        answers.append(n.AnswerUser(evidence))
    return replace(node, inquiry=None), answers


def _ask(node: Node, inquiry: Inquiry) -> Step:
    asked = []
    for rank in node.ranks:
        said = rank.evidence.diagnostics
        if rank.alive and rank.probes and not has_failed(rank.evidence):
            # A rank that is finalising cannot answer, and its last wait snapshot holds.
            said = replace(said, wait_snapshot=None) if said.ended_at is None else said
            evidence = replace(rank.evidence, diagnostics=said)
            asked.append(replace(rank, evidence=evidence, asked=True, answering=False))
    node = replace(node.having(asked), inquiry=inquiry)
    return node, [n.TellProbes(rank.worker, m.Ask(inquiry.deep)) for rank in asked]


def _may_enter(rank: Rank) -> bool:
    return rank.alive and not (rank.inside or rank.joining or has_failed(rank.evidence))


def _hides_cause(rank: Rank) -> bool:
    said = rank.evidence.diagnostics
    errors = (said.raised, said.group_error)
    return said.transport_broke or any(error and error.nature == "timed-out" for error in errors)


def _patience_s(rank: Rank, explained: bool, linger: int | None) -> float:
    """`linger`, if ranks may yet meet the culprit's error, is how many collectives it had made."""
    said = rank.evidence.diagnostics
    if not rank.alive or has_failed(rank.evidence):
        return 0.0
    if not explained:
        status_to_come = said.ended_at is not None and said.status is None
        return config.SLOW_PROBE_S if rank.asked or not rank.probes or status_to_come else 0.0
    if rank.asked and rank.answering:
        return config.SLOW_PROBE_S
    # One that waits in a collective which the culprit has been through will soon be out of it.
    held = said.waiting and (linger is None or said.collectives > linger)
    if linger is not None and not held and said.ended_at is None:
        return config.LINGER_S
    if rank.asked:  # One that was waiting does not hold the GIL, and may only lack a core.
        return config.LINGER_S if rank.stall else config.SILENCE_S
    return 0.0
