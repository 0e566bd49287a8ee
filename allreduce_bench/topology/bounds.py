"""Computes a lower bound on the time of a collective, from the links' bandwidths alone.

Split the nodes into parts, k of which hold ranks. If k > 1, two things hold for every element of
an allreduce:

- each of those k parts must send the element at least once;
- the element must be sent between parts at least 2(k−1) times, by parts that hold a rank or a
  helper.

A reduce-scatter or an all-gather sends each element k−1 times. In those collectives, a part with r
of the p ranks must also move r blocks in one direction and p−r blocks in the other.

In a broadcast or a reduce, the whole vector crosses every cut that has ranks on both sides. A link
is equally fast in both directions, so the bound from these cuts is the same for every root.

Every split gives a bound, and the largest bound is used. `quick_bottlenecks` tries a few splits,
which is enough for the built-in topologies. The other three searches use maximum flows:

- For an allreduce without switches or helpers, the search finds the best of all splits. Packed
  spanning trees reach that bound (Nash-Williams, Tutte). With switches, it finds at least the
  narrowest cut between two ranks.
- For a reduce-scatter or an all-gather, the search always finds the best split. Trees from every
  rank reach that bound if they may choose their routes (Zhao et al., ForestColl, arXiv:2402.06787).
- For a broadcast or a reduce, the search always finds the narrowest cut. Without switches or
  helpers, trees from the root reach that bound (Edmonds).

unicast.py has the bound for collectives in which each byte has one receiver, such as all-to-all.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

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

    def seconds(self, size: float) -> float:
        """Return the bound for a vector of `size` bytes."""
        return size * self.seconds_per_byte if size else 0.0


NO_BOTTLENECK = Bottleneck(0.0, np.empty(0, np.int64))
DISCONNECTED = replace(NO_BOTTLENECK, seconds_per_byte=math.inf)


class Bottlenecks(NamedTuple):
    """This holds a bottleneck for each collective whose bound follows from splitting the nodes.

    unicast.py finds the bottlenecks of an all-to-all and a sendrecv.
    """

    allreduce: Bottleneck = NO_BOTTLENECK
    gather: Bottleneck = NO_BOTTLENECK  # of an all-gather or a reduce-scatter
    broadcast: Bottleneck = NO_BOTTLENECK  # of a broadcast or a reduce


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

    def split(self, part: Ints) -> Bottlenecks:
        """Return the bounds that follow from one way of splitting the nodes into parts.

        `part` labels each node's part with a number below `nodes`.
        """
        with_ranks, held = np.unique(part[self.ranks], return_counts=True)
        if len(with_ranks) < 2:
            return Bottlenecks()
        ends = part[self.links]
        crossing = np.flatnonzero(np.repeat(ends[:, 0] != ends[:, 1], 2))
        source = ends.ravel()[crossing]
        directed = 2 * self.rows[crossing // 2] + crossing % 2
        outflow = np.bincount(source, self.bandwidth[crossing // 2], minlength=self.nodes)
        if not outflow[with_ranks].all():
            return Bottlenecks(DISCONNECTED, DISCONNECTED, DISCONNECTED)
        sends = np.zeros(self.nodes, bool)
        sends[with_ranks] = sends[part[self.helpers]] = True
        once, between = (len(with_ranks) - 1) / outflow[sends].sum(), directed[sends[source]]

        def slowest_part(vectors: NDArray[np.float64] | float) -> Bottleneck:
            seconds = vectors / outflow[with_ranks]
            slowest = with_ranks[seconds * _CLOSE >= seconds.max()]
            return Bottleneck(float(seconds.max()), directed[np.isin(source, slowest)])

        blocks = np.maximum(held, len(self.ranks) - held) / len(self.ranks)
        narrowest = slowest_part(1.0)
        return Bottlenecks(
            allreduce=Bottleneck(float(2 * once), between).or_tighter(narrowest),
            gather=Bottleneck(float(once), between).or_tighter(slowest_part(blocks)),
            broadcast=narrowest,
        )

    def cut(self, inside: list[int]) -> Bottlenecks:
        """Return the result of `split` for two parts: the nodes `inside`, and all other nodes."""
        return self.split(np.isin(np.arange(self.nodes), inside).astype(np.int64))

    def narrower_cut(self, rate: int) -> Bottlenecks:
        """Find a cut between two ranks that cannot carry `rate`, and return the cut's bounds.

        `rate` is in the units of `edges`. If there is no such cut, all the bounds are zero.
        """
        ranks = self.ranks.tolist()
        supply = [rate * (node == ranks[0]) for node in range(self.nodes)]
        return self.cut(starved(self.edges, supply, ranks, rate))

    def likely_splits(self, tiers: Iterable[Ints] = ()) -> Iterator[Ints]:
        """Yield a few splits of the nodes into parts, in the form that `split` takes.

        The splits are: the connected components; the components that remain when the slowest links
        are removed, down to every node by itself; and `tiers`, such as switches with their ranks,
        or a dragonfly's groups. Each item of `tiers` holds the links inside the parts of one split.
        """
        rates = np.unique(self.bandwidth)
        slowest = rates[np.linspace(0, len(rates) - 1, min(len(rates), MAX_SPLITS)).astype(int)]
        for inside in (*(self.links[self.bandwidth > limit] for limit in (0.0, *slowest)), *tiers):
            yield islands(self.nodes, inside)


# A search starts from a known bottleneck, and returns that bottleneck or a tighter one.
Search = Callable[[Wiring, Bottleneck], Bottleneck]


def islands(nodes: int, links: Ints) -> Ints:
    """Label the connected components: return, for each node, the lowest node connected to it."""
    label = np.arange(nodes)
    while np.diff(ends := label[links]).any():
        np.minimum.at(label, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(label[label], label):
            label = label[label]
    return label


def quick_bottlenecks(wiring: Wiring, tiers: Iterable[Ints] = ()) -> Bottlenecks:
    """Try a few splits of the nodes into parts, and return each collective's largest bound.

    `Wiring.likely_splits` lists the splits, and explains `tiers`.
    """
    best = Bottlenecks()
    for part in wiring.likely_splits(tiers):
        best = Bottlenecks(*map(Bottleneck.or_tighter, best, wiring.split(part)))
    return best


def allreduce_bottleneck(wiring: Wiring, known: Bottleneck) -> Bottleneck:
    """Return the bottleneck of an allreduce. The search starts from the finite bound `known`.

    Each round looks for a split of the nodes that is too narrow for the current rate, and lowers
    the rate to what that split allows. The search ends when it finds no such split.
    """
    is_exact = wiring.joins_only_ranks
    while True:
        rate = wiring.rate(known)
        part = np.array(weakest_partition(wiring.nodes, wiring.edges, rate))
        found = wiring.split(part).allreduce
        if not is_exact:
            found = found.or_tighter(wiring.narrower_cut(rate).allreduce)
        if known.or_tighter(found) is known:
            return replace(known, is_tightest=is_exact)
        known = found


def gather_bottleneck(wiring: Wiring, known: Bottleneck) -> Bottleneck:
    """Return the bottleneck of a reduce-scatter or an all-gather, starting from the bound `known`.

    Each round uses maximum flows to test whether every rank can receive the blocks of all ranks at
    the current rate. If some cut is too narrow, the rate is lowered to what that cut allows.
    """
    ranks = wiring.ranks.tolist()
    while True:
        block = wiring.rate(known) // len(ranks)
        supply = np.isin(np.arange(wiring.nodes), ranks) * block
        inside = starved(wiring.edges, supply.tolist(), ranks, block * len(ranks))
        found = wiring.cut(inside).gather
        if known.or_tighter(found) is known:
            return replace(known, is_tightest=True)
        known = found


def broadcast_bottleneck(wiring: Wiring, known: Bottleneck) -> Bottleneck:
    """Return the bottleneck of a broadcast or a reduce, starting from the finite bound `known`.

    The bottleneck is the narrowest cut that has ranks on both sides. Each round uses maximum flows
    to look for a cut that is too narrow for the current rate, and lowers the rate to what that cut
    allows.
    """
    while True:
        found = wiring.narrower_cut(wiring.rate(known)).broadcast
        if known.or_tighter(found) is known:
            return replace(known, is_tightest=True)
        known = found
