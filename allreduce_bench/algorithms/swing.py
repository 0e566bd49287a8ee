"""Swing: partners swing between the two sides of a ring, so they stay closer than in doubling.

Source: our reconstruction of De Sensi, Bonato, Saam and Hoefler, NSDI 2024.
Restrictions: with `form=bandwidth`, a rank count above 4,096 must be a power of 2.
Cost, for p ranks (a power of 2) with M bytes each: `form=latency` takes log₂p steps, and a rank
sends M bytes in each. `form=bandwidth` takes 2 log₂p steps, and a rank sends 2M(p−1)/p in total.
"""

from functools import partial
from typing import Literal

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.schedule.combinators import parallel
from allreduce_bench.schedule.exchanges import Peers, exchanging, in_turns, scattering
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group


def _line(sign: int, size: int) -> Peers:
    """Return Swing's peers on a ring of `size`. `sign` is the direction of rank 0's first step."""
    rank, even = np.arange(size), size - size % 2
    step_count = (even - 1).bit_length() if size > 1 else 0
    distances = [(1 - (-2) ** (step + 1)) // 3 for step in range(step_count)]
    side = sign * (1 - rank % 2 * 2)
    steps = [[np.where(rank < even, (rank + side * far) % even, rank)] for far in distances]
    if size % 2 and steps:
        # The last rank has no partner. In the first step it collects its own shard from all ranks,
        # and sends its other shards to rank 0 and that rank's partner.
        pair = (np.where(rank < even, rank, each) for each in (0, steps[0][0][0]))
        steps[0] = [np.full(size, even), *steps[0], *pair]
    return steps


@algorithm
def swing(
    group: Group, context: Context, form: Literal["latency", "bandwidth"] | None = None
) -> Plan:
    """Swing: as few steps as doubling or halving, over shorter distances on a torus."""
    grid = context.grid
    signs = (1, -1) if context.topology.grid and max(grid) > 2 else (1,)
    ports = [(partial(_line, sign), axis) for axis in range(len(grid)) for sign in signs]
    plans = []
    if form != "bandwidth":
        lanes = [exchanging(grid, line, 2, axis) for line, axis in ports]
        plans.append(planned("swing:form=latency", parallel(lanes), group, same_bits=False))
    if form != "latency":
        lanes = [scattering(in_turns(grid, line, axis), len(group)) for line, axis in ports]
        plans.append(planned("swing:form=bandwidth", parallel(lanes), group))
    return context.fastest(*plans)
