"""All to all in one step: every rank sends its whole vector to every other.

Source: common in GPU inference libraries. Restrictions: at most 4,096 ranks.
Cost: one step; each rank sends M(p−1).
"""

from allreduce_bench.algorithms.shared.context import Context, algorithm
from allreduce_bench.algorithms.shared.direct import direct_copies
from allreduce_bench.collectives.reduce import Reduce
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.steps import Group, Schedule, add

MAX_ALL_TO_ALL = 4096  # a step holds the square of this many transfers


@algorithm(collectives=["allreduce", "alltoall", "broadcast", "reduce", "sendrecv"])
def oneshot(group: Group, context: Context) -> Schedule:
    """Every rank sends its whole vector to every other, in one step."""
    require_all_to_all(len(group))
    kind = context.collective
    if not kind.reduces and context.is_declared:
        yield [direct_copies(group, kind)]
    elif isinstance(kind, Reduce):
        is_root = group.node == context.topology.live_ranks[kind.root]
        yield [add(group[~is_root], to=group[is_root])]
    else:
        yield from exchange(group)


def exchange(group: Group) -> Schedule:
    """Yield one step, in which every member adds its whole span to every other member's."""
    if len(group) > 1:
        yield [add(group, to=group.shift(distance)) for distance in range(1, len(group))]


def require_all_to_all(ranks: int) -> None:
    """Raise Unsupported if an all-to-all step among this many ranks would be too large."""
    if ranks > MAX_ALL_TO_ALL:
        raise Unsupported(
            f"all to all among {ranks} ranks is above the limit of {MAX_ALL_TO_ALL}; "
            "use fewer, or rmult with its default factors"
        )
