"""`regroup report --html`: one file, with no script and no request."""

from collections.abc import Callable, Iterator, Sequence
from importlib import resources

from regroup import __version__
from regroup.core import figures
from regroup.core.diagnosis.incident import Incident
from regroup.core.report import Report
from regroup.core.text import counted, one_line
from regroup.report import words
from regroup.report.incidents import causes, listing
from regroup.report.markup import Markup, tag
from regroup.report.timeline import timeline
from regroup.report.verdict import straggler_line

_MAX_BARS = 8
_CAUSES_FROM = 10
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def page(report: Report, now: float | None = None) -> str:
    style = Markup(resources.files("regroup.report").joinpath("page.css").read_text("utf-8"))
    title = tag("title", f"{one_line(report.run_id)}: regroup report")
    head = tag("head", _HEAD, title, tag("style", style))
    body = tag("body", tag("main", *_sections(report, now)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _sections(report: Report, now: float | None) -> Iterator[Markup]:
    times, incidents = figures.times(report, now), report.incidents
    stale = report.outcome == "running" and now is None
    yield tag(
        "header",
        tag("h1", one_line(report.run_id)),
        tag(f"span.outcome.{report.outcome}", words.outcome(report)[:40]),
        tag("p.note", words.setting(report), f" {words.NOT_LIVE}" * stale),
    )
    yield tag("div.figures", *_figures(report, times))
    if times and times.total_s:
        yield _section("Timeline", timeline(report, times), tag("p.note", words.USEFUL))
    elif report.attempts and not times:
        yield _section("Timeline", tag("p.note", words.NO_TIMELINE))
    if incidents:
        by_rank = _section("Incidents by rank", _bars(incidents, words.rank_of))
        yield tag(
            "div.pair", by_rank, _section("Incidents by host", _bars(incidents, words.host_of))
        )
    if len(incidents) >= _CAUSES_FROM:
        yield _section("Commonest causes", causes(incidents))
    title = "Incidents, newest first" if len(incidents) > 1 else "Incidents"
    yield _section(title, listing(incidents) if incidents else tag("p", "None."))
    if stragglers := report.stragglers[-_MAX_BARS:]:
        lines = (tag("p", f"Attempt {s.attempt}: {straggler_line(s)}") for s in stragglers)
        cut = f", the last {len(stragglers)} of {len(report.stragglers):,}"
        yield _section("Stragglers" + cut * (stragglers != report.stragglers), *lines)
    yield tag("footer.note", f"regroup {__version__}")


def _section(title: str, *content: str) -> Markup:
    return tag("section", tag("h2", title), *content)


def _figures(report: Report, times: figures.Times | None) -> Iterator[Markup]:
    incidents = report.incidents
    useful = ("-", "not known")
    if times and times.useful is not None:
        useful = (words.percent(times.useful), f"of {words.duration(times.total_s)}")
    injected = sum(incident.injected for incident in incidents)
    restart_modes = figures.grouped(
        [i for i in incidents if i.recovery != "none"], lambda i: i.recovery
    )
    for name, value, remark in (
        ("Useful time", *useful),
        ("Downtime", words.downtime(report, times), words.recoveries(incidents)),
        ("Incidents", f"{len(incidents):,}", f"{injected:,} injected" * bool(injected)),
        (
            "Attempts",
            f"{report.attempts:,}",
            ", ".join(f"{len(g):,}\xa0{mode}" for mode, g in restart_modes),
        ),
    ):
        yield tag("section", tag("h2", name), tag("strong", value), tag("p.note", remark))


def _bars(incidents: Sequence[Incident], key: Callable[[Incident], str]) -> Markup:
    groups = figures.grouped(incidents, key)
    most, cells = len(groups[0][1]), []
    for name, group in groups[:_MAX_BARS]:
        kinds = sorted(figures.grouped(group, lambda incident: incident.kind))
        parts = (
            tag(f"i.{kind}", style=f"width:{len(g) / most:.1%}", title=f"{kind}: {len(g):,}")
            for kind, g in kinds
        )
        label = tag("span", one_line(name), title=one_line(name))
        cells += [label, tag("div", *parts), tag("b", f"{len(group):,}")]
    if rest := groups[_MAX_BARS:]:
        held = counted(sum(len(group) for _, group in rest), "incident")
        cells.append(tag("p.note", f"And {len(rest):,} more, with {held}."))
    return tag("div.bars", *cells)
