"""All-to-all: block j of rank i's input becomes block i of rank j's output."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from allreduce_bench.collectives.kind import Kind, Source
from allreduce_bench.errors import Unsupported
from allreduce_bench.topology.bounds import NO_BOTTLENECK, Bottleneck
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.routing import Ints
from allreduce_bench.topology.unicast import EvenShares, Shares, unicast_bottleneck

Matrix = tuple[tuple[float, ...], ...]
_LONG = 1 << 40  # a count of elements so large that rounding the blocks' lengths changes nothing


@dataclass(frozen=True)
class Alltoall(Kind):
    # For uneven traffic, row i says how much rank i sends to each rank, in any unit. The rows are
    # scaled so that the rank that sends the most sends the call's `count` elements. An empty matrix
    # means that all blocks are equally long.
    matrix: Matrix = ()

    name, title = "alltoall", "all-to-all"
    aliases = ("all_to_all",)
    in_blocks = True
    has_in_place = False

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(block, rank)

    def busbw_factor(self, ranks: Any) -> Any:
        return (ranks - 1) / ranks

    def bottleneck(self, topology: Topology) -> Bottleneck:
        return self._bottleneck_at(topology, _LONG)

    def bound(self, topology: Topology, size: float, itemsize: int = 1) -> float:
        count = _LONG if self.is_even else int(size // itemsize)
        return self._bottleneck_at(topology, count).seconds(size)

    def _bottleneck_at(self, topology: Topology, count: int) -> Bottleneck:
        """Return the links that limit a call on `count` elements, and the bound that they give.

        `count` matters only with a matrix, where each block's length is rounded to whole elements.
        """
        live, known = topology.live_ranks, topology.other_bottlenecks
        if len(live) < 2 or not count:
            return NO_BOTTLENECK
        if (self, count) not in known:
            shares: Shares | EvenShares = EvenShares(live)
            if not self.is_even:
                lengths = self.block_lengths(len(live), count)
                src, dst = np.nonzero(lengths)
                shares = Shares(live[src], live[dst], lengths[src, dst] / count)
            known[self, count] = unicast_bottleneck(topology, shares)
        return known[self, count]

    def on(self, topology: Topology) -> Self:
        if self.is_even:
            return self
        members = topology.healthy.live_ranks
        if len(self.matrix) != len(members):
            raise Unsupported(
                f"the matrix has {len(self.matrix)} rows, but there are {len(members)} ranks"
            )
        live = np.searchsorted(members, topology.live_ranks).tolist()
        return replace(self, matrix=tuple(tuple(self.matrix[i][j] for j in live) for i in live))

    @property
    def is_even(self) -> bool:
        return not self.matrix

    def length(self, count: int, ranks: int) -> int:
        return super().length(count, ranks) if self.is_even else count

    def block_lengths(self, ranks: int, count: int) -> Ints:
        """Return a table in which entry [i, j] is how many elements rank i sends to rank j."""
        if self.is_even:
            return np.broadcast_to(count // ranks, (ranks, ranks))
        return _scaled(self.matrix, count)

    def input_edges(self, rank: int, ranks: int, count: int) -> Ints:
        return np.append(0, np.cumsum(self.block_lengths(ranks, count)[rank]))

    def output_edges(self, rank: int, ranks: int, count: int) -> Ints:
        return np.append(0, np.cumsum(self.block_lengths(ranks, count)[:, rank]))


@functools.lru_cache(maxsize=4)
def _scaled(matrix: Matrix, count: int) -> Ints:
    """Return `matrix` in whole elements, scaled so that its largest row adds up to `count`."""
    ends = np.cumsum(matrix, axis=1, dtype=float)
    return np.diff(np.rint(ends / (ends.max() or 1) * count).astype(np.int64), prepend=0)
