"""The lower bound on a collective's time when some ranks arrive late."""

import numpy as np

from allreduce_bench.collectives import Kind
from allreduce_bench.collectives.kind import EVERY
from allreduce_bench.topology.graph import Topology


def bound_with_lateness(topology: Topology, kind: Kind, count: int, itemsize: int) -> float:
    """Return a lower bound on a collective's seconds, counted from the first rank's arrival.

    The other ranks may do most of the work while they wait for a late one. So the lateness is not
    added to the links' bound, but only to the time that the late rank needs to send its own data.
    If the only late rank has all the input, as the root of a broadcast does, nothing can start
    without it. Then the lateness is added to the links' bound.
    """
    bound = kind.bound(topology, count * itemsize, itemsize)
    if not topology.late or not count or not kind.has_data or len(topology.live_ranks) < 2:
        return bound
    late = dict(topology.late)
    arrivals = {rank: late.get(rank, 0.0) for rank in topology.live_ranks.tolist()}
    first = min(arrivals.values())
    early = [index for index, arrival in enumerate(arrivals.values()) if arrival == first]
    ranks = len(arrivals)
    if len(early) == ranks - 1 and not any(kind.input_blocks(rank, ranks) for rank in early):
        return max(arrivals.values()) - first + bound
    for index, (rank, arrival) in enumerate(arrivals.items()):
        if arrival > first and (needed := _needed_from(index, early, ranks, count, kind)):
            own_links = topology.live_links & (topology.links == rank).any(axis=1)
            if outflow := float(topology.bandwidth[own_links].sum()):
                bound = max(bound, arrival - first + needed * itemsize / outflow)
    return bound


def _needed_from(late: int, early: list[int], ranks: int, count: int, kind: Kind) -> int:
    """Return how many elements of the input of rank `late` the `early` ranks need."""
    given, is_needed = kind.input_blocks(late, ranks), np.zeros(kind.blocks(ranks), bool)
    for rank in early[:1] if kind.is_replicated else early:
        source, block = kind.sources(rank, ranks)
        is_needed[block[(source == late) | (source == EVERY)]] = True
    return int(
        np.diff(kind.input_edges(late, ranks, count))[is_needed[given.start : given.stop]].sum()
    )
