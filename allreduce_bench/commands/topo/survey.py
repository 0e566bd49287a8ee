"""What `arb topo` shows: a topology, and what algorithms would ask of its links."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allreduce_bench.commands.options import Options
from allreduce_bench.elements import ITEMSIZE
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.faults.spec import damaged, resolve_faults
from allreduce_bench.plan.registry import Registry
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.traffic import Traffic, traffic
from allreduce_bench.topology.graph import Link, Topology
from allreduce_bench.topology.load import load_topology

DEFAULT_SIZE = 4 << 20
MAX_RANKS_WITH_ALGO = 4096

Ring = frozenset[Link]  # directed pairs; sibling rings that turn together count as one


@dataclass(frozen=True, eq=False)
class Use:
    """One algorithm at one size."""

    algo: str
    size: int
    plan: Plan
    traffic: Traffic
    seconds: NDArray[np.float64]  # that each directed link is busy

    @cached_property
    def rings(self) -> list[Ring]:
        """The patterns, each node to one successor, that repeat until data has gone round."""
        seen: Counter[Ring] = Counter()
        for schedule in self.plan.schedules:
            for step in schedule():
                seen.update({frozenset(zip(m.src.tolist(), m.dst.tolist())) for m in step})
        return [pairs for pairs, steps in seen.items() if 2 < len(first_cycle(pairs)) <= steps + 1]


@dataclass(frozen=True)
class Survey:
    topology: Topology
    sizes: tuple[int, ...]
    uses: tuple[Use, ...]
    refusals: tuple[str, ...]


def first_cycle(pairs: Ring) -> list[int]:
    """The cycle through the lowest node, if the pairs form cycles and nothing else."""
    after = dict(pairs)
    if not pairs or len(after) < len(pairs) or after.keys() != set(after.values()):
        return []
    cycle = [min(after)]
    while after[cycle[-1]] != cycle[0]:
        cycle.append(after[cycle[-1]])
    return cycle


def survey(options: Options) -> Survey:
    point, *others = options.points
    if others:
        raise InputError("arb topo shows one topology at a time; give one --topo and one --ranks")
    topology = load_topology(point.topo, point.ranks)
    topology = damaged(topology, resolve_faults(point.fault, topology, options.seed))
    if options.algo and topology.ranks > MAX_RANKS_WITH_ALGO:
        raise Unsupported(
            f"arb topo counts link loads on up to {MAX_RANKS_WITH_ALGO:,} ranks; use fewer, leave "
            "out --algo, or use `arb sim`"
        )
    sizes = tuple(options.sizes_for(point, emulated=False)) if options.sizes else (DEFAULT_SIZE,)
    uses, refusals = [], []
    for outcome in _uses(options, topology, sizes, ITEMSIZE[point.dtype]):
        if isinstance(outcome, Use):
            uses.append(outcome)
        else:
            refusals.append(outcome)
    if refusals and not uses:
        raise Unsupported(refusals[0])
    return Survey(topology, sizes, tuple(uses), tuple(dict.fromkeys(refusals)))


def _uses(
    options: Options, topology: Topology, sizes: tuple[int, ...], itemsize: int
) -> Iterator[Use | str]:
    """Each algorithm's use of the links at each size, or why it does not fit."""
    registry = Registry.load(options.plugin)
    for spec in registry.expand(options.algo, topology):
        for size in sizes:
            try:
                plan = registry.plan(spec, topology, size // itemsize, itemsize)
                sent = traffic(plan, topology, itemsize)
            except Unsupported as error:
                yield f"{spec} is unsupported: {error}"
            else:
                seconds = sent.link_bytes / np.repeat(topology.bandwidth, 2)
                yield Use(str(spec), size, plan, sent, seconds)
