"""Keeps the trees that were packed for a network, so that all sizes and plans share the work."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.overlay import routed_overlay
from allreduce_bench.topology.packing import BALANCED, SHALLOW, Direction, Packer, SpanningTree

_CLOSE_ENOUGH = 1.015  # a packing that takes at most this many times the bound is not improved
_FEWEST, _MOST = 32, 256  # the number of trees doubles in this range, until it is close enough
_PRICINGS = (SHALLOW, SHALLOW, BALANCED, BALANCED)  # of the passes that grow all trees again
_QUIET_SECONDS = 3.0  # between two reports of progress
_log = logging.getLogger(__name__)


class Packings:
    """This class finds and caches sets of trees for one network and one collective.

    A packing is a set of trees that share the links evenly. One is kept for each number of trees.
    """

    def __init__(self, topology: Topology, direction: Direction, helpers: bool) -> None:
        self.packer = Packer(routed_overlay(topology, helpers), topology.bandwidth, direction)
        self.unit = 1  # every number of trees is a multiple of this
        if direction.root is not None:
            self.bound = topology.broadcast_bottleneck.seconds_per_byte
            self._first_count = _links_worth(topology, self.bound)
        elif direction.up and direction.down:
            self.bound = topology.allreduce_bottleneck.seconds_per_byte
            self._first_count = 1
        else:  # in a reduce-scatter or an all-gather, each rank is the root of equally many trees
            self.bound = topology.gather_bottleneck.seconds_per_byte
            self._first_count = self.unit = self.packer.overlay.ranks
        self._fastest = float(topology.bandwidth.max(initial=1))
        self._trees: dict[int, list[SpanningTree]] = {}
        self._unreported = 0.0  # the seconds of work since the last report

    def trees(self, count: int) -> list[SpanningTree]:
        """Return `count` trees that share the links evenly.

        For a reduce-scatter or an all-gather, the trees are sorted by their roots.
        """
        if count not in self._trees:
            trees = self._packed(count)
            self._trees[count] = (
                sorted(trees, key=lambda tree: tree.root) if self.unit > 1 else trees
            )
        return self._trees[count]

    def seconds_per_byte(self, trees: list[SpanningTree]) -> float:
        """Return the time that the busiest link needs if `trees` share a vector of one byte."""
        return self.packer.busiest(self.packer.load_of(trees)) / len(trees) / self._fastest

    def best_count(self, most: int) -> int:
        """Return how many trees to use, given that the message is long enough for `most` trees.

        The counts that are considered start at the fewest trees that could reach the bound, and
        then double. The result is the first count of at least _FEWEST whose trees come close to the
        bound. If there is none, the result is the largest count allowed.
        """
        counts = [max(self.unit, min(self._first_count, most))]
        while 2 * counts[-1] <= min(most, max(_MOST, 2 * self.unit)):
            counts.append(2 * counts[-1])
        tried = [count for count in counts[:-1] if count >= _FEWEST]
        return next((count for count in tried if self._is_close(self.trees(count))), counts[-1])

    def _is_close(self, trees: list[SpanningTree]) -> bool:
        return self.seconds_per_byte(trees) <= _CLOSE_ENOUGH * self.bound

    def _packed(self, count: int) -> list[SpanningTree]:
        first = islice(self.packer.further([], SHALLOW), count)
        best = trees = list(self._reporting(first, count, 1))
        for turn, pricing in enumerate(_PRICINGS, 1):
            if self._is_close(best):
                break
            trees = list(
                self._reporting(self.packer.regrown(trees, pricing, turn), count, turn + 1)
            )
            best = min(best, trees, key=self.seconds_per_byte)
        return best

    def _reporting(
        self, trees: Iterable[SpanningTree], count: int, turn: int
    ) -> Iterator[SpanningTree]:
        """Yield `trees` unchanged, and log the planning's progress every few seconds."""
        last = time.monotonic()
        for number, tree in enumerate(trees, 1):
            yield tree
            now = time.monotonic()
            self._unreported, last = self._unreported + now - last, now
            if self._unreported > _QUIET_SECONDS:
                self._unreported = 0.0
                _log.info(
                    f"Planning forest: tree {number} of {count}, in pass {turn} of at most "
                    f"{len(_PRICINGS) + 1}"
                )


def _links_worth(topology: Topology, seconds_per_byte: float) -> int:
    """Return the fewest trees that could carry a broadcast or a reduce at its bound.

    `seconds_per_byte` is the bound. The result is the bound's bandwidth divided by that of the
    slowest link, so that each tree runs at the full speed of such a link (Edmonds). If that ratio
    is not a whole number, or is above _FEWEST, return 1.
    """
    slowest = float(topology.wiring.bandwidth.min(initial=math.inf))
    links = 1 / (seconds_per_byte * slowest) if seconds_per_byte else 1.0
    is_whole = math.isclose(links, round(links), rel_tol=1e-6)
    return round(links) if is_whole and 1 <= round(links) <= _FEWEST else 1


@dataclass(frozen=True)
class _Network:
    """This is the key of the cache of packings. It compares routes, bandwidths and damage.

    Costs such as latency are not compared, because they do not change the trees.
    """

    facts: tuple[object, ...]
    topology: Topology = field(compare=False)  # keeps the router alive, whose id is a fact


def packings(topology: Topology, direction: Direction, helpers: bool) -> Packings:
    """Return the object that finds and caches the trees of `topology`.

    Recent networks get the same object again. The trees may use the topology's helpers if `helpers`
    is true.
    """
    damage = topology.dead_nodes, topology.dead_links
    facts = id(topology.router), topology.bandwidth.tobytes(), topology.members, damage
    return _packings(_Network(facts, topology), direction, helpers and bool(topology.helpers))


@lru_cache(maxsize=32)
def _packings(network: _Network, direction: Direction, helpers: bool) -> Packings:
    return Packings(network.topology, direction, helpers)
