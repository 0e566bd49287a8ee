"""Finds the time of an allreduce on the best mix of trees, by linear programming.

Where all links join ranks, that time equals the bound. With switches or helpers it can be longer,
and the fastest possible allreduce then lies between the two.

The program has a variable for each tree's rate, and a constraint for each directed link. It starts
with a few trees. Its dual values put a price on each link, and the cheapest tree at those prices
joins the program, until no tree can raise the total rate (column generation).

No schedule depends on the result, so it does no harm if solvers differ in their last digits.
"""

import numpy as np

from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.overlay import Overlay, routed_overlay
from allreduce_bench.topology.packing import Direction, Floats
from allreduce_bench.topology.packings import packings

MAX_MEMBERS = 64  # ranks and helpers
TOLERANCE = 1.002  # the search stops when no mix can be faster by more than this ratio
_FIRST_TREES = 64
_MOST_ROUNDS = 300
# Dual values jump about. So each round also tries them blended with the best prices so far.
_BLENDS = (0.0, 0.5, 0.8, 0.95)


def can_search(topology: Topology) -> bool:
    """Return whether `best_mix` is quick here: the network is small, or its bound is exact."""
    members = len(topology.live_ranks) + len(topology.helpers)
    return members <= MAX_MEMBERS or topology.allreduce_bottleneck.is_tightest


def best_mix(topology: Topology) -> float:
    """Return the seconds per byte that an allreduce takes on the best mix of trees found.

    The live ranks must be connected. Each tree that the search adds is the cheapest over the ranks
    alone, or over the ranks and all helpers. So with several helpers, a better mix may exist.
    """
    bottleneck = topology.allreduce_bottleneck
    if bottleneck.is_tightest:
        return bottleneck.seconds_per_byte
    packed = packings(topology, Direction(up=True, down=True), helpers=True)
    first = packed.trees(_FIRST_TREES)
    if packed.seconds_per_byte(first) <= bottleneck.seconds_per_byte * TOLERANCE:
        return packed.seconds_per_byte(first)

    fastest = float(topology.bandwidth.max())
    capacity = np.repeat(topology.bandwidth, 2) / fastest
    program = _Program(capacity)
    for tree in first:
        program.add(tree.load)
    overlay = routed_overlay(topology, helpers=True, thinned=False)
    ceiling, best_prices = 1 / bottleneck.seconds_per_byte / fastest, None
    lowest = np.inf  # the lowest ceiling on the rate that any prices have proved
    for _ in range(_MOST_ROUNDS):
        rate, duals = program.solve()
        if rate * TOLERANCE >= min(ceiling, lowest):
            break
        for blend in _BLENDS:
            prices = duals if best_prices is None else blend * best_prices + (1 - blend) * duals
            load = _cheapest_load(overlay, prices)
            program.add(load)
            # Every tree pays at least `cost`, and all links together are worth prices @ capacity.
            if (cost := prices @ load) > 0 and prices @ capacity / cost < lowest:
                lowest, best_prices = prices @ capacity / cost, prices / cost
    return 1 / rate / fastest


class _Program:
    """This linear program maximises the sum of the trees' rates, within the links' capacities."""

    def __init__(self, capacity: Floats) -> None:
        import highspy

        self._solver = highspy.Highs()
        self._solver.silent()
        self._solver.setOptionValue("threads", 1)
        for limit in capacity:
            self._solver.addRow(-np.inf, limit, 0, np.empty(0, np.int32), np.empty(0))

    def add(self, load: np.ndarray) -> None:
        """Add a tree as a new variable. The tree's data crosses directed link i `load[i]` times."""
        links = np.flatnonzero(load).astype(np.int32)
        self._solver.addCol(-1.0, 0.0, np.inf, len(links), links, load[links].astype(float))

    def solve(self) -> tuple[float, Floats]:
        """Return the best total rate of the trees so far, and the price of each link."""
        self._solver.run()
        solution = self._solver.getSolution()
        return sum(solution.col_value), np.abs(solution.row_dual)


def _cheapest_load(overlay: Overlay, prices: Floats) -> np.ndarray:
    """Find the cheapest tree at the links' `prices`, and return its crossings of each link."""
    from scipy.sparse.csgraph import minimum_spanning_tree

    pair_of = overlay.arcs // 2
    costs = np.zeros((len(overlay.members),) * 2)
    # SciPy takes 0 to mean no edge. Adding 1 to all edges does not change which tree is cheapest.
    costs[tuple(overlay.pairs.T)] = 1 + np.bincount(pair_of, prices[overlay.links])
    loads = []
    for members in {overlay.ranks, len(overlay.members)}:
        tree = np.zeros_like(costs)
        tree[:members, :members] = minimum_spanning_tree(costs[:members, :members]).toarray()
        is_used = (tree + tree.T)[tuple(overlay.pairs.T)] > 0
        if is_used.sum() == members - 1:
            loads.append(np.bincount(overlay.links[is_used[pair_of]], minlength=len(prices)))
    return min(loads, key=lambda load: prices @ load)
