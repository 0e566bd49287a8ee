"""Describes a network as trees see it: the pairs of nodes that can reduce, and their routes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allreduce_bench.topology.bounds import islands
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.routing import Ints

_MOST_ALIKE = 8  # a member keeps all its peers of one kind if it has at most this many


@dataclass(frozen=True, eq=False)
class Overlay:
    """An overlay lists the pairs of nodes that a tree's edge may join, with each pair's routes.

    Its members are the nodes that can reduce: the live ranks, and then any helpers. An arc is one
    direction of a pair. Arc 2i leads from pairs[i, 0] to pairs[i, 1], and arc 2i + 1 leads back.
    """

    members: Ints  # the node of each member
    ranks: int  # how many of the members are ranks
    pairs: Ints  # indices into `members`
    # The route of arc `arcs[i]` crosses the directed link `links[i]`.
    arcs: Ints
    links: Ints

    @cached_property
    def routes(self) -> list[tuple[int, ...]]:
        """The directed links on the route of each arc."""
        routes: list[tuple[int, ...]] = [()] * self.pairs.size
        for arc, link in zip(self.arcs.tolist(), self.links.tolist()):
            routes[arc] += (link,)
        return routes

    @property
    def is_connected(self) -> bool:
        """Whether the pairs connect all ranks."""
        return not islands(len(self.members), self.pairs)[: self.ranks].any()

    def only(self, mask: ArrayLike) -> "Overlay":
        """Return the overlay of the pairs for which `mask` is true."""
        kept = np.asarray(mask, bool)
        number, crossed = np.cumsum(kept) - 1, kept[self.arcs // 2]
        arcs = 2 * number[self.arcs // 2] + self.arcs % 2
        return Overlay(
            self.members, self.ranks, self.pairs[kept], arcs[crossed], self.links[crossed]
        )


def routed_overlay(topology: Topology, helpers: bool, thinned: bool = True) -> Overlay:
    """Return the pairs of ranks that a tree may join because they have a route.

    If `helpers` is true, the live helpers count as ranks do. A pair is left out if its routes pass
    through another rank, since a tree does as well by letting that rank relay. If `thinned` is
    true, only some of the pairs behind a large switch are kept. No pairs are left out if that would
    disconnect the ranks.
    """
    ranks = topology.live_ranks
    extra = [node for node in topology.helpers if helpers and node not in topology.dead_nodes]
    members = np.array([*ranks, *extra], np.int64)
    pairs = np.column_stack(np.triu_indices(len(members), 1))
    pairs = pairs[topology.reachable(*members[pairs].T)]
    hops = list(topology.hops(members[pairs], members[pairs[:, ::-1]]))
    nothing = np.empty(0, np.int64)
    arcs, links = (np.concatenate([nothing, *(hop[n] for hop in hops)]) for n in (0, 1))
    every = Overlay(members, len(ranks), pairs, arcs, links)
    relayed = np.zeros(pairs.size, bool)
    for moving, link in hops[1:]:
        relayed[moving[np.isin(topology.links.ravel()[link], ranks)]] = True
    needed = every.only(~relayed.reshape(-1, 2).all(axis=1))
    if thinned and (fewer := _thinned(needed, topology.bandwidth)).is_connected:
        return fewer
    return needed if needed.is_connected else every


def _thinned(overlay: Overlay, bandwidth: NDArray[np.float64]) -> Overlay:
    """Return `overlay` without most pairs behind large switches, to speed up the tree search.

    A member's peers are alike if their routes start on the same link, are equally long, and have
    links of about the same rates. Of over _MOST_ALIKE such peers, the member keeps the 1st,
    2nd, 4th, 8th, … that follow it. The rates matter because a peer on a fast link can serve many
    members at once.
    """
    src, dst = overlay.pairs.ravel(), overlay.pairs[:, ::-1].ravel()
    _, first, length = np.unique(overlay.arcs, return_index=True, return_counts=True)
    # A link's grade rises by one each time that its rate halves.
    _, grade = np.frexp((bandwidth.max(initial=0) / bandwidth).astype(np.float32))
    grades = np.bincount(overlay.arcs, grade[overlay.links // 2]).astype(np.int64)
    kind = overlay.links[first] * (length.max(initial=0) + 1) + length
    kind = kind * (grades.max(initial=0) + 1) + grades
    order = np.lexsort(((dst - src) % len(overlay.members), kind))
    _, starts, alike = np.unique(kind[order], return_index=True, return_counts=True)
    place = np.arange(len(order)) - np.repeat(starts, alike)
    kept = np.empty(len(order), bool)
    kept[order] = (np.repeat(alike, alike) <= _MOST_ALIKE) | (place & (place + 1) == 0)
    return overlay.only((kept | (dst >= overlay.ranks)).reshape(-1, 2).any(axis=1))


def linked_overlay(topology: Topology) -> Overlay:
    """Return the pairs of live ranks that a tree may join because a link joins them directly."""
    ranks, rows = topology.live_ranks, np.flatnonzero(topology.links_among_ranks)
    arcs = np.arange(2 * len(rows))
    pairs = np.searchsorted(ranks, topology.links[rows])
    return Overlay(ranks, len(ranks), pairs, arcs, 2 * rows[arcs // 2] + arcs % 2)
