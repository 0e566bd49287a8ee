"""Lay a node's input, output and scratch end to end, so that they can be shown as one row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from allreduce_bench.schedule.addresses import SPACE
from allreduce_bench.schedule.goal import Goal
from allreduce_bench.schedule.steps import BufferName, Ints, Move, Schedule


@dataclass(frozen=True, eq=False)
class Strip:
    """A strip numbers the elements of a node's three buffers as if they were one long buffer.

    The input comes first, then the output, and then scratch. The input and the output each get as
    much room as they need on any rank.
    """

    starts: Ints  # the offset in the strip at which each BufferName starts
    edges: Ints  # where a block of some rank's input or output starts or ends

    @staticmethod
    def of(goal: Goal) -> "Strip":
        kind, ranks = goal.kind, len(goal.live)
        given, owed = (
            np.unique(np.concatenate([edges(rank, ranks, goal.count) for rank in range(ranks)]))
            for edges in (kind.input_edges, kind.output_edges)
        )
        starts = np.array([0, 0, given[-1], given[-1] + owed[-1]])
        return Strip(starts, np.union1d(given, given[-1] + owed))

    def laid_out(self, start: Callable[[], Schedule]) -> Schedule:
        """Yield the steps of `start()`, with every offset counted from the start of the strip."""
        for step in start():
            yield list(map(self._laid_out, step))

    def _laid_out(self, move: Move) -> Move:
        assert move.dst_lo is not None
        source, target = self.starts[move.src_buffer], self.starts[move.dst_buffer]
        return move._replace(lo=move.lo + source, hi=move.hi + source, dst_lo=move.dst_lo + target)

    def offset_of(self, address: int) -> int:
        buffer, offset = divmod(address, SPACE)
        return int(self.starts[buffer]) + offset

    def buffers_at(self, offsets: Ints) -> list[BufferName]:
        return [BufferName(n) for n in np.searchsorted(self.starts, offsets, "right") - 1]

    def addresses(self, offsets: Ints) -> Ints:
        buffers = np.array(self.buffers_at(offsets), np.int64)
        return buffers * SPACE + offsets - self.starts[buffers]
