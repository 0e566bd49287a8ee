"""Gives the cost model the bandwidths, delays and costs of the emulated fabric."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from allreduce_bench.errors import InputError
from allreduce_bench.topology.graph import Costs, Topology
from allreduce_bench.topology.rates import cost_values, format_value
from allreduce_bench.units import format_time

# At MTU 9000 a frame of 9,014 bytes carries 8,948: the rest is Ethernet, IP and TCP headers.
FRAME_PAYLOAD = 8948
PAYLOAD_SHARE = FRAME_PAYLOAD / 9014
FLOOR = 200e-6  # seconds; a message takes about this long through the fabric's own software
# The most seconds of delay on a route. TCP would mistake longer round trips for packet loss.
MAX_DELAY = 0.25


class Delays(NamedTuple):
    """These are the delays, in seconds, that the emulated fabric adds to a packet."""

    latency: float = 0.0  # added once per route
    hop: float = 0.0  # added at each node that forwards the packet

    @staticmethod
    def of(topology: Topology) -> "Delays":
        """Return the delays that the fabric adds when it emulates `topology`.

        A delay below FLOOR is not emulated, and counts as zero.
        """
        if isinstance(costs := topology.costs, FabricCosts):
            return costs.delays
        return Delays(
            latency=costs.latency if costs.latency >= FLOOR else 0.0,
            hop=costs.hop_delay if costs.hop_delay >= FLOOR else 0.0,
        )

    def over(self, links: int) -> float:
        """Return the total delay on a route of `links` links."""
        return self.latency + self.hop * max(0, links - 1)

    def longest(self, topology: Topology) -> float:
        """Return the total delay on the longest route between two ranks of `topology`."""
        return self.over(topology.diameter()) if self.hop else self.latency

    def __str__(self) -> str:
        return ",".join(f"{key}={v * 1e3:.12g}ms" for key, v in zip(self._fields, self) if v)


@dataclass(frozen=True)
class FabricCosts(Costs):
    """These are the costs of a message on the emulated fabric.

    On the fabric, every node is a process on one machine, even a reducing switch. The default
    figures are fitted to Gloo at 1 KiB on a 2 GHz Xeon.
    """

    latency: float = 100e-6
    overhead: float = 200e-6
    reduce_rate: float = 2e9
    cores: float = math.inf  # how many cores the processes share for their send overheads
    delays: Delays = field(default_factory=Delays)  # the emulated part of `latency` and `hop_delay`
    notices: bool = False  # whether a send waits until its receiver is ready; see notices.py


# The costs with our own sockets. They roughly match runs at 1 KiB on a Zen 5 EPYC.
_ON_SOCKETS = FabricCosts(latency=10e-6, overhead=12e-6, reduce_rate=8e9)


def emulated(
    topology: Topology,
    rate_mbit: float,
    cores: float = math.inf,
    notices: bool = False,
    on_sockets: bool = False,
) -> Topology:
    """Return `topology` with the bandwidths and costs that it has on the emulated fabric.

    The fastest link runs at `rate_mbit`, and the other links keep their proportion to it.
    `on_sockets` says that our own sockets carry the messages, and not the library.
    """
    fastest = rate_mbit * 1e6 / 8 * PAYLOAD_SHARE
    delays = Delays.of(topology)
    if (longest := delays.longest(topology)) > MAX_DELAY:
        raise InputError(
            f"the longest route of {topology.name} takes {format_time(longest)}, above the "
            f"emulated fabric's limit of {format_time(MAX_DELAY)}; lower latency= or hop="
        )
    software = _ON_SOCKETS if on_sockets else FabricCosts()
    costs = replace(
        software,
        latency=software.latency + delays.latency,
        hop_delay=delays.hop,
        cores=cores,
        delays=delays,
        notices=notices and not on_sockets,
    )
    return topology.scaled(fastest).with_costs(costs)


def not_emulated(topology: Topology) -> str:
    """Return a caveat that names the costs which the user set but the fabric cannot emulate.

    Return an empty string if there are none.
    """
    usual, given = cost_values(Costs()), cost_values(topology.costs)
    delays = Delays.of(topology)._asdict()
    ignored = [
        f"{key}={format_value(key, value)}"
        for key, value in given.items()
        if value not in (usual[key], 0) and not delays.get(key)
    ]
    if not ignored:
        return ""
    why = f"the fabric emulates bandwidth, and latency and hop from {format_time(FLOOR)} up"
    return f"not emulated: {', '.join(ignored)}; {why}"
