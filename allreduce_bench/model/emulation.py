"""The emulated fabric as the cost model sees it."""

import math
from dataclasses import dataclass

from allreduce_bench.topology.graph import Costs, Topology
from allreduce_bench.topology.rates import cost_values, format_value

# At MTU 9000 a frame of 9,014 bytes carries 8,948: the rest is Ethernet, IP and TCP headers.
PAYLOAD_SHARE = 8948 / 9014


@dataclass(frozen=True)
class FabricCosts(Costs):
    """Costs on the fabric, where every node, a reducing switch too, is a process on one machine.

    The figures are fitted to Gloo at 1 KiB on a 2 GHz Xeon. The links add no latency of their own.
    """

    latency: float = 100e-6
    overhead: float = 200e-6
    reduce_rate: float = 2e9
    cores: float = math.inf  # that all processes share for their overheads


def emulated(topology: Topology, rate_mbit: float, cores: float = math.inf) -> Topology:
    """`topology` with the bandwidths and costs that it has when its fastest link is `rate_mbit`."""
    fastest = rate_mbit * 1e6 / 8 * PAYLOAD_SHARE
    return topology.scaled(fastest).with_costs(FabricCosts(cores=cores))


def not_emulated(topology: Topology) -> str:
    """A caveat that names the costs which the user gave, since the fabric has its own."""
    usual, given = cost_values(Costs()), cost_values(topology.costs)
    own = [f"{key}={format_value(key, v)}" for key, v in given.items() if v != usual[key]]
    return f"not emulated: {', '.join(own)}; the fabric emulates only bandwidth" * bool(own)
