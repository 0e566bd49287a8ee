"""Decide whether a slow link or a late rank calls for a new plan.

Neither fault breaks the usual plan, so a new plan must be faster to be worth having. The planner
calls the same algorithm again, with a different description of the network.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum, auto

from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import predict
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.topology.graph import Topology

WORTHWHILE = 0.98  # a new plan may take at most this share of the time of the plan that it replaces
# On more ranks, making and timing the new plans takes many times as long as simulating the case.
MAX_REPLANNED_RANKS = 2048


class Basis(StrEnum):
    """A basis says what an algorithm is told about slow links and late ranks."""

    NOMINAL = auto()  # the algorithm is told nothing of them
    ACTUAL = auto()  # it is told the links' real rates and the ranks' lateness
    # It is told the lateness, and that the slow links are dead. An algorithm that ignores rates,
    # such as `ring`, can then still avoid a slow link.
    WITHOUT_SLOW_LINKS = auto()

    def of(self, topology: Topology) -> Topology:
        """Return `topology` as it is shown to the algorithm on this basis."""
        if self is Basis.NOMINAL:
            return topology.nominal
        if self is Basis.ACTUAL:
            return topology
        slow = [(a, b) for a, b in topology.links[topology.slow_rows].tolist()]
        return topology.nominal.delayed(dict(topology.late)).without(links=slow)


def new_bases(topology: Topology) -> Iterator[Basis]:
    """Yield each description of the network (`Basis`) that might lead to a faster plan."""
    if topology.degraded:
        yield Basis.ACTUAL
    if topology.slow_rows:
        yield Basis.WITHOUT_SLOW_LINKS


def seconds_after_arrival(plan: Plan, topology: Topology, itemsize: int) -> float:
    """Return the predicted seconds from the last rank's arrival to the end of the call.

    No plan can shorten the wait for that rank, so plans are compared without the wait. The result
    is infinite if the model cannot time the plan.
    """
    if topology.costs.by_cores:  # such costs would make all links as slow as the slowest
        topology = topology.with_costs(replace(topology.costs, by_cores=False))
    live = topology.live_ranks
    arrival = max((seconds for rank, seconds in topology.late if rank in live), default=0.0)
    with suppress(Unsupported):
        return predict(plan, topology, itemsize).seconds - arrival
    return math.inf
