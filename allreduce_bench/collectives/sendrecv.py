"""Sendrecv: every rank sends its vector to the rank a fixed distance further on."""

from dataclasses import dataclass
from typing import Any

from allreduce_bench.collectives.kind import Kind, Source


@dataclass(frozen=True)
class Sendrecv(Kind):
    distance: int = 1  # the ranks form a ring, so the first follows the last

    name = title = "sendrecv"
    aliases = ("send_recv",)
    has_in_place = False

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source((rank - self.distance) % ranks, block)
