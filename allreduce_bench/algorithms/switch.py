"""Reduction in the network: switches add what their children send, and the root multicasts it.

In `block` mode the whole vector is one packet. In `burst` mode packets stream, at most `window`
of them under way, and each result is the credit for the next packet.

Source: our reconstruction of Hu et al., Accelerating Allreduce Operation: A Switch-Based
Solution, ICCCN 2013. Restrictions: a topology with switches that reduce.
Cost: each link carries M each way. With D levels of switches a packet takes 2D steps, and C
packets take about (1 + (2D−1)/C)·M/B.
"""

from typing import Literal

import numpy as np

from allreduce_bench.algorithms.shared.context import (
    Chunks,
    Context,
    algorithm,
    best_chunks,
    planned,
)
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.schedule.combinators import pipelined
from allreduce_bench.schedule.halves import HALVES
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule, add, copy
from allreduce_bench.topology.graph import Topology

Level = tuple[Ints, Ints]  # nodes at one distance from the root, and their parents


@algorithm(without=HALVES)
def switch(
    group: Group,
    context: Context,
    mode: Literal["block", "burst"] | None = None,
    chunks: Chunks | None = None,
    window: Chunks | None = None,
) -> Plan:
    """Reduction in a tree of switches: each link carries the vector once each way."""
    if mode == "block" and (chunks or window):
        raise InputError("switch:mode=block sends one packet; drop chunks and window, or the mode")
    if not context.topology.reducing_switches:
        raise Unsupported("switch needs switches that reduce; use --topo switch, without --groups")
    levels = _levels(context.topology) if len(group) > 1 else []

    depth = max(1, 2 * len(levels))
    fill = (depth - 1) * context.size(group) / context.bandwidth
    packets = chunks or best_chunks(fill, 2 * context.costs.overhead, group.count)
    if mode == "block" or (packets == 1 and not (mode or window)):
        return planned("switch:mode=block", through(levels), group)
    # One packet per step fills the pipeline; twice that also hides the wait for credits.
    window = min(window or 2 * depth, packets)
    name = f"switch:mode=burst,chunks={packets},window={window}"
    return planned(name, pipelined(through(levels), packets, window), group)


def through(levels: list[Level]) -> Pattern:
    """Return the pattern that sends one packet up the tree of switches and down again.

    `levels` starts with the deepest. A switch adds in the order of its ports.
    """

    def run(group: Group) -> Schedule:
        def at(nodes: Ints) -> Group:
            lo, hi = (np.full_like(nodes, end[0]) for end in (group.lo, group.hi))
            return Group(nodes, nodes, lo, hi)

        for children, parents in levels:
            yield [add(at(children), to=at(parents))]
        for children, parents in reversed(levels):
            yield [copy(at(parents), to=at(children))]

    return run


def _levels(topology: Topology) -> list[Level]:
    """Return the levels of the tree, deepest first.

    A node's parent is the next reducing switch on its route to the root.
    """
    root, nodes = topology.helpers[-1], topology.live_ranks
    if not topology.reachable(nodes, root).all():
        raise Unsupported("some ranks no longer reach the root switch; use hring or tree")
    parent = np.full(topology.nodes, -1)
    while len(nodes):
        above = topology.next_hop(nodes, root)
        while (plain := ~np.isin(above, topology.helpers)).any():
            above[plain] = topology.next_hop(above[plain], root)
        parent[nodes] = above
        nodes = np.unique(above[above != root])
    levels, nodes = [], np.array([root])
    while len(nodes := np.flatnonzero(np.isin(parent, nodes))):
        levels.append((nodes, parent[nodes]))
    return levels[::-1]
