"""Which loop of the script a snapshot belongs to.

A restarted script need not begin its loops in the same order: it may skip those that it has
finished. So a loop is known by its name; else by its directory; else by the lines through which
its State was made. Loops that are equal in all that are twins, and their resume is refused.

The script may also have been edited. `edits` says whether those lines are still the same. If they
have been rewritten, a loop resumes only where no other can be meant, and is otherwise refused.
"""

import re
from collections.abc import Collection, Mapping

from regroup.core.snapshot import saving
from regroup.core.snapshot.edits import is_edited, relation
from regroup.core.snapshot.placement import Kept
from regroup.core.wire.snapshots import Identity, Named

# Hydra and most trackers put the time into a folder's name, so each start has another.
_STAMP = re.compile(
    rb"20\d{6}[-_T]\d{6}(-[a-z0-9]{8}\b)?"  # With the id that Weights & Biases adds.
    rb"|20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(\d{6})?|\d\d[-:]\d\d[-:]\d\d|[12]\d{9}(\.\d+)?"
)
MEND = 'give each loop or RegroupCallback a name of its own, such as name=f"fold-{k}"'


def likeness(identity: Identity) -> tuple[str, bytes]:
    """Equal for twins."""
    return (f"={identity.name}", b"") if identity.name else (identity.place, _folder(identity))


def has_twins(identity: Identity) -> str:
    """A warning, once, if a restart could not tell this loop from the one before."""
    if identity.name or identity.twins != identity.settled_twins + 1:
        return ""
    if identity.directory:
        one_run = f"the loops at {identity.line} are taken for one run if they share a directory"
        return f"{one_run}; if they are not, {MEND}"
    return f"{_twins(identity)}, so a restart would be refused; {MEND}"


def find(
    mine: Identity,
    known: Mapping[str, Kept],
    taken: Collection[Named],
    new: str,
    reload: bool = False,
) -> Named:
    """`known` are the snapshots of earlier attempts, and `taken` the loops of this one.

    With `reload`, the user has asked for this restart, and may have changed any file.
    """
    namesakes = (one.identity for one in taken if mine.name and one.identity.name == mine.name)
    if any(not mine.directory or other.directory != mine.directory for other in namesakes):
        return Named(new, mine, f"two loops have the name {mine.name!r}; {MEND}")
    used = {one.state for one in taken}
    free = {state: kept for state, kept in known.items() if state not in used}
    if mine.earlier:
        return Named(mine.earlier if mine.earlier in free else new, mine)
    there = [
        s for s, kept in known.items() if mine.directory == kept.loop.identity.directory != b""
    ]
    if there:  # They are one run. Once a loop has had the newest, the disk has what came of it.
        newest = max(there, key=lambda state: known[state].whole.name.position)
        return Named(newest if newest in free else new, mine)
    alike = {
        state: kept
        for state, kept in known.items()
        if _is_alike(kept.loop.identity, mine) and kept.loop.identity.twins >= mine.settled_twins
    }
    if alike:
        named = _among(mine, alike, known, new)
    else:
        named = _rewritten(mine, known, free, new) or _by_order(mine, free, new, reload)
    return Named(new, mine) if named.state in used else named


def _is_alike(other: Identity, mine: Identity) -> bool:
    if other.name or mine.name:
        return other.name == mine.name
    return _folder(other) == _folder(mine) and relation(other, mine) == "same"


def _among(mine: Identity, alike: Mapping[str, Kept], known: Mapping[str, Kept], new: str) -> Named:
    (state, kept), *others = alike.items()
    first = mine.twins == mine.settled_twins
    neighbours = (one.loop.identity for one in known.values())
    varies = any(_folder(n) != _folder(mine) and relation(n, mine) == "same" for n in neighbours)
    doubtful = mine.repeated == "for" and not (mine.name or varies)
    had_twins = others or kept.loop.identity.twins > mine.settled_twins
    # While a later loop was running, the `for` around both cannot have come round again.
    all_left = all(one.loop.left for one in known.values())
    if had_twins or (kept.loop.left and not first) or (doubtful and all_left):
        why = f"cannot tell whose snapshot is in memory: {_twins(mine)}"
        if mine.directory:
            return Named(new, mine, remark=f"{why}. Only this loop's directory is used; {MEND}")
        return Named(new, mine, f"{why}, and the script may have skipped some; {MEND}")
    if not first:
        return Named(new, mine)
    taken_for = f"the loop at {mine.line} is taken for the one that was running; if it is not,"
    return Named(
        state, mine, remark=f"{taken_for} {MEND}" if doubtful and not kept.loop.left else ""
    )


