"""Computes a lower bound on the time of a collective in which each byte has one receiver.

An all-to-all and a sendrecv are such collectives. For the bound, assign an arbitrary length to each
directed link. A byte must travel at least the distance from its sender to its receiver, whichever
nodes relay it. In one second, the links together move at most the sum of bandwidth × length. So

    seconds ≥ Σ bytes × distance / Σ bandwidth × length.

Every choice of lengths gives a true bound, and the largest is used. These are tried:

- Length 1 on the links out of one part of the network, or into it. This is the bound of a cut.
- On a grid, lengths on the links of one axis only. The distances follow from the coordinates.
- Length 1 on every link, which counts hops, and lengths in proportion to a link's time per byte.
- On a small network, the best lengths. They are the dual values of the linear program for the
  maximum concurrent flow. Ranks can reach this bound if they may choose their routes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.topology.bounds import DISCONNECTED, NO_BOTTLENECK, Bottleneck, Wiring, islands
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.routing import Ints

Floats = NDArray[np.float64]

# The largest networks on which the linear program is solved, and on which shortest paths are
# computed. Both limits are on the number of ranks times the number of links.
MAX_FOR_PROGRAM = 2_500
MAX_FOR_PATHS = 1 << 22
_MOST_LEVELS = 16  # the most levels of switches whose cuts are tried
_NEGLIGIBLE = 1e-9  # as a share of the largest value


@dataclass(frozen=True, eq=False)
class Shares:
    """Shares say that node src[i] must send share[i] times the vector's bytes to node dst[i]."""

    src: Ints
    dst: Ints
    share: Floats

    def listed(self) -> "Shares":
        """Return these shares as they are. `EvenShares.listed` has to build the list of pairs."""
        return self

    def crossing(self, part: Ints) -> tuple[Floats, Floats]:
        """Return how much data must leave each part of the network, and how much must enter it.

        Node n is in part number `part[n]`. The amounts are in multiples of the vector's bytes.
        """
        src, dst = part[self.src], part[self.dst]
        share = self.share * (src != dst)
        return _sums(src, share, len(part)), _sums(dst, share, len(part))

    def by_offset(self, place: Ints, places: int) -> Floats:
        """Return how much data must go 0, 1, 2, … places ahead on a ring of `places` places.

        Node n is at `place[n]`. The amounts are in multiples of the vector's bytes.
        """
        return _sums((place[self.dst] - place[self.src]) % places, self.share, places)


@dataclass(frozen=True, eq=False)
class EvenShares:
    """These say that each of `ranks` sends an equal share of the vector to each of `ranks`.

    The class has the same methods as `Shares`. Only `listed` builds the list of all pairs of ranks,
    of which there may be billions.
    """

    ranks: Ints

    def listed(self) -> Shares:
        count = len(self.ranks)
        src, dst = np.repeat(self.ranks, count), np.tile(self.ranks, count)
        return Shares(src, dst, np.full(count**2, 1 / count))

    def crossing(self, part: Ints) -> tuple[Floats, Floats]:
        inside = np.bincount(part[self.ranks], minlength=len(part))
        share = inside * (len(self.ranks) - inside) / len(self.ranks)
        return share, share

    def by_offset(self, place: Ints, places: int) -> Floats:
        # The number of pairs at each offset is the autocorrelation of the ranks at each place.
        spectrum = np.fft.rfft(np.bincount(place[self.ranks], minlength=places))
        return np.rint(np.fft.irfft(np.abs(spectrum) ** 2, places)) / len(self.ranks)


