"""The page's timeline. A long job is drawn in slices, so that its size has a bound."""

from collections import Counter
from collections.abc import Iterator

from regroup.core import figures
from regroup.core.figures import Times
from regroup.core.report import Report
from regroup.core.text import counted, one_line
from regroup.report import words
from regroup.report.markup import Markup, tag
from regroup.report.verdict import headline

_MAX_DRAWN = 60
_SLICES = 100
_LABELLED = 0.025  # The share of the width in which an attempt's number fits.
_STEPS_S = (
    0.1,
    0.2,
    0.5,
    1,
    2,
    5,
    10,
    20,
    30,
    60,
    120,
    300,
    600,
    1200,
    1800,
    3600,
    7200,
    21600,
    43200,
)
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def timeline(report: Report, times: Times) -> Markup:
    keys = [tag("span.key.up", "useful"), tag("span.key.down", "downtime")]
    kinds = figures.grouped(report.incidents, lambda incident: incident.kind)
    keys += [tag(f"span.key.dot.{kind}", f"{kind} ({len(group):,})") for kind, group in kinds]
    if max(len(report.timeline), len(report.incidents)) <= _MAX_DRAWN:
        lanes = [tag("div.marks", *_marks(report, times)), tag("div.band", *_spans(report, times))]
    else:
        lanes = list(_slices(report, times))
    return tag("div.timeline", *lanes, tag("div.axis", *_ticks(times)), tag("div.legend", *keys))


def _place(times: Times, start: float, end: float | None = None) -> str:
    left, right = (
        min(max((at - times.start) / times.total_s, 0), 1) for at in (start, end or start)
    )
    return f"left:{left:.3%}" + ("" if end is None else f";width:{max(right - left, 0):.3%}")


def _marks(report: Report, times: Times) -> Iterator[Markup]:
    for index, incident in enumerate(report.incidents):
        if incident.at is not None:
            title = one_line(headline(incident))
            place = _place(times, incident.at)
            yield tag(f"a.mark.{incident.kind}", href=f"#i{index}", title=title, style=place)


def _spans(report: Report, times: Times) -> Iterator[Markup]:
    for span in report.timeline:
        end = times.end if span.ended_at is None else span.ended_at
        share = (end - span.started_at) / times.total_s
        label = f"{'attempt ' * (share > 0.15)}{span.attempt}" * (share > _LABELLED)
        lasted = words.duration(max(end - span.started_at, 0))
        title = f"attempt {span.attempt}: {lasted}, {counted(span.world_size, 'rank')}"
        yield tag("div.attempt", label, title=title, style=_place(times, span.started_at, end))
    for start, end in times.down:
        title = f"down for {words.duration(end - start)}"
        yield tag("div.gap", title=title, style=_place(times, start, end))


def _slices(report: Report, times: Times) -> Iterator[Markup]:
    counts: list[Counter[str]] = [Counter() for _ in range(_SLICES)]
    for incident in report.incidents:
        if incident.at is not None:
            counts[times.slice_of(incident.at, _SLICES)][incident.kind] += 1
    most, slice_s = max(count.total() for count in counts), times.total_s / _SLICES
    columns, shares = [], []
    for index, share in enumerate(figures.down_shares(times, _SLICES)):
        count = counts[index]
        title = (
            f"from {words.moment(times.start + index * slice_s)} UTC:"
            f" {counted(count.total(), 'incident')}, {words.percent(share)} downtime"
        )
        bars = (
            tag(f"i.{kind}", style=f"height:{count[kind] / most:.1%}") for kind in sorted(count)
        )
        columns.append(tag("div", *bars, title=title))
        shares.append(tag("div", tag("i.down", style=f"height:{share:.1%}"), title=title))
    yield tag("p.note", f"Incidents in each {words.duration(slice_s)}; the most is {most:,}.")
    yield tag("div.columns", *columns)
    yield tag("div.columns.shares", *shares)


def _ticks(times: Times) -> Iterator[Markup]:
    step_s = next((step for step in _STEPS_S if times.total_s / step <= 7), 86400)
    while times.total_s / step_s > 7:
        step_s *= 2
    unit, size = next((pair for pair in _UNITS if step_s >= pair[1]), ("s", 1))
    for index in range(int(0.95 * times.total_s / step_s) + 1):
        place = _place(times, times.start + index * step_s)
        yield tag("span", f"{index * step_s / size:g} {unit}", style=place)
