"""All to all in one step: every rank sends its whole vector to every other.

Source: common in GPU inference libraries. Restrictions: at most 4,096 ranks in an allreduce, an
all-to-all or a barrier.
Cost: one step; each rank sends M(p−1).

In the other collectives too, all data goes straight to where it is needed, in one step. A rank
sends M(p−1)/p in an all-to-all, and M in a sendrecv. The root of a broadcast sends M(p−1), and the
root of a reduce receives as much.
"""

from allreduce_bench.algorithms.shared.context import Context, algorithm, planned
from allreduce_bench.algorithms.shared.direct import DIRECT, direct, require_all_to_all
from allreduce_bench.algorithms.shared.rooted import pipeline, root_of, star_tree, turned
from allreduce_bench.schedule.halves import HALVES, ROOTED
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Schedule, add


@algorithm(collectives=["allreduce", *DIRECT, *ROOTED], without=HALVES)
def oneshot(group: Group, context: Context) -> Plan:
    """Every rank sends its whole vector to every other, in one step."""
    kind = context.collective
    if kind.name in ROOTED:
        star = turned(star_tree(len(group)), root_of(group, context))
        return planned("oneshot", pipeline(star[None], 1, kind.reduces), group)
    if not kind.reduces:
        return planned("oneshot", direct(kind, context.topology), group)
    require_all_to_all(len(group))
    return planned("oneshot", exchange, group)


def exchange(group: Group) -> Schedule:
    """Yield one step, in which every member adds its whole span to every other member's."""
    if len(group) > 1:
        yield [add(group, to=group.shift(distance)) for distance in range(1, len(group))]
