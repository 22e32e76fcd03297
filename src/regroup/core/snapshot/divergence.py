"""What follows when a snapshot holds a parameter or optimizer tensor that is no longer finite.

It never becomes whole, so the job goes back to the last one that was. If the same steps then
diverge again, the cause is in the data or the model. If they do not, it was in the machine.
"""

import math
from collections.abc import Mapping

from regroup.core.diagnosis.incident import Divergence, Incident
from regroup.core.job.assigning import Assignments
from regroup.core.snapshot import checksums
from regroup.core.text import counted, name_ranks, one_line
from regroup.core.wire.snapshots import Nonfinite, OnNan, Vote

_LOOKS = 1000  # Extra snapshots while suspect steps are done again, to narrow them down.


def wants_snapshot(earlier: Divergence, step: int) -> bool:
    stride = math.ceil((earlier.step - earlier.finite_step) / _LOOKS)
    return earlier.finite_step < step <= earlier.step and (earlier.step - step) % stride == 0


def is_past(earlier: Divergence, finite_step: int) -> bool:
    """Code at the end of an epoch can spoil a tensor with no step between two snapshots."""
    return finite_step >= max(earlier.step, earlier.finite_step + 1)


def steps_of(finite_step: int, step: int) -> str:
    """As the script's loop counts them."""
    if step - finite_step > 1:
        return f"one of steps {finite_step} to {step - 1}"
    return f"step {step - 1}" if step > finite_step else f"the code that follows step {step - 1}"


def summary(found: Nonfinite, finite_step: int, step: int) -> str:
    what = "NaN" if found.nan else "infinite"
    return f"{one_line(found.key)} became {what} in {steps_of(finite_step, step)}"


def passed(earlier: Divergence) -> str:
    steps = steps_of(earlier.finite_step, earlier.step)
    if earlier.injected:
        return "The job is past the NaN that was injected."
    suspect = f"the machine of {earlier.suspect}" if earlier.suspect else "a machine"
    return (
        f"The divergence in {steps} did not come back when that was run again: suspect {suspect}."
    )


def incident(
    votes: Mapping[int, Vote],
    finite_step: int,
    earlier: Divergence | None,
    on_nan: OnNan,
    nodes: Assignments,
) -> Incident:
    alarms = {rank: vote.nonfinite for rank, vote in sorted(votes.items()) if vote.nonfinite}
    rank, found = next(iter(alarms.items()))
    name = votes[rank].name
    # The others have not looked at all of a replicated tensor, but their checksums may be equal.
    unseen = found.sampled and not checksums.unequal([v.checksums for v in votes.values()])
    ranks = () if unseen or len(alarms) == len(votes) else tuple(alarms)
    alarmed = set(ranks)
    hosts = [node.member.host for node in nodes if not alarmed.isdisjoint(node.ranks)]
    suspect = f"{name_ranks(ranks)} ({one_line(', '.join(hosts))})" if ranks else ""
    injected = all(alarm.injected for alarm in alarms.values())
    if injected or (earlier and earlier.injected):
        earlier = None  # It says nothing of the data, and must neither end the job nor skip any.
    again = earlier is not None and name.step >= earlier.finite_step + (name.step < earlier.step)
    skips = again and on_nan == "skip" and finite_step < name.step
    skips = skips and earlier is not None and not earlier.skipped
    done = counted(finite_step, "step")
    notes = [f"The last finite snapshot has {done} done, and this one {name.step}."]
    notes += [f"Only {suspect} found that; the other ranks' state is finite."] if ranks else []
    if not again:
        notes.append(
            "If it comes back at that step, suspect the data or the model; if not, a machine."
        )
    else:
        notes.append("The fault repeats at the same step: the cause is the data or the model.")
    if skips:
        count = counted(name.step - finite_step, "step")
        notes.append(f'The job goes on past the data of {count}, as on_nan="skip" asks.')
    elif again and on_nan != "skip":
        notes.append('Mend that, or give on_nan="skip" to go on past that data.')
    return Incident(
        kind="diverged",
        rank=rank if ranks else None,
        host=hosts[0] if hosts else None,
        ranks=ranks,
        summary=summary(found, finite_step, name.step),
        notes=tuple(notes),
        restartable=not again or skips,
        injected=injected,
        divergence=Divergence(
            name.state,
            one_line(found.key),
            name.step,
            finite_step,
            again or None,
            skips,
            suspect,
            injected,
        ),
    )
