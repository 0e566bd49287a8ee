"""Trivance: each step uses both directions of a ring, so distances triple.

Source: our reconstruction of Jürß, Addanki and Schmid, arXiv:2602.17254.
Restrictions: with `form=bandwidth`, a rank count above 4,096 must be a power of 3.
Cost, for p ranks (a power of 3) with M bytes each: `form=latency` takes log₃p steps, and a rank
sends 2M bytes in each. `form=bandwidth` takes 2 log₃p steps, and a rank sends 2M(p−1)/p in total.
"""

from typing import Literal

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.schedule.combinators import parallel
from allreduce_bench.schedule.exchanges import Peers, exchanging, in_turns, scattering
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group


def _line(size: int) -> Peers:
    """Return Trivance's peers on a ring of `size`. The last distance shrinks to fit the ring."""
    spans = [3**step for step in range(size.bit_length()) if 3**step < size]
    distances = [min(span, -((span - size) // 2)) for span in spans]
    sides = (1, -1)[: size - 1]
    return [[(np.arange(size) + side * far) % size for side in sides] for far in distances]


@algorithm
def trivance(
    group: Group, context: Context, form: Literal["latency", "bandwidth"] | None = None
) -> Plan:
    """Trivance: both neighbours at 1, 3, 9, …, in ⌈log₃p⌉ steps."""
    grid, plans = context.grid, []
    if form != "bandwidth":
        lanes = [exchanging(grid, _line, 3, axis) for axis in range(len(grid))]
        plans.append(planned("trivance:form=latency", parallel(lanes), group, same_bits=False))
    if form != "latency":
        lanes = [scattering(in_turns(grid, _line, axis), len(group)) for axis in range(len(grid))]
        plans.append(planned("trivance:form=bandwidth", parallel(lanes), group))
    return context.fastest(*plans)