def unicast_bottleneck(topology: Topology, shares: Shares | EvenShares) -> Bottleneck:
    """Return the links that limit a collective, and their bound.

    `shares` says how much each node must send to each other node.
    """
    network = _Network(topology.wiring)
    best = _tightest(network.cuts(shares, part) for part in _splits(topology))
    # On a crossbar, only the ranks' own ports limit the time.
    if topology.crossbar or not 0 < best.seconds_per_byte < np.inf:
        return replace(best, is_tightest=True)
    if topology.grid:
        best = best.or_tighter(_tightest(network.axes(shares, topology)))
        if topology.regular and not topology.members and isinstance(shares, EvenShares):
            return replace(best, is_tightest=True)  # by symmetry, an axis's links are equally busy
    # The size counts all ranks, and not only those of one group, because the search is repeated for
    # every group.
    size = topology.ranks * len(topology.wiring.links)
    if size > MAX_FOR_PATHS:
        return best
    listed = shares.listed()
    for lengths in (np.ones_like(network.bandwidth), 1 / network.bandwidth):
        best = best.or_tighter(network.paths(listed, lengths))
    if size <= MAX_FOR_PROGRAM and (solved := network.best_lengths(listed)) is not None:
        return replace(best.or_tighter(network.paths(listed, solved)), is_tightest=True)
    return best


def inflow_bottleneck(topology: Topology, share: Floats) -> Bottleneck:
    """Return the bottleneck if each node n must receive share[n] times the vector's bytes."""
    network = _Network(topology.wiring)
    return network.slowest_parts(share, network.head, np.ones(len(network.head), bool))


def _splits(topology: Topology) -> Iterator[Ints]:
    """Yield a few ways to split the nodes into parts, each as an array of every node's part.

    The links into and out of each part are then tried as a bottleneck.
    """
    wiring = topology.wiring
    counts = (*topology.tiers, topology.ranks) if topology.rails else topology.tiers
    yield from wiring.likely_splits(topology.links[:count] for count in counts)
    # Each level of switches, together with all that lies below it, gives one more split.
    below = np.arange(topology.nodes) < topology.ranks
    for _ in range(_MOST_LEVELS):
        below[wiring.links[below[wiring.links].any(axis=1)]] = True
        if (inside := below[wiring.links].all(axis=1)).all():
            return
        yield islands(topology.nodes, wiring.links[inside])


def _tightest(bottlenecks: Iterator[Bottleneck]) -> Bottleneck:
    return reduce(Bottleneck.or_tighter, bottlenecks, NO_BOTTLENECK)


def _sums(index: Ints, values: Floats, count: int) -> Floats:
    """Return `count` sums, of which number i adds up the `values` whose `index` is i."""
    return np.bincount(index, values, count).astype(np.float64)


