"""The emulated fabric as the cost model sees it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from allreduce_bench.errors import InputError
from allreduce_bench.topology.graph import Costs, Topology
from allreduce_bench.topology.rates import cost_values, format_value
from allreduce_bench.units import format_time

# At MTU 9000 a frame of 9,014 bytes carries 8,948: the rest is Ethernet, IP and TCP headers.
PAYLOAD_SHARE = 8948 / 9014
FLOOR = 200e-6  # seconds; a message takes about this long through the fabric's own software
MAX_DELAY = 0.25  # seconds on a route; TCP would take longer round trips for losses


class Delays(NamedTuple):
    """The seconds that the fabric adds to a packet."""

    latency: float = 0.0  # once on its route
    hop: float = 0.0  # at each node that forwards it

    @staticmethod
    def of(topology: Topology) -> "Delays":
        """Those that it has when it is emulated."""
        if isinstance(costs := topology.costs, FabricCosts):
            return costs.delays
        return Delays(*(asked * (asked >= FLOOR) for asked in (costs.latency, costs.hop_delay)))

    def over(self, links: int) -> float:
        return self.latency + self.hop * max(0, links - 1)

    def longest(self, topology: Topology) -> float:
        """On a route between ranks."""
        return self.over(topology.diameter()) if self.hop else self.latency

    def __str__(self) -> str:
        return ",".join(f"{key}={v * 1e3:.12g}ms" for key, v in zip(self._fields, self) if v)


@dataclass(frozen=True)
class FabricCosts(Costs):
    """Costs on the fabric, where every node, a reducing switch too, is a process on one machine.

    The figures are fitted to Gloo at 1 KiB on a 2 GHz Xeon.
    """

    latency: float = 100e-6
    overhead: float = 200e-6
    reduce_rate: float = 2e9
    cores: float = math.inf  # that all processes share for their overheads
    delays: Delays = field(default_factory=Delays)  # the emulated part of `latency` and `hop_delay`
    notices: bool = False  # a message leaves only once its receiver's notice has come


def emulated(
    topology: Topology, rate_mbit: float, cores: float = math.inf, notices: bool = False
) -> Topology:
    """`topology` with the bandwidths and costs that it has when its fastest link is `rate_mbit`."""
    fastest, delays = rate_mbit * 1e6 / 8 * PAYLOAD_SHARE, Delays.of(topology)
    if (longest := delays.longest(topology)) > MAX_DELAY:
        raise InputError(
            f"the longest route of {topology.name} takes {format_time(longest)}, above the "
            f"emulated fabric's limit of {format_time(MAX_DELAY)}; lower latency= or hop="
        )
    costs = FabricCosts(
        latency=FabricCosts.latency + delays.latency,
        hop_delay=delays.hop,
        cores=cores,
        delays=delays,
        notices=notices and any(delays),  # without a delay, the fitted figures hold them
    )
    return topology.scaled(fastest).with_costs(costs)


def not_emulated(topology: Topology) -> str:
    """A caveat that names the costs which the user gave, and for which the fabric has its own."""
    usual, given = cost_values(Costs()), cost_values(topology.costs)
    delays = Delays.of(topology)._asdict()
    own = [key for key, v in given.items() if v not in (usual[key], 0) and not delays.get(key)]
    listed = ", ".join(f"{key}={format_value(key, given[key])}" for key in own)
    why = f"; the fabric emulates bandwidth, and latency and hop from {format_time(FLOOR)} up"
    return f"not emulated: {listed}{why}" * bool(own)
