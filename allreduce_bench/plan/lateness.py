"""The lower bound on a collective's time when some ranks arrive late."""

from allreduce_bench.collectives import Kind
from allreduce_bench.topology.graph import Topology


def bound_with_lateness(topology: Topology, size: int, kind: Kind) -> float:
    """Return a lower bound on a collective's seconds, counted from the first rank's arrival.

    The other ranks may do most of the work while they wait for a late one. So the lateness is not
    added to the links' bound, but only to the time that the late rank needs to send its own data.
    """
    bound = topology.bound(size, kind.halves)
    if not topology.late or not size or len(topology.live_ranks) < 2:
        return bound
    late = dict(topology.late)
    arrivals = {rank: late.get(rank, 0.0) for rank in topology.live_ranks.tolist()}
    first = min(arrivals.values())
    if not kind.reduces:  # the first ranks need the late rank's block
        needed = size / len(arrivals)
    elif not kind.gathers:  # they need its part of their own blocks
        needed = size / len(arrivals) * sum(arrival == first for arrival in arrivals.values())
    else:
        needed = size
    for rank, arrival in arrivals.items():
        if arrival > first:
            own_links = topology.live_links & (topology.links == rank).any(axis=1)
            if outflow := float(topology.bandwidth[own_links].sum()):
                bound = max(bound, arrival - first + needed / outflow)
    return bound
