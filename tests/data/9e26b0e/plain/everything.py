"""A plugin that uses what Context, Group and the topology offered at this release."""

from allreduce_bench import (
    Group,
    Move,
    Plan,
    Unsupported,
    add,
    algorithm,
    copy,
    folded,
    nested,
    parallel,
    pipelined,
    planned,
    reordered,
    ring_allreduce,
    ring_gather,
    ring_scatter,
)


def star(group):
    yield [add(group[1:], to=group[0])]
    yield [copy(group[0], to=group[1:])]


@algorithm
def everything(group, context, chunks=2):
    topology = context.topology
    if len(group) % 2:
        raise Unsupported("use an even number of ranks")
    assert topology.kind in ("file", "full", "hypercube") and topology.host is None
    assert topology.ranks == len(topology.live_ranks) == len(group) and not topology.damaged
    assert topology.path(0, 1)[-1] == 1 and topology.has_link(0, 1) and topology.bound(64) > 0
    assert topology.healthy.shape and topology.links.shape[1] == 2 and not topology.helpers
    assert context.size(group) == group.count * context.itemsize and context.costs.latency > 0
    assert context.bandwidth_between(0, 1) > 0 and context.bandwidth > 0 and context.overhead > 0
    assert "ring" in context.candidates and isinstance(context.plan("ring"), Plan)
    assert isinstance(add(group.shard(1), to=group.shift(1).within(group)), Move)
    assert len(group.blocks(2).across()) == len(group) // 2 and group.on(0).node.max() == 0
    assert Group.of(group.node, 8).part(1, 2).lo[0] == 4
    patterns = [
        pipelined(star, chunks, 2),
        nested(2, ring_scatter, ring_allreduce, ring_gather),
        reordered(range(len(group))[::-1], folded(2, ring_allreduce)),
    ]
    return planned(f"everything:chunks={chunks}", parallel(patterns, [1, 2, 1]), group)


@algorithm
def borrowed(group, context):
    return Plan("borrowed", context.plan("halving").schedules)
