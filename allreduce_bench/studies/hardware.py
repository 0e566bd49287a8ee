"""The work of `arb report --topo`: give a lower bound on time to rows that have none."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from allreduce_bench.bench.results import rules
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.errors import InputError
from allreduce_bench.tables import Tell
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.load import load_topology
from allreduce_bench.units import format_count

_SHAPE = ["ranks", "hosts", "collective"]


@dataclass(frozen=True)
class BoundingNetwork:
    """A topology, with its lower bound on time per byte for one collective."""

    topology: Topology
    us_per_byte: float  # the bound
    # This is the bound if every switch could reduce and multicast, which may be lower.
    us_per_byte_in_switches: float


@dataclass(frozen=True)
class Hardware:
    """The networks from which `--topo` computed bounds, by (ranks, hosts, collective)."""

    networks: dict[tuple[int, int, str], BoundingNetwork] = field(default_factory=dict)

    def network_of(self, row: Row) -> BoundingNetwork | None:
        """Return the network that gave `row` its bound, or None if `--topo` gave it no bound."""
        network = self.networks.get((row.ranks or 0, row.hosts or 0, row.collective))
        if network and math.isclose(row.bound_us or -1, network.us_per_byte * (row.bytes or 0)):
            return network
        return None


def with_bounds(frame: pd.DataFrame, topo: str, tell: Tell) -> tuple[pd.DataFrame, Hardware]:
    """Return `frame` with its empty `bound_us` cells filled from `topo`, and the networks used.

    A cell stays empty if the topology does not describe that row's call, as after a fault, and the
    reason goes to `tell`. If this is true of every empty cell, raise InputError with the reason.
    """
    lacking = (frame["bound_us"].isna() & frame["bytes"].notna()).to_numpy()
    lacking = lacking & (frame["status"] != "unsupported").to_numpy()
    if not lacking.any():
        load_topology(topo)
        tell("--topo changes nothing, since every row has a bound of its own")
        return frame, Hardware()
    reasons = []
    for unfit, why in (
        (frame["ranks"].isna(), "the rank count is unknown; give it with --ranks"),
        (rules.struck(frame) | (rules.lost(frame) > 0), "a fault changed the network"),
        (
            (frame["groups"] != "") | (frame["workload"] != ""),
            "groups and replays get a bound only from `arb run --topo`",
        ),
        (
            frame["parameters"] != "",
            "a root, a distance or a matrix gets a bound only from `arb run --topo`",
        ),
    ):
        if count := int((lacking & unfit).sum()):
            reasons.append(f"no bound for {format_count(count, 'row')}: {why}")
        lacking = lacking & ~unfit.to_numpy()

    bounds, hardware = frame["bound_us"].to_numpy(copy=True), Hardware()
    shapes = frame[_SHAPE].fillna({"hosts": 0})[lacking].groupby(_SHAPE, observed=True).indices
    for (ranks, hosts, collective), among in shapes.items():
        try:
            network = _network(topo, int(ranks), int(hosts), collective)
        except InputError as error:
            reasons.append(f"no bound for the rows of {ranks:.0f} ranks: {error}")
            continue
        hardware.networks[int(ranks), int(hosts), collective] = network
        places = np.flatnonzero(lacking)[among]
        bounds[places] = network.us_per_byte * frame["bytes"].to_numpy()[places]
    if not hardware.networks:
        raise InputError(f"--topo: {reasons[-1]}")
    for reason in dict.fromkeys(reasons):
        tell(f"--topo: {reason}")
    return frame.assign(bound_us=bounds), hardware


def _network(topo: str, ranks: int, hosts: int, collective: str) -> BoundingNetwork:
    """Load `topo` for `ranks` ranks on `hosts` hosts, and return it with its bound.

    `hosts` is 0 if it is unknown. Raise InputError if the topology has another number of servers.
    """
    is_even = hosts > 0 and ranks % hosts == 0
    topology = load_topology(topo, ranks, [ranks // hosts] * hosts if is_even else None)
    servers = hosts
    if topology.rails:
        servers = topology.shape[0]
    elif topology.host is not None:
        servers = 1
    if hosts and servers != hosts:
        raise InputError(
            f"they ran on {format_count(hosts, 'host')}, but {topology.name} has "
            f"{format_count(servers, 'server')}; describe the network that they ran on"
        )
    kind = COLLECTIVES[collective]
    all_reduce = replace(topology, helpers=tuple(range(topology.ranks, topology.nodes)))
    return BoundingNetwork(topology, kind.bound(topology, 1e6), kind.bound(all_reduce, 1e6))
