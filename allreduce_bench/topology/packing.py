"""Packs trees into a network, so that its busiest link is busy for as short a time as possible.

Every tree carries an equal piece of the vector. A link has a price, which rises steeply with the
time that the link is busy, and each new tree is the cheapest one that Prim's algorithm finds. Then
each tree in turn is taken out and grown again, at the prices that the other trees leave. This is
the method of multiplicative weights for the linear program that has one variable for each tree.

Every rank packs for itself, and all must find the same trees. So no solver is used, and no
operation whose rounding could differ between machines or versions: only +, ×, ÷ and math.fsum.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from heapq import heappop, heappush
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.topology.overlay import Overlay
from allreduce_bench.topology.routing import Ints

Floats = NDArray[np.float64]
_Number = TypeVar("_Number", float, Floats)

_CLOSED = -1.0  # the cost to beat of a member that is in the tree, or may not join it
_LARGEST_RATIO = 1e4  # of a link's busy time to the busiest link's; larger ones would overflow


class Pricing(NamedTuple):
    """A pricing holds the weights by which the search compares trees: link load against depth."""

    squarings: int  # a link's busy time, over the busiest link's, is squared this often
    per_level: float  # what a member pays for each level below the root

    def of(self, ratio: _Number) -> _Number:
        """Return the price of a link that is busy for `ratio` times as long as the busiest link.

        The power is computed by squaring, since libraries round pow() differently.
        """
        for _ in range(self.squarings):
            ratio = ratio * ratio
        return ratio


SHALLOW = Pricing(3, 0.3)  # gives up a little balance for trees that are shallow
BALANCED = Pricing(6, 0.02)


class Direction(NamedTuple):
    """A direction says which way the data flows in the trees.

    Data flows `up` to the root in a reduce or a reduce-scatter, and `down` from the root in a
    broadcast or an all-gather. In an allreduce it flows both ways.
    """

    up: bool = True
    down: bool = True
    # The root of all trees, as an index into the live ranks. If None, the ranks take turns to be
    # the root.
    root: int | None = None


class SpanningTree(NamedTuple):
    """This tree connects all live ranks, and perhaps some helpers. It carries one equal piece."""

    root: int  # an index into the overlay's members
    arcs: list[int]  # each leads from a parent to a child, and follows the arc to that parent
    load: Ints  # how often the tree's piece crosses each directed link


class Packer:
    """A packer finds trees that spread their load over the links, using the pairs of `overlay`."""

    def __init__(self, overlay: Overlay, bandwidth: Floats, direction: Direction) -> None:
        up, down, self.only_root = direction
        self.overlay, self.up, self.down = overlay, up, down
        # The time that one piece takes on each directed link. It is 1 on the fastest. Rounding it
        # to float32 makes the trees the same at whatever scale the bandwidths are given.
        slowness = (bandwidth.max(initial=0) / bandwidth).astype(np.float32)
        self.slowness: Floats = np.repeat(slowness, 2).astype(np.float64)
        # A tree that has the arc `_arcs[i]` loads the link `_links[i]`.
        self._arcs = np.concatenate([overlay.arcs] * down + [overlay.arcs ^ 1] * up)
        self._links = np.tile(overlay.links, up + down)
        self._shares_links = np.bincount(overlay.links).max(initial=0) > 1
        self._leaving: list[list[tuple[int, int]]] = [[] for _ in overlay.members]
        self.tails = overlay.pairs.ravel().tolist()  # the member at which each arc starts
        for arc, tail in enumerate(self.tails):
            self._leaving[tail].append((arc, self.tails[arc ^ 1]))

    def busiest(self, load: Ints) -> float:
        """Return the time that the busiest link needs, if directed link i carries `load[i]` pieces.

        The unit is the time of one piece on the fastest link.
        """
        return float((load * self.slowness).max(initial=0))

    def load_of(self, trees: list[SpanningTree]) -> Ints:
        """Return how often the pieces of `trees` cross each directed link."""
        return sum((tree.load for tree in trees), np.zeros(len(self.slowness), np.int64))

    def further(self, trees: list[SpanningTree], pricing: Pricing) -> Iterator[SpanningTree]:
        """Yield trees without end, each the cheapest beside `trees` and those yielded before."""
        load, number = self.load_of(trees), len(trees)
        while True:
            tree = self._cheapest(load, self._root(number), pricing, [])
            load, number = load + tree.load, number + 1
            yield tree

    def regrown(
        self, trees: list[SpanningTree], pricing: Pricing, turn: int
    ) -> Iterator[SpanningTree]:
        """Yield each of `trees`, or a tree that fits better beside the others in its place.

        In an allreduce, each `turn` grows the trees from other roots.
        """
        load = self.load_of(trees)
        for number, old in enumerate(trees):
            load = load - old.load
            root = self._root(number + turn) if self.up and self.down else old.root
            tree = self._cheapest(load, root, pricing, [old])
            load = load + tree.load
            yield tree

    def centred(self, tree: SpanningTree) -> SpanningTree:
        """Return the same tree, with its root moved to the middle of its longest path."""
        if not tree.arcs:
            return tree
        tails, around = self.tails, defaultdict(list)
        for arc in tree.arcs:
            around[tails[arc]].append(arc)
            around[tails[arc ^ 1]].append(arc ^ 1)

        def from_root(root: int) -> list[int]:
            arcs = list(around[root])
            for arc in arcs:  # breadth first, so the last arc leads to a deepest member
                arcs += [onward for onward in around[tails[arc ^ 1]] if onward != arc ^ 1]
            return arcs

        # A deepest member is one end of a longest path.
        arcs = from_root(tails[from_root(tree.root)[-1] ^ 1])
        parent = {tails[arc ^ 1]: tails[arc] for arc in arcs}
        path = [tails[arcs[-1] ^ 1]]
        while path[-1] in parent:
            path.append(parent[path[-1]])
        middle = path[len(path) // 2]
        return SpanningTree(middle, from_root(middle), tree.load)

    def _root(self, number: int) -> int:
        """Return the root for tree `number`.

        Unless all trees have the same root, the ranks take turns, in a scattered order.
        """
        if self.only_root is not None:
            return self.only_root
        ranks = self.overlay.ranks
        stride = next(n for n in range(ranks * 5 // 8, 2 * ranks) if math.gcd(n, ranks) == 1)
        return number * stride % ranks

    def _cheapest(
        self, load: Ints, root: int, pricing: Pricing, rivals: list[SpanningTree]
    ) -> SpanningTree:
        """Return the tree that does least harm to the busy links, given their present `load`.

        The candidates are the trees in `rivals`, and new trees from `root` with and without
        helpers.
        """
        sizes = dict.fromkeys((self.overlay.ranks, len(self.overlay.members)))
        trees = [*(self._grown(load, root, pricing, members) for members in sizes), *rivals]
        if len(trees) == 1:
            return trees[0]
        busy = [(load + tree.load) * self.slowness for tree in trees]
        scale = max(float(each.max(initial=1)) for each in busy)
        strain = [
            math.fsum((pricing.of(each / scale) * each / self.slowness).tolist()) for each in busy
        ]
        return trees[strain.index(min(strain))]

    @cached_property
    def _loaded(self) -> list[tuple[int, ...]]:
        """For each arc, the directed links that a tree's data crosses if the tree has that arc."""
        routes = self.overlay.routes
        return [route * self.down + routes[arc ^ 1] * self.up for arc, route in enumerate(routes)]

    def _grown(self, load: Ints, root: int, pricing: Pricing, members: int) -> SpanningTree:
        """Grow a cheap tree from `root` by Prim's algorithm. Links with more `load` cost more.

        Only the overlay's first `members` members may join, which is how helpers are left out.
        """
        step = self.slowness / max(self.busiest(load), 1.0)
        ratio = np.minimum((load + 1) * step, _LARGEST_RATIO)
        price = pricing.of(ratio)
        costs = np.bincount(self._arcs, price[self._links], len(self.tails)).tolist()
        # Behind a switch, several arcs of one tree can share a link. Its price then rises at once.
        rising = self._shares_links
        steps: list[float] = step.tolist() if rising else []
        ratios: list[float] = ratio.tolist() if rising else []
        prices: list[float] = price.tolist() if rising else []
        # An arc must cost less than the best one so far to its member, unless that one may rise.
        to_beat = [math.inf] * members + [_CLOSED] * (len(self._leaving) - members)
        arcs: list[int] = []
        missing = self.overlay.ranks
        frontier = [(0.0, 0, 0, root, -1)]
        while missing:
            cost, depth, _, member, arc = heappop(frontier)
            if to_beat[member] == _CLOSED:
                continue
            if rising and depth:
                links = self._loaded[arc]
                now = math.fsum([prices[link] for link in links]) + pricing.per_level * depth
                if now > cost * (1 + 1e-9):
                    heappush(frontier, (now, depth, len(arcs), member, arc))
                    continue
                for link in links:
                    ratios[link] = min(ratios[link] + steps[link], _LARGEST_RATIO)
                    prices[link] = pricing.of(ratios[link])
            to_beat[member] = _CLOSED
            missing -= member < self.overlay.ranks
            arcs.append(arc)
            for_depth = pricing.per_level * (depth + 1)
            for arc, head in self._leaving[member]:
                if (offer := costs[arc] + for_depth) < to_beat[head]:
                    heappush(frontier, (offer, depth + 1, len(arcs), head, arc))
                    if not rising:
                        to_beat[head] = offer
        return self._tree(root, arcs[1:])

    def _tree(self, root: int, arcs: list[int]) -> SpanningTree:
        """Return the tree of `arcs`, without the helpers that lead to no rank."""
        if len(arcs) >= self.overlay.ranks:
            needed = set(range(self.overlay.ranks))
            for arc in reversed(arcs):
                if self.tails[arc ^ 1] in needed:
                    needed.add(self.tails[arc])
            arcs = [arc for arc in arcs if self.tails[arc ^ 1] in needed]
        is_used = np.zeros(len(self.tails), bool)
        is_used[arcs] = True
        crossed = self._links[is_used[self._arcs]]
        return SpanningTree(root, arcs, np.bincount(crossed, minlength=len(self.slowness)))
