"""Define the result that each live rank must end with, and describe how a wrong result differs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.plan import Layout, Plan
from allreduce_bench.schedule.steps import Ints
from allreduce_bench.schedule.values import Expressions, Values, members


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """Write ascending numbers as '0-3,6' or '1,3,…,63', with at most `most` ranges."""
    listed = list(numbers)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(listed), lambda p: p[1] - p[0])]
    if len(runs) > 4 and len({b - a for a, b in pairwise(listed)}) == 1:
        return f"{listed[0]},{listed[1]},…,{listed[-1]}"
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    rest = sum(map(len, runs[most:]))
    text = ",".join(words[:most])
    return f"{text} and {rest:,} more" if rest else text


def ranks_in_words(bits: int) -> str:
    """Write the ranks in a bit mask as 'rank 2' or 'ranks 0-3,6'."""
    return f"{'ranks' if bits.bit_count() > 1 else 'rank'} {ranges(members(bits))}"


class Held(NamedTuple):
    """This says whose inputs a partial sum holds, lacks or repeats.

    Each field but `element` is a bit mask of nodes.
    """

    once: int  # held at least once
    twice: int
    missing: int
    foreign: int  # nodes that must not contribute, but whose initial buffer is in the value
    element: int | None = None  # the value's offset in the inputs, if it now lies at another offset

    @property
    def spoiled(self) -> bool:
        """Whether the value is wrong in a way that no further addition can repair."""
        return bool(self.twice or (self.foreign and self.once))

    def __str__(self) -> str:
        """Return the ranks whose inputs the value holds: '0-3,6', or 'all', or '.' for none.

        Ranks whose input is counted twice follow after a '+'. A final '+?' means that the value
        also holds data from a node that must not contribute. If the value comes from another offset
        in the inputs, that offset follows after a '@'.
        """
        if not self.once:
            return "."
        whole = not self.missing and self.once.bit_count() > 1
        text = "all" if whole else ranges(members(self.once))
        if self.twice:
            text += f"+{ranges(members(self.twice))}"
        if self.foreign:
            text += "+?"
        return text if self.element is None else f"{text}@{self.element}"


@dataclass(frozen=True, eq=False)
class Goal:
    """A goal is the result that a collective must leave on the live ranks."""

    kind: Kind
    live: Ints
    count: int
    layout: Layout
    one_order: bool  # all ranks must add in the same order

    @staticmethod
    def of(plan: Plan, alternative: int, live: Ints, count: int, one_order: bool) -> "Goal":
        """Return the goal of the schedule of `plan` that has the index `alternative`."""
        kind = plan.collective
        layout = plan.layout(alternative) or Layout.in_order(count, kind.blocks(len(live)))
        return Goal(kind, live, count, layout, one_order)

    def blocks_at(self, starts: Ints) -> Ints:
        """Return, for each element in `starts`, the number of the vector's block that holds it.

        The elements are numbered as in the schedule, which `layout` maps to the caller's vector.
        """
        at = self.layout.at[np.searchsorted(self.layout.edges, starts, "right") - 1]
        return at // (self.count // self.kind.blocks(len(self.live)))

    @cached_property
    def _outputs(self) -> Ints:
        """A row (first, end) for each live rank, whose output holds the blocks [first, end)."""
        owed = (self.kind.output_blocks(rank, len(self.live)) for rank in range(len(self.live)))
        return np.array([(blocks.start, blocks.stop) for blocks in owed])

    @property
    def fits_one_vector(self) -> bool:
        """Whether the collective can be written with moves that name no buffers.

        That is so if each output block comes from the input block with the same number, as in an
        all-gather. It is not so in an all-to-all.
        """
        ranks = len(self.live)
        return all(
            self.kind.sources(rank, ranks).block.tolist() == [*self.kind.output_blocks(rank, ranks)]
            for rank in range(1 if self.kind.is_replicated else ranks)
        )

    def missed(self, sums: NDArray, starts: Ints, values: Values) -> NDArray[np.bool_]:
        """Return a mask of the wrong results, with a row per live rank and a column per piece.

        `sums` holds the final symbolic values in that same shape. A piece is a span of the buffer
        that no transfer divides, and `starts` gives the first element of each piece.
        """
        kind, ranks, block = self.kind, len(self.live), self.blocks_at(starts)
        if kind.reduces and kind.is_replicated and self.one_order:
            return ~values.are_complete(sums[0]) | (sums != sums[0])
        owed = (self._outputs[:, :1] <= block) & (block < self._outputs[:, 1:])
        if not kind.reduces:
            source = kind.source(np.arange(ranks)[:, None], block, ranks).rank
            return owed & (sums != values.inputs[self.live[source]])
        missed = np.zeros(sums.shape, bool)
        missed[owed] = ~values.are_complete(sums[owed])
        return missed

    def wanted(self, element: int, values: Expressions, rank: int = 0) -> int:
        """Return a bit mask of the ranks that must contribute to `element` of an output.

        The output is that of `live[rank]`.
        """
        if self.kind.reduces:
            return values.wanted
        (block,) = self.blocks_at(np.array([element]))
        return 1 << int(self.live[self.kind.source(rank, block, len(self.live)).rank])


def held(values: Expressions, tree: int, wanted: int) -> Held:
    """Return whose inputs the symbolic sum number `tree` holds, lacks or repeats.

    `wanted` is a bit mask of the ranks that must contribute.
    """
    once, twice = values.contents(tree)
    return Held(once & wanted, twice & wanted, wanted & ~once, once & ~wanted)
