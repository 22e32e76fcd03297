"""How soon a hang gets its verdict, what watching costs, and that healthy jobs are left alone."""

import time
from collections.abc import Callable, Iterator, Sequence

from benchmarks.catalogue import Trial, trying
from benchmarks.harness import (
    REGROUP,
    REPORT,
    BenchmarkError,
    Listing,
    bounded,
    busy_loops,
    cpu_s,
    met,
    running,
    spread,
)
from regroup.core.diagnosis import hangs
from regroup.core.diagnosis.evidence import Diagnostics, RankEvidence
from regroup.core.diagnosis.stacks import Frame
from regroup.core.diagnosis.wait_snapshot import Collective, History, Wait, WaitSnapshot, pack
from regroup.core.diagnosis.waits import Graph
from regroup.core.wire.protocol import Verdict
from regroup.report.verdict import verdict_lines

RANKS = 4
HANG_TIMEOUT_S = 2
GROUP_TIMEOUT_S = 3
PER_SECOND = 1000
SIMULATED_RANKS = 16384
HEALTHY_S = 900
LAST_STEP_S = 300  # The healthy job's longest: four pauses of 70 s.


def hang_times(runs: int) -> Listing:
    culprits = [(run + 1) % RANKS for run in range(runs)]
    cases = [("operation", None), ("size", None), ("sleep", GROUP_TIMEOUT_S)]
    plain = _verdict_times_s([Trial(case, rank, s) for rank in culprits for case, s in cases])
    sleepers = [Trial("sleep", rank) for rank in culprits]
    flagged = _verdict_times_s(sleepers, f"--hang-timeout={HANG_TIMEOUT_S}")
    return Listing(
        f"hang-times: until the verdict is in the report; {RANKS} ranks",
        [
            bounded("From a call of another operation", "s", plain[0::3], 3),
            bounded("From a call with another size", "s", plain[1::3], 3),
            bounded("From the group's timeout", "s", [s - GROUP_TIMEOUT_S for s in plain[2::3]], 1),
            bounded("From `--hang-timeout`", "s", [s - HANG_TIMEOUT_S for s in flagged], 1),
        ],
    )


def _verdict_times_s(trials: Sequence[Trial], *flags: str) -> list[float]:
    """For each trial, from the first rank's going into it to the right verdict."""
    times_s = []
    with trying(trials, RANKS, *flags) as job:
        for attempt, trial in enumerate(trials):
            incident, told_at = job.incident(attempt), time.monotonic()
            if (incident["kind"], incident["rank"]) != trial.right_verdict(RANKS):
                raise job.error(f"was wrong about {trial.argument}: {incident['summary']}")
            stuck_at = min(job.stamp(f"stuck-{attempt}-{rank}") for rank in range(RANKS))
            times_s.append(told_at - stuck_at)
    return times_s


def watching(runs: int) -> Listing:
    shares, rates = _probe_shares(runs)
    rows = [bounded("regroup's thread in a rank: share of a core", "%", shares, 1)]
    for label, ranks, blamed in _simulated_jobs():
        times_s = [_diagnosis_time_s(ranks, blamed) for _ in range(runs)]
        rows.append(bounded(f"Diagnosis of {SIMULATED_RANKS:,} ranks: {label}", "s", times_s, 1))
    return Listing(
        "watching: what it costs a rank, and the launcher",
        rows,
        notes=[f"It watched 2 ranks at {spread(rates, 'collectives a second')}."],
    )


def _probe_shares(runs: int) -> tuple[list[float], list[float]]:
    """The busier probe's percentage of a core, and the collectives a second, for each batch."""
    shares, rates, flags = [], [], ["--preload=-torch._dynamo"]
    with running(REGROUP, "collectives.py", str(PER_SECOND), ranks=2, flags=flags) as job:
        job.result("batch-0")
        probes = job.probes()
        for batch in range(1, runs + 1):
            before_s, started_at = {probe: cpu_s([probe]) for probe in probes}, time.monotonic()
            rates.append(1 / job.result(f"batch-{batch}"))
            used_s = max(cpu_s([probe]) - before_s[probe] for probe in probes)
            shares.append(100 * used_s / (time.monotonic() - started_at))
    return shares, rates


def _simulated_jobs() -> Iterator[tuple[str, list[RankEvidence], int | None]]:
    """Each job's label, its evidence, and the rank to blame. No two ranks share a wait_snapshot."""
    size, odd = SIMULATED_RANKS, SIMULATED_RANKS // 3
    world = pack(range(size))

    def wait_snapshot(*waits: Wait, entered: tuple[Collective, ...] = ()) -> WaitSnapshot:
        return WaitSnapshot(
            waits,
            histories={"world": History("world", 4 + len(entered), 4, entered)},
            posted=tuple(wait for wait in waits if wait.kind == "recv"),
            stack=tuple(Frame("train.py", line, "main", "step()") for line in range(10)),
        )

    def inside(op: str) -> WaitSnapshot:
        wait = Wait("collective", op, "world", "world", world, 5, waited_s=5, sure=True)
        return wait_snapshot(wait, entered=(Collective(5, op, ((8,),), "Float"),))

    def receiving(peer: int) -> WaitSnapshot:
        return wait_snapshot(
            Wait("recv", "recv", "world", "world", pack([peer]), waited_s=5, sure=True)
        )

    def job(wait_snapshot_of: Callable[[int], WaitSnapshot]) -> list[RankEvidence]:
        return [
            RankEvidence(r, diagnostics=Diagnostics(wait_snapshot=wait_snapshot_of(r)))
            for r in range(size)
        ]

    yield "one is late", job(lambda r: wait_snapshot() if r == odd else inside("all_reduce")), odd
    yield "a mismatch", job(lambda r: inside("broadcast" if r == odd else "all_reduce")), odd
    yield "a cycle through all", job(lambda r: receiving((r + 1) % size)), None


def _diagnosis_time_s(ranks: Sequence[RankEvidence], blamed: int | None) -> float:
    """From the evidence to the verdict's text."""
    started_at = time.monotonic()
    graph = Graph(ranks)
    incident = hangs.find_hopeless(graph) or hangs.explain(graph, graph.meetings[0])
    verdict_lines(Verdict(incident, "budget-spent", 0), 0)
    time_s = time.monotonic() - started_at
    if incident.rank != blamed:
        raise BenchmarkError(f"the diagnosis blames rank {incident.rank}, not {blamed}")
    return time_s


def healthy(runs: int) -> Listing:
    patience_s = HEALTHY_S + LAST_STEP_S
    with (
        busy_loops(),
        running(REGROUP, "healthy.py", str(HEALTHY_S), ranks=RANKS, report=True) as job,
    ):
        if job.status(patience_s) is None:
            raise job.error(f"had not ended after {patience_s} s")
        incidents = job.result(REPORT)["incidents"]
        notes = [f"{i['kind']}, rank {i['rank']}: {i['summary']}" for i in incidents]
        notes = notes or [f"It finished {job.result('steps')} steps."]
    return Listing(
        f"healthy: {HEALTHY_S / 60:.3g} minutes of uneven steps and long pauses; "
        f"{RANKS} ranks beside a busy loop for each core",
        [["Incidents; the first ends the job", str(len(incidents)), "0", met(not incidents)]],
        notes=notes,
    )
