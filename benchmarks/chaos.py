"""Random faults to ranks, nodes, the network and etcd, in one job on network namespaces."""

import shutil
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks import servers
from benchmarks.chaos_faults import NODE_TIMEOUT_S, RANK_FAULTS, cluster_faults
from benchmarks.chaos_rig import Host, Rig
from benchmarks.chaos_soak import soak
from benchmarks.harness import Listing, met

NODES = 3
SPARES = 1
RANKS = 2  # On each node.
MEMBERS = 3
HANG_TIMEOUT_S = 3
LAN = {"GLOO_SOCKET_IFNAME": "lan"}


def chaos(_runs: int, faults: int, seed: int) -> Listing:
    """It is one run, whose logs are kept if a check fails."""
    title = f"chaos: {NODES} nodes of {RANKS} ranks and a spare, on an etcd of {MEMBERS} members"
    with servers.network(NODES + SPARES) as network:
        folder = Path(tempfile.mkdtemp(prefix="bench-"))
        with servers.etcd(folder, MEMBERS, network) as etcd:
            flags = [f"--nnodes={NODES}", f"--max-restarts={2 * faults + 10}", "--rdzv-id=chaos"]
            flags += ["--rdzv-backend=etcd", f"--rdzv-endpoint={etcd.endpoints}"]
            flags += [f"--node-timeout={NODE_TIMEOUT_S}", f"--hang-timeout={HANG_TIMEOUT_S}"]
            hosts = [Host(network.enter(host), LAN) for host in range(NODES + SPARES)]
            kinds = RANK_FAULTS + cluster_faults(network, etcd, folder / "etcd.log")
            with closing(Rig(folder, hosts, RANKS, NODES * RANKS, flags)) as rig:
                for host in range(len(hosts)):
                    rig.launch(host)
                listing = soak(title, rig, kinds, faults, seed)
    if any(row[-1] == met(False) for row in listing.rows):
        return replace(listing, notes=[*listing.notes, f"The logs are kept in {folder}."])
    shutil.rmtree(folder)
    return listing