def _rewritten(
    mine: Identity, known: Mapping[str, Kept], free: Mapping[str, Kept], new: str
) -> Named | None:
    """None if no snapshot is left whose lines an edit may have made into this loop's."""
    meant = {
        state: kept
        for state, kept in free.items()
        if not (mine.name or kept.loop.identity.name)
        and relation(kept.loop.identity, mine) in ("rewritten", "unknown")
    }
    if any(not kept.loop.left for state, kept in known.items() if state not in free):
        # The script is past the loop that was running, and so past those that ended before it.
        meant = {state: kept for state, kept in meant.items() if not kept.loop.left}
    folders = [_folder(kept.loop.identity) for kept in known.values()]
    folders_vary = len(set(folders)) > 1
    if _folder(mine) and (folders_vary or mine.repeated != "never"):
        meant = {s: k for s, k in meant.items() if _folder(k.loop.identity) in (_folder(mine), b"")}
    if not meant:
        return None
    (state, kept), *others = meant.items()
    other = kept.loop.identity
    if not (others or other.twins or mine.twins):
        by_folder = _folder(other) == _folder(mine) != b""
        if by_folder and folders_vary and folders.count(_folder(mine)) == 1:
            return Named(state, mine)
        rewritten = relation(other, mine) == "rewritten"
        only = rewritten and len(known) == 1 and _is_only(other) and _is_only(mine)
        if only and other.order == mine.order and _folder(other) == _folder(mine):
            return Named(state, mine)
        sites, sites_before = mine.calls.sites, other.calls.sites
        none_added = sites <= max(sites_before, 1) if rewritten else sites == sites_before
        running = not kept.loop.left and none_added and (rewritten or by_folder)
        if other.order == mine.order and (only or running):
            return Named(state, mine, remark=_taken_for(kept, f"this loop's; if it is not, {MEND}"))
    why = (
        f"cannot tell whose snapshot is in memory: the script has been edited, and the loop at"
        f" {mine.line} may or may not be the one that began at {other.line}"
    )
    if mine.directory:
        return Named(new, mine, remark=f"{why}. Only this loop's directory is used; {MEND}")
    return Named(new, mine, f"{why}; {MEND}, or a directory, and launch the job again")


def _by_order(mine: Identity, free: Mapping[str, Kept], new: str, reload: bool) -> Named:
    """A restarted script may come to its unfinished loop by other lines, or with another folder.

    But other lines are also what a flag leads to that switches another loop on, from any file.
    """
    running = {state: kept for state, kept in free.items() if not kept.loop.left}
    for state, kept in running.items():
        other, lines = kept.loop.identity, relation(kept.loop.identity, mine)
        if other.order != mine.order:
            continue
        plain = not (other.name or mine.name or other.twins)
        if plain and _folder(other) == _folder(mine):
            if lines == "same":
                return Named(state, mine)
            if lines == "apart" and not (reload or is_edited(other.calls, mine.calls)):
                whose = f"this loop's, which other lines have led to; if it is not, {MEND}"
                return Named(state, mine, remark=_taken_for(kept, whose))
        same = lines == "same" or (lines == "rewritten" and _is_only(mine))
        if same and mine.repeated == "never" and not other.name:
            mend = "give each loop its name from the start" if mine.name else MEND
            remark = _taken_for(kept, f"this loop's; if it is not, {mend}")
            return Named(state, mine, remark=remark)
        name = f"={other.name!r}" if other.name else "="
        remark = _taken_for(
            kept, f"another loop's; if it is this one's, give the loop a name{name}"
        )
        return Named(new, mine, remark=remark)
    return Named(new, mine)


def _is_only(identity: Identity) -> bool:
    """Whether its lines show no way to a second loop."""
    return identity.calls.sites <= 1 and identity.repeated == "never"


def _taken_for(kept: Kept, whose: str) -> str:
    other = kept.loop.identity
    folder = saving.shown(other.directory or other.output) or other.line
    return f"the snapshot of step {kept.whole.name.step} ({folder}) is taken for {whose}"


def without_stamps(folder: bytes) -> bytes:
    return _STAMP.sub(b"", folder)


def _folder(identity: Identity) -> bytes:
    return without_stamps(identity.directory or identity.output)


def _twins(identity: Identity) -> str:
    return f"the loops that begin at {identity.line} have nothing to tell them apart"
