"""Reduce: the root gets the reduction of all ranks' vectors."""

from typing import Any

from allreduce_bench.collectives.kind import EVERY, Rooted, Source
from allreduce_bench.topology.bounds import Bottleneck
from allreduce_bench.topology.graph import Topology


class Reduce(Rooted):
    name = title = "reduce"
    reduces = True

    def output_blocks(self, rank: int, ranks: int) -> range:
        return range(1 if rank == self.root else 0)

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(EVERY, block)

    def bottleneck(self, topology: Topology) -> Bottleneck:
        return topology.broadcast_bottleneck
