"""Finds routes around dead nodes and links.

Routes that still work stay as they were. Only the broken routes are examined and replaced.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.topology.routing import Ints, Ports, Router

Mask = NDArray[np.bool_]

# The table has an entry for each pair (at, dst). The entry says that the original route is kept, or
# that it is broken. A detour that starts on directed link l is stored as l + _DETOUR.
_KEPT, _BROKEN, _DETOUR = 0, 1, 2


def walk(router: Router, at: Ints, dst: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Follow the router's routes from `at` to `dst`, one hop at a time.

    Each hop yields the indices of the transfers that are still under way, and the directed link
    that each takes.
    """
    ends, index = router.links.ravel(), np.arange(len(at))
    while (moving := at != dst).any():
        if not moving.all():
            index, at, dst = index[moving], at[moving], dst[moving]
        link = router(at, dst)
        yield index, link
        at = ends[link ^ 1]


class Detours:
    """This router wraps another router, and avoids its dead nodes and links.

    A node whose route is broken sends to a neighbour whose route works, and picks the neighbour
    with the fewest hops to go. That neighbour never routes back, so there are no loops. Where no
    route is left, the router returns -1.
    """

    def __init__(self, router: Router, live_nodes: Mask, live_links: Mask) -> None:
        self.links = router.links
        self._router = router
        self._nodes = len(live_nodes)
        self._ends = router.links.ravel()
        live = np.repeat(live_links, 2)  # for each directed link
        self._ports = Ports(router.links, self._nodes, np.flatnonzero(live))
        self._table = np.zeros((self._nodes, self._nodes), np.int32)
        self._table[~live_nodes] = _BROKEN
        if not live.all():
            self._add_detours(*self._find_broken(live_nodes, live))

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        entry = self._table[dst, at]
        return np.where(entry == _KEPT, self._router(at, dst), entry - _DETOUR)

    def _find_broken(self, live_nodes: Mask, live: Mask) -> tuple[Ints, Ints]:
        """Mark as broken, and return, the pairs (at, dst) whose routes cross a dead link.

        The search starts at the ends of the dead links, and follows the routes backwards.
        """
        edge = np.unique(self._ends[~live])
        at, dst = (v.ravel() for v in np.meshgrid(edge, np.flatnonzero(live_nodes)))
        at, dst = at[at != dst], dst[at != dst]
        broken = ~live[self._router(at, dst)]
        found = [(at[:0], dst[:0])]
        while broken.any():
            at, dst = at[broken], dst[broken]
            self._table[dst, at] = _BROKEN
            found.append((at, dst))
            index, link, at = self._ports.fan_out(at)
            away = at != dst[index]
            at, dst = at[away], dst[index[away]]
            broken = self._router(at, dst) == link[away] ^ 1
        at, dst = map(np.concatenate, zip(*found))
        return at, dst

    def _add_detours(self, at: Ints, dst: Ints) -> None:
        """Store a detour for each pair (at, dst) whose route is broken, if any path is left.

        Nodes next to a working route get a detour first, then their neighbours, and so on.
        """
        index, link, via = self._ports.fan_out(at)
        works = self._table[dst[index], via] == _KEPT
        link, via, dst = link[works], via[works], dst[index[works]]
        hops = np.zeros_like(via)
        for moving, _ in walk(self._router, via, dst):
            hops[moving] += 1
        while len(link):
            at = self._ends[link]
            pair = dst * self._nodes + at
            # A hash breaks ties between equally short detours, to spread them over the links.
            order = np.lexsort(((link + 1) * (pair + 1) * 40503 % 65521, hops, pair))
            best = order[np.diff(pair[order], prepend=-1) != 0]
            self._table[dst[best], at[best]] = link[best] + _DETOUR
            index, link, near = self._ports.fan_out(at[best])
            waiting = self._table[dst[best[index]], near] == _BROKEN
            served = best[index[waiting]]
            link, dst, hops = link[waiting] ^ 1, dst[served], hops[served] + 1
