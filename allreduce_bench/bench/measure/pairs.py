"""Time messages between pairs of nodes, with disjoint pairs at once."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from allreduce_bench.bench.faults.wrapper import Injection
from allreduce_bench.bench.measure.commands import Exchange
from allreduce_bench.bench.measure.contention import Meter
from allreduce_bench.bench.measure.coordinator import Coordinator
from allreduce_bench.errors import Unsupported
from allreduce_bench.topology.graph import Link


def rounds(
    pairs: Iterable[Link], needs: Callable[[Link], Iterable[Hashable]] = iter
) -> list[list[Link]]:
    """Split `pairs` into rounds in which no two pairs need the same resource.

    `needs` gives the resources of a pair. By default they are its two nodes.
    """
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
    planned: Sequence[Sequence[Link]],
    size: int,
    samples: int,
    burst: bool = False,
    calls: int = 1,
    injection: Injection | None = None,
    excuse: Meter | None = None,
    expected: float = 0.0,
) -> dict[Link, float]:
    """Time an exchange of messages between each pair of nodes, and return its best seconds.

    `planned` holds rounds of pairs, and the pairs of one round run at once. The best time is used
    because other programs can only slow an exchange down. The first node of a pair holds the
    stopwatch, and must be a rank. If the meter `excuse` is given, the mean time that the two nodes
    waited for a core is subtracted. `expected` is the seconds that a slow exchange may need, and
    extends the deadline.
    """
    exchanges = [Exchange(tuple(pairs), burst) for pairs in planned]
    for refusal in coordinator.prepare(exchanges, size, injection, plain=True).values():
        raise Unsupported(refusal.reason)
    coordinator.fill(None)
    found: dict[Link, float] = {}
    for number, pairs in enumerate(planned):
        before = excuse.read().nodes if excuse else {}
        allowed = max(expected, coordinator.first_call(samples + 1))
        seconds = coordinator.time(number, allowed, samples + 1, calls).seconds[1:]
        columns = np.searchsorted(coordinator.ranks, [a for a, _ in pairs])
        found |= dict(zip(pairs, seconds[:, columns].min(axis=0).tolist()))
        if excuse:
            after = excuse.read().nodes
            for pair in pairs:
                found[pair] -= sum(after[n].queued - before[n].queued for n in pair) / samples
    return found
