"""The ring allreduce, and the ring patterns that other algorithms are made of.

Source: Patarasuk and Yuan's bandwidth-optimal ring. Restrictions: at most 4,096 ranks in an
all-to-all.
Cost: 2(p−1) steps; each rank sends 2M(p−1)/p.

A broadcast or a reduce is a pipelined chain along the ring: with C chunks it takes p + C − 2 steps,
and no rank sends more than M. An all-to-all is the pairwise exchange, with p−1 steps: in step s,
each rank sends M/p to the rank s places on. A sendrecv is a single step in which each rank sends M.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.algorithms.shared.direct import DIRECT, direct
from allreduce_bench.algorithms.shared.rooted import chain_tree, estimate, pipeline, root_of
from allreduce_bench.algorithms.shared.survivors import ranks_forward
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.combinators import nested
from allreduce_bench.schedule.halves import ROOTED, Halves, halves, wrapped
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints, Pattern, Schedule, add, copy
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.search import find_cycle


@algorithm(collectives=["allreduce", *DIRECT, *ROOTED])
def ring(group: Group, context: Context) -> Plan:
    """One ring, on a Hamiltonian cycle if there is one. Also a chain, and pairwise all-to-all."""
    kind = context.collective
    if kind.name in DIRECT:
        return planned("ring", direct(kind, context.topology, relays=True, in_turn=True), group)
    order, is_linked = ring_order(context.topology)
    members = Group.of(order, group.count)
    if kind.name in ROOTED:
        plan = _chain(members.shift(root_of(members, context)), context)
    else:
        plan = planned("ring", ring_allreduce, members)
    return plan if is_linked else plan.remarked("some hops routed")


def _chain(group: Group, context: Context) -> Plan:
    """Return the pipelined broadcast from the first member of `group`, or the reduce to it."""
    chain = chain_tree(len(group))[None]
    chunks = estimate(group, context, chain, 1 / context.bandwidth).chunks
    plan = planned("ring", pipeline(chain, chunks, context.collective.reduces), group)
    return plan.remarked(f"chain, {chunks} chunks" if chunks > 1 else "chain")


def ring_reduce_scatter(group: Group) -> Schedule:
    """Yield the steps after which member i holds the sum of shard i."""
    for step in range(1, len(group)):
        yield [add(group.shard(-step), to=group.shift(1))]


def ring_allgather(group: Group) -> Schedule:
    """Yield the steps that bring each member i's shard i to all members."""
    for step in range(len(group) - 1):
        yield [copy(group.shard(-step), to=group.shift(1))]


ring_allreduce = halves(ring_reduce_scatter, ring_allgather)


def nested_rings(sizes: Sequence[int]) -> Pattern:
    """Return an allreduce with one level of rings for each of `sizes`.

    The first level joins `sizes[0]` consecutive members. The next joins `sizes[1]` of those blocks,
    and so on.
    """
    if len(sizes) < 2:
        return ring_allreduce
    return nested(sizes[0], ring_reduce_scatter, nested_rings(sizes[1:]), ring_allgather)


def ring_along(walk: Ints) -> Pattern:
    """Return a ring allreduce that visits the members in the order `walk`.

    A member may appear more than once. It adds its input to a shard on the shard's first visit, and
    only relays the shard on later visits.
    """
    last_seen: dict[int, int] = {}
    since = np.empty_like(walk)  # hops since the walk last met this member
    for place, member in enumerate(walk.tolist() * 2):
        since[place % len(walk)] = place - last_seen.get(member, 0)
        last_seen[member] = place

    def sharing(widths: Ints) -> Halves:
        """Return a ring in which the walk's i-th stop owns `widths[i]` equal parts of the data."""

        def shards(stops: Group, step: int = 0) -> Group:
            firsts, parts = np.cumsum(widths) - widths, int(widths.sum())
            return stops.part(np.roll(firsts, step), parts, np.roll(widths, step))

        def scatter(stops: Group) -> Schedule:
            for step in range(1, len(stops)):
                spans, to, new = shards(stops, step), stops.shift(1), np.roll(since, -1) > step
                yield [add(spans[new], to=to[new]), copy(spans[~new], to=to[~new])]

        def gather(stops: Group) -> Schedule:
            return ([copy(shards(stops, n), to=stops.shift(1))] for n in range(len(stops) - 1))

        return halves(scatter, gather, shards)

    pattern = ring_allreduce
    if len(last_seen) < len(walk):
        # In an allreduce every stop owns a shard. In a half by itself all members must own equally
        # much, so only a member's first stop owns one.
        once = np.isin(np.arange(len(walk)), np.unique(walk, return_index=True)[1])
        pattern = replace(sharing(once.astype(np.int64)), whole=sharing(np.ones_like(walk)))
    return wrapped(pattern, lambda each: lambda group: each(group[walk]))


def ring_order(topology: Topology) -> tuple[Ints, bool]:
    """Return the live ranks in ring order, and whether each has a link to the next."""
    live = topology.live_ranks
    if len(live) < 3:
        return live, True
    if (cycle := find_cycle(topology)) is not None:
        return cycle, not (topology.slots and topology.direct)
    if not ranks_forward(topology):
        raise Unsupported("no ring avoids the cut pairs; hring and tree need none")
    cycle = find_cycle(topology.healthy)
    return (live if cycle is None else cycle[np.isin(cycle, live)]), False
