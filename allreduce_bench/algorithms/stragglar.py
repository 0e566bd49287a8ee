"""StragglAR: the other ranks reduce-scatter while one rank is late, so less is left to do after it.

The p − 1 early ranks each come to own one chunk. In round r, the late rank and the owner of chunk r
swap that chunk, and both finish it. Meanwhile every finished chunk doubles its holders in each
round. No rank sends or receives more than one chunk in a round.

Source: Devraj et al., arXiv:2505.23523. The pairing in `_in_rounds` is our own, and so is
`_in_pieces`, which stands in for the rounds where p is not a power of two.
Restrictions: it has only an allreduce and a barrier, and needs a route between every two ranks.
Cost: p − 2 steps before the late rank arrives. Then p + log₂p − 2 rounds of M/(p−1) bytes each,
with 2·log₂p − 2 steps of short signals between them. In c pieces, it is c + 1 steps of M/c bytes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np

from allreduce_bench.algorithms.ring import ring_reduce_scatter
from allreduce_bench.algorithms.shared.context import (
    Context,
    algorithm,
    best_chunks,
    planned,
    within,
)
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.halves import HALVES, ROOTED
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints, Move, Schedule, add, copy
from allreduce_bench.topology.graph import MAX_RANKS

_MOST_TRANSFERS = 1 << 22  # the number of pieces is capped to stay below this many transfers


@algorithm(without=[*HALVES, *ROOTED])
def stragglar(
    group: Group, context: Context, late: Annotated[int, within(0, MAX_RANKS - 1)] | None = None
) -> Plan:
    """The early ranks reduce-scatter while one rank is late."""
    ranks, late = len(group), _late_rank(context, late)
    # From here on, member 0 is the late rank.
    order = group.reorder(np.argsort(group.node != late, kind="stable"))
    name = f"stragglar:late={late}"
    if ranks.bit_count() == 1:
        return planned(name, _in_rounds, order)
    most = min(group.count // ranks, _MOST_TRANSFERS // ranks**2)
    per_step = context.costs.latency + ranks * context.overhead
    pieces = best_chunks(context.size(group) / context.bandwidth, per_step, most)
    return planned(f"{name}, in {pieces} pieces", partial(_in_pieces, pieces=pieces), order)


def _late_rank(context: Context, named: int | None) -> int:
    """Return the rank to treat as late.

    That is the rank `named` by the user, if it is alive. Otherwise it is the rank that is known to
    arrive last, or the live rank with the highest number if none is late.
    """
    topology, late = context.topology, context.late
    if named is not None and named >= topology.ranks:
        raise Unsupported(f"stragglar: there is no rank {named}; use 0 to {topology.ranks - 1}")
    if named is not None and named in topology.live_ranks:
        return named
    return max(late, key=late.__getitem__, default=int(topology.live_ranks[-1]))


def _in_rounds(group: Group) -> Schedule:
    """Yield the paper's steps, for a group whose size is a power of two. Member 0 is late.

    In round r, member x is paired with member x ^ masks[r]. The masks take every value but 0 once,
    so the late member 0 meets each owner. Any log₂p masks in a row are linearly independent, so a
    chunk meets new members in each round until all have it.
    """
    if (chunks := len(group) - 1) == 0:
        return
    bits, member = chunks.bit_length(), np.arange(len(group))
    masks = _masks(bits)
    yield from ring_reduce_scatter(group[masks])
    newest = np.full(len(group), -1)  # the chunk that each member passes on
    rounds = chunks + bits - 1
    for number in range(rounds):
        mask = int(masks[number % chunks])
        partner = member ^ mask
        newest[0] = min(number, chunks - 1)
        sends = (newest >= 0) & (partner != 0)
        moves = []
        if number < chunks:
            sends[0] = False
            moves.append(add(group[[0, mask]].part(number, chunks), to=group[[mask, 0]]))
        sent = group[sends].part(newest[sends], chunks)
        yield [*moves, copy(sent, to=group[partner[sends]])]

        # Steps are not barriers. A member that receives nothing in a round would start its next
        # send at once, and take the link from a chunk that is needed sooner. So it gets a signal.
        one_way = sends & ~sends[partner]
        answers = group[partner[one_way]].part(newest[one_way], chunks)
        signals = [_signal(answers, group[one_way])] if one_way.any() else []
        if number < bits - 1:  # the next owner has not received anything yet
            signals.append(_signal(group[0].part(0, chunks), group[int(masks[number + 1])]))
        if signals and number < rounds - 1:
            yield signals
        newest = np.maximum(newest, newest[partner])


def _signal(finished: Group, to: Group) -> Move:
    """Return a tiny message that makes its receiver wait, but changes no result.

    It copies the first element of a span that is already fully reduced.
    """
    return copy(replace(finished, hi=np.minimum(finished.lo + 1, finished.hi)), to=to)


def _masks(bits: int) -> Ints:
    """Return the numbers 1 to 2**bits − 1, in the order of a linear-feedback shift register."""

    def states(feedback: int) -> Iterator[int]:
        state = 1
        while True:
            yield state
            state <<= 1
            if state >> bits:
                state ^= feedback
            if state == 1:
                return

    cycles = (list(states(feedback)) for feedback in range((1 << bits) + 1, 2 << bits, 2))
    return np.array(next(cycle for cycle in cycles if len(cycle) == (1 << bits) - 1))


def _in_pieces(group: Group, pieces: int) -> Schedule:
    """Yield a pipelined variant of the algorithm, for a group of any size. Member 0 is late.

    The early members reduce-scatter, so that each owns one chunk. In each later step, member 0
    sends every owner one piece of that chunk. The owner adds the piece, and sends the sum to all
    other members in the next step.
    """
    owners = group[1:]
    chunks = owners.shard()
    yield from ring_reduce_scatter(owners)
    for step in range(pieces + 1):
        moves = []
        if step < pieces:
            moves.append(add(group[0].within(chunks.part(step, pieces)), to=owners))
        if step > 0:
            sums = chunks.part(step - 1, pieces)
            moves += [copy(sums, to=group.shift(n)[1:]) for n in range(1, len(group))]
        yield moves
