"""What the live ranks must end with, and how far a value is from that."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.plan import Layout
from allreduce_bench.schedule.steps import Ints
from allreduce_bench.schedule.values import Expressions, Values, members


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """Ascending numbers as '0-3,6' or '1,3,…,63', cut short after `most` runs."""
    listed = list(numbers)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(listed), lambda p: p[1] - p[0])]
    if len(runs) > 4 and len({b - a for a, b in pairwise(listed)}) == 1:
        return f"{listed[0]},{listed[1]},…,{listed[-1]}"
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    rest = sum(map(len, runs[most:]))
    return ",".join(words[:most]) + f" and {rest:,} more" * bool(rest)


class Held(NamedTuple):
    """Whose contributions a value holds. Each field is a set of nodes, as bits."""

    once: int  # at least
    twice: int
    missing: int
    foreign: int  # what these had before they received anything, which is no contribution

    @property
    def spoiled(self) -> bool:
        """Whether no further addition can make it right."""
        return bool(self.twice or (self.foreign and self.once))

    def __str__(self) -> str:
        if not self.once:
            return "."
        whole = not self.missing and self.once.bit_count() > 1
        again = f"+{ranges(members(self.twice))}" * bool(self.twice)
        return ("all" if whole else ranges(members(self.once))) + again + "+?" * bool(self.foreign)


@dataclass(frozen=True, eq=False)
class Goal:
    kind: Kind
    live: Ints
    layout: Layout | None
    one_order: bool

    def owners(self, starts: Ints) -> Ints:
        """Of the pieces that start there, as places among the live ranks."""
        assert self.layout
        edges, at = self.layout.edges, self.layout.at
        return at[np.searchsorted(edges, starts, "right") - 1] // (edges[-1] // len(self.live))

    def missed(self, sums: NDArray, starts: Ints, values: Values) -> NDArray[np.bool_]:
        """Whether each live rank lacks something that it is owed, piece by piece."""
        if not self.kind.reduces:
            return sums != values.inputs[self.live[self.owners(starts)]]
        if not self.kind.gathers:
            owed = self.owners(starts), np.arange(len(starts))
            missed = np.zeros(sums.shape, bool)
            missed[owed] = ~values.are_complete(sums[owed])
            return missed
        if self.one_order:
            return ~values.are_complete(sums[0]) | (sums != sums[0])
        return ~values.are_complete(sums)

    def wanted(self, element: int, values: Expressions) -> int:
        """The ranks that contribute to an element, as bits."""
        if self.kind.reduces:
            return values.wanted
        return 1 << int(self.live[self.owners(np.array([element]))[0]])


def held(values: Expressions, tree: int, wanted: int) -> Held:
    once, twice = values.contents(tree)
    return Held(once & wanted, twice & wanted, wanted & ~once, once & ~wanted)
