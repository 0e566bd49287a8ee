"""The schedule that sends each block of each output straight from the rank that has it."""

import numpy as np

from allreduce_bench.collectives import Kind
from allreduce_bench.schedule.steps import Group, Move, copy


def direct_copies(group: Group, kind: Kind) -> Move:
    """Return one move that does all of `kind`, a collective that does not reduce.

    Each rank sends to the next rank first, then to the one after it, and so on. So the ranks do not
    all start with the same receiver.
    """
    in_order, owed = group[np.argsort(group.node)], kind.deliveries(len(group), group.count)
    by_distance = np.argsort((owed.rank - owed.source) % len(group), kind="stable")
    dst, lo, hi, src, element = (column[by_distance] for column in owed)
    return copy(in_order[src].input(element, element + hi - lo), to=in_order[dst].output(lo, hi))
