"""The facts about each collective that hold whichever algorithm runs it.

Every collective works on one vector. In a reduce-scatter or an all-gather, a rank's output or input
is only a part of that vector, called its block. Among p ranks, the vector is cut into p equal
blocks, and the i-th rank has the i-th block.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kind:
    """A kind of collective: allreduce, reduce-scatter or all-gather."""

    name: str  # as written in flags and result rows
    title: str  # as written in sentences
    reduces: bool = True  # whether a rank's input is the whole vector, not only its block
    gathers: bool = True  # whether a rank's output is the whole vector, not only its block

    @property
    def halves(self) -> int:
        """Return 2 for an allreduce, and 1 for a reduce-scatter or an all-gather.

        An allreduce can be made of two halves: a reduce-scatter and then an all-gather.
        """
        return self.reduces + self.gathers

    def length(self, count: int, ranks: int) -> int:
        """Return how many of `count` elements this collective can use on `ranks` ranks.

        An allreduce uses all of them. A reduce-scatter or an all-gather needs equal blocks, so
        `count` is rounded down to a multiple of `ranks`.
        """
        return count if self.halves == 2 else count - count % ranks


ALLREDUCE = Kind("allreduce", "allreduce")
REDUCE_SCATTER = Kind("reduce_scatter", "reduce-scatter", gathers=False)
ALLGATHER = Kind("allgather", "all-gather", reduces=False)
COLLECTIVES = {kind.name: kind for kind in (ALLREDUCE, REDUCE_SCATTER, ALLGATHER)}
ALIASES = {"all_reduce": "allreduce", "all_gather": "allgather"}
ALIASES |= dict.fromkeys(("reducescatter", "reduce_scatter_block"), "reduce_scatter")
IN_PLACE, OUT_OF_PLACE = "in-place", "out-of-place"


def busbw(algbw: Any, ranks: Any, halves: Any = 2) -> Any:
    """Convert algorithm bandwidth to bus bandwidth. The arguments may be numbers or arrays.

    `ranks` is the number of ranks that took part, and `halves` is `Kind.halves`.
    """
    return algbw * halves * (ranks - 1) / ranks
