"""The invariants of what lies in the buffers."""

import math
from collections import defaultdict

from regroup.core.wire.protocol import Cleared
from regroup.core.wire.rendezvous import Post
from simulator.script import Share, all_of


def age(name):
    return name.attempt, name.step


class SnapshotInvariants:
    def __init__(self, cluster):
        self.cluster = cluster
        self.voters = defaultdict(set)
        # By attempt and State: what it began with, or the last that all ranks voted for.
        self.newest = {}
        self.ends = 0  # Of ranks' loops.
        self.past_bad_batch = False  # By a finite snapshot, and no attempt has gone back since.
        self.spoiled, self.dropped, self.folds = set(), set(), {}
        # By attempt and node: what its ranks have been told is whole.
        self.told = defaultdict(list)
        self.in_time = set()  # Snapshots that were whole before the next attempt began.
        self.copies = defaultdict(set)  # By attempt and snapshot: the ranks that have a replica.
        self.copiers = defaultdict(set)  # Likewise: the nodes that have begun the latest try.
        self.safe = {}  # By attempt and State: the newest of which all have.
        self.safe_before = {}
        self.known_safe = defaultdict(list)  # By attempt and node: those after which it went on.

    def resumes_rightly(self, start, nodes):
        for state in self.folds:
            kept = start.kept[state].whole.name if state in start.kept else None
            safe = start.kept[state].safe if kept else None
            self.newest[start.attempt, state] = kept
            self.safe[start.attempt, state] = safe and safe.whole.name
            self.resumes_from_the_newest(state, kept, self.cluster.runs[-1], nodes)

    def resumes_from_the_newest(self, state, kept, last, nodes):
        def newest_of(names):
            return max((name for name in names if name.state == state), key=age, default=None)

        before = [one.whole.name for one in last.start.kept.values()]
        safe = [one.safe.whole.name for one in last.start.kept.values() if one.safe]
        told = [name for node in nodes for name in self.told[last.start.attempt, node.name]]
        known = [name for node in nodes for name in self.known_safe[last.start.attempt, node.name]]
        if kept:
            new = kept.attempt == last.start.attempt and kept in self.in_time
            assert kept in before + safe or new, (
                "it resumes from an earlier attempt's work, or from what was never whole"
            )
        back = self.cluster.on_call.rolled_back.get(last.start.attempt + 1)
        if back and back.state == state:
            assert not kept, "a rollback resumes from memory"
            return
        if (state in self.dropped and not kept) or self.cluster.damages:
            return
        newest, safest = newest_of(before + told), newest_of(safe + known)
        if newest and self.lost(newest, last, nodes) <= (not self.cluster.sharded):
            assert kept and age(kept) >= age(newest), "a snapshot that is still whole is given up"
        on_disk = self.cluster.directory and (self.cluster.done or self.ends)
        if safest and self.lost(safest, last, nodes) <= 1 and not (self.is_short() or on_disk):
            assert kept and age(kept) >= age(safest), "a snapshot that has replicas is given up"

    def lost(self, name, last, nodes):
        """How many of its nodes, or of the last attempt's. Any number, if it was the only one."""
        old = [self.cluster.runs[name.attempt].nodes, last.nodes]
        lost = {node.name for its in old for node in its} - {node.name for node in nodes}
        return math.inf if lost and min(map(len, old)) == 1 else len(lost)

    def is_short(self):
        return any(machine.buffers.is_short for machine in self.cluster.machines)

    def copying(self, machine, transfer):
        name = transfer.shares[0][0].name
        if not machine.launcher.snapshots.cleared:
            key = machine.attempt, name
            if machine in self.copiers[key]:  # After a failure all copy again, over what they have.
                self.copiers[key], self.copies[key] = set(), set()
            self.copiers[key].add(machine)
        if (safe := self.safe.get((machine.attempt, name.state))) and age(safe) < age(name):
            self.known_safe[machine.attempt, machine.name].append(safe)

    def copying_after_the_attempt(self, machine, state):
        """A copy that ended too late for every node's report is of no use, and may be overwritten.

        The job holds to the one before it.
        """
        key = machine.attempt, state
        if key in self.safe_before and self.safe[key] not in self.reported_safe(machine.attempt):
            del self.copies[machine.attempt, self.safe[key]]
            self.safe[key] = self.safe_before.pop(key)

    def reported_safe(self, attempt):
        actions = (action for _, _, _, actions, *_ in self.cluster.history for action in actions)
        facts = (action.fact for action in actions if isinstance(action, Post))
        reports = (fact for fact in facts if isinstance(fact, Cleared) and fact.attempt == attempt)
        return {whole.name for report in reports for whole in report.safe.values()}

    def copied(self, share, attempt):
        if share.part == "replica":
            self.copies[attempt, share.name].add(share.rank)
            if len(self.copies[attempt, share.name]) == self.cluster.runs[share.name.attempt].size:
                key = attempt, share.name.state
                if self.safe.get(key) != share.name:
                    self.safe_before[key], self.safe[key] = self.safe.get(key), share.name

    def torn(self, name, attempt):
        over = attempt < len(self.cluster.runs) - 1 or name.state in self.dropped
        assert over or self.is_short(), "a share is overwritten while it is being copied"

    def voted(self, script, name):
        self.voters[name].add(script.rank)
        self.folds[name.state] = script.fold
        if not script.finite:
            self.spoiled.add(name)
        if len(self.voters[name]) == script.run.size and name not in self.spoiled:
            self.newest[name.attempt, name.state] = name
            if script.run is self.cluster.runs[-1]:
                self.in_time.add(name)
                if bad := self.cluster.bad_batch:
                    self.past_bad_batch |= script.fold == bad[0] and name.step > bad[1]

    def granted(self, script, grant):
        if whole := grant.whole:
            everyone = self.cluster.runs[whole.name.attempt].size
            assert len(self.voters[whole.name]) == everyone, (
                "a snapshot is whole with too few votes"
            )
            assert whole.name not in self.spoiled, "a snapshot that is not finite is whole"
            [node] = [node for node in script.run.nodes if script.rank in node.ranks]
            self.told[script.attempt, node.name].append(whole.name)

    def restored(self, script, whole, read):
        kept = [one.whole.name for one in script.run.start.kept.values()]
        named = [name for name in kept if self.folds[name.state] == script.fold]
        assert named == ([whole.name] if whole else []), "a loop does not get its own snapshot"
        if whole is None:
            return
        taken = self.cluster.runs[whole.name.attempt]
        assert all_of(whole, read), f"it restores {whole.name} from {read}"
        ranks = [rank for rank, _, _ in read]
        assert (script.rank if taken.size == script.run.size else 0) in ranks, (
            "its own part is lost"
        )
        full = [rank for rank, _, rows in read if rows and rows.part != "replica"]
        assert full in [list(node.ranks) for node in taken.nodes], "the replicated state has holes"
        if self.cluster.sharded and taken.nodes != script.run.nodes:
            assert sorted(ranks) == list(range(taken.size)), "it restores shards that were lost"

    def is_needed(self, content, attempt, replica):
        """The newest whole snapshot's shares are, and all of the newest that has replicas."""
        if not isinstance(content, Share):
            return False
        key = attempt, content.name.state
        if content.name == self.newest.get(key) and not (replica and self.cluster.sharded):
            return True
        several = len(self.cluster.runs[attempt].nodes) > 1
        matters = self.cluster.sharded and several and not self.is_short()
        return matters and content.name == self.safe.get(key)

    def overwriting(self, content, attempt, replica):
        assert not self.is_needed(content, attempt, replica), (
            "a part of a snapshot that is still needed is overwritten"
        )

    def freeing(self, machine, content, replica):
        if machine.launcher.snapshots.nodes and self.is_needed(content, machine.attempt, replica):
            assert content.name.state in self.dropped, "a snapshot is freed while it is in use"
            directory = self.cluster.directory_of(content.fold)
            newest = self.newest[machine.attempt, content.name.state]
            saved = (directory, newest.step) in self.cluster.checkpoints
            assert saved or not directory, "a snapshot is freed before it is on disk"

    def committing(self, machine, commit, files):
        name = commit.write.whole.name
        for run in self.cluster.runs[machine.attempt + 1 :]:
            ours = any(node.member.host == machine.host for node in run.nodes)
            assert ours or commit.write.whole.directory not in run.directories, (
                "a node commits a checkpoint after the job has gone on without it"
            )
        for attempt, back in self.cluster.on_call.rolled_back.items():
            abandoned = name.attempt < attempt and name.step > back.from_step
            assert not abandoned or commit.write.whole.directory != back.directory, (
                "a step that a rollback has given up is committed"
            )
        run, fold = self.cluster.runs[name.attempt], self.folds[name.state]
        everyone = {rank: (name, rank, fold, True) for rank in range(run.size)}
        found = {rank: share and share[:4] for rank, (share, _) in files.items()}
        assert found == everyone, f"a checkpoint is committed with {files}"
        assert commit.write.whole.directory == self.cluster.directory_of(fold), (
            "it is another loop's"
        )
        rows = [rank for rank, (_, how) in files.items() if getattr(how, "rows", how)]
        assert sorted(rows) in [list(node.ranks) for node in run.nodes], (
            "its replicated state has holes"
        )
        assert all(files[rank][0].part == "all" for rank in rows), "a replica has no such state"
