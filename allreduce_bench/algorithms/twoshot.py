"""All to all in shards: each rank reduces one shard, then sends it to every other.

Source: common in GPU inference libraries. Restrictions: at most 4,096 ranks.
Cost: two steps; each rank sends 2M(p−1)/p. A broadcast is a direct scatter and an all-gather, and a
reduce is a reduce-scatter and a direct gather. Each takes two steps, in which the root sends or
receives 2M(p−1)/p.
"""

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.algorithms.shared.direct import require_all_to_all
from allreduce_bench.schedule.halves import halves
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Schedule, add


@algorithm
def twoshot(group: Group, context: Context) -> Plan:
    """All to all in shards: reduce-scatter in one step, all-gather in another."""
    require_all_to_all(len(group))
    return planned("twoshot", direct_allreduce, group)


def _reduce_scatter(group: Group) -> Schedule:
    shards = group.shard()
    if distances := range(1, len(group)):
        yield [add(group.within(shards.shift(d)), to=group.shift(d)) for d in distances]


direct_allreduce = halves(_reduce_scatter)
