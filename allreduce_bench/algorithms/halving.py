"""Recursive halving to reduce-scatter, then recursive doubling to all-gather.

Source: Rabenseifner. Restrictions: none.
Cost: 2·log₂p steps; each of the p ranks sends 2M(p−1)/p bytes, for a vector of M bytes.

If p is not a power of two, each extra rank first sends its vector to a partner, and gets the result
back at the end. That adds two steps, and each partner sends M more bytes. For such a p, a
reduce-scatter ends with a step that sends each block to its owner, and an all-gather starts with
the reverse of that step.

The broadcast is a binomial scatter and then the all-gather (van de Geijn), and the reduce is the
reduce-scatter and then a binomial gather. Both take 2·log₂p steps, and the root sends or receives
2M(p−1)/p.
"""

import numpy as np

from allreduce_bench.algorithms.ring import nested_rings
from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.schedule.combinators import folded, reordered
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group


@algorithm
def halving(group: Group, context: Context) -> Plan:
    """Rabenseifner's halving and doubling: a ring's volume in 2·log₂p steps."""
    stages = len(group).bit_length() - 1
    pattern = nested_rings([2] * stages)
    if context.collective.in_blocks:  # with its bits reversed, rank i ends with shard i
        pattern = reordered(np.arange(1 << stages).reshape([2] * stages).T.ravel(), pattern)
    plan = planned("halving", folded(1 << stages, pattern), group)
    return plan if len(group) == 1 << stages else plan.remarked(f"folded to {1 << stages}")
