"""Look for faults that break no call: a late rank, or a slow link."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.faults.diagnosis import Diagnosis, late_rank, slow_links
from allreduce_bench.faults.wrapper import Orders
from allreduce_bench.measure import pairs
from allreduce_bench.measure.coordinator import Coordinator
from allreduce_bench.topology.graph import Link

MOST_PROBED = 32  # nodes


class Yardstick:
    """The links' pace at the start of a case, to hold later calls and probes against."""

    def __init__(
        self, coordinator: Coordinator, orders: Callable[[], Mapping[int, Orders]]
    ) -> None:
        """`orders` are passed on unread, so that probes go through the same wrapper as calls."""
        self._coordinator, self._orders = coordinator, orders
        self._size, self._samples = (32 << 10, 2) if coordinator.fabric else (256 << 10, 6)
        self._healthy = self._probe()

    @property
    def seconds_per_byte(self) -> float:
        return float(np.median(list(self._healthy.values()) or [0.0])) / (2 * self._size)

    def explain(self, before: NDArray[np.float64], after: NDArray[np.float64]) -> Diagnosis:
        """`before` and `after` are seconds[call, rank], of the first calls and the latest."""
        coordinator = self._coordinator
        slower = np.median(after.max(axis=1)) > 1.05 * before.max(axis=1).min()
        if (
            not slower and not coordinator.fabric
        ):  # where probes are too noisy to trust by themselves
            return Diagnosis()
        paces = self._probe()
        if slow_links(self._healthy, paces, coordinator.topology):
            # A busy machine can slow any one probe, so a link must be slow in two.
            paces = {pair: min(pace, paces[pair]) for pair, pace in self._probe().items()}
        late = late_rank(after, coordinator.ranks, before) if slower else Diagnosis()
        return slow_links(self._healthy, paces, coordinator.topology) or late

    def _probe(self) -> dict[Link, float]:
        """The quickest round trip between neighbours; where there are switches, all pairs."""
        coordinator, topology = self._coordinator, self._coordinator.topology
        nodes, ranks = coordinator.nodes, coordinator.ranks
        if len(nodes) > MOST_PROBED:
            return {}
        direct = len(nodes) == topology.nodes and not topology.helpers
        wanted = [
            (a, b)
            for a, b in itertools.combinations(nodes, 2)
            if a in ranks and (topology.has_link(a, b) if direct else topology.reachable(a, b))
        ]
        times = pairs.time_pairs(
            coordinator, pairs.rounds(wanted), self._size, self._samples, orders=self._orders()
        )
        return {pair: min(seconds) for pair, seconds in times.items()}
