"""What `arb topo` shows: a topology, and what algorithms would ask of its links."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.bench.faults.spec import damaged, resolve_faults
from allreduce_bench.bench.results.outputs import require_safe_outputs
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import Kind
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.traffic import Traffic, link_seconds
from allreduce_bench.studies.options import Options
from allreduce_bench.studies.schedule_files import with_schedule_files
from allreduce_bench.studies.sweeps import ONE_SIZE, Sweep
from allreduce_bench.topology.best_mix import best_mix, can_search
from allreduce_bench.topology.bounds import Bottleneck
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.topology.load import load_topology
from allreduce_bench.topology.routing import Ints
from allreduce_bench.topology.upgrades import Upgrade, limiting_links, upgrades

MAX_RANKS_WITH_ALGO = 4096

Ring = frozenset[Link]  # directed pairs; sibling rings that turn together count as one


@dataclass(frozen=True, eq=False)
class Use:
    """The load that one algorithm, at one size, puts on the links."""

    algo: str
    size: int
    plan: Plan
    traffic: Traffic
    seconds: NDArray[np.float64]  # how long each directed link is busy
    bound: float

    @cached_property
    def rings(self) -> list[Ring]:
        """Return the rings that the plan sends along.

        A ring is a pattern in which each node sends to one successor, and which repeats for enough
        steps that data goes all the way round.
        """
        seen: Counter[Ring] = Counter()
        for schedule in self.plan.schedules:
            for step in schedule():
                seen.update({frozenset(zip(m.src.tolist(), m.dst.tolist())) for m in step})
        return [pairs for pairs, steps in seen.items() if 2 < len(first_cycle(pairs)) <= steps + 1]


@dataclass(frozen=True)
class Survey:
    topology: Topology
    kind: Kind  # its root, distance or matrix is numbered among the live ranks
    itemsize: int
    sizes: tuple[int, ...]
    uses: tuple[Use, ...]
    refusals: tuple[str, ...]

    @property
    def bottleneck(self) -> Bottleneck:
        return self.kind.bottleneck(self.topology)

    def bound(self, size: int) -> float:
        """Return the lower bound on the seconds of a call on `size` bytes."""
        return self.kind.bound(self.topology, size, self.itemsize)

    @cached_property
    def limiting(self) -> Ints:
        """The indices in `topology.links` of the links that limit the collective.

        There are none if the ranks are cut off from each other, or if the call needs no link.
        """
        if len(self.topology.parts()) > 1:
            return np.empty(0, np.int64)
        return limiting_links(self.topology, self.kind.bottleneck)

    @cached_property
    def upgrades(self) -> list[Upgrade]:
        return upgrades(self.topology, self.kind.bottleneck, self.limiting)

    @cached_property
    def best_mix(self) -> float | None:
        """The seconds per byte of an allreduce on the best mix of trees.

        It is None if the network is too large to search.
        """
        return best_mix(self.topology) if can_search(self.topology) else None


def first_cycle(pairs: Ring) -> list[int]:
    """Return the cycle through the lowest node, or [] unless the pairs form only cycles."""
    after = dict(pairs)
    if not pairs or len(after) < len(pairs) or after.keys() != set(after.values()):
        return []
    cycle = [min(after)]
    while after[cycle[-1]] != cycle[0]:
        cycle.append(after[cycle[-1]])
    return cycle


def survey(options: Options, plot: Path | None = None, save: Path | None = None) -> Survey:
    """Load the topology, apply the faults, and count each algorithm's load on the links.

    `plot` and `save` are the files that the caller will write. They are checked before any work.
    """
    options = with_schedule_files(options)
    require_safe_outputs({"--plot": plot, "--save": save}, options.input_files)
    point, *others = options.points
    if others:
        raise InputError(
            "arb topo shows one topology at a time; give one --topo, one --ranks, one --collective "
            "and no range"
        )
    topology = load_topology(point.topo, point.ranks)
    topology = damaged(topology, resolve_faults(point.fault, topology, options.seed))
    if options.algo and topology.ranks > MAX_RANKS_WITH_ALGO:
        raise Unsupported(
            f"arb topo counts link loads on up to {MAX_RANKS_WITH_ALGO:,} ranks; use fewer, leave "
            "out --algo, or use `arb sim`"
        )
    registry = Registry.load(options.plugin)
    sweep = Sweep(options, registry, point, topology, options.algo, ONE_SIZE, Row())
    kind, itemsize = point.kind.on(topology), ITEMSIZE[point.dtype]
    uses, refusals = [], []
    for case in sweep.by_algorithm():
        if not (planned := case.planned):
            refusals.append(f"{case.row.algo} is {case.row.status}: {case.row.note}")
            continue
        seconds = link_seconds(planned.traffic.link_bytes, topology)
        bound = kind.bound(topology, case.size, itemsize)
        uses.append(Use(case.row.algo, case.size, planned.plan, planned.traffic, seconds, bound))
    if refusals and not uses:
        raise Unsupported(refusals[0])
    sizes = tuple(count * itemsize for count in sweep.counts)
    return Survey(topology, kind, itemsize, sizes, tuple(uses), tuple(dict.fromkeys(refusals)))
