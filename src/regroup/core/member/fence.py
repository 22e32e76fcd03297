"""When a lost node's ranks must be dead: before its lease runs out.

A lease lasts one node timeout from the moment when its renewal was asked for, and the job goes on
without the node only after that. So each renewal moves the node's fence to 0.9 timeouts from that
same moment. There the launcher has its ranks killed, and a keeper that does not answer by 0.95
timeouts too (`node/liveness`). In case the launcher is stuck, each keeper also counts down.
While both are stuck, nothing ends the rank. `outage` has what can stand in for a renewal.

A node can also be dropped while its lease runs (`watching`). It hears of a renewal only after the
entries that the log had when it asked, so no renewal after the drop moves its ranks' fence.

Ranks that start just before their fence would be killed for nothing. So a node whose last renewal
is old, as when its link has just been mended, renews before it reads of an attempt (`following`).

Time for which the machine or the job is suspended does not count, or Ctrl-Z would end every job.
A launcher that wakes starts no rank until it has renewed its lease. Ranks that wake on a node that
has been dropped run until it has read that, and no later attempt resumes from their memory.
"""

import math

from regroup.core import config
from regroup.core.wire.record import Record


def after_renewal(asked_at: float, node_timeout_s: float) -> float:
    return asked_at + config.FENCE * node_timeout_s


def later(fence_at: float, other: float) -> float:
    """A renewal that is read late does not take a fence back. There is none before the first."""
    return other if fence_at == math.inf else max(fence_at, other)


def without_keeper(fence_at: float, pinged_at: float, node_timeout_s: float) -> float:
    """When the launcher kills a rank whose keeper has not answered since `pinged_at`."""
    return max(fence_at, pinged_at) + config.FENCE_SLACK * node_timeout_s


class Countdown(Record, frozen=True):
    """A keeper's."""

    until: float = math.inf
    seen_at: float = math.inf

    def renewed(self, until: float, now: float) -> "Countdown":
        return Countdown(later(self.until, until), min(self.seen_at, now))

    def at(self, now: float, paused: bool) -> "Countdown":
        """The keeper has woken. The rank is to be killed if `until` has come even so."""
        if self.until == math.inf:
            return self
        slept_s = now - self.seen_at
        suspended = paused or slept_s > config.SUSPENDED_S
        return Countdown(self.until + slept_s * suspended, now)

    def wake_at(self, paused: bool) -> float:
        return min(self.seen_at + config.KEEPER_WAKE_S, math.inf if paused else self.until)
