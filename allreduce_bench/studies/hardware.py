"""The study behind `arb report --topo`: the lower bound for rows that were stored without one."""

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
    """This is the topology of the rows that have one rank count, host count and collective."""

    topology: Topology
    us_per_byte: float  # the bound
    # This is the bound if every switch could reduce and multicast, which may be lower.
    us_per_byte_in_switches: float


@dataclass(frozen=True)
class Hardware:
    """This holds the networks that gave rows their bounds."""

    networks: dict[tuple[int, int, str], BoundingNetwork] = field(default_factory=dict)

    def network_of(self, row: Row) -> BoundingNetwork | None:
        """Return the network that gave `row` its bound, or None if the bound is the row's own."""
        network = self.networks.get((row.ranks or 0, row.hosts or 0, row.collective))
        if network and math.isclose(row.bound_us or -1, network.us_per_byte * (row.bytes or 0)):
            return network
        return None


def with_bounds(frame: pd.DataFrame, topo: str, tell: Tell) -> tuple[pd.DataFrame, Hardware]:
    """Return the frame with the bound of `topo` in the rows that have none.

    A row keeps its empty cell, and the user is told why, if the topology does not describe its
    call. If that leaves no row to fill, the reason is raised as an InputError instead.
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
    """Load the topology for a launch of `ranks` on `hosts`, where 0 hosts means unknown."""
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
    halves = COLLECTIVES[collective].halves
    all_reduce = replace(topology, helpers=tuple(range(topology.ranks, topology.nodes)))
    return BoundingNetwork(topology, topology.bound(1e6, halves), all_reduce.bound(1e6, halves))
