"""Find the links on the route between two nodes, so that faults can be matched to messages.

On a crossbar, the whole path between two ranks counts as one link.
"""

from itertools import pairwise

from allreduce_bench.topology.graph import Link, Topology


def route_hops(topology: Topology, a: int, b: int) -> set[Link]:
    """Return the (from, to) hops on the way from node `a` to node `b`."""
    return set(pairwise([a, b] if topology.crossbar else topology.path(a, b)))


def link_of(hop: Link) -> Link:
    """Return the link that a hop crosses, with the lower-numbered node first."""
    return min(hop), max(hop)


def route_links(topology: Topology, a: int, b: int) -> set[Link]:
    return set(map(link_of, route_hops(topology, a, b)))
