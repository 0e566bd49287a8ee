"""Reduce-scatter: rank i gets the reduction of block i of all ranks' vectors."""

from typing import Any

from allreduce_bench.collectives.kind import EVERY, Kind, Source
from allreduce_bench.topology.bounds import Bottleneck
from allreduce_bench.topology.graph import Topology


class ReduceScatter(Kind):
    name, title = "reduce_scatter", "reduce-scatter"
    aliases = ("reducescatter", "reduce_scatter_block")
    reduces = in_blocks = True

    def output_blocks(self, rank: int, ranks: int) -> range:
        return range(rank, rank + 1)

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(EVERY, block)

    def busbw_factor(self, ranks: Any) -> Any:
        return (ranks - 1) / ranks

    def bottleneck(self, topology: Topology) -> Bottleneck:
        return topology.gather_bottleneck
