"""Builds a topology from a list of links, with shortest routes that balance the load."""

from collections.abc import Mapping, Sequence

import numpy as np

from allreduce_bench.errors import InputError
from allreduce_bench.topology.bounds import islands
from allreduce_bench.topology.graph import GB, MAX_DAMAGED_NODES, Link, Topology
from allreduce_bench.topology.routing import Ints
from allreduce_bench.topology.spread import Spread

MAX_NODES = MAX_DAMAGED_NODES
MAX_LINKS = 65_536
# `Shortest` routes graphs up to this size. Larger ones get the cheaper `Spread`.
_BALANCED_NODES = 512
_BALANCED_LINKS = 4096
_MAX_ROUNDS = 4
_EFFORT = 200_000  # the limit on nodes × links × rounds; every graph gets at least one round


class Shortest:
    """This router prefers the fewest hops, then the fastest links, then the least loaded links.

    It routes to one destination at a time, for a few rounds. The load of a link is the number of
    routes between ranks that use it, as under all-to-all traffic.
    """

    def __init__(self, nodes: int, ranks: int, links: Ints, rates: Sequence[float]) -> None:
        self.links, self._ranks = links, ranks
        self._table = np.zeros((nodes, nodes), np.int64)  # the next link, by [destination, node]
        ends = links.ravel().tolist()
        fastest = max(rates, default=1)
        # For each node, this lists the links into it, as (far end, directed link, slowness).
        self._inward: list[list[tuple[int, int, int]]] = [[] for _ in range(nodes)]
        for link, tail in enumerate(ends):
            slowness = round(100 * fastest / rates[link // 2])
            self._inward[ends[link ^ 1]].append((tail, link, slowness))
        load = [0] * len(ends)
        shares: list[dict[int, int]] = [{} for _ in range(nodes)]  # each destination's part of it
        for _ in range(min(_MAX_ROUNDS, 1 + _EFFORT // (nodes * len(links) + 1))):
            for dst in range(nodes):
                for link, senders in shares[dst].items():
                    load[link] -= senders
                shares[dst] = self._route(dst, load)

    def _route(self, dst: int, load: list[int]) -> dict[int, int]:
        """Choose every node's route to `dst`, given the `load` of the other destinations' routes.

        Return how many sending ranks use each link on the way to `dst`, and add these counts to
        `load`.
        """
        # Search breadth first from `dst`. For each node, `best` holds the hops to go, the summed
        # slowness of those hops, and the equally good choices of (link, next node).
        best: dict[int, tuple[int, int, list[tuple[int, int]]]] = {dst: (0, 0, [])}
        order = [dst]
        busy = {dst: 0}  # for each node, the least total load on a best path to `dst`
        for node in order:
            hops, slowness, ways = best[node]
            busy[node] = min((load[link] + busy[via] for link, via in ways), default=0)
            for tail, link, slow in self._inward[node]:
                if tail not in best:
                    order.append(tail)
                elif best[tail][0] <= hops or best[tail][1] < slowness + slow:
                    continue
                if tail not in best or slowness + slow < best[tail][1]:
                    best[tail] = (hops + 1, slowness + slow, [])
                best[tail][2].append((link, node))
        senders = {node: int(max(node, dst) < self._ranks) for node in order}
        share: dict[int, int] = {}
        for node in reversed(order[1:]):  # the farthest first
            # The senders that already pass through a neighbour count too, which spreads the routes.
            link, via = min(
                best[node][2], key=lambda way: load[way[0]] + busy[way[1]] + senders[way[1]]
            )
            self._table[dst, node] = link
            share[link] = senders[node]
            load[link] += senders[node]
            if via != dst:
                senders[via] += senders[node]
        return share

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        return self._table[dst, at]


def require_within_limits(nodes: int, links: int) -> None:
    """Raise InputError if a graph has too many nodes or links for `arb` to compute its routes."""
    if nodes > MAX_NODES or links > MAX_LINKS:
        raise InputError(
            f"{nodes:,} nodes and {links:,} links are above the limits of {MAX_NODES:,} and "
            f"{MAX_LINKS:,}; larger topologies need a built-in layout"
        )


def custom_topology(
    ranks: int,
    rates: Mapping[Link, float],
    helpers: Sequence[str],
    switches: Sequence[str],
    slot_names: Sequence[str] = (),
) -> Topology:
    """Return the topology with the given links, or raise InputError if it is not connected.

    `rates` maps each link (a, b), with a < b, to its GB/s. `helpers` and `switches` are the names
    of the nodes that follow the ranks. `slot_names` has the ranks' own names, if they have any.
    """
    labels = (*helpers, *switches)
    nodes = ranks + len(labels)
    require_within_limits(nodes, len(rates))
    links = np.array(list(rates), np.int64).reshape(-1, 2)
    if apart := int(islands(nodes, links).max()):
        names = [*(slot_names or (f"rank {rank}" for rank in range(ranks))), *labels]
        raise InputError(f"no links lead from {names[0]} to {names[apart]}; add one")
    small = nodes <= _BALANCED_NODES and len(links) <= _BALANCED_LINKS
    router_class = Shortest if small else Spread
    router = router_class(nodes, ranks, links, list(rates.values()))
    return Topology(
        name="file",
        kind="file",
        shape=(ranks,),
        ranks=ranks,
        helpers=tuple(range(ranks, ranks + len(helpers))),
        nodes=nodes,
        router=router,
        bandwidth=np.array(list(rates.values()), float) * GB,
        labels=labels,
        slot_names=tuple(slot_names),
        longest=router.longest if isinstance(router, Spread) else 0,
    )
