"""Sendrecv: every rank sends its vector to the rank a fixed distance further on."""

from dataclasses import dataclass, replace
from typing import Any, Self

from allreduce_bench.collectives.kind import Kind, Source
from allreduce_bench.topology.graph import Topology

HALF = 0  # as a distance: half of the ranks that take part, rounded down


@dataclass(frozen=True)
class Sendrecv(Kind):
    distance: int = 1  # the ranks form a ring, so the first follows the last

    name = title = "sendrecv"
    aliases = ("send_recv",)
    has_in_place = False

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source((rank - self.distance) % ranks, block)

    def peers(self, rank: int, ranks: int) -> tuple[int, int]:
        """Return the rank to which `rank` sends, and the rank from which it receives."""
        return (rank + self.distance) % ranks, (rank - self.distance) % ranks

    def on(self, topology: Topology) -> Self:
        """The live ranks close the ring. A distance that is now too long is shortened to fit."""
        live = len(topology.live_ranks)
        if self.distance == HALF:
            return replace(self, distance=max(1, live // 2))
        if topology.dead_nodes and self.distance >= live:
            return replace(self, distance=max(1, live - 1))
        return self
