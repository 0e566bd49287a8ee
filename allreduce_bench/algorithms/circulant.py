"""Halving and doubling on a circulant graph, which needs no power of two.

Source: Träff's non-pipelined reduce-scatter and allreduce. Restrictions: none.
Cost: 2⌈log₂p⌉ steps; each rank sends 2M(p−1)/p.
"""

from itertools import pairwise

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.schedule.halves import halves
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Schedule, add


@algorithm
def circulant(group: Group, context: Context) -> Plan:
    """Träff's circulant graph: a ring's volume in 2⌈log₂p⌉ steps, for any p."""
    return planned("circulant", halves(_reduce_scatter), group)


def _reduce_scatter(group: Group) -> Schedule:
    held = [len(group)]  # rank r is responsible for shards r … r + held − 1
    while held[-1] > 1:
        held.append((held[-1] + 1) // 2)
    for before, after in pairwise(held):
        yield [add(run, to=group.shift(after)) for run in _shards(group, after, before - after)]


def _shards(group: Group, offset: int, width: int) -> tuple[Group, Group]:
    """Return, for each member, the `width` shards that start `offset` after its own shard.

    These shards may wrap round the end of the buffer. So the result is two groups: one with the
    spans before the wrap, and one with the spans after it.
    """
    size = len(group)
    first = (np.arange(size) + offset) % size
    fitting = np.minimum(width, size - first)
    return group.part(first, size, fitting), group.part(0, size, width - fitting)