class _Network:
    """This class holds the live links, with one array entry for each direction of each link."""

    def __init__(self, wiring: Wiring) -> None:
        self.nodes = wiring.nodes
        self.tail, self.head = wiring.links.ravel(), wiring.links[:, ::-1].ravel()
        self.bandwidth = np.repeat(wiring.bandwidth, 2)
        # These are the numbers that the directed links have in `Topology`.
        self.numbers: Ints = (2 * wiring.rows[:, None] + np.arange(2)).ravel()

    def cuts(self, shares: Shares | EvenShares, part: Ints) -> Bottleneck:
        """Return the tightest bottleneck among the links out of, or into, any one part of the
        network.

        Node n is in part number `part[n]`."""
        tail, head = part[self.tail], part[self.head]
        leaving, entering = shares.crossing(part)
        outward = self.slowest_parts(leaving, tail, tail != head)
        return outward.or_tighter(self.slowest_parts(entering, head, tail != head))

    def slowest_parts(self, share: Floats, owner: Ints, is_usable: NDArray[np.bool_]) -> Bottleneck:
        """Return the links of those parts of the network that take longest to move their data.

        Part n must move share[n] times the vector's bytes. For that it can use each directed link k
        that has owner[k] == n and is_usable[k].
        """
        needy = np.flatnonzero(share)
        if not len(needy):
            return NO_BOTTLENECK
        bandwidth = _sums(owner, self.bandwidth * is_usable, self.nodes)[needy]
        if not bandwidth.all():
            return DISCONNECTED
        seconds = share[needy] / bandwidth
        slowest = needy[seconds >= seconds.max() * (1 - _NEGLIGIBLE)]
        return Bottleneck(float(seconds.max()), self.numbers[is_usable & np.isin(owner, slowest)])

    def axes(self, shares: Shares | EvenShares, topology: Topology) -> Iterator[Bottleneck]:
        """Yield the bounds from the distances along each axis of a grid."""
        slot = np.zeros(self.nodes, np.int64)
        slot[: topology.ranks] = topology.slots or np.arange(topology.ranks)
        for places, place in zip(topology.shape, np.unravel_index(slot, topology.shape)):
            yield from self._round_ring(shares, place, places)

    def _round_ring(
        self, shares: Shares | EvenShares, place: Ints, places: int
    ) -> Iterator[Bottleneck]:
        """Yield the bounds from the distances along one axis of a grid.

        The axis is a ring of `places` places, and node n is at `place[n]`.
        """
        share, offset = shares.by_offset(place, places), np.arange(places)
        if not share[1:].any():
            return
        crossed = (place[self.head] - place[self.tail]) % places
        # Two pairs of lengths are tried for the forward and the backward links. The second pair
        # makes both ways round the ring equally long for the most common offset. That can give a
        # larger bound if most data goes the same distance.
        common = 1 + int(share[1:].argmax())
        for forward, back in ((1, 1), (places - common, common)):
            distance = np.minimum(offset * forward, (places - offset) * back)
            yield self._bottleneck(float(share @ distance), distance[crossed])

    def paths(self, shares: Shares, lengths: Floats) -> Bottleneck:
        """Return the bound from the shortest paths, if the links have these `lengths`."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import dijkstra

        graph = csr_array((lengths, (self.tail, self.head)), shape=(self.nodes, self.nodes))
        senders, sender = np.unique(shares.src, return_inverse=True)
        distance = dijkstra(graph, indices=senders)[sender, shares.dst]
        return self._bottleneck(float(shares.share @ distance), lengths)

    def _bottleneck(self, travel: float, lengths: NDArray) -> Bottleneck:
        """Return the bound that the links' `lengths` give, with the links whose length is not zero.

        `travel` is the sum of share × distance over all senders and receivers, at these lengths.
        """
        limiting = self.numbers[lengths > lengths.max() * _NEGLIGIBLE]
        return Bottleneck(travel / float(self.bandwidth @ lengths), limiting)

    def best_lengths(self, shares: Shares) -> Floats | None:
        """Return the links' lengths that give the largest bound, or None if the solver fails.

        The lengths are the dual values of a linear program. That program has a variable for each
        sender's flow on each link, and one for the time, which it minimises. The method `paths`
        then computes the bound from the lengths, so the bound is true even if the solver is
        inexact.
        """
        from scipy import sparse
        from scipy.optimize import linprog

        senders, sender = np.unique(shares.src, return_inverse=True)
        surplus = np.zeros((len(senders), self.nodes))  # what each node sends less what it gets
        np.add.at(surplus, (sender, shares.src), shares.share)
        np.add.at(surplus, (sender, shares.dst), -shares.share)
        each_node, each_link = (
            sparse.identity(n, format="csc") for n in (self.nodes, len(self.tail))
        )
        incidence = each_node[:, self.tail] - each_node[:, self.head]
        conserved = sparse.block_diag([incidence] * len(senders))
        capacity = self.bandwidth[:, None] / self.bandwidth.max()
        solution = linprog(
            np.append(np.zeros(conserved.shape[1]), 1.0),
            A_ub=sparse.hstack([*[each_link] * len(senders), -capacity]),
            b_ub=np.zeros(len(self.tail)),
            A_eq=sparse.hstack([conserved, np.zeros((surplus.size, 1))]),
            b_eq=surplus.ravel() / shares.share.max(),
        )
        return np.abs(solution.ineqlin.marginals) if solution.success else None
