"""Which snapshot an attempt resumes from: each State's newest whole one, if its nodes can have it.

When an attempt has ended, each node tells the leader the newest whole snapshot that it knows of.
One node's word is enough, since every rank has voted for what is whole. The leader names the
newest in StartAttempt, so all ranks resume from the same.

Other nodes can restore it if each share, or its replica, is on a node that is still in the job.
If not, they go back to the newest snapshot that has replicas, unless the disk has a newer
checkpoint. With neither, the ranks are given none, and read the newest checkpoint in their
directory, or start afresh. For nodes that leave politely, `job/starting` has replicas or a
checkpoint made first.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from regroup.core.job.assigning import Assignments, world_size
from regroup.core.snapshot import divergence, placement
from regroup.core.snapshot.placement import Kept
from regroup.core.text import counted
from regroup.core.wire.protocol import Cleared
from regroup.core.wire.snapshots import Checkpoint, Resume, Whole

_SURENESS = ("", "break", "end")


def newest(
    before: Mapping[str, Kept],
    reports: Collection[Cleared],
    nodes: Assignments,
    replicated: Iterable[Whole] = (),
) -> dict[str, Kept]:
    """After an attempt of these nodes, which began with `before`."""
    kept = dict(before)
    taken = (whole for report in reports for whole in report.wholes.values())
    for whole in sorted(taken, key=lambda w: w.safety):
        old = before.get(whole.name.state) or Kept(whole, nodes)
        past = old.divergence and divergence.is_past(old.divergence, whole.name.step)
        safe = old.safe if whole.replica is None else None
        earlier = safe and Kept(safe.whole, safe.assignments)
        divergent = None if past else old.divergence
        kept[whole.name.state] = Kept(whole, nodes, old.loop, divergent, earlier)
    told = [*(whole for report in reports for whole in report.safe.values()), *replicated]
    for whole in sorted(told, key=lambda w: w.safety):
        if (state := whole.name.state) in kept:
            kept[state] = _with_safe(kept[state], whole, before.get(state))
    for state, damage in (pair for report in reports for pair in report.damaged.items()):
        if state in before and kept[state].whole.name == before[state].whole.name:
            kept[state] = replace(kept[state], damage=damage)
    loops = (pair for report in reports for pair in report.loops.items() if pair[0] in kept)
    for state, loop in sorted(loops, key=lambda x: (x[1].freed, _SURENESS.index(x[1].left))):
        kept[state] = replace(kept[state], loop=loop)
    return {state: one for state, one in kept.items() if not one.loop.freed}


def _with_safe(kept: Kept, safe: Whole, before: Kept | None) -> Kept:
    """Whatever is older may have been overwritten."""
    if kept.whole.replica is not None:
        return kept
    if safe.name == kept.whole.name:
        return replace(kept, whole=replace(kept.whole, replica=safe.replica), earlier=None)
    if safe.replica is None:
        return replace(kept, earlier=None)
    if before and safe.name == before.whole.name:
        return replace(kept, earlier=Kept(safe, before.assignments))
    if before and safe.age < before.whole.age:
        return kept
    return replace(kept, earlier=Kept(safe, kept.assignments))


def choices(kept: Kept) -> list[Kept]:
    """The best first. A loop that has ended has its last step on disk, if it has a directory."""
    if kept.earlier is None or (kept.loop.left == "end" and kept.whole.directory):
        return [kept]
    whole = replace(kept.earlier.whole, outdated=True)
    loop = replace(kept.loop, left="break" if kept.loop.left else "")
    return [kept, Kept(whole, kept.earlier.assignments, loop, kept.divergence)]


def choose(kept: Kept, nodes: Assignments, present: Collection[str]) -> Kept | None:
    """What these nodes resume from. The `present` ones can be read from, spares among them."""
    for one in choices(kept):
        old, held = one.assignments, placement.holders(one, present)
        footprint = one.whole.footprint
        all_needed = world_size(old) == world_size(nodes) or (footprint.sharded and footprint.bound)
        has_first = bool(held) and held[0].of is old[0]
        if not one.damage and has_first and (len(held) == len(old) or not all_needed):
            return replace(one, lost=frozenset(n.name for n in old if n.name not in present))
    return None


def handed_on(kept: Mapping[str, Kept], saved: Mapping[str, Checkpoint]) -> dict[str, Kept]:
    """Each with the checkpoint that its ranks wait for. A script may delete a finished loop's."""
    return {
        state: replace(one, handed_on=None if one.loop.left == "end" else saved.get(state))
        for state, one in kept.items()
    }


def can_change_size(whole: Whole) -> bool:
    """Whether another number of ranks could resume from it, in memory or from its checkpoint."""
    return not whole.footprint.fixed and bool(whole.directory or not whole.footprint.rigid)


def outlasts(kept: Kept, staying: Collection[str]) -> bool:
    """Whether it is sure to be whole with only these nodes."""
    gone = sum(node.name not in staying for node in kept.assignments)
    return placement.is_held(kept, staying) and not (kept.whole.footprint.sharded and gone > 1)


def line(resume: Resume) -> str:
    loop, redone = f" {resume.name}" if resume.name else "", resume.redone_steps
    again = ""
    if redone is not None:
        again = f"; {counted(redone, 'step')} {'is' if redone == 1 else 'are'} done again"
    if resume.source == "start":
        return f"starting{loop} again from step 0, with no snapshot or checkpoint{again}"
    where = f"on disk, {resume.checkpoint}" if resume.checkpoint else "in memory"
    return f"resuming{loop} from step {resume.step} {where}{again}"


def going_back(kept: Kept, chosen: Kept | None, present: Collection[str]) -> str:
    """From the newest snapshot to the next best source."""
    whole, safe = kept.whole, kept.safe
    back = "the newest checkpoint in its directory" if whole.directory else "the start"
    if chosen:
        back = f"step {chosen.whole.name.step} in memory"
        back += ", unless its directory has a newer checkpoint" if whole.directory else ""
    why = f"a part of step {whole.name.step}'s state went with a node"
    if kept.damage:
        why = f"step {whole.name.step} cannot be restored from memory: {kept.damage}"
    elif safe and not placement.is_held(safe, present):
        why += ", and its replica peer is lost too"
    elif len(kept.assignments) > 1:
        why += " before it was replicated"
    return f"{why}; going back to {back}"
