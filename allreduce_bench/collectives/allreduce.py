"""Allreduce: every rank gets the reduction of all ranks' vectors."""

from typing import Any

from allreduce_bench.collectives.kind import EVERY, Kind, Source
from allreduce_bench.topology.bounds import Bottleneck
from allreduce_bench.topology.graph import Topology


class Allreduce(Kind):
    name = title = "allreduce"
    aliases = ("all_reduce",)
    reduces = is_replicated = True

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(EVERY, block)

    def busbw_factor(self, ranks: Any) -> Any:
        return 2 * (ranks - 1) / ranks

    def bottleneck(self, topology: Topology) -> Bottleneck:
        return topology.allreduce_bottleneck
