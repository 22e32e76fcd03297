"""The page's incidents, each a row that folds out."""

from collections.abc import Iterator, Sequence

from regroup.core import figures
from regroup.core.diagnosis.incident import Incident
from regroup.core.text import MAX_SUMMARY, MAX_TRACEBACK, clip, counted, name_ranks, one_line
from regroup.report import words
from regroup.report.markup import Markup, tag

MAX_LISTED = 20_000
MAX_FOLDS = 400
MAX_DETAIL = 3_000_000  # Characters, in all of the list's folds together.
_OPEN = 25
_BUNDLE = 200
_MAX_CAUSES = 8
_MAX_ITEMS = 20
_SUMMARY = 160
_IN_FULL = "In full: regroup report FILE --attempt"
_HEAD = ("Attempt", "At (UTC)", "Kind", "Culprit", "Summary", "Recovery", "Downtime")


def causes(incidents: Sequence[Incident]) -> Markup:
    groups = figures.grouped(incidents, figures.cause_of)
    rows = [tag("div.row.head", *(tag("span", w) for w in ("Times", "Kind", "Latest", "Downtime")))]
    for _, group in groups[:_MAX_CAUSES]:
        last, lost = group[-1], words.duration(figures.downtime_s(group))
        cells = (tag("span", f"{len(group):,}"), _kind(last), _summary(last), tag("span", lost))
        rows.append(tag("details", tag("summary.row", *cells), _Folds().fold(last)))
    if rest := groups[_MAX_CAUSES:]:
        held = counted(sum(len(group) for _, group in rest), "incident")
        rows.append(tag("p.note", f"And {counted(len(rest), 'rarer cause')}, with {held}."))
    return tag("div.causes", *rows)


def listing(incidents: Sequence[Incident]) -> Markup:
    """A long list goes into bundles, since a browser lays out nothing that is folded away.

    It still has to build each fold, so the oldest bundles are lines of text.
    """
    count, folds = len(incidents), _Folds()

    def rows(start: int, stop: int) -> list[Markup]:
        return [_row(incidents[i], i, folds, count == 1) for i in reversed(range(start, stop))]

    bundled = 0 if count <= _OPEN else count - _OPEN // 2
    parts = [tag("div.row.head", *(tag("span", word) for word in _HEAD)), *rows(bundled, count)]
    starts = range(0, bundled, _BUNDLE)[-MAX_LISTED // _BUNDLE :]
    bundles = []
    for start in reversed(starts):
        stop = min(start + _BUNDLE, bundled)
        held = incidents[start:stop]
        inside = rows(start, stop) if count - stop < MAX_FOLDS else _lines(held)
        title = tag("summary", f"{held[0].attempt} to {held[-1].attempt}")
        bundles.append(tag("details", title, *inside))
    if bundles:
        parts += [tag("p.note", "Earlier attempts:"), tag("div.bundles", *bundles)]
    if starts and starts[0]:
        parts.append(tag("p.note", f"The first {starts[0]:,} are counted above, but not listed."))
    return tag("div.incidents", *parts)


def _lines(incidents: Sequence[Incident]) -> list[Markup]:
    lines = (
        f"{i.attempt:<6} {words.moment(i.at)}  {i.kind:<9}  {_culprit(i):<18}  {i.recovery:<10}"
        f" {words.duration(i.downtime_s):>8}  {one_line(i.summary[:_SUMMARY])}"
        for i in reversed(incidents)
    )
    return [tag("p.note", f"{_IN_FULL} N"), tag("pre.lines", "\n".join(lines))]


def _culprit(incident: Incident) -> str:
    names = [f"rank {incident.rank}" * (incident.rank is not None), incident.host or ""]
    return one_line(", ".join(filter(None, names))[:_SUMMARY]) or "none"


def _row(incident: Incident, index: int, folds: "_Folds", opened: bool) -> Markup:
    cells = (
        tag("span", str(incident.attempt)),
        tag("span", words.moment(incident.at)),
        _kind(incident),
        tag("span", _culprit(incident)),
        _summary(incident),
        tag("span", incident.recovery),
        tag("span", words.duration(incident.downtime_s)),
    )
    state = {"open": ""} if opened else {}
    return tag("details", tag("summary.row", *cells), folds.fold(incident, f"i{index}"), **state)


def _kind(incident: Incident) -> Markup:
    return tag(f"span.key.dot.{incident.kind}", incident.kind)


def _summary(incident: Incident) -> Markup:
    return tag("span.words", one_line(incident.summary[:_SUMMARY]))


class _Folds:
    """Spells each stack out once, and stops when the page has had its fill."""

    def __init__(self) -> None:
        self._room = MAX_DETAIL
        self._stacks: dict[str, tuple[str, int]] = {}

    def fold(self, incident: Incident, anchor: str = "") -> Markup:
        parts = [tag("p", f"{_IN_FULL} {incident.attempt}")]
        if self._room > 0:
            parts = list(self._details(incident, anchor))
            self._room -= sum(map(len, parts))
        return tag("div.fold", *parts, **({"id": anchor} if anchor else {}))

    def _details(self, incident: Incident, anchor: str) -> Iterator[Markup]:
        summary = clip(incident.summary, 2 * MAX_SUMMARY)
        if incident.traceback in self._stacks or summary not in (incident.traceback or ""):
            yield tag("p.words", summary)
        if incident.traceback in self._stacks:
            place, attempt = self._stacks[incident.traceback]
            yield tag("p", tag("a", f"The same stack as in attempt {attempt}", href=f"#{place}"))
        elif incident.traceback:
            self._stacks[incident.traceback] = (anchor, incident.attempt)
            yield _stack(incident.traceback)
        if facts := " ".join(_facts(incident)):
            yield tag("p", facts)
        for party in incident.parties[:_MAX_ITEMS]:
            where = f", at {party.where}" if party.where else ""
            yield tag("p.words", one_line(f"{name_ranks(party.ranks)}: {party.doing}{where}"))
        for other in incident.other_errors[:_MAX_ITEMS]:
            yield tag("p", f"Another error, on {name_ranks(other.ranks)}:")
            yield _stack(other.traceback or other.summary)


def _stack(text: str) -> Markup:
    return tag("pre", clip(text, MAX_TRACEBACK + 100).rstrip())


def _facts(incident: Incident) -> Iterator[str]:
    yield from map(one_line, incident.notes[:_MAX_ITEMS])
    if incident.pid:
        yield f"Its pid was {incident.pid}."
    if len(incident.ranks) > 1 or (incident.ranks and incident.rank is None):
        yield f"It concerns {name_ranks(incident.ranks)}."
    if incident.victims:
        role = "Stopped" if incident.rank is None else "Victims, not at fault"
        yield f"{role}: {name_ranks(incident.victims)}."
    if incident.injected:
        yield "This fault was injected."
