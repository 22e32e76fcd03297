"""A loop's snapshots under `regroup run`: in the agent's memory, by its coordinator's Grants."""

import contextlib
import functools
import mmap
import os
import queue
import sys
import time
from typing import NoReturn

from msgspec.structs import replace

from regroup.core import config, overlap
from regroup.core.errors import Aborted, StateError, WaitTimeout
from regroup.core.snapshot import coordinator, saving
from regroup.core.snapshot.identity import has_twins
from regroup.core.text import error_line, one_line
from regroup.core.wire import messages as m
from regroup.core.wire import snapshots as w
from regroup.process import allocation, signals
from regroup.process.step_count import StepCount
from regroup.state import begun, diverging, overlapping, shares
from regroup.state.capture.deferring import Rest
from regroup.state.capture.frozen_buffer import FrozenBuffer
from regroup.state.capture.parts import Parts
from regroup.state.capture.placing import Snapshot
from regroup.state.capture.taking import Capture, Taken
from regroup.state.ranks import rank_and_size, say
from regroup.state.settings import Settings
from regroup.torch_compat import cuda, flag
from regroup.worker.identity import attempt
from regroup.worker.monitor.probe import Probe

_FALSE_ALARMS = 2  # After so many, every snapshot compares all.


class Supervised:
    """One loop's, for one attempt. Later loops with the same name and directory use it too."""

    def __init__(self, probe: Probe, parts: Parts, mine: w.Identity, replaced: object) -> None:
        self._probe = probe
        self._parts = parts
        self._capture: Capture
        self._frozen: FrozenBuffer
        self.state, self._answers = probe.loops.begin(probe.calls)
        named = self._ask_name(mine, replaced)
        self.divergence = named.divergence
        self.back_to, self.rolled_back = named.back_to, named.rolled_back
        self.handed_on = named.handed_on
        self.reached = named.lost_step  # The most steps that an earlier attempt had done.
        self.length: int | None = None  # Of the epoch, in steps.
        self._loops = 0
        self._grant: w.Grant | None = w.Grant(None, None)  # None: one is on its way.
        self._opened: m.Opened
        self._count: StepCount
        self._buffers: dict[int, cuda.Pinned] = {}
        self._settings = Settings()
        self._voted_step, self._voted_at = 0, 0.0
        self._voted = w.Vote(w.SnapshotName(self.state, 0, 0))
        self._saved_step = 0
        self._void = ""  # Why the last vote came to nothing.
        self._false_alarms = 0
        self._growing_s = 0.0
        self._costs = overlap.Costs()
        self._policy = overlapping.Policy()
        self._copy: overlapping.Copy | None = None  # Of the last snapshot; it sends the vote.
        self._pause_s = 0.0  # Before that copy began.
        self._sending_s = 0.0  # The last vote could not count that, so the next one does.

    def open(self, settings: Settings) -> Snapshot | None:
        """The newest whole snapshot in memory."""
        self._await_grant()
        self._settings = settings
        self._loops += 1
        if settings.directory:
            signals.survive_warnings()  # The agent answers them with a checkpoint.
        folder, timed = os.fsencode(settings.directory or ""), settings.save_every is None
        self._tell(w.Open(self._loops, folder, settings.retention, timed, settings.on_nan))
        whole = self._await_grant().whole
        if self._loops > 1:
            return None
        self._frozen = FrozenBuffer(self._opened.frozen, self._opened.buffers)
        self._capture = Capture(self._parts, self._opened.sharing, self._frozen)
        self._count = StepCount(self._opened.buffers)
        snapshot, counted = None, 0
        if whole:
            self._voted_step = whole.name.step
            snapshot, counted = shares.read(self._opened, whole, self._unrestored)
        if whole or self.reached is not None:
            self.reached = max(counted, self._count.read(), self.reached or 0)
        return snapshot

    def agree(self, finding: w.Finding) -> w.Agreed:
        self._send(finding)
        answer = self._next("reached their loop").answer
        assert isinstance(answer, w.Agreed)
        return answer

    def resumed(self, resumed: w.Resumed) -> None:
        if rank_and_size()[0] == 0:
            self._send(resumed)

    def begin(self, step: int, epoch: int, saved: bool) -> None:
        """Keep a state that came from elsewhere, so that no restart has to look further."""
        whole, self._saved_step = self._await_grant().whole, step
        if whole is None or whole.foreign:
            self._vote(w.Vote(self._name(step, epoch), saved=saved))

    def is_due(self, step: int) -> bool:
        """Where that cannot be told later."""
        return self._settings.every is not None and step % self._settings.every == 0

    def note_step(self, step: int) -> None:
        self._count.write(step)

    def step_done(self, step: int, epoch: int, last: bool = False, wanted: bool = False) -> None:
        pauses = not last and self._probe.pausing.reach()
        wanted |= pauses
        if self._settings.every is None or self._voted.checksums:
            self._await_grant()
        every = self._settings.save_every or self._settings.retention.keep_every
        save = every is not None and step // every > self._saved_step // every
        save |= bool(self._void) and self._voted.save
        if self._settings.every is not None:
            due = self.is_due(step)
        else:
            due = step - self._voted_step >= self._await_grant().interval
        vote = w.Vote(self._name(step, epoch), save=save, last=last, length=self.length)
        if due or last or wanted or self._void == "unequal" or (save and not self._void):
            self._saved_step = step
            # A copy that overlaps can be torn, so none does if this very step has to be kept.
            self._vote(vote, may_overlap=not (last or wanted or save or self._void))
        if last:
            self._end(vote)
        elif pauses:
            self._hold(vote)

    def finish(self, step: int, epoch: int) -> None:
        """The loop has had no step to do, but its checkpoint may still be missing."""
        whole = self._await_grant().whole
        if self._settings.directory and whole and whole.directory:
            self._tell(w.Save())
            self._require_checkpoint(whole.name.step)

    def close(self, left: w.Left) -> None:
        if self._copy and not sys.is_finalizing():
            # A generator that is being closed cannot raise it, and an error must not be replaced.
            with contextlib.suppress(*[Aborted] if sys.exc_info()[1] else []):
                self._await_copy()
        whole = self._grant and self._grant.whole
        if left == "end" and whole and whole.directory and not self._settings.directory:
            left = "break"  # "end" would vouch for its checkpoint.
        # An abandoned loop may be collected only in a later attempt, where its name is another's.
        if not sys.is_finalizing() and self._probe.loops.has(self._answers):
            self._send(w.Close(left))

    def _ask_name(self, mine: w.Identity, replaced: object) -> w.Named:
        probe, order = self._probe, self.state
        for state in begun.let_go(attempt(), replaced):
            probe.send(m.AboutState(state, w.Drop()))
        self._send(begun.numbered(replace(mine, order=order), probe.calls, attempt()))
        named = self._next("reached their loop").answer
        assert isinstance(named, w.Named)
        if named.refusal:
            raise StateError(named.refusal, certain=True)
        if remark := named.remark or has_twins(named.identity):
            say(remark)
        self.state = named.state
        probe.loops.name(order, named.state)
        begun.use(attempt(), named.state, self)
        return named

    def _end(self, vote: w.Vote) -> None:
        pauses_s = list(config.WRITE_AGAIN_S if self._settings.directory else ())
        while (void := self._await_grant().void) == "unequal" or (void and pauses_s):
            if void == "unable":
                _pause(pauses_s.pop(0))
            self._vote(vote)
        if self._settings.directory:
            self._require_checkpoint(vote.name.step)

    def _hold(self, vote: w.Vote) -> None:
        while self._await_grant().void == "unequal":
            self._vote(vote)
        grant, pausing = self._await_grant(), self._probe.pausing
        kept = grant.whole is not None and grant.whole.name == vote.name
        unkept = "" if kept else grant.unwritten or "this loop takes no more snapshots"
        self._send(w.Paused(pausing.passed, vote.name.step, unkept))
        if kept:
            pausing.hold()

    def _require_checkpoint(self, step: int) -> None:
        if why := self._await_grant().unwritten:
            if why == coordinator.A_RANK_HAS_LEFT:  # If by an exception, that is the cause.
                _pause(config.PEER_FAILED_S)
            raise StateError(saving.unwritten(step, why), repeats=False)

    def _name(self, step: int, epoch: int) -> w.SnapshotName:
        return w.SnapshotName(self.state, self._opened.attempt, step, epoch)

    def _vote(self, vote: w.Vote, may_overlap: bool = False) -> None:
        buffer = self._await_grant().buffer
        if buffer is None:
            return
        began, steps = time.monotonic(), vote.name.step - self._voted_step
        thorough = vote.last or bool(self._void) or self._false_alarms >= _FALSE_ALARMS
        self._growing_s, self._void, taken = 0.0, "", Taken(w.Footprint(), {}, False)
        allowed, rest, self._frozen.copied_s = self._policy.next(), None, 0.0
        try:
            buffer_for = functools.partial(self._buffer, buffer)
            check = self._settings.on_nan != "ignore"
            take = functools.partial(
                self._capture.begin, *vote.name.position, buffer_for, thorough, vote.name, check
            )
            whole = self._await_grant().whole
            if self._probe.owes_nan and check and whole and whole.name.step < vote.name.step:
                taken = diverging.take(self._probe, self._parts, take)
            else:
                taken, rest = take(allowed if may_overlap else None)
        except (OSError, MemoryError) as error:
            why = getattr(error, "strerror", "MemoryError")
            copies = "two copies" if buffer < w.PLAIN_BUFFERS else "replicas"
            vote = replace(vote, unable=f"{w.NO_MEMORY} for {copies} ({why})")
        except StateError as error:
            vote = replace(vote, unable=one_line(str(error)))
        if rest:
            finish = functools.partial(self._finish_copy, rest)
            self._copy = overlapping.Copy(finish, rest.release, self._await_copy)
        # Only now: the copy has waited for the device, and an abort sets the flag before all else.
        flag.check()
        now = time.monotonic()
        step_s = (began - self._voted_at) / steps if self._voted_at and steps else 0.0
        self._pause_s = now - began - self._growing_s - self._frozen.copied_s + self._sending_s
        if rest is None:
            unusual = taken.thorough and self._false_alarms < _FALSE_ALARMS
            self._costs.note(self._pause_s, unusual=unusual or not self._voted_at)
        self._voted = replace(
            vote, buffer=buffer, pause_s=self._costs.mean_s, step_s=step_s, **taken._asdict()
        )
        self._voted_step, self._voted_at = vote.name.step, now
        if self._copy:
            self._grant = None
            self._copy.start()
        else:
            self._tell(self._voted)
        self._sending_s = time.monotonic() - now
        if taken.nonfinite:  # The script must not go on with these weights; the attempt ends here.
            self._await_grant()

    def _finish_copy(self, rest: Rest) -> None:
        """On the copy's thread. What it copies was found good before the next step began."""
        try:
            nonfinite = rest.finish(is_wanted=lambda: not flag.attempt_ended())
            self._voted = replace(self._voted, nonfinite=self._voted.nonfinite or nonfinite)
        except Exception as error:
            self._policy.give_up()
            why = str(error) if isinstance(error, StateError) else error_line(error)
            why = f"{one_line(why)}; from now on training waits for each copy"
            self._voted = replace(self._voted, unable=why)
        if not flag.attempt_ended():
            self._send(self._voted)

    def _await_copy(self) -> None:
        if copy := self._copy:
            copy.wait()
            self._copy = None
            self._costs.note(self._pause_s + copy.waited_s, copy.took_s)
            self._voted_at += copy.waited_s  # That was no part of a step.
            if self._voted.nonfinite and self._probe.loops.has(self._answers):
                self._await_grant()

    def _buffer(self, buffer: int, needed: int, wanted: int) -> mmap.mmap:
        """The first two are of use only together. The others are there for replication."""
        if buffer not in self._buffers or len(self._buffers[buffer].buffer) < needed:
            began, paths = time.monotonic(), self._opened.buffers
            numbers = (0, 1) if buffer < w.PLAIN_BUFFERS else (buffer,)
            size = os.stat(paths[numbers[0]]).st_size
            try:
                mappings = {number: allocation.reserve(paths[number], wanted) for number in numbers}
            except OSError:
                os.truncate(paths[numbers[0]], size)
                raise
            self._buffers |= {number: cuda.Pinned(one) for number, one in mappings.items()}
            self._growing_s = time.monotonic() - began
        return self._buffers[buffer].buffer

    def _unrestored(self, damage: str) -> NoReturn:
        self._send(w.Unrestored(damage))
        while True:  # Until the abort.
            self._next()

    def _send(self, message: w.FromLoop) -> None:
        self._probe.send(m.AboutState(self.state, message))

    def _tell(self, message: w.Open | w.Vote | w.Save) -> None:
        self._grant = None
        self._send(message)

    def _await_grant(self) -> w.Grant:
        self._await_copy()
        if self._grant is None:
            answer = self._next()
            if answer.refusal:
                self._grant = w.Grant(None, None, unwritten=answer.refusal)
                raise StateError(answer.refusal, repeats=False)
            self._grant, self._opened = answer.grant, answer.opened or self._opened
            if answer.grant.void:
                self._void = answer.grant.void
                self._capture.keep_apart(answer.grant.unequal)
                self._false_alarms += self._void == "unequal" and not answer.grant.unequal
                self._false_alarms -= bool(answer.grant.unequal and self._false_alarms)
        return self._grant

    def _next(self, awaited: str = "") -> m.Granted:
        # Counted, since a clock would run on while the job is suspended.
        for polls in range(round(config.GRANT_S / config.SLOW_POLL_S)):
            flag.check()
            with contextlib.suppress(queue.Empty):
                return self._answers.get(timeout=config.SLOW_POLL_S)
            if awaited and polls == round(config.RANKS_NOTICE_S / config.SLOW_POLL_S):
                text = f"rank {rank_and_size()[0]} waits for ranks that have not {awaited}"
                say(f"{text}; every rank has to run it", on_any_rank=os.getenv("LOCAL_RANK") == "0")
        raise WaitTimeout("the other ranks, or the disk, did not finish a snapshot in an hour")


def _pause(for_s: float) -> None:
    for _ in range(round(for_s / config.SLOW_POLL_S)):
        time.sleep(config.SLOW_POLL_S)
        flag.check()
