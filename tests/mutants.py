"""`make mutants`: break one safety rule at a time, in a copy of the source, and see a test fail.

Only `tests/core` is run, which starts no process.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
CORE = ROOT / "src/regroup/core"

# What is broken, in which file of core, and the text before and after.
MUTANTS = [
    (
        "a rank that has just come is blamed on the network",
        "job/hang_detector.py",
        "and _may_be_ending(graph, pressing)",
        "and False",
    ),
    ("a dying rank is called a hang", "node/collecting.py", "_S if dying else 0.0", "_S * 0"),
    ("a run of nodes loses its last", "job/abridging.py", "[: node.more + 1]", "[: node.more]"),
    (
        "a poll in an outage ends without every promise",
        "member/outage.py",
        "elif ours.answers.keys() >= asked.keys():",
        "elif ours.answers:",
    ),
    (
        "a promise in an outage binds nobody",
        "member/outage.py",
        "promised_until=now + membership.cluster.node_timeout_s",
        "promised_until=now",
    ),
    (
        "a promise in an outage outlasts a suspension",
        "member/outage.py",
        " or poll.since <= outage.suspended_at",
        "",
    ),
    (
        "a deposed leader is promised to in an outage",
        "member/outage.py",
        "is_active_online and ours and",
        "is_active_online and",
    ),
    (
        "a node that is admitted in an outage has promised nothing",
        "member/membership.py",
        "outage.promise(membership, now) if admitted else membership",
        "membership",
    ),
    (
        "the next in line polls with an older roster than the leader's",
        "member/farewells.py",
        "name != lead.node or farewell.read <= membership.log.read",
        "True",
    ),
    (
        "a newer leader's farewell counts",
        "member/farewells.py",
        " or farewell.term > lead.term",
        "",
    ),
    (
        "late votes make an orphan a new coordinator",
        "snapshot/node_snapshots.py",
        "case late if snapshots.unasked and",
        "case late if False and",
    ),
    ("a node that bids says farewell", "member/farewells.py", " and not bidding", ""),
    (
        "a leader says farewell with an admission on its way",
        "member/farewells.py",
        "job.roster.keys() ^ role.job.roster.keys()",
        "job.roster.keys() - role.job.roster.keys()",
    ),
    (
        "a stop in an outage writes no checkpoint",
        "member/stopping.py",
        "leaving.orphan(leaving.finish(membership, end, now)[0], end)",
        "leaving.finish(membership, end, now)",
    ),
    (
        "a stale template is kept",
        "node/standbys.py",
        "if not (node.template.stale and node.template.loaded):",
        "if True:",
    ),
    (
        "a node takes ranks before it is checked",
        "member/state.py",
        "    fitness: p.Fitness | None = None",
        "    fitness: p.Fitness | None = p.Fitness()",
    ),
    (
        "an unfit node exits with the job's 0",
        "member/leaving.py",
        "phase.end.status or int(membership.unfit)",
        "phase.end.status",
    ),
    (
        "a checkpoint that was missed once counts as redone",
        "progress/accounting.py",
        "reached = goals.pop().steps",
        "reached = {}",
    ),
    (
        "an unfit host of the store takes ranks",
        "job/state.py",
        "out = self.unfit.union(self.leaving)",
        "out = set(self.leaving)",
    ),
    (
        "ranks pause at the earliest step's end",
        "job/intervening.py",
        "max(can.values())",
        "min(can.values()) - 1",
    ),
    (
        "a rollback resumes from memory",
        "job/intervening.py",
        "and one.request.state in kept:",
        "and False:",
    ),
    (
        "a drain loses the ranks' own state",
        "job/intervening.py",
        '!= "drain" or resizable',
        '!= "drain" or True',
    ),
    ("every node runs the hook", "member/hooks.py", "if ours else []", "if True else []"),
    ("ranks live for three node timeouts", "config.py", "FENCE = 0.9", "FENCE = 3.0"),
    (
        "a job grows that no other size can resume",
        "snapshot/resume.py",
        "not whole.footprint.fixed and bool(",
        "bool(",
    ),
    (
        "keepers are not told of the fence",
        "node/ranks.py",
        "ranks = node.ranks if fence_at < math.inf else ()",
        "ranks = ()",
    ),
    (
        "a stuck keeper's rank outlives the fence",
        "node/liveness.py",
        "rank.pinged_at + patience_s, fenced_at)",
        "rank.pinged_at + patience_s)",
    ),
    (
        "a launcher that wakes starts ranks at once",
        "member/leases.py",
        "s.await_renewal(membership.riding(suspended_at=now), now)",
        "s.renew_now(membership.riding(suspended_at=now), now)",
    ),
    ("ranks start on an old renewal", "config.py", "FRESH = 0.3", "FRESH = 0.9"),
    (
        "ranks wait for ever for a quick renewal",
        "member/leases.py",
        "max(event.at + config.FRESH * timeout_s, now)",
        "event.at + config.FRESH * timeout_s",
    ),
    (
        "a new client waits before it renews",
        "member/membership.py",
        "Online(due_at, due_at)",
        "Online(due_at + 0.1, due_at)",
    ),
    (
        "a renewal that is read late extends the fence",
        "node/ranks.py",
        "return node, _fences(node, fence_at)",
        "return node, _fences(node, node.fence_at)",
    ),
    (
        "a dropped node ignores that it was dropped",
        "member/following.py",
        "return _evicted(membership, decision.early, now)",
        "return membership, []",
    ),
    (
        "a dropped node keeps its ranks",
        "node/ranks.py",
        "ending.kill(ending.dismiss(replace(node, evicted=True, settle=None), now), now)",
        "node, [e.Available()]",
    ),
    (
        "the leader drops nodes that hold their lease",
        "member/leases.py",
        "leader.expire(membership.role, sorted(absent), now)",
        "leader.expire(membership.role, job.roster.keys() - {membership.name}, now)",
    ),
    (
        "any bid of a node's gives it the lead",
        "member/leading.py",
        "role.lead == lead",
        "role.lead.node == lead.node",
    ),
    (
        "a new leader is not told again",
        "member/following.py",
        "s.tell_again(s.check_now(membership, now))",
        "s.offer(s.check_now(membership, now))",
    ),
    (
        "a latecomer skips the log without its summary",
        "member/following.py",
        "job=as_of(job, now), ",
        "",
    ),
    (
        "the budget has one restart too many",
        "job/restart_policy.py",
        "job.restarts >= leader.spec.max_restarts",
        "job.restarts > leader.spec.max_restarts",
    ),
    (
        "a verdict does not wait for every node",
        "job/leader.py",
        "case Judging() if attempt.all_in(facts.collected):",
        "case Judging() if facts.collected:",
    ),
    (
        "an attempt begins before the last has cleared",
        "job/state.py",
        "len(answers) >= len(self.present) and all(name in answers for name in self.present)",
        "bool(answers) or not self.present",
    ),
    (
        "a leaving node does not answer for a verdict",
        "node/collecting.py",
        "only these ranks end.\n        return replace(node, collection=None), _answers(node,",
        "only these ranks end.\n        return replace(node, collection=None), 0 * _answers(node,",
    ),
    (
        "a parked rank is always resumed",
        "job/restart_mode.py",
        "if set(calls.values()) <= {None}:",
        "if True:",
    ),
    (
        "a rank stays though others cannot meet its call",
        "job/restart_mode.py",
        "return rank.inside.call == 0 or all(",
        "return True or all(",
    ),
    (
        "a restore takes the oldest snapshot",
        "snapshot/resume.py",
        "sorted(taken, key=lambda w: w.safety)",
        "sorted(taken, key=lambda w: -w.serial)",
    ),
    (
        "a restore takes what the last attempt began with",
        "snapshot/resume.py",
        "for state, one in kept.items() if not",
        "for state, one in {**kept, **before}.items() if not",
    ),
    (
        "a restore uses replicas that were never made",
        "snapshot/placement.py",
        "elif kept.whole.replica is not None and old",
        "elif old",
    ),
    (
        "a damaged replica is tried again",
        "snapshot/resume.py",
        "if not one.damage and has",
        "if has",
    ),
    (
        "a step is safe after one node's copy",
        "snapshot/replicas.py",
        "    if replicas.uncopied:",
        "    if False:",
    ),
    ("a copy that failed counts", "snapshot/replicas.py", "    if not error:", "    if True:"),
    (
        "a copy overwrites the safe replica",
        "snapshot/replicas.py",
        "second if safe and safe.replica == first else first",
        "first",
    ),
    (
        "a rank may overwrite the safe snapshot",
        "snapshot/replicas.py",
        "(whole, safe, replicas.copying)",
        "(whole, replicas.copying)",
    ),
    (
        "a rank may overwrite what is being copied",
        "snapshot/replicas.py",
        "(whole, safe, replicas.copying)",
        "(whole, safe)",
    ),
    (
        "a leaving node's replicas overwrite the safe ones",
        "job/starting.py",
        "one.earlier.whole if one.earlier else None",
        "None",
    ),
    (
        "a silent node is dropped at once",
        "member/watching.py",
        'event.state == "refused" and node.reached',
        "True",
    ),
    (
        "a firewall has nodes dropped for ever",
        "member/watching.py",
        " or not job.early.allows_another(now)",
        "",
    ),
    (
        "a dropped node may commit",
        "job/state.py",
        "job.attempt.generation if same else start.attempt",
        "0",
    ),
    (
        "a restore does not need every node's part",
        "snapshot/resume.py",
        "(len(held) == len(old) or not all_needed)",
        "True",
    ),
    (
        "a restore begins before its shares have come",
        "snapshot/restoring.py",
        "    if held.missing:",
        "    if False:",
    ),
    (
        "a buffer is freed after one node's vote",
        "snapshot/coordinator.py",
        "votes={**state.votes, **said}",
        "votes=dict.fromkeys(range(state.ranks * (state.nodes > 1)), run[0].message) or"
        " {**state.votes, **said}",
    ),
    (
        "a rank may overwrite the whole snapshot",
        "snapshot/replicas.py",
        "(whole, safe, replicas.copying)",
        "(safe, replicas.copying)",
    ),
    (
        "a buffer is freed while a writer reads it",
        "snapshot/coordinator.py",
        "    if _is_being_read(state, free):",
        "    if False:",
    ),
    (
        "a checkpoint is committed after one node's files",
        "snapshot/saving.py",
        "[] if writing.unwritten else [commit]",
        "[commit]",
    ),
    (
        "votes for different snapshots make one",
        "snapshot/coordinator.py",
        "if len({vote.name for vote in votes}) > 1:",
        "if False:",
    ),
    (
        "a vote is counted with no replica",
        "snapshot/relaying.py",
        "len(snapshots.nodes) > 1 and not vote.footprint.bound:",
        "False:",
    ),
    (
        "a replica overwrites what the job was told of",
        "snapshot/relaying.py",
        "if snapshots.cleared and (relay.known",
        "if False and (relay.known",
    ),
    (
        "a message of an earlier attempt counts",
        "snapshot/node_snapshots.py",
        "if message.attempt < snapshots.place.attempt or not",
        "if not",
    ),
    (
        "a group holds a vote for ever",
        "snapshot/bundling.py",
        "now + config.HOLD_VOTE_S",
        "math.inf",
    ),
    ("votes that differ are bundled as one", "snapshot/bundling.py", "first == second", "True"),
    (
        "a rank's word overtakes its earlier one",
        "snapshot/bundling.py",
        "if not ranks.isdisjoint(other.ranks):",
        "if False:",
    ),
    (
        "a group does not pass its grants on",
        "snapshot/node_snapshots.py",
        "isinstance(order, Down) and message.node_rank == 0",
        "False",
    ),
    (
        "a lost vote tears nothing",
        "snapshot/node_snapshots.py",
        "replace(snapshots, spoke=True)",
        "snapshots",
    ),
    (
        "a familiar stall outlasts the timeout",
        "progress/usual_stalls.py",
        "config.MAX_USUAL_S, in_time_s)",
        "config.MAX_USUAL_S)",
    ),
    (
        "a loop gets its twin's snapshot",
        "snapshot/identity.py",
        "if had_twins or (kept.loop.left and not first) or (doubtful and all_left):",
        "if False:",
    ),
    (
        "ranks resume from the checkpoint that each sees",
        "snapshot/agreement.py",
        "len(newest) == len(findings)",
        "True",
    ),
    (
        "a snapshot with NaN is whole",
        "snapshot/coordinator.py",
        "if any(vote.nonfinite for vote in votes):",
        "if False:",
    ),
    (
        "a divergence is tried for ever",
        "snapshot/divergence.py",
        "restartable=not again or skips",
        "restartable=True",
    ),
    (
        "a write that failed counts as done",
        "snapshot/saving.py",
        "    if not error:",
        "    if True:",
    ),
    (
        "a loop ends without its checkpoint",
        "snapshot/coordinator.py",
        'state.disk.error if awaited else ""',
        '""',
    ),
    (
        "a job that loses a node writes nothing",
        "job/finishing.py",
        "if error and held and not",
        "if False and not",
    ),
    (
        "a freed snapshot is resumed from",
        "snapshot/resume.py",
        " if not one.loop.freed}",
        "}",
    ),
    (
        "a stop waits for a dead file server",
        "snapshot/node_snapshots.py",
        "replace(snapshots, stopping=True)",
        "snapshots",
    ),
    (
        "a stuck template is waited for for ever",
        "node/liveness.py",
        "return template.asked_at + config.PING_S",
        "return math.inf",
    ),
    ("a node that bids to lead promises in an outage", "member/outage.py", " and not bidding", ""),
    (
        "a failed bid ends a node's promises",
        "member/outage.py",
        " and role.after == membership.log.read",
        "",
    ),
    (
        "a late vote writes the step that a rollback gives up",
        "snapshot/coordinating.py",
        "if snapshots.abandoned and snapshots.cleared:",
        "if False:",
    ),
    (
        "a rollback trusts an answer from before its request",
        "job/intervening.py",
        "not (waiting.settle and waiting.settle.rollback)",
        "not waiting.settle",
    ),
    (
        "a write that a rollback has not waited for lands",
        "job/state.py",
        "generation=job.attempt.number + 1",
        "generation=job.attempt.generation",
    ),
    (
        "a node that leaves writes the step that a rollback gave up",
        "job/starting.py",
        "bool(at_risk) and not abandoned",
        "bool(at_risk)",
    ),
    (
        "a stop in a rollback writes the abandoned step",
        "snapshot/salvage.py",
        "    if snapshots.abandoned:\n        return snapshots, [Say(",
        "    if False:\n        return snapshots, [Say(",
    ),
    (
        "an orphan writes an older step than the others",
        "snapshot/node_snapshots.py",
        "if salvaging and snapshots.orphaned:",
        "if False:",
    ),
    (
        "only the first node knows a step that waits for the disk",
        "snapshot/coordinating.py",
        "if ours.owed and ours.whole is not whole and len(nodes) > 1:",
        "if False:",
    ),
    (
        "only the leader learns that the back end is full",
        "member/stopping.py",
        "out or not stopping.asked_again",
        "out",
    ),
    (
        "a node leaves with its rank's error unshown",
        "launcher.py",
        "[*actions, *said, ",
        "[*actions, ",
    ),
    (
        "an error that comes after an eviction is not shown",
        "last_words.py",
        "if shown.attempt != node.attempt:",
        "if True:",
    ),
    (
        "a write begins though messages are lost",
        "snapshot/coordinating.py",
        "if snapshots.torn and ours.disk.is_busy:",
        "if False:",
    ),
    (
        "an orphan succeeds without its last checkpoint",
        "member/leaving.py",
        'if end.outcome == "succeeded" and any(',
        "if False and any(",
    ),
    (
        "a stop in an outage waits for a dead file server",
        "snapshot/node_snapshots.py",
        "if signalled or isinstance(event, p.Stop):",
        "if isinstance(event, p.Stop):",
    ),
    (
        "a decision overtakes those that wait",
        "job/batching.py",
        "replace(batch, held=()), _without_superseded(held)",
        "batch, tuple(decisions)",
    ),
    (
        "a drained node's checkpoint is not waited for",
        "snapshot/resume.py",
        "else saved.get(state))",
        "else None)",
    ),
    (
        "a spare vouches for a checkpoint that it has not heard of",
        "job/finishing.py",
        "if not attempt.saved:",
        "if False:",
    ),
]


def likeliest_first(file):
    """All of tests/core. The run ends at its first failure, so the order decides its time."""
    folder = (ROOT / "tests/core" / (file or "")).parent
    tests = sorted((ROOT / "tests/core").rglob("test_*.py"))
    return sorted(tests, key=lambda test: (test.parent != folder, test.parent.name != "core"))


def first_failure(file=None, before="", after=""):
    """None if every test passes."""
    with tempfile.TemporaryDirectory() as folder:
        core = shutil.copytree(CORE.parent, Path(folder, "regroup")) / "core"
        if file:
            text = (core / file).read_text()
            assert text.count(before) == 1, f"{file} does not have this once: {before}"
            (core / file).write_text(text.replace(before, after))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-p", "no:cacheprovider"]
        tests = subprocess.run(
            [*command, *likeliest_first(file)],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": folder},
            capture_output=True,
            text=True,
        )
    assert tests.returncode in (0, 1) and "ERROR" not in tests.stdout, tests.stdout + tests.stderr
    return tests.returncode and re.search(r"^FAILED tests/core/(\S+)", tests.stdout, re.M)[1]


def main():
    survivors = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        unbroken = pool.submit(first_failure)
        failures = pool.map(lambda mutant: first_failure(*mutant[1:]), MUTANTS)
        for (name, *_), failure in zip(MUTANTS, failures, strict=True):
            print(f"{name:52} {failure or 'NO TEST FAILS'}", flush=True)
            survivors += not failure
    if unbroken.result():
        sys.exit(f"{unbroken.result()} fails with nothing broken")
    sys.exit(f"{survivors} of {len(MUTANTS)} breaks went unnoticed" if survivors else 0)


if __name__ == "__main__":
    main()
