"""How a launcher's death is known before its lease has run out.

The leader holds an idle connection to every other launcher, and its deputy one to the leader. When
a launcher dies, its kernel ends them, and refuses the next. The leader then drops that node; the
deputy drops the leader, in the same entry of the log as its bid. Any other failure of a
connection, and a refusal by a port that was never open, is left to the lease.

A firewall that rejects looks the same. `job/early_drops` bounds how often a launcher may be
wrong, and `snapshot/generations` keeps a node that was dropped alive from committing anything.
"""

import math

from msgspec.structs import replace

from regroup.core import config
from regroup.core import events as e
from regroup.core.actions import Output, Unwatch, Watch
from regroup.core.job import leader
from regroup.core.job.leader_state import Leader
from regroup.core.job.state import Over
from regroup.core.member import leading
from regroup.core.member.state import Membership, Step, Watched, Watches
from regroup.core.wire import protocol as p
from regroup.core.wire.record import without


def follow(membership: Membership, now: float) -> Step:
    """The roster or its leader may have changed."""
    watches, wanted = membership.watches, _wanted(membership)
    if wanted == watches.nodes.keys():
        return membership, []
    new, old = sorted(wanted - watches.nodes.keys()), sorted(watches.nodes.keys() - wanted)
    watches = Watches(
        without(watches.nodes, *old) | dict.fromkeys(new, Watched()),
        without(watches.due, *old) | dict.fromkeys(new, now),
        without(watches.refused, *old),
    )
    return replace(membership, watches=watches), [*map(Unwatch, old)]


def _wanted(membership: Membership) -> set[str]:
    job, name = membership.job, membership.name
    if name not in job.roster or name not in (job.lead.node, job.deputy):
        return set()
    others = job.roster.keys() - {name} if name == job.lead.node else {job.lead.node}
    # The store's host is alive for as long as there is a log to drop it in.
    return {one for one in others if one in job.roster and not job.roster[one].hosts_backend}


def hear(membership: Membership, event: e.WatchChanged, now: float) -> Membership:
    watches, name = membership.watches, event.node
    if (node := watches.nodes.get(name)) is None:
        return membership
    longest_s = membership.cluster.node_timeout_s
    if event.state == "open":
        refused = without(watches.refused, name)
        node, watches = replace(node, reached=True), replace(watches, refused=refused)
    elif event.state == "ended":
        # A dying process may close the connection before its port, and so take one more.
        lasted = now - node.dialled_at > longest_s or not node.pause_s
        pause_s = 0.0 if lasted else node.pause_s
        node = replace(node, pause_s=min(max(2 * pause_s, config.WATCH_AGAIN_S), longest_s))
        watches = replace(watches, due={**watches.due, name: now + pause_s})
    else:
        if event.state == "refused" and node.reached:
            watches = replace(watches, refused={**watches.refused, name: now})
        node, watches = Watched(), replace(watches, due={**watches.due, name: now + longest_s})
    return replace(membership, watches=replace(watches, nodes={**watches.nodes, name: node}))


def deadline(membership: Membership) -> float:
    return min(membership.watches.due.values(), default=math.inf)


def dial(membership: Membership, now: float) -> Step:
    if now < deadline(membership):
        return membership, []
    watches, roster = membership.watches, membership.job.roster
    due = {name: roster[name] for name, at in watches.due.items() if now >= at}
    watches = replace(
        watches,
        nodes={**watches.nodes, **{n: replace(watches.nodes[n], dialled_at=now) for n in due}},
        due=without(watches.due, *due),
    )
    dials: list[Output] = [Watch(n, (one.address, one.peer_port)) for n, one in due.items()]
    return replace(membership, watches=watches), dials


def drop_refusing(membership: Membership, now: float) -> Step:
    """A refusal that cannot be acted on soon is left to the lease: it may be a firewall's."""
    role, timeout_s = membership.role, membership.cluster.node_timeout_s
    job = role.job if isinstance(role, Leader) else membership.job
    since = now - config.REFUSAL * timeout_s
    fresh = [n for n, at in membership.watches.refused.items() if at >= since and n in job.roster]
    fresh = [name for name in fresh if name not in membership.outage.farewells]
    if not fresh or isinstance(job.phase, Over) or not job.early.allows_another(now):
        return membership, []
    if isinstance(role, Leader):
        return leading.publish(membership, leader.drop_early(role, fresh[0], now), now)
    if membership.is_active_online and job.lead.node in fresh:
        return leading.bid(membership, p.Dropped(job.roster[job.lead.node], early=True))
    return membership, []
