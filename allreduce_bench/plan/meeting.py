"""Build the schedule of a barrier.

The schedule also serves when ranks only need to check that they have all made the same call.
"""

from collections.abc import Sequence

from allreduce_bench.plan.planner import Part
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, copy


def meeting(ranks: Sequence[int]) -> Part:
    """Return a dissemination barrier among `ranks`: ⌈log₂p⌉ steps that each send one element."""
    group = Group.of(ranks, 1)
    distances = [1 << step for step in range((len(ranks) - 1).bit_length())]
    steps = [[copy(group, group.shift(distance))] for distance in distances]
    return Part(Plan("", (lambda: steps,)), 1)
