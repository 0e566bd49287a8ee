"""Computes a lower bound on the time of a collective, from the links' bandwidths alone.

Split the nodes into parts, k of which hold ranks. If k > 1, two things hold for every element of
an allreduce:

- each of those k parts must send the element at least once;
- the element must be sent between parts at least 2(k−1) times, by parts that hold a rank or a
  helper.

A reduce-scatter or an all-gather sends each element k−1 times. In those collectives, a part with r
of the p ranks must also move r blocks in one direction and p−r blocks in the other.

Every split gives a bound, and the largest bound is used. `quick_bottlenecks` tries a few splits,
which is enough for the built-in topologies. The other two searches use maximum flows:

- For an allreduce without switches or helpers, the search finds the best of all splits. Packed
  spanning trees reach that bound (Nash-Williams, Tutte). With switches, it finds at least the
  narrowest cut between two ranks.
- For a reduce-scatter or an all-gather, the search always finds the best split. Trees from every
  rank reach that bound if they may choose their routes (Zhao et al., ForestColl, arXiv:2402.06787).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.topology.flows import Edge, starved, weakest_partition
from allreduce_bench.topology.routing import Ints

MAX_SPLITS = 16  # the most bandwidth thresholds at which links are removed
MAX_SEARCHED_LINKS = 1024  # larger networks get only the quick bound
_UNITS = 1 << 50  # the fastest link's bandwidth in the integers of flows.py
_CLOSE = 1 + 1e-9  # bounds within this ratio count as equal


@dataclass(frozen=True, eq=False)
class Bottleneck:
    """A bottleneck is a set of links that limits a collective, with the bound that it gives."""

    seconds_per_byte: float  # of the vector; infinite if the ranks are not connected
    # The directed links that cannot all be done sooner, numbered as in `Topology`.
    links: Ints
    is_tightest: bool = False  # whether it is certain that no other split gives a larger bound

    def or_tighter(self, other: "Bottleneck") -> "Bottleneck":
        """Return `other` if its bound is clearly larger, and otherwise this bottleneck."""
        return other if other.seconds_per_byte > self.seconds_per_byte * _CLOSE else self


NO_BOTTLENECK = Bottleneck(0.0, np.empty(0, np.int64))


@dataclass(frozen=True, eq=False)
class Wiring:
    """A wiring holds what the bounds need from a topology: its live links, ranks and helpers."""

    nodes: int
    ranks: Ints
    helpers: Ints
    rows: Ints  # the topology's number for each of the links below
    links: Ints
    bandwidth: NDArray[np.float64]

    def without_dead_ends(self) -> "Wiring":
        """Return this wiring without the links that lead to a helper or switch with no other link.

        A switch at such a dead end cannot carry data between ranks, and a helper there has nothing
        to combine.
        """
        dead_end = np.bincount(self.links.ravel(), minlength=self.nodes) == 1
        dead_end[self.ranks] = False
        kept = ~dead_end[self.links].any(axis=1)
        return replace(
            self, rows=self.rows[kept], links=self.links[kept], bandwidth=self.bandwidth[kept]
        )

    @property
    def joins_only_ranks(self) -> bool:
        return bool(np.isin(self.links, self.ranks).all())

    @cached_property
    def edges(self) -> list[Edge]:
        """The links as (node, node, bandwidth), with the integer bandwidths that flows.py needs."""
        units = np.rint(self.bandwidth / self.bandwidth.max() * _UNITS).astype(np.int64)
        return [(a, b, rate) for a, b, rate in np.column_stack((self.links, units)).tolist()]

    def rate(self, bottleneck: Bottleneck) -> int:
        """Return a rate just below the one that `bottleneck` allows, in the units of `edges`."""
        return int(_UNITS / self.bandwidth.max() / bottleneck.seconds_per_byte / _CLOSE**2)

    def split(self, part: Ints) -> tuple[Bottleneck, Bottleneck]:
        """Return the two bounds that follow from one way of splitting the nodes into parts.

        The first bound is for a reduce-scatter or an all-gather, and the second for an allreduce.
        `part` labels each node's part with a number below `nodes`.
        """
        with_ranks, held = np.unique(part[self.ranks], return_counts=True)
        if len(with_ranks) < 2:
            return NO_BOTTLENECK, NO_BOTTLENECK
        ends = part[self.links]
        crossing = np.flatnonzero(np.repeat(ends[:, 0] != ends[:, 1], 2))
        source = ends.ravel()[crossing]
        directed = 2 * self.rows[crossing // 2] + crossing % 2
        outflow = np.bincount(source, self.bandwidth[crossing // 2], minlength=self.nodes)
        if not outflow[with_ranks].all():
            apart = replace(NO_BOTTLENECK, seconds_per_byte=math.inf)
            return apart, apart
        sends = np.zeros(self.nodes, bool)
        sends[with_ranks] = sends[part[self.helpers]] = True
        once, between = (len(with_ranks) - 1) / outflow[sends].sum(), directed[sends[source]]

        def slowest_part(vectors: NDArray[np.float64] | float) -> Bottleneck:
            seconds = vectors / outflow[with_ranks]
            slowest = with_ranks[seconds * _CLOSE >= seconds.max()]
            return Bottleneck(float(seconds.max()), directed[np.isin(source, slowest)])

        blocks = np.maximum(held, len(self.ranks) - held) / len(self.ranks)
        return (
            Bottleneck(float(once), between).or_tighter(slowest_part(blocks)),
            Bottleneck(float(2 * once), between).or_tighter(slowest_part(1.0)),
        )

    def cut(self, inside: list[int]) -> tuple[Bottleneck, Bottleneck]:
        """Return the result of `split` for two parts: the nodes `inside`, and all other nodes."""
        return self.split(np.isin(np.arange(self.nodes), inside).astype(np.int64))


def islands(nodes: int, links: Ints) -> Ints:
    """Label the connected components: return, for each node, the lowest node connected to it."""
    label = np.arange(nodes)
    while np.diff(ends := label[links]).any():
        np.minimum.at(label, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(label[label], label):
            label = label[label]
    return label


def quick_bottlenecks(wiring: Wiring, tiers: Iterable[Ints] = ()) -> tuple[Bottleneck, Bottleneck]:
    """Try a few splits of the nodes into parts, and return the two largest bounds found.

    The first bound is for a reduce-scatter or an all-gather, and the second for an allreduce.

    The splits are: every node by itself; the connected components that remain when the slowest
    links are removed; and `tiers`, such as switches with their ranks, or a dragonfly's groups.
    Each item of `tiers` holds the links that lie inside the parts of one split.
    """
    links, bandwidth = wiring.links, wiring.bandwidth
    rates = np.unique(bandwidth)
    slowest = rates[np.linspace(0, len(rates) - 1, min(len(rates), MAX_SPLITS)).astype(int)]
    half = whole = NO_BOTTLENECK
    for inside in (*(links[bandwidth > limit] for limit in (0.0, *slowest)), *tiers):
        other_half, other_whole = wiring.split(islands(wiring.nodes, inside))
        half, whole = half.or_tighter(other_half), whole.or_tighter(other_whole)
    return half, whole


def allreduce_bottleneck(wiring: Wiring, known: Bottleneck) -> Bottleneck:
    """Return the bottleneck of an allreduce. The search starts from the finite bound `known`.

    Each round looks for a split of the nodes that is too narrow for the current rate, and lowers
    the rate to what that split allows. The search ends when it finds no such split.
    """
    ranks, is_exact = wiring.ranks.tolist(), wiring.joins_only_ranks
    while True:
        rate = wiring.rate(known)
        found = wiring.split(np.array(weakest_partition(wiring.nodes, wiring.edges, rate)))[1]
        if not is_exact:
            supply = [rate * (node == ranks[0]) for node in range(wiring.nodes)]
            found = found.or_tighter(wiring.cut(starved(wiring.edges, supply, ranks, rate))[1])
        if known.or_tighter(found) is known:
            return replace(known, is_tightest=is_exact)
        known = found


def half_bottleneck(wiring: Wiring, known: Bottleneck) -> Bottleneck:
    """Return the bottleneck of a reduce-scatter or an all-gather, starting from the bound `known`.

    Each round uses maximum flows to test whether every rank can receive the blocks of all ranks at
    the current rate. If some cut is too narrow, the rate is lowered to what that cut allows.
    """
    ranks = wiring.ranks.tolist()
    while True:
        block = wiring.rate(known) // len(ranks)
        supply = np.isin(np.arange(wiring.nodes), ranks) * block
        found = wiring.cut(starved(wiring.edges, supply.tolist(), ranks, block * len(ranks)))[0]
        if known.or_tighter(found) is known:
            return replace(known, is_tightest=True)
        known = found
