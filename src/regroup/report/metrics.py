"""`--metrics-port`. The figures are worked out when they are asked for, on the server's thread."""

import errno
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from regroup.core import config, intervention
from regroup.core.breakdown import breakdown
from regroup.core.diagnosis.incident import Kind
from regroup.core.diagnosis.stragglers import waited_for
from regroup.core.figures import downtime_s, lost
from regroup.core.overview import Overview
from regroup.core.report import Report
from regroup.core.spec import Refusal


class Reading(NamedTuple):
    report: Report
    waited_s: Mapping[int, float]
    safe_step: int | None = None  # Of the newest snapshot that would survive a node.
    overview: Overview = Overview()


class Metrics(Collector):
    def __init__(self, host: str, port: int) -> None:
        self.read: Callable[[], Reading] | None = None
        started_at = time.monotonic()
        self.busy_s: Callable[[], float] = lambda: time.monotonic() - started_at
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self.server = start_http_server(port, host, registry)[0]
        except (OSError, UnicodeError) as error:
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            why = "it is in use" if taken else getattr(error, "strerror", "that is no host name")
            raise Refusal(
                f"--metrics-port: cannot listen on port {port} of {host}: {why}; name another", 1
            ) from error
        self._serve_metrics: Any = self.server.get_app()
        self.server.set_app(self._serve)

    def _serve(self, request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        """/healthz asks only whether the launcher is at work. Stalled ranks are its business."""
        if request["PATH_INFO"].rstrip("/") != "/healthz":
            return list(self._serve_metrics(request, respond))
        busy_s = self.busy_s()
        stuck = busy_s > config.LIVE_S
        respond("503 Service Unavailable" if stuck else "200 OK", [("Content-Type", "text/plain")])
        return [f"the launcher has been stuck for {busy_s:.0f} s\n".encode() if stuck else b"ok\n"]

    def collect(self) -> Iterator[Metric]:
        if self.read is None:
            return
        about = "How long the launcher's event loop has been at one thing."
        yield GaugeMetricFamily("regroup_launcher_busy_seconds", about, self.busy_s())
        report, waited_s, safe_step, overview = self.read()
        yield InfoMetricFamily("regroup_job", "The job's run id.", {"run_id": report.run_id})
        if report.timeline:
            span = report.timeline[-1]
            yield GaugeMetricFamily("regroup_attempt", "The attempt's number.", span.attempt)
            yield GaugeMetricFamily("regroup_ranks", "The world size.", span.world_size)
        yield _by_kind("regroup_incidents", "Incidents.", Kind, report.incidents)
        about = "Restarts on purpose."
        yield _by_kind("regroup_interventions", about, intervention.Kind, report.interventions)
        yield from _of_time(report)
        yield from _of_overview(overview)
        if safe_step is not None:
            about = "Of the newest snapshot that would survive the loss of a node."
            yield GaugeMetricFamily("regroup_last_replicated_step", about, safe_step)
        waiting = CounterMetricFamily(
            "regroup_rank_waiting_seconds", "Spent waiting for other ranks.", labels=["rank"]
        )
        for rank, seconds in waited_s.items():
            waiting.add_metric([str(rank)], seconds)
        yield waiting
        awaited = GaugeMetricFamily(
            "regroup_waited_for_rank_seconds",
            "How much longer the node's other ranks have waited than this one.",
            labels=["rank"],
        )
        for rank, seconds in waited_for(waited_s).items():
            awaited.add_metric([str(rank)], seconds)
        yield awaited


def _by_kind(name: str, about: str, kinds: Any, happened: Iterable[Any]) -> Metric:
    """Each kind is there from the start, so that Prometheus sees its first increase."""
    counts = Counter(one.kind for one in happened)
    family = CounterMetricFamily(name, about, labels=["kind"])
    for kind in get_args(kinds):
        family.add_metric([kind], counts[kind])
    return family


def _of_time(report: Report) -> Iterator[Metric]:
    """The parts are gauges: steps that were useful are so no longer once they are rolled back."""
    about = "From faults to recoveries."
    yield CounterMetricFamily("regroup_downtime_seconds", about, downtime_s(report.incidents))
    about = "From the last progress before incidents until training was back at the same step."
    yield CounterMetricFamily("regroup_lost_seconds", about, sum(lost(report.incidents).each_s))
    if report.time is None:
        return
    yield GaugeMetricFamily("regroup_elapsed_seconds", "The job's time.", report.time.total_s)
    overhead = GaugeMetricFamily("regroup_overhead_seconds", "Not useful.", labels=["part"])
    for part, seconds in breakdown(report.time).parts.items():
        if part == "useful":
            yield GaugeMetricFamily("regroup_useful_seconds", "On steps that were kept.", seconds)
        elif part != "rest":
            overhead.add_metric([part], seconds)
    yield overhead


def _of_overview(now: Overview) -> Iterator[Metric]:
    """What is not known is absent, not 0."""
    for name, about, value in (
        ("regroup_step", "How many steps are done.", now.step),
        ("regroup_step_seconds", "What a step has taken of late.", now.step_s),
        ("regroup_idle_seconds", "Since this node's last step or collective.", now.idle_s),
        ("regroup_last_step", "Of the newest complete snapshot.", now.snapshot_step),
        ("regroup_snapshot_age_seconds", "That snapshot's age.", now.snapshot_age_s),
        ("regroup_checkpoint_step", "Of the newest checkpoint on disk.", now.checkpoint_step),
        ("regroup_checkpoint_age_seconds", "That checkpoint's age.", now.checkpoint_age_s),
        ("regroup_restarts_left", "Of --max-restarts.", now.restarts_left),
        ("regroup_max_restarts", "--max-restarts.", now.max_restarts),
        ("regroup_spares_left", "Nodes that stand by.", now.spares),
    ):
        if value is not None:
            yield GaugeMetricFamily(name, about, value)
    about = "Checkpoints that could not be written."
    yield CounterMetricFamily("regroup_failed_writes", about, now.failed_writes)
