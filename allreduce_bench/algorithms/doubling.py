"""Recursive doubling: partners at distance 1, 2, 4, … exchange their whole vectors.

Source: Thakur, Rabenseifner and Gropp's account of MPICH. Restrictions: none.
Cost: log₂p steps, each sending M. Ranks beyond a power of two fold in and out: two more steps.

The broadcast and the reduce follow a binomial tree: ⌈log₂p⌉ steps, each sending M, at any p.
"""

import numpy as np

from allreduce_bench.algorithms.rmult import multiplying
from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.algorithms.shared.rooted import root_of
from allreduce_bench.schedule.combinators import folded
from allreduce_bench.schedule.halves import HALVES, ROOTED
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Schedule, add, copy


@algorithm(collectives=["allreduce", *ROOTED], without=HALVES)
def doubling(group: Group, context: Context) -> Plan:
    """Recursive doubling: whole vectors, in log₂p steps; with a root, a binomial tree."""
    if context.collective.name in ROOTED:
        binomial = _reduce if context.collective.reduces else _broadcast
        return planned("doubling", binomial, _root_first(group, root_of(group, context)))
    stages = len(group).bit_length() - 1
    plan = planned("doubling", folded(1 << stages, multiplying([2] * stages)), group)
    return plan if len(group) == 1 << stages else plan.remarked(f"folded to {1 << stages}")


def _root_first(group: Group, root: int) -> Group:
    """Return the group in an order that begins with the member `root`.

    If the group's size is a power of two, members that exchange data still differ in one bit of
    their old numbers. So they are neighbours on a hypercube.
    """
    member = np.arange(len(group))
    is_power = len(group).bit_count() == 1
    return group.reorder(member ^ root if is_power else (member + root) % len(group))


def _distances(members: int) -> list[int]:
    return [1 << step for step in range((members - 1).bit_length())]


def _broadcast(group: Group) -> Schedule:
    """Yield the steps that copy member 0's span to all members, along a binomial tree.

    The first step covers the longest distance.
    """
    for far in reversed(_distances(len(group))):
        yield [copy(group[: -far : 2 * far], to=group[far :: 2 * far])]


def _reduce(group: Group) -> Schedule:
    """Yield the steps after which member 0 holds the sum of all spans."""
    for far in _distances(len(group)):
        yield [add(group[far :: 2 * far], to=group[: -far : 2 * far])]
