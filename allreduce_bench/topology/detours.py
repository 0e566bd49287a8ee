"""Routes round damage. Those that still work stay as they were, and only the others are visited."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.topology.routing import Ints, Ports, Router

Mask = NDArray[np.bool_]

# What the table holds for a pair (at, dst); a detour over link l is held as l + _DETOUR.
_KEPT, _BROKEN, _DETOUR = 0, 1, 2


def walk(router: Router, at: Ints, dst: Ints) -> Iterator[tuple[Ints, Ints]]:
    """For each hop, which transfers are still under way and the directed link that each takes."""
    ends, index = router.links.ravel(), np.arange(len(at))
    while (moving := at != dst).any():
        if not moving.all():
            index, at, dst = index[moving], at[moving], dst[moving]
        link = router(at, dst)
        yield index, link
        at = ends[link ^ 1]


class Detours:
    """A router for what is left of another's graph. It gives -1 where no route is left.

    A node whose route is broken turns to a neighbour whose route works, the one with the fewest
    hops to go. Such a neighbour never routes back, so there are no loops.
    """

    def __init__(self, router: Router, live_nodes: Mask, live_links: Mask) -> None:
        self.links, self._router, self._nodes = router.links, router, len(live_nodes)
        self._ends, live = router.links.ravel(), np.repeat(live_links, 2)
        self._ports = Ports(router.links, self._nodes, np.flatnonzero(live))
        self._table = np.zeros((self._nodes, self._nodes), np.int32)
        self._table[~live_nodes] = _BROKEN
        if not live.all():
            self._mend(*self._break(live_nodes, live))

    def __call__(self, at: Ints, dst: Ints) -> Ints:
        entry = self._table[dst, at]
        return np.where(entry == _KEPT, self._router(at, dst), entry - _DETOUR)

    def _break(self, live_nodes: Mask, live: Mask) -> tuple[Ints, Ints]:
        """Mark and return the pairs whose routes cross a dead link, working upstream from it."""
        edge = np.unique(self._ends[~live])
        at, dst = (v.ravel() for v in np.meshgrid(edge, np.flatnonzero(live_nodes)))
        at, dst = at[at != dst], dst[at != dst]
        broken, found = ~live[self._router(at, dst)], [(at[:0], dst[:0])]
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

    def _mend(self, at: Ints, dst: Ints) -> None:
        """Give routes to the broken pairs, spreading outward from the routes that work."""
        index, link, via = self._ports.fan_out(at)
        works = self._table[dst[index], via] == _KEPT
        link, via, dst = link[works], via[works], dst[index[works]]
        hops = np.zeros_like(via)
        for moving, _ in walk(self._router, via, dst):
            hops[moving] += 1
        while len(link):
            at = self._ends[link]
            pair = dst * self._nodes + at
            # Equal offers are told apart by a hash, so that detours spread over the links.
            order = np.lexsort(((link + 1) * (pair + 1) * 40503 % 65521, hops, pair))
            best = order[np.diff(pair[order], prepend=-1) != 0]
            self._table[dst[best], at[best]] = link[best] + _DETOUR
            index, link, near = self._ports.fan_out(at[best])
            waiting = self._table[dst[best[index]], near] == _BROKEN
            served = best[index[waiting]]
            link, dst, hops = link[waiting] ^ 1, dst[served], hops[served] + 1
