"""Finds shortest routes in graphs that are too large for the load balancing of custom.py."""

from collections.abc import Iterable, Sequence
from itertools import cycle

import numpy as np

from allreduce_bench.topology.routing import Ints, Ports

_FAR = 1 << 30  # a cost above that of any route
_BATCH = 1 << 20  # about this many links are compared at once


class Spread:
    """This router prefers the fewest hops, then the fastest links. The graph must be connected.

    Among equally good links, a digit of the destination's number chooses. Each level of switches
    uses the next digit, which on a fat tree is D-mod-k routing. A choice is computed when it is
    first needed, and then remembered.
    """

    def __init__(self, nodes: int, ranks: int, links: Ints, rates: Sequence[float]) -> None:
        by_far_end = np.argsort(links[:, ::-1].ravel())
        self.links = links
        self._ports = Ports(links, nodes, by_far_end)
        _, out, far = self._ports.fan_out(np.arange(nodes))
        self._peers = np.split(far, self._ports.first[1:-1])
        # A link's weight is a large cost per hop plus a small cost for slowness. The slowness of a
        # whole path stays below the cost of one hop, so paths compare by their hops first.
        depth = self._hops_from([0])
        most = min(2 * int(depth.max()), nodes) + 1
        hop = _FAR // most
        slowness = np.round(min(rates) / np.array(rates) * (hop // most))
        self._weight = np.repeat(hop + slowness, 2).astype(np.int32)
        weights = np.split(self._weight[out, None], self._ports.first[1:-1])
        self._cost = self._all_costs(np.argsort(depth).tolist(), weights)
        self.longest = int(self._cost[:ranks, :ranks].max()) // hop
        self._stride = self._strides(ranks)
        # The chosen link plus one, by [destination, node]. Zero means not chosen yet.
        self._chosen = np.zeros((nodes, nodes), np.int32)

    def _hops_from(self, nodes: Iterable[int]) -> Ints:
        """Return each node's distance in hops from the nearest of `nodes`."""
        hops, front = np.full(len(self._peers), -1), np.array(list(nodes))
        while len(front):
            hops[front] = hops.max() + 1
            near = self._ports.fan_out(front)[2]
            front = np.unique(near[hops[near] < 0])
        return hops

    def _all_costs(self, order: list[int], weights: list[np.ndarray]) -> np.ndarray:
        """Return the cost of the best path between every two nodes.

        This is Bellman-Ford for all destinations at once. It visits the nodes backwards and
        forwards through `order` in turn, until no cost changes.
        """
        cost = np.full((len(order),) * 2, _FAR, np.int32)
        np.fill_diagonal(cost, 0)
        stale = np.ones(len(order), bool)  # the nodes whose costs may still fall
        sweeps = cycle([order[::-1], order])
        while stale.any():
            for node in filter(stale.__getitem__, next(sweeps)):
                stale[node] = False
                offers = cost[self._peers[node]]
                offers += weights[node]
                if ((best := offers.min(axis=0)) < cost[node]).any():
                    np.minimum(cost[node], best, out=cost[node])
                    stale[self._peers[node]] = True
        return cost

    def _strides(self, ranks: int) -> Ints:
        """Return, for each node, the divisor that it applies to a destination when it picks a link.

        A node with n equally good links takes number `dst // divisor % n`. The divisor is the
        number of upward paths that the lower switches choose among, so each level uses another
        digit of `dst`.
        """
        height = self._hops_from(range(ranks))
        stride = np.ones(len(self._peers), np.int64)
        for node in np.argsort(height).tolist():
            above = self._peers[node][height[self._peers[node]] > height[node]]
            if (ways := stride[node] * len(above)) < ranks:
                stride[above] = np.maximum(stride[above], ways)
        return stride

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        if (new := self._chosen[dst, at] == 0).any():
            here, there = at[new], dst[new]
            batches = 1 + int(np.diff(self._ports.first)[here].sum()) // _BATCH
            for batch in zip(np.array_split(here, batches), np.array_split(there, batches)):
                self._choose(*batch)
        return self._chosen[dst, at].astype(np.int64) - 1

    def _choose(self, at: Ints, dst: Ints) -> None:
        """Choose and remember the next link for each pair (at, dst)."""
        index, link, via = self._ports.fan_out(at)
        # Costs are symmetric, so read them from the destination's row, which is contiguous.
        best = self._cost[dst[index], via] + self._weight[link] == self._cost[dst, at][index]
        equal = np.bincount(index[best], minlength=len(at))
        pick = np.cumsum(equal) - equal + dst // self._stride[at] % equal
        self._chosen[dst, at] = link[best][pick] + 1
