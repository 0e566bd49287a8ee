"""Build a fixed barrier schedule, for which no algorithm has to be chosen or planned.

The schedule also serves when ranks only need to check that they have all made the same call.
"""

from collections.abc import Sequence

from allreduce_bench.algorithms.circulant import dissemination
from allreduce_bench.plan.planner import Part
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, copy


def meeting(ranks: Sequence[int]) -> Part:
    """Return a dissemination barrier among `ranks`: ⌈log₂p⌉ steps that each send one element."""
    steps = list(dissemination(Group.of(ranks, 1), copy))
    return Part(Plan("", (lambda: steps,)), 1)
