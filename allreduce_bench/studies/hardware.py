"""The work of `arb report --topo`: give a lower bound on time to rows that have none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from allreduce_bench.bench.results import rules
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import Kind
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.studies.options import stored_kind
from allreduce_bench.tables import Tell
from allreduce_bench.topology.graph import Topology
from allreduce_bench.topology.load import load_topology
from allreduce_bench.units import format_count

_SHAPE = ["ranks", "hosts", "collective", "parameters"]


@dataclass(frozen=True)
class BoundingNetwork:
    """A topology, with its lower bound on time per byte for one collective."""

    topology: Topology
    kind: Kind  # with its root, distance or matrix
    us_per_byte: float  # the bound per byte of a call on a long vector
    # This is the bound if every switch could reduce and multicast, which may be lower.
    us_per_byte_in_switches: float

    def bound_us(self, size: float, dtype: str) -> float:
        """Return the lower bound, in µs, on the time of a call on `size` bytes.

        `dtype` matters only if the blocks are uneven, because they are rounded to whole elements.
        """
        if self.kind.is_even:
            return self.us_per_byte * size
        return self.kind.bound(self.topology, size, ITEMSIZE.get(dtype, 1)) * 1e6


@dataclass(frozen=True)
class Hardware:
    """The networks from which `--topo` computed bounds.

    They are keyed by a row's ranks, hosts, collective and parameters.
    """

    networks: dict[tuple[int, int, str, str], BoundingNetwork] = field(default_factory=dict)

    def network_of(self, row: Row) -> BoundingNetwork | None:
        """Return the network that gave `row` its bound, or None if `--topo` gave it no bound."""
        shape = row.ranks or 0, row.hosts or 0, row.collective, row.parameters
        if not (network := self.networks.get(shape)):
            return None
        bound = network.bound_us(row.bytes or 0, row.dtype)
        return network if math.isclose(row.bound_us or -1, bound) else None


def with_bounds(
    frame: pd.DataFrame, topo: str, folders: Sequence[Path], tell: Tell
) -> tuple[pd.DataFrame, Hardware]:
    """Return `frame` with its empty `bound_us` cells filled from `topo`, and the networks used.

    If a row is of an all-to-all with `--matrix`, the matrix's file is looked for in `folders`.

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
    ):
        if count := int((lacking & unfit).sum()):
            reasons.append(f"no bound for {format_count(count, 'row')}: {why}")
        lacking = lacking & ~unfit.to_numpy()

    bounds, hardware = frame["bound_us"].to_numpy(copy=True), Hardware()
    shapes = frame[_SHAPE].fillna({"hosts": 0})[lacking].groupby(_SHAPE, observed=True).indices
    for (ranks, hosts, collective, parameters), among in shapes.items():
        try:
            kind = stored_kind(collective, parameters, folders)
            network = _network(topo, int(ranks), int(hosts), kind)
        except (InputError, Unsupported) as error:
            reasons.append(f"no bound for the rows of {ranks:.0f} ranks: {error}")
            continue
        hardware.networks[int(ranks), int(hosts), collective, parameters] = network
        places = np.flatnonzero(lacking)[among]
        sizes, dtypes = (frame[column].iloc[places] for column in ("bytes", "dtype"))
        bounds[places] = list(map(network.bound_us, sizes, dtypes))
    if not hardware.networks:
        raise InputError(f"--topo: {reasons[-1]}")
    for reason in dict.fromkeys(reasons):
        tell(f"--topo: {reason}")
    return frame.assign(bound_us=bounds), hardware


def _network(topo: str, ranks: int, hosts: int, kind: Kind) -> BoundingNetwork:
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
    kind = kind.on(topology)
    all_reduce = replace(topology, helpers=tuple(range(topology.ranks, topology.nodes)))
    per_byte = (kind.bottleneck(each).seconds(1e6) for each in (topology, all_reduce))
    return BoundingNetwork(topology, kind, *per_byte)
