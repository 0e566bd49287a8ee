"""`hring` after a fault: plan again on what is left in several ways, and simulate each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from allreduce_bench.algorithms.shared.context import Context, planned
from allreduce_bench.algorithms.shared.levels import Rings, cube_layout, cube_of, flat_layouts
from allreduce_bench.algorithms.shared.survivors import around_cuts
from allreduce_bench.algorithms.tree import tree
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import simulate
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group
from allreduce_bench.topology.graph import Topology

_EFFORT = 20_000_000  # link crossings that simulating one candidate may take


def repaired(group: Group, context: Context, usual: Rings) -> Plan:
    """The cheapest repair. Spanning trees are always among them, so any connected rest has one."""
    topology = context.topology
    trees = tree(group, context)
    best = replace(trees, name=f"hring (repair: {trees.name})")
    least = simulate(best, topology, context.itemsize)
    for how, layout in _ring_repairs(topology, usual):
        with suppress(Unsupported):  # no route, or too long a ring to be worth simulating
            plan = _routed(f"hring (repair: {how})", layout, group, topology)
            if (seconds := simulate(plan, topology, context.itemsize, least, _EFFORT)) < least:
                best, least = plan, seconds
    return best


def is_intact(layout: Rings, topology: Topology) -> bool:
    """Whether all ranks are alive and no ring of the layout crosses a dead link."""
    if len(topology.live_ranks) < len(layout.members):
        return False
    steps = layout.run(Group.of(topology.live_ranks, 0))
    return all(topology.joined(move.src, move.dst).all() for step in steps for move in step)


def _ring_repairs(topology: Topology, usual: Rings) -> Iterator[tuple[str, Rings]]:
    yield f"levels {'x'.join(map(str, usual.sizes)) or 1} over new routes", usual

    if (cube := cube_of(topology)) is not None:
        # Shards are smallest at the last level, so that is where a detour costs least.
        address, bits = np.arange(len(cube)), range(len(cube).bit_length() - 1)
        broken = [bit for bit in bits if not topology.joined(cube, cube[address ^ 1 << bit]).all()]
        if broken and (sound := [bit for bit in bits if bit not in broken]):
            yield "damaged dimensions last", cube_layout(cube, sound, 1, last=broken)

    for layout in flat_layouts(topology):
        yield f"{len(layout.lanes)} flat rings", layout


def _routed(name: str, layout: Rings, group: Group, topology: Topology) -> Plan:
    return around_cuts(lambda order: planned(name, layout.run, order), group, topology)
