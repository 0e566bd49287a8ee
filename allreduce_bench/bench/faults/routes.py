"""Routes in the terms that faults use: on a crossbar, a link is the path between two ranks."""

from itertools import pairwise

from allreduce_bench.topology.graph import Link, Topology


def route_hops(topology: Topology, a: int, b: int) -> set[Link]:
    """The (from, to) hops on the way from a to b."""
    return set(pairwise([a, b] if topology.crossbar else topology.path(a, b)))


def link_of(hop: Link) -> Link:
    return min(hop), max(hop)


def route_links(topology: Topology, a: int, b: int) -> set[Link]:
    return set(map(link_of, route_hops(topology, a, b)))
