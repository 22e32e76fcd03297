import itertools

import pytest
import torch.distributed as dist

from regroup.core.diagnosis.cause import amend, diagnose
from regroup.core.diagnosis.evidence import Death, Raised, RankEvidence, nature_of
from regroup.core.diagnosis.evidence import Diagnostics as Said
from regroup.core.text import name_ranks, plain


def raised(at, summary="ValueError: x", **more):
    return {
        "diagnostics": Said(raised=Raised(summary, summary, at=at), ended_at=at, status=1, **more)
    }


def lost(at, **more):
    error = Raised("RuntimeError: reset", "", "lost-contact", at, own_error=False, **more)
    return {"diagnostics": Said(raised=error, ended_at=at, status=1), "death": Death(1, at)}


def handling(at, **more):
    return {"diagnostics": Said(raised=Raised("KeyError: k", "", at=at), **more)}


def died(status, at):
    return {"death": Death(status, at)}


RUNNING = {}

# The culprit comes first.
CASES = {
    "its victims die first": ([raised(5.0), lost(1.0), lost(2.0)], "exception", 1),
    "the earlier of two errors": ([raised(1.0), raised(2.0, "OSError: y")], "exception", 1),
    "a kill, reaped after a bare exit": ([died(-9, 2.0), died(1, 1.0)], "signal", 137),
    "a segfault": ([died(-11, 2.0), lost(1.0), RUNNING], "signal", 139),
    "an exit status": ([died(42, 2.0), lost(1.0)], "exit", 42),
    "an early exit": ([died(0, 1.0), lost(2.0), RUNNING], "exit", 1),
    "the first of two early exits": ([died(0, 1.0), died(0, 1.5), lost(2.0)], "exit", 1),
    "a failure beats a rank that was done": ([raised(2.0), died(0, 1.0)], "exception", 1),
    "a harmless handler elsewhere": ([died(-11, 2.0), handling(1.0)], "signal", 139),
    "a finally that left the group": ([handling(9.0, left_at=1.0), died(1, 2.0)], "exception", 1),
    "an error under a loss of contact": ([lost(2.0, handling="E: e"), lost(1.0)], "exception", 1),
    "a crash in the clean-up": ([raised(1.0) | died(-6, 2.0), lost(1.5)], "exception", 1),
}


@pytest.mark.parametrize("name", CASES)
def test_the_culprit_is_found_in_every_position(name):
    ranks, kind, status = CASES[name]
    for order in itertools.permutations(range(len(ranks))):
        evidence = [RankEvidence(rank, **ranks[index]) for rank, index in enumerate(order)]
        incident = diagnose(evidence)
        assert (incident.rank, incident.kind, incident.status) == (order.index(0), kind, status)
        assert incident.rank not in incident.victims


def test_no_rank_is_blamed_when_all_only_lost_contact():
    incident = diagnose([RankEvidence(rank, **lost(1.0)) for rank in range(2)])
    assert (incident.rank, incident.victims) == (None, (0, 1))


@pytest.mark.parametrize("counted", [False, True])
def test_out_of_memory_is_claimed_only_on_evidence(counted):
    incident = diagnose([RankEvidence(0, death=Death(-9, out_of_memory=counted))])
    assert any("out of memory" in note for note in incident.notes) == counted


def test_errors_that_come_after_the_verdict_are_added():
    incident = diagnose([RankEvidence(0, **raised(1.0)), RankEvidence(1), RankEvidence(2)])
    final = [raised(1.0), raised(2.0), raised(3.0, "OSError: y")]
    incident = amend(incident, [RankEvidence(rank, **facts) for rank, facts in enumerate(final)])
    assert (incident.rank, incident.ranks, incident.victims) == (0, (0, 1), ())
    assert [(other.ranks, other.summary) for other in incident.other_errors] == [
        ((2,), "OSError: y")
    ]


def test_the_scripts_own_network_error_is_no_loss_of_contact():
    assert nature_of(ConnectionResetError("Connection reset by peer")) == "own"
    assert nature_of(RuntimeError("download: Connection closed")) == "own"


@pytest.mark.parametrize(
    ("kind", "words", "nature"),
    [
        (dist.DistBackendError, "NCCL error in: x, ncclSystemError: System call", "lost-contact"),
        (dist.DistBackendError, "remote process exited or there was a network", "lost-contact"),
        (
            dist.DistBackendError,
            "retrieving ncclUniqueId from [0] via key-value store",
            "lost-contact",
        ),
        (dist.DistBackendError, "NCCL communicator was aborted on rank 0", "lost-contact"),
        (dist.DistBackendError, "Watchdog caught collective operation timeout", "timed-out"),
        (RuntimeError, "NCCL operation timed out", "timed-out"),
        (dist.DistStoreError, "Socket Timeout", "timed-out"),
        (RuntimeError, "Socket Timeout", "own"),
        (dist.DistBackendError, "invalid usage, ncclInvalidUsage", "own"),
        (dist.DistBackendError, "unhandled cuda error, ncclUnhandledCudaError", "own"),
    ],
)
def test_errors_of_nccl_and_of_stores(kind, words, nature):
    assert nature_of(kind(words)) == nature
    assert nature_of(kind(words), device_failed=True) == "own"


def test_text():
    assert name_ranks([3]) == "rank 3" and name_ranks([5, 0, 1, 6, 7]) == "ranks 0, 1, 5-7"
    assert name_ranks(range(0, 2000, 2)).endswith("22 and 988 more")
    assert plain("a\x1b[0m\r\u202e\n") == "a\\x1b[0m\\r\\u202e\n"
