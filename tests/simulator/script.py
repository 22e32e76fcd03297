from typing import NamedTuple

from regroup.core.snapshot import agreement, divergence
from regroup.core.wire import messages as m
from regroup.core.wire import snapshots as w
from regroup.core.wire.snapshots import BufferId
from simulator.clock import Process


class Share(NamedTuple):
    """What a buffer holds."""

    name: w.SnapshotName
    rank: int
    fold: int
    finite: bool = True
    part: str = "all"  # Or "replica" or "rows".
    intact: bool = True


def all_of(whole, read):
    """Whether each is its rank's share of that snapshot."""
    found = [(rank, one) for rank, share, rows in read for one in (share, rows or share)]
    return all(isinstance(one, Share) and one[:2] == (whole.name, rank) for rank, one in found)


class Script(Process):
    """One attempt of one rank. For each fold it restores, and takes a snapshot after every step."""

    def __init__(self, worker, place, local_rank):
        super().__init__(worker.clock)
        self.worker, self.machine, self.cluster = worker, worker.machine, worker.machine.cluster
        self.attempt, self.local_rank = place.attempt, local_rank
        self.rank = place.first + local_rank
        self.run = self.cluster.runs[place.attempt]
        self.step = self.then = self.shares = self.state = self.fold = self.earlier = None
        self.loops, self.finite = 0, True
        self.pause, self.passed, self.waiting = w.Pause(), 0, None
        self.machine.processes.append(self)
        worker.tell(m.Joining())
        self.run.collective(self, "init", self.joined)

    def say(self, message, then=None):
        self.then = then or self.then
        self.worker.tell(m.AboutState(self.state, message))

    def granted(self, order):
        if isinstance(order.answer, w.Pause):
            self.pause, waiting, self.waiting = order.answer, self.waiting, None
            if self.pause.asking:
                self.say(w.CanPause(self.pause.asking, self.passed + 1))
            if waiting:
                waiting()
        elif order.refusal:
            self.worker.raises(f"StateError: {order.refusal}")
        else:
            self.cluster.invariants.granted(self, order.grant)
            self.then(order.answer or order.grant)

    def joined(self):
        self.worker.tell(m.Joined())
        self.next_fold()

    def next_fold(self):
        cluster, todo = self.cluster, self.run.folds[self.loops :]
        if not todo:
            self.worker.tell(m.Left())
            self.after(self.clock.delay(), self.worker.die, 0)
            return
        if self.state:
            cluster.invariants.dropped.add(self.state)
            self.say(w.Drop())
        self.fold, self.state = todo[0], f"0/{self.loops}"
        self.directory = cluster.directory_of(self.fold)
        name = f"fold-{self.fold}" if cluster.named else ""
        twins = 0 if name or self.directory else self.loops
        self.loops += 1
        mine = w.Identity(
            name,
            self.directory,
            repeated="for" if cluster.folds > 1 else "never",
            order=self.state,
            twins=twins,
        )
        self.say(mine, self.named)

    def named(self, named):
        if named.refusal:
            self.cluster.invariants.refused()
            self.worker.raises(f"StateError: {named.refusal}", repeats=True)
            return
        self.state, self.earlier = named.state, named.divergence
        self.handed_on = named.handed_on
        opened = w.Open(1, self.directory, timed_saves=False, on_nan=self.cluster.on_nan)
        self.say(opened, lambda grant: self.after(self.clock.delay(), self.restore, grant))

    def restore(self, grant):
        whole, buffers = grant.whole, self.machine.buffers
        self.run.directories.add(self.directory)
        read = [
            (one.rank, buffers.read(one.where), one.rows and buffers.read(one.rows))
            for one in self.shares
        ]
        if any(share == "unreachable" for _, share, _ in read):
            self.say(w.Unrestored())
            return
        if any(isinstance(share, Share) and not share.intact for _, share, _ in read):
            self.say(w.Unrestored("a replica fails its checksum"))
            return
        if self.run is not self.cluster.runs[-1] and not all_of(whole, read):
            return  # The job has gone on, and a share that has been overwritten is refused.
        self.cluster.invariants.restored(self, whole, read)
        if (whole and not whole.outdated) or not self.directory:
            self.begin(grant, whole.name.step if whole else 0)
        else:
            least = whole.name.step + 1 if whole else 0
            listed = [step for step in self.cluster.listing(self.directory) if step >= least]
            self.look(grant, agreement.begin(self.directory, least, listed, self.handed_on), listed)

    def look(self, grant, search, listed):
        """Each rank may have yet to see the newest checkpoint, or fail to read any."""

        def agreed(answer):
            if further := agreement.go_on(search, answer):
                self.look(grant, further, listed)
            elif search.damaged and step < 0 and not grant.whole:
                self.worker.raises("StateError: no checkpoint can be read")
            else:
                self.begin(grant, max(step, grant.whole.name.step if grant.whole else 0))

        step = search.step_among(listed)
        fails = step >= 0 and self.clock.chance.random() < self.cluster.read_errors
        if fails:
            self.run.unreadable.add(step)
        self.say(w.Finding(step, damage="EIO" * fails, unreadable=fails), agreed)

    def begin(self, grant, step):
        self.step, whole = step, grant.whole
        self.cluster.invariants.began(self)
        if self.rank == 0 and (whole or step):
            source = "memory" if whole else "disk"
            self.say(w.Resumed(w.Resume(attempt=self.attempt, step=step, source=source)))
        if whole is None or whole.foreign:
            self.snapshot(grant, self.go_on, saved=whole is None or step > whole.name.step)
        else:
            self.go_on(grant)

    def go_on(self, grant):
        if self.step < self.cluster.steps:
            step_s = self.cluster.step_s * (0.5 + self.clock.chance.random())
            key = self.fold, self.step
            self.after(step_s, self.run.collective, self, key, self.stepped, grant)
        elif self.directory and grant.buffer is not None:
            self.say(w.Save(), self.end)
        else:
            self.end(grant)

    def end(self, grant):
        if self.directory and grant.unwritten:
            self.after(5, self.worker.raises, f"StateError: {grant.unwritten}")
            return
        self.cluster.invariants.ended(self)
        self.cluster.invariants.ends += 1
        self.close("end")

    def close(self, left):
        self.say(w.Close(left))
        self.run.collective(self, (self.fold, "done"), self.fold_done)

    def fold_done(self):
        self.cluster.done.add(self.fold)
        self.next_fold()

    def stepped(self, grant):
        cluster, earlier = self.cluster, self.earlier
        self.finite &= (self.fold, self.step) != cluster.bad_batch
        self.step += 1
        cluster.invariants.trained(self)
        if earlier and earlier.skipped and divergence.wants_snapshot(earlier, self.step):
            self.finite = True
        if self.step != cluster.steps:
            self.reach(grant)
        elif cluster.leaves_by == "break":
            self.snapshot(grant, lambda _: self.close("break"))
        else:
            self.snapshot(grant, self.end)

    def reach(self, grant):
        if self.pause.asking:
            self.waiting = lambda: self.reach(grant)
            return
        self.passed += 1
        self.snapshot(grant, self.paused if self.passed in self.pause.snapshots else self.go_on)

    def paused(self, grant):
        kept = grant.whole and grant.whole.name.step == self.step
        self.say(w.Paused(self.passed, self.step, "" if kept else "no snapshot"))
        self.hold(grant)

    def hold(self, grant):
        if self.pause.hold == self.passed:
            self.waiting = lambda: self.hold(grant)
        else:
            self.go_on(grant)

    def snapshot(self, grant, then, saved=False):
        if grant.buffer is None:
            then(grant)
            return
        buffer = BufferId(self.state, "own", self.local_rank, grant.buffer)
        self.machine.buffers.fill(buffer, "half written", self.attempt)
        self.after(self.clock.delay(), self.vote, buffer, then, saved)

    def vote(self, buffer, then, saved):
        name = w.SnapshotName(self.state, self.attempt, self.step)
        self.machine.buffers[buffer] = Share(name, self.rank, self.fold, self.finite)
        self.cluster.invariants.voted(self, name)
        cluster = self.cluster
        traits = cluster.sharded, cluster.sharded, cluster.rigid, cluster.fixed
        vote = w.Vote(
            name,
            save=self.step % self.cluster.save_every == 0,
            last=then == self.end,
            saved=saved,
            buffer=buffer.buffer,
            footprint=w.Footprint(cluster.size, 0, *traits),
            nonfinite=None if self.finite else w.Nonfinite("weight", nan=True),
        )
        self.say(vote, then)


class Run:
    """The ranks of one attempt, as far as they meet outside regroup."""

    def __init__(self, cluster, start, nodes):
        self.cluster, self.start, self.nodes = cluster, start, nodes
        self.size = nodes[-1].ranks.stop
        self.waiting, self.is_broken = {}, False
        self.directories = set()  # Those in which its ranks have begun.
        self.unreadable = set()  # The steps of checkpoints that a rank has failed to read.
        done = cluster.done if cluster.skips_done else ()
        self.folds = [fold for fold in range(cluster.folds) if fold not in done]

    def collective(self, script, key, then, *arguments):
        arrived = self.waiting.setdefault(key, [])
        arrived.append((script, then, arguments))
        if len(arrived) == self.size and not self.is_broken:
            for one, work, its in self.waiting.pop(key):
                one.send("collective", work, *its)
        elif self.is_broken:
            self.fail_waiters()

    def broken(self):
        self.is_broken = True
        self.fail_waiters()

    def fail_waiters(self):
        """Gloo raises when a peer has gone. NCCL waits for ever."""
        while self.cluster.gloo and self.waiting:
            for script, _, _ in self.waiting.popitem()[1]:
                script.send("collective", script.worker.raises, "Connection reset", "lost-contact")
