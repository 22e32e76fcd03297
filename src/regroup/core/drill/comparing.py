"""`regroup drill --compare`: how long each run lasts, where its fault goes, and what differs.

The first unbroken run is the reference. Every other run is held against it, rank by rank and step
by step. A difference is blamed on the resume only if a second unbroken run does not have it.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from regroup.core import config
from regroup.core.drill.faults import Fault
from regroup.core.drill.trail import (
    GENERATORS,
    TRAINER,
    UNREADABLE,
    Key,
    Note,
    Point,
    Trail,
    steps_of,
)

LEAST_STEPS = 4
DEFAULT_FAULTS = (Fault("raise"), Fault("kill"))

Entry = tuple[str, Key]  # A State, and a key of it.


class Reference(NamedTuple):
    notes: Sequence[dict[Point, Note]]  # For each rank, in their order.
    ended: bool  # The script has no more steps than these.

    @property
    def states(self) -> list[str]:
        return list(dict.fromkeys(state for state, _ in self.notes[0]))

    def steps(self, state: str) -> list[int]:
        """Those that every rank has done."""
        ours = (n for n in self.notes[0].values() if n.state == state and not n.restored)
        return [note.step for note in ours if all(note.point in notes for notes in self.notes)]


class Difference(NamedTuple):
    point: Point
    rank: int
    keys: tuple[Key, ...] = ()
    # "missing": the run never did this step. "extra": the reference ended without it.
    kind: Literal["values", "missing", "extra"] = "values"


class Comparison(NamedTuple):
    first: Difference | None = None
    entries: frozenset[Entry] = frozenset()  # All that differ at any step.
    compared: tuple[Point, ...] = ()  # The steps, on rank 0.


class Outcome(NamedTuple):
    kind: Literal["same", "differs", "unrepeatable", "nothing-compared"]
    difference: Difference | None = None
    compared: tuple[Point, ...] = ()
    left_out: tuple[Key, ...] = ()  # A library's records that no two runs share.
    unseeded: tuple[str, ...] = ()  # Generators.


def has_run_enough(trail: Trail, stepping_s: float, faults: Sequence[Fault], ranks: int) -> bool:
    """The first unbroken run has to last beyond every fault that was given a place."""
    if stepping_s < config.DRILL_UNBROKEN_S + max(fault.after_s or 0 for fault in faults):
        return False
    step = max(fault.step or 0 for fault in faults)
    return all(
        len(steps) >= LEAST_STEPS and max(note.step for note in steps) >= step + LEAST_STEPS // 2
        for steps in (steps_of(trail, 0, rank) for rank in range(ranks))
    )


def reference(trail: Trail, ranks: int, ended: bool) -> Reference:
    notes = [{note.point: note for note in trail.get((0, rank), ())} for rank in range(ranks)]
    return Reference(notes, ended)


def place(faults: Sequence[Fault], unbroken: Reference) -> list[tuple[Fault, str | None]]:
    """Each fault with the State to strike, from the first to the last. Empty if none has a middle.

    Every other fault comes a step later: at a step where a schedule or an epoch begins anew, a
    script that forgot it would resume right.
    """
    states = [state for state in unbroken.states if len(unbroken.steps(state)) > 1]
    placed: list[tuple[Fault, str | None]] = []
    for turn, fault in enumerate(faults if states else ()):
        if fault.step is None and fault.after_s is None:
            state = states[turn * (len(states) - 1) // max(len(faults) - 1, 1)]
            steps = unbroken.steps(state)
            at = min(len(steps) // 2 - 1 + turn % 2, len(steps) - 2)
            placed.append((replace(fault, step=steps[at]), state))
        else:
            placed.append((replace(fault, step=fault.step or 1), None))
    return placed


def has_caught_up(unbroken: Reference, trail: Trail, attempt: int) -> bool:
    """If the reference ran to its end, so does this run, unless it does a step too many."""
    for rank, theirs in enumerate(unbroken.notes):
        ours = trail.get((attempt, rank))
        if not ours:
            return False
        at_last = not unbroken.ended and ours[-1].point == next(reversed(theirs), None)
        if ours[-1].point in theirs and not at_last:
            return False
    return True


def judge(unbroken: Reference, struck: Trail, again: Trail | None) -> Outcome:
    """`again` is a second unbroken run. Without one, only "same" is final."""
    unseeded = _unseeded(unbroken, struck)
    ignored = set(unseeded)
    names = tuple(sorted({key for _, (_, key) in unseeded}))
    # Until its fault, the struck run is an unbroken one too.
    controls = [(struck, False), *([] if again is None else [(again, True)])]
    unsteady = {e for run, _ in controls for e in _compare(unbroken, run, 0, ignored).entries}
    if again is not None:
        ignored |= {(state, key) for state, key in unsteady if key[0] == TRAINER}
    for run, whole in reversed(controls):
        if first := _compare(unbroken, run, 0, ignored).first or (whole and _gap(unbroken, run)):
            return Outcome("unrepeatable", first, unseeded=names)
    resumed = _compare(unbroken, struck, 1, ignored)
    if first := resumed.first or _gap(unbroken, struck):
        return Outcome("differs", first)
    if not resumed.compared:
        return Outcome("nothing-compared")
    left_out = tuple(sorted({key for _, key in ignored - unseeded}))
    return Outcome("same", None, resumed.compared, left_out)


def unreadable(unbroken: Reference) -> list[Key]:
    notes = (n for notes in unbroken.notes for n in notes.values() if UNREADABLE in n.digests)
    return sorted({key for n in notes for key, held in n.by_key().items() if held == UNREADABLE})


def _compare(unbroken: Reference, trail: Trail, attempt: int, ignored: set[Entry]) -> Comparison:
    firsts: list[tuple[int, Difference]] = []
    entries: set[Entry] = set()
    for rank, theirs in enumerate(unbroken.notes):
        first = None
        for turn, note in enumerate(trail.get((attempt, rank), ())):
            # A restored State may stand between two steps, as after an epoch's validation.
            if note.point not in theirs or (note.restored and attempt):
                continue
            keys = _differing(theirs[note.point], note, ignored)
            entries.update((note.state, key) for key in keys)
            if keys and not first:
                first = Difference(note.point, rank, keys)
                firsts.append((turn, first))
    compared = (n.point for n in steps_of(trail, attempt, 0) if n.point in unbroken.notes[0])
    return Comparison(min(firsts)[1] if firsts else None, frozenset(entries), tuple(compared))


def _differing(one: Note, other: Note, ignored: set[Entry]) -> tuple[Key, ...]:
    if (one.digests, one.keys) == (other.digests, other.keys):
        return ()
    these, those = one.by_key(), other.by_key()
    return tuple(
        key
        for key in these | those
        if these.get(key) != those.get(key)
        and (one.state, key) not in ignored
        # A generator is there once its library has been imported, which is no change of state.
        and (key[0] != GENERATORS or (key in these and key in those))
    )


def _gap(unbroken: Reference, trail: Trail) -> Difference | None:
    """A step that only one of the runs has done."""
    for rank, theirs in enumerate(unbroken.notes):
        # A restored step counts: the fault may have come between its snapshot and its note.
        done = {note.point: None for at in (0, 1) for note in trail.get((at, rank), ())}
        for point, note in theirs.items():
            if not note.restored and point not in done:
                return Difference(point, rank, kind="missing")
        for point in done if unbroken.ended else ():
            if point not in theirs:
                return Difference(point, rank, kind="extra")
    return None


def _unseeded(unbroken: Reference, trail: Trail) -> set[Entry]:
    """Most scripts leave some generator unseeded. If they draw from it, other parts will differ."""
    found = set()
    for rank, theirs in enumerate(unbroken.notes):
        these = _first_generators(theirs.values())
        those = _first_generators(n for at in (0, 1) for n in trail.get((at, rank), ()))
        found |= {entry for entry in these.keys() & those.keys() if these[entry] != those[entry]}
    return found


def _first_generators(notes: Iterable[Note]) -> dict[Entry, str]:
    firsts: dict[Entry, str] = {}
    keys = None
    for note in notes:
        if (note.state, note.keys) != keys:
            keys = note.state, note.keys
            for key, digest in note.by_key().items():
                if key[0] == GENERATORS:
                    firsts.setdefault((note.state, key), digest)
    return firsts
