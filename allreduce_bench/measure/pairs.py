"""Time messages between pairs of nodes, with disjoint pairs at once."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from allreduce_bench.faults.wrapper import Orders
from allreduce_bench.measure.cases import Case, Part
from allreduce_bench.measure.coordinator import Coordinator
from allreduce_bench.results.row import Row
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Schedule, copy
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Link

Exchange = Callable[[Group, Group], Schedule]
BURST = 16  # messages; `burst` needs twice as many elements


def ping_pong(first: Group, second: Group) -> Schedule:
    return [[copy(first, second)], [copy(second, first)]]


def burst(first: Group, second: Group) -> Schedule:
    """BURST messages out and one back. Their spans do not touch, or they would travel as one."""
    spans = [first.part(2 * n, 2 * BURST) for n in range(BURST)]
    return [[copy(span, second) for span in spans], [copy(second.part(0, 2 * BURST), first)]]


def rounds(
    pairs: Iterable[Link], needs: Callable[[Link], Iterable[Hashable]] = iter
) -> list[list[Link]]:
    """Share `pairs` out so that no two of one round need the same thing: by default, a node."""
    found: list[tuple[list[Link], set[Hashable]]] = []
    for pair in pairs:
        needed = set(needs(pair))
        free = next((each for each in found if each[1].isdisjoint(needed)), None)
        if free is None:
            found.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(needed)
    return [together for together, _ in found]


def time_pairs(
    coordinator: Coordinator,
    schedule: Sequence[Sequence[Link]],
    size: int,
    samples: int,
    exchange: Exchange = ping_pong,
    orders: Mapping[int, Orders] | None = None,
    calls: int = 1,
) -> dict[Link, list[float]]:
    """Each pair's seconds per `exchange`, as its first node, which must be a rank, sees them."""
    count = size // coordinator.setting.itemsize
    cases = []
    for pairs in schedule:
        first, second = (Group.of(nodes, count) for nodes in zip(*pairs))
        steps = list(exchange(first, second))
        plan = Plan("probe", (steps.copy,))
        cases.append(Case(Spec("probe"), Row(bytes=size), (Part(plan, count),)))
    coordinator.allocate(size, plain=True)
    coordinator.prepare(cases, orders)
    coordinator.fill(None)
    found: dict[Link, list[float]] = {}
    for index, (pairs, case) in enumerate(zip(schedule, cases)):
        seconds = coordinator.time(
            index, case, coordinator.first_call(), samples + 1, calls
        ).seconds[1:]
        columns = np.searchsorted(coordinator.ranks, [a for a, _ in pairs])
        found |= dict(zip(pairs, seconds[:, columns].T.tolist()))
    return found
