"""Barrier: no rank returns until every rank has called.

A schedule for a barrier is an allreduce of one element, the token, with the operator max. So the
checker proves that every rank's token reaches every other rank. A token may arrive twice, because
that does not change a maximum.
"""

from typing import Any

from allreduce_bench.collectives.kind import EVERY, Kind, Source
from allreduce_bench.topology.bounds import NO_BOTTLENECK, Bottleneck
from allreduce_bench.topology.graph import Topology


class Barrier(Kind):
    name = title = "barrier"
    reduces = is_replicated = True
    has_data = False

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(EVERY, block)

    def operator(self, asked: str) -> str:
        return "max"

    def length(self, count: int, ranks: int) -> int:
        return 1

    def busbw_factor(self, ranks: Any) -> Any:
        return 0 * ranks

    def bottleneck(self, topology: Topology) -> Bottleneck:
        return NO_BOTTLENECK
