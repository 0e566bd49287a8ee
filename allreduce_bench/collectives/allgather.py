"""All-gather: the input of rank i is block i of the vector, and every rank gets all blocks."""

from typing import Any

from allreduce_bench.collectives.kind import Kind, Source
from allreduce_bench.topology.bounds import Bottleneck
from allreduce_bench.topology.graph import Topology


class Allgather(Kind):
    name, title = "allgather", "all-gather"
    aliases = ("all_gather",)
    in_blocks = is_replicated = True

    def input_blocks(self, rank: int, ranks: int) -> range:
        return range(rank, rank + 1)

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(block, block)

    def busbw_factor(self, ranks: Any) -> Any:
        return (ranks - 1) / ranks

    def bottleneck(self, topology: Topology) -> Bottleneck:
        return topology.gather_bottleneck
