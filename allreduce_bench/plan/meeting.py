"""Build the schedule of a barrier. Ranks that only compare their calls use it too."""

from collections.abc import Sequence

from allreduce_bench.plan.planner import Part
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, copy


def meeting(ranks: Sequence[int]) -> Part:
    """Return ⌈log₂p⌉ steps on one element, after which each rank knows that all have come."""
    group = Group.of(ranks, 1)
    distances = [1 << step for step in range((len(ranks) - 1).bit_length())]
    steps = [[copy(group, group.shift(distance))] for distance in distances]
    return Part(Plan("", (lambda: steps,)), 1)
