"""Topologies given link by link, with shortest routes that share the load."""

from collections.abc import Mapping, Sequence

import numpy as np

from allreduce_bench.errors import InputError
from allreduce_bench.topology.bounds import islands
from allreduce_bench.topology.graph import GB, MAX_DAMAGED_NODES, Link, Topology
from allreduce_bench.topology.routing import Ints
from allreduce_bench.topology.spread import Spread

MAX_NODES = MAX_DAMAGED_NODES
MAX_LINKS = 65_536
_BALANCED_NODES, _BALANCED_LINKS = 512, 4096  # the most that `Shortest` takes on
_MAX_ROUNDS = 4
_EFFORT = 200_000  # nodes × links × rounds; a larger graph gets one round


class Shortest:
    """Routes of the fewest hops, then of the fastest links, then of the least load.

    Destinations are routed in turn, for a few rounds, each against the load that all-to-all
    traffic to the others puts on the links.
    """

    def __init__(self, nodes: int, ranks: int, links: Ints, rates: Sequence[float]) -> None:
        self.links, self._ranks = links, ranks
        self._table = np.zeros((nodes, nodes), np.int64)
        ends, fastest = links.ravel().tolist(), max(rates, default=1)
        self._inward: list[list[tuple[int, int, int]]] = [[] for _ in range(nodes)]
        for link, tail in enumerate(ends):
            slowness = round(100 * fastest / rates[link // 2])
            self._inward[ends[link ^ 1]].append((tail, link, slowness))
        load, shares = [0] * len(ends), [dict[int, int]() for _ in range(nodes)]
        for _ in range(min(_MAX_ROUNDS, 1 + _EFFORT // (nodes * len(links) + 1))):
            for dst in range(nodes):
                for link, senders in shares[dst].items():
                    load[link] -= senders
                shares[dst] = self._route(dst, load)

    def _route(self, dst: int, load: list[int]) -> dict[int, int]:
        """Set the routes to `dst`. Add their senders to `load`, and return them by link."""
        # For each node: its hops to go, its slowness, and its equally good (link, next node)s.
        best: dict[int, tuple[int, int, list[tuple[int, int]]]] = {dst: (0, 0, [])}
        order, busy = [dst], {dst: 0}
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
        senders, share = {node: int(max(node, dst) < self._ranks) for node in order}, {}
        for node in order[:0:-1]:
            # Counting those who already pass through a neighbour keeps the routes from bunching.
            link, via = min(
                best[node][2], key=lambda way: load[way[0]] + busy[way[1]] + senders[way[1]]
            )
            self._table[dst, node], share[link] = link, senders[node]
            load[link] += senders[node]
            senders[via] += senders[node] * (via != dst)
        return share

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        return self._table[dst, at]


def custom_topology(
    ranks: int, rates: Mapping[Link, float], helpers: Sequence[str], switches: Sequence[str]
) -> Topology:
    """The graph whose links (a, b), a < b, are the keys of `rates`, which are in GB/s."""
    labels = (*helpers, *switches)
    nodes = ranks + len(labels)
    if nodes > MAX_NODES or len(rates) > MAX_LINKS:
        raise InputError(
            f"{nodes:,} nodes and {len(rates):,} links are above the limits of {MAX_NODES:,} and "
            f"{MAX_LINKS:,}; larger topologies need a built-in layout"
        )
    links = np.array(list(rates), np.int64).reshape(-1, 2)
    if apart := int(islands(nodes, links).max()):
        name = f"rank {apart}" if apart < ranks else labels[apart - ranks]
        raise InputError(f"no links lead from rank 0 to {name}; add one")
    small = nodes <= _BALANCED_NODES and len(links) <= _BALANCED_LINKS
    router = (Shortest if small else Spread)(nodes, ranks, links, list(rates.values()))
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
        longest=router.longest if isinstance(router, Spread) else 0,
    )
