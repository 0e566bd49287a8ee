"""Algorithms on a circulant graph, in which all ranks send the same distance in each step.

Source: Träff's non-pipelined reduce-scatter and allreduce, Bruck et al.'s all-to-all, and Hensgen,
Finkel and Manber's dissemination barrier. Restrictions: at most 2,048 ranks in an all-to-all.
Cost: the allreduce takes 2⌈log₂p⌉ steps, and each rank sends 2M(p−1)/p. The broadcast and the
reduce take no more steps than the allreduce. The all-to-all and the barrier take ⌈log₂p⌉ steps,
with one message from each rank. In the all-to-all a block is sent once for each 1 bit of the
distance to its receiver, so each rank sends M·log₂p/2 if p is a power of two.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.algorithms.shared.forwarding import forwarded
from allreduce_bench.collectives import BARRIER
from allreduce_bench.collectives.alltoall import Alltoall
from allreduce_bench.schedule.halves import halves
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints, Move, Schedule, add


@algorithm(collectives=["allreduce", "alltoall", "barrier"])
def circulant(group: Group, context: Context) -> Plan:
    """Log steps at any p: Träff's allreduce, Bruck's all-to-all, the dissemination barrier."""
    kind, ranks = context.collective, len(group)
    if isinstance(kind, Alltoall):
        return planned("circulant", forwarded(kind, ranks, [partial(_by_bits, ranks)]), group)
    if kind == BARRIER:
        return planned("circulant", dissemination, group)
    return planned("circulant", halves(_reduce_scatter), group)


def dissemination(group: Group, send: Callable[[Group, Group], Move] = add) -> Schedule:
    """Yield the ⌈log₂p⌉ steps of the dissemination barrier, made with the move `send`.

    In step k, every member sends to the member 2^k places on. Afterwards, each member's data has
    reached every other member. Unless p is a power of two, some of it arrives twice.
    """
    for step in range((len(group) - 1).bit_length()):
        yield [send(group, group.shift(1 << step))]


def _by_bits(members: int, src: Ints, dst: Ints) -> Iterator[Ints]:
    """Yield which member holds each block after each phase of Bruck's all-to-all.

    Block i goes from src[i] to dst[i]. In phase k, it moves 2^k places on if bit k is set in the
    distance between the two.
    """
    distance = (dst - src) % members
    for phase in range((members - 1).bit_length()):
        yield (src + (distance & (2 << phase) - 1)) % members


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
