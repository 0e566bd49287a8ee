"""A plugin that uses every name in docs/writing-algorithms.md and docs/topologies.md.

It expects four ranks on `ring`, and passes arguments only in the ways that those pages show.
"""

import numpy as np

from allreduce_bench import (
    Context,
    Group,
    Move,
    Plan,
    Unsupported,
    add,
    algorithm,
    copy,
    exchanging,
    folded,
    halves,
    in_turns,
    nested,
    parallel,
    pipelined,
    planned,
    reordered,
    ring_allgather,
    ring_allreduce,
    ring_reduce_scatter,
    scattering,
)


def look_at_context(context, group):
    assert isinstance(context, Context) and context.collective.name == "allreduce"
    assert context.size(group) == group.count * context.itemsize and context.grid == (4,)
    costs = context.costs
    assert min(costs.latency, costs.overhead, costs.reduce_rate) > 0 and costs.hop_delay >= 0
    assert context.bandwidth_between(0, 1) == context.topology.bandwidth[0]
    ring, halving = context.plan("ring"), context.plan("halving")
    assert isinstance(ring, Plan) and context.fastest(ring, halving) in (ring, halving)


def look_at_topology(topology):
    assert topology.name.startswith("ring") and topology.kind == "ring"
    assert topology.ranks == 4 and topology.live_ranks.tolist() == [0, 1, 2, 3]
    assert tuple(topology.shape) == (4,) and topology.grid and not topology.levels
    assert topology.direct and not (topology.crossbar or topology.cube or topology.irregular)
    assert not (topology.rails or topology.meshed or topology.reducing_switches)
    assert len(topology.helpers) == 0 and topology.host is None
    assert topology.links.shape == (4, 2) and len(topology.bandwidth) == 4
    assert topology.has_link(0, 1) and not topology.has_link(0, 2)
    assert list(topology.path(0, 1)) == [0, 1]
    pairs = np.array([0, 0]), np.array([1, 2])
    assert topology.joined(*pairs).tolist() == [True, False] and topology.reachable(*pairs).all()
    assert not (topology.damaged or topology.dead_nodes or topology.dead_links)


def look_at_group(group):
    assert isinstance(group, Group) and len(group) == 4
    assert group.lo.tolist() == [0] * 4 and group.hi.tolist() == [group.count] * 4
    assert group[1:].node.tolist() == [1, 2, 3] and group.shift(1).node.tolist() == [1, 2, 3, 0]
    assert group.part(1, 2).hi.tolist() == group.part(2, 4, width=2).hi.tolist()
    assert group.within(group.shard(0)).hi.tolist() == group.part(np.arange(4), 4).hi.tolist()
    assert group.reorder([3, 2, 1, 0]).node.tolist() == [3, 2, 1, 0]
    assert len(group.blocks(2).across()) == 2 and group.on(0).node.max() == 0
    assert isinstance(add(group[1], to=group[0])._replace(lane=1), Move)


def star(group):
    yield [add(group[1:], to=group[0])]
    yield [copy(group[0], to=group[1:])]


def butterfly(members):
    return [[np.arange(members) ^ distance] for distance in (1, 2)]


@algorithm
def documented(group, context, chunks: int = 2):
    if len(group) != 4:
        raise Unsupported("use four ranks")
    look_at_context(context, group)
    look_at_topology(context.topology)
    look_at_group(group)
    patterns = [
        pipelined(star, chunks, 2),
        nested(2, ring_reduce_scatter, ring_allreduce, ring_allgather),
        reordered([3, 2, 1, 0], folded(2, ring_allreduce)),
        halves(ring_reduce_scatter, gather=None, owned=Group.shard),
        scattering(in_turns(context.grid, butterfly, first=0), 4),
        exchanging(context.grid, butterfly, 2, first=0),
    ]
    pattern = parallel(patterns, weights=[1, 2, 1, 1, 1, 1])
    return planned(f"documented:chunks={chunks}", pattern, group, same_bits=True)


@algorithm(same_bits=False)
def borrowed(group, context):
    return context.plan("halving")
