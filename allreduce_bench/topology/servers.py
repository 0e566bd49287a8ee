"""Repeats one server's topology, and joins the copies by rails: `FILE:servers=N,nic=GBPS`."""

from dataclasses import replace

import numpy as np

from allreduce_bench.errors import InputError
from allreduce_bench.topology import builders, routing
from allreduce_bench.topology.builders import Count, Launch
from allreduce_bench.topology.custom import custom_topology, require_within_limits
from allreduce_bench.topology.graph import GB, Link, Topology
from allreduce_bench.topology.rates import Rate

NIC = 50.0  # GB/s, which is 400 Gbit/s


def repeated(
    server: Topology, launch: Launch, servers: Count | None = None, nic: Rate | None = None
) -> Topology:
    """Return `servers` copies of `server`, in which GPU i has a NIC of `nic` GB/s on rail i.

    Without `servers`, the copies hold as many ranks as `launch` asks for, or else there are two.
    """
    gpus = server.ranks
    ranks = launch.count(servers * gpus if servers else None, default=2 * gpus)
    if ranks % gpus:
        raise InputError(f"{ranks} ranks do not fill whole servers of {gpus} GPUs")
    if (servers := ranks // gpus) == 1:
        return server
    notes = [
        *server.notes,
        f"{servers} such servers are joined by rails. Each GPU has a NIC of {nic or NIC:g} GB/s.",
    ]
    if not nic:
        notes.append(f"That rate is assumed. To set it, add nic={NIC:g}.")
    if isinstance(server.router, routing.Server) and gpus > 2:
        cluster = _on_switches(server, servers, nic or NIC)
        notes.append("The PCIe links to the hosts are left out, since the NICs use them.")
    else:
        cluster = _copied(server, servers, nic or NIC)
    rated = server.rated and bool(nic)
    return replace(cluster, costs=server.costs, rated=rated, notes=tuple(notes))


def _on_switches(server: Topology, servers: int, nic: float) -> Topology:
    """Return a cluster of `servers` servers whose GPUs share one switch, as the built-in `rail`.

    Using the built-in topology lets the `rail` algorithm run, and allows larger clusters.
    """
    gpus = server.ranks
    cluster = builders.rail(Launch(), servers=servers, gpus=gpus, nic=nic)
    to_switch = np.tile(server.bandwidth[gpus:], servers)
    to_rail = cluster.bandwidth[cluster.ranks :]
    return replace(cluster, bandwidth=np.concatenate([to_switch, to_rail]))


def _copied(server: Topology, servers: int, nic: float) -> Topology:
    """Return `servers` copies of all nodes and links of `server`, joined by a switch per rail.

    Each host CPU becomes a node that only forwards, because a topology may have only one host CPU
    that reduces.
    """
    gpus = server.ranks
    require_within_limits(servers * server.nodes + gpus, servers * (len(server.links) + gpus))
    helpers = [node for node in server.helpers if node != server.host]
    switches = [node for node in range(gpus, server.nodes) if node not in helpers]
    # Each node of the result is a pair: the copy, and the node within the server.
    ranks, reducing, forwarding = (
        [(copy, node) for copy in range(servers) for node in kind]
        for kind in (range(gpus), helpers, switches)
    )
    number = {pair: index for index, pair in enumerate([*ranks, *reducing, *forwarding])}
    rates: dict[Link, float] = {}
    for copy in range(servers):
        for ends, rate in zip(server.links.tolist(), server.bandwidth / GB):
            a, b = sorted(number[copy, end] for end in ends)
            rates[a, b] = rate
        rates |= {(number[copy, gpu], len(number) + gpu): nic for gpu in range(gpus)}

    def names(pairs: list[tuple[int, int]]) -> list[str]:
        return [f"{server.node_name(node)}/{copy}" for copy, node in pairs]

    rails = [f"rail {gpu}" for gpu in range(gpus)]
    cluster = custom_topology(len(ranks), rates, names(reducing), [*names(forwarding), *rails])
    return replace(cluster, shape=(servers, gpus)) if gpus > 1 else cluster
