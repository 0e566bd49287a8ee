"""Sendrecv: every rank sends its vector to the rank a fixed distance further on."""

from dataclasses import dataclass, replace
from typing import Any, Self

from allreduce_bench.collectives.kind import Kind, Source
from allreduce_bench.topology.graph import Topology

HALF = 0  # this `distance` stands for half the number of live ranks, rounded down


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
        """Return this sendrecv with the distance to use on a ring of the live ranks of `topology`.

        HALF is replaced by a number. If ranks have died, and the distance is no longer less than
        the number of live ranks, it is shortened to the longest distance on their ring.
        """
        live = len(topology.live_ranks)
        if self.distance == HALF:
            return replace(self, distance=max(1, live // 2))
        if topology.dead_nodes and self.distance >= live:
            return replace(self, distance=max(1, live - 1))
        return self
