"""A case: one algorithm at one size, planned and counted before any worker starts."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from allreduce_bench.algorithms.auto import in_setting
from allreduce_bench.errors import Unsupported
from allreduce_bench.measure.setting import Setting
from allreduce_bench.plan.registry import VENDOR, Registry
from allreduce_bench.results.row import Row
from allreduce_bench.runtime import shm
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Ints
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Topology
from allreduce_bench.units import format_size

MAX_TRANSFERS = 5_000_000
GRAPHED = 1 << 20  # bytes; above this, launching from Python costs next to nothing


class Part(NamedTuple):
    """A plan for `length` elements, run over `passes` successive spans of that length."""

    plan: Plan
    length: int
    passes: int = 1


@dataclass(frozen=True, eq=False)
class Case:
    spec: Spec
    row: Row  # what is known before it runs; the status is set only if it cannot
    parts: tuple[Part, ...] = ()
    link_bytes: Ints | None = None  # per directed link; unknown for `vendor`
    nodes: frozenset[int] = field(default_factory=frozenset)

    @property
    def is_vendor(self) -> bool:
        return self.spec.name == VENDOR

    @property
    def size(self) -> int:
        return self.row.bytes or 0

    @property
    def copies(self) -> int:
        return len(self.parts[0].plan.schedules) if self.parts else 1

    def refused(self, reason: str) -> "Case":
        return Case(self.spec, replace(self.row, status="unsupported", note=reason, plan=""))


def graphed(setting: Setting, size: int) -> bool:
    return setting.graphs and 0 < size <= GRAPHED and setting.topology.ranks > 1


def plan_case(
    registry: Registry, spec: Spec, setting: Setting, topology: Topology, blank: Row
) -> Case:
    """Plan `spec` on `topology`, which may be damaged. `blank` has the Setting and Case columns."""
    size = blank.bytes or 0
    rated = setting.rate_mbit or topology.rated
    bound = topology.bound(size) * 1e6 if rated else None
    case = Case(spec, replace(blank, algo=str(spec), bound_us=bound))
    try:
        case = (
            _vendor(case, setting) if case.is_vendor else _plan(case, registry, setting, topology)
        )
    except Unsupported as error:
        return case.refused(str(error))
    on_ranks = max(case.nodes, default=0) < topology.ranks
    if graphed(setting, size) and on_ranks:
        return replace(case, row=replace(case.row, plan=f"{case.row.plan}, in a CUDA graph"))
    return case


def _vendor(case: Case, setting: Setting) -> Case:
    names = {"gloo": "Gloo allreduce", "nccl": "ncclAllReduce", "mpi": "MPI_Allreduce"}
    divides = ", then a division" if setting.op == "avg" and setting.backend != "nccl" else ""
    return replace(case, row=replace(case.row, plan=names[setting.backend] + divides))


def _plan(case: Case, registry: Registry, setting: Setting, topology: Topology) -> Case:
    itemsize, count = setting.itemsize, case.size // setting.itemsize
    tiled = setting.transport == "shm" and setting.hosts == 1 and count > 0
    spans = shm.tiling(count, itemsize, setting.oversubscribed) if tiled else [(count, 1)]
    spec = in_setting(case.spec, case.row)
    parts = [Part(registry.plan(spec, topology, n, itemsize), n, k) for n, k in spans]
    loads = [(traffic(part.plan, topology, itemsize), part.passes) for part in parts]
    nodes = frozenset().union(*(load.nodes for load, _ in loads))
    if (transfers := loads[0][0].transfers) > MAX_TRANSFERS:
        raise Unsupported(
            f"{transfers:,} transfers are above a real run's limit of {MAX_TRANSFERS:,}; "
            "use fewer ranks or chunks, or `arb sim`"
        )
    if setting.device == "cuda":
        if len(parts[0].plan.schedules) > 1:
            raise Unsupported("copies run side by side on CPUs only; use --device cpu")
        pinned = {topology.host} if setting.hosts == 1 and setting.transport == "p2p" else set()
        if nodes.intersection(topology.helpers) - pinned:
            raise Unsupported("here the schedule's helpers must be processes; use --device cpu")
    name = " + ".join(dict.fromkeys(part.plan.name for part in parts))
    if parts[0].length < count:
        name += f", in tiles of {format_size(parts[0].length * itemsize)}"
    row = replace(
        case.row,
        plan=name,
        steps=sum(load.steps * passes for load, passes in loads),
        sent_bytes=sum(load.sent_bytes * passes for load, passes in loads),
    )
    link_bytes = np.sum([load.link_bytes * passes for load, passes in loads], axis=0)
    return Case(case.spec, row, tuple(parts), link_bytes, nodes)


def link_seconds(link_bytes: Ints, topology: Topology) -> float:
    """How long the busiest link needs for its bytes."""
    return float((link_bytes / np.repeat(topology.bandwidth, 2)).max(initial=0))
