"""Broadcast: every rank gets the root's vector."""

from typing import Any

from allreduce_bench.collectives.kind import Rooted, Source
from allreduce_bench.topology.bounds import Bottleneck
from allreduce_bench.topology.graph import Topology


class Broadcast(Rooted):
    name = title = "broadcast"
    aliases = ("bcast",)
    is_replicated = True

    def input_blocks(self, rank: int, ranks: int) -> range:
        return range(1 if rank == self.root else 0)

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(self.root, block)

    def bottleneck(self, topology: Topology) -> Bottleneck:
        return topology.broadcast_bottleneck
