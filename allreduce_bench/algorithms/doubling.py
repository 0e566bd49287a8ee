"""Recursive doubling: partners at distance 1, 2, 4, … exchange their whole vectors.

Source: Thakur, Rabenseifner and Gropp's account of MPICH. Restrictions: none.
Cost: log₂p steps, each sending M. Ranks beyond a power of two fold in and out: two more steps.
"""

from allreduce_bench.algorithms.rmult import multiplying
from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.schedule.combinators import folded
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group


@algorithm
def doubling(group: Group, context: Context) -> Plan:
    """Recursive doubling: whole vectors, in log₂p steps."""
    stages = len(group).bit_length() - 1
    plan = planned("doubling", folded(1 << stages, multiplying([2] * stages)), group)
    return plan if len(group) == 1 << stages else plan.remarked(f"folded to {1 << stages}")
