"""A toy collective: the first and the last rank swap their vectors, and so on inwards."""

from typing import Any

from allreduce_bench.collectives.kind import Kind, Source


class Mirror(Kind):
    name = title = "mirror"
    has_in_place = False

    def source(self, rank: Any, block: Any, ranks: int) -> Source:
        return Source(ranks - 1 - rank, block)
