"""What belongs to a collective, whichever algorithm runs it.

Each works on one vector. Where a rank brings or is owed only a part of it, that is its block: the
i-th of p equal ones, for the i-th of the p ranks that take part.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kind:
    name: str  # as flags and rows have it
    title: str  # as sentences do
    reduces: bool = True  # a rank brings the whole vector, and not only its block
    gathers: bool = True  # a rank is owed the whole vector

    @property
    def halves(self) -> int:
        """How often an element must pass between all ranks."""
        return self.reduces + self.gathers

    def length(self, count: int, ranks: int) -> int:
        """`count` elements, rounded down to whole blocks where there are any."""
        return count if self.halves == 2 else count - count % ranks


ALLREDUCE = Kind("allreduce", "allreduce")
REDUCE_SCATTER = Kind("reduce_scatter", "reduce-scatter", gathers=False)
ALLGATHER = Kind("allgather", "all-gather", reduces=False)
COLLECTIVES = {kind.name: kind for kind in (ALLREDUCE, REDUCE_SCATTER, ALLGATHER)}
ALIASES = {"all_reduce": "allreduce", "all_gather": "allgather"}
ALIASES |= dict.fromkeys(("reducescatter", "reduce_scatter_block"), "reduce_scatter")
IN_PLACE, OUT_OF_PLACE = "in-place", "out-of-place"


def busbw(algbw: Any, ranks: Any, halves: Any = 2) -> Any:
    """The bus bandwidth on the ranks that took part, for numbers or arrays of them."""
    return algbw * halves * (ranks - 1) / ranks
