"""The schedule of a barrier, which also serves ranks that only compare their calls."""

from collections.abc import Sequence

from allreduce_bench.plan.planner import Part
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, copy


def meeting(ranks: Sequence[int]) -> Part:
    """After log₂p steps on one element, each rank has heard from every other, directly or not."""
    group = Group.of(ranks, 1)
    distances = [1 << step for step in range((len(ranks) - 1).bit_length())]
    steps = [[copy(group, group.shift(distance))] for distance in distances]
    return Part(Plan("", (lambda: steps,)), 1)
