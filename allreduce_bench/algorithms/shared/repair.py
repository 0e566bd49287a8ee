"""Repair `hring` after a fault: plan on the surviving links in several ways, and simulate each."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from allreduce_bench.algorithms.forest import forest, may_beat
from allreduce_bench.algorithms.ring import ring_along
from allreduce_bench.algorithms.shared.context import Context, planned
from allreduce_bench.algorithms.shared.levels import Rings, cube_layout, cube_of, flat_layouts
from allreduce_bench.algorithms.shared.survivors import around_cuts
from allreduce_bench.algorithms.tree import tree
from allreduce_bench.collectives.kind import Rooted
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.simulate import simulate
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Ints
from allreduce_bench.topology.graph import Topology

_MOST_CROSSINGS = 20_000_000  # link crossings that simulating one candidate may take


def repaired(group: Group, context: Context, usual: Rings) -> Plan:
    """Return the fastest plan for `hring` on a damaged network. `usual` has its normal rings.

    Several candidates are simulated. One of them uses spanning trees, or a ring that may pass a
    rank twice. So there is a plan whenever the surviving ranks are connected.
    """
    topology = context.topology
    if not context.collective.in_blocks:
        best = tree(group, context)
    else:
        tour = ring_along(_tour(topology))
        best = context.fitted(planned("a ring that relays", tour, group), group)
    best, least = replace(best, name=f"hring (repair: {best.name})"), math.inf
    with suppress(Unsupported):
        least = simulate(best, topology, context.itemsize)
    for description, layout in _ring_repairs(topology, usual):
        with suppress(Unsupported):  # no route, or too long a ring to be worth simulating
            plan = _routed(description, layout, group, context)
            if (
                seconds := simulate(plan, topology, context.itemsize, least, _MOST_CROSSINGS)
            ) < least:
                best, least = plan, seconds
    return _or_forest(best, least, "repair: ", group, context)


def adapted(rings: Plan, group: Group, context: Context) -> Plan:
    """Return `hring`'s plan `rings`, or a `forest` plan if that is faster on an uneven network.

    The network has no dead parts, but its graph is irregular or its rates were changed. A repair
    may use `forest` too, so without this step, cutting a link could make `hring` faster.
    """
    topology = context.topology
    is_uneven = not topology.has_built_rates and (topology.irregular or bool(topology.layout))
    if not is_uneven or not may_beat(math.inf, group, context):
        return rings
    try:
        fitted = context.fitted(rings, group)
        seconds = simulate(fitted, topology, context.itemsize, effort=_MOST_CROSSINGS)
    except Unsupported:
        return rings
    return _or_forest(fitted, seconds, "repair: " if topology.slow_rows else "", group, context)


def _or_forest(other: Plan, seconds: float, remark: str, group: Group, context: Context) -> Plan:
    """Return a `forest` plan named as `hring` if it takes less than `seconds`, or else `other`.

    The trees use no helpers, because a run of `hring` starts no processes for them.
    """
    if may_beat(seconds, group, context):
        with suppress(Unsupported):
            own = replace(context, is_declared=isinstance(context.collective, Rooted))
            plan = forest(group, own, helpers=False)
            if simulate(plan, context.topology, context.itemsize, seconds) < seconds:
                return replace(plan, name=f"hring ({remark}{plan.name})")
    return other


def _tour(topology: Topology) -> Ints:
    """Return a closed walk that visits every live rank, as indices into the live ranks.

    It goes depth first over the pairs that have a route, and may visit a rank more than once.
    """
    live, walk, path = topology.live_ranks, [0], [0]
    unseen = np.arange(len(live)) > 0
    while unseen.any() or not topology.reachable(live[path[-1]], live[0]):
        if len(ahead := np.flatnonzero(unseen & topology.reachable(live[path[-1]], live))):
            path.append(int(ahead[0]))
            unseen[ahead[0]] = False
        else:
            path.pop()
        walk.append(path[-1])
    return np.array(walk)


def is_intact(layout: Rings, topology: Topology) -> bool:
    """Return whether all ranks are alive and no ring of the layout crosses a dead link."""
    if len(topology.live_ranks) < len(layout.members):
        return False
    steps = layout.pattern(Group.of(topology.live_ranks, 0))
    return all(topology.joined(move.src, move.dst).all() for step in steps for move in step)


def _ring_repairs(topology: Topology, usual: Rings) -> Iterator[tuple[str, Rings]]:
    """Yield the ring layouts to try, each with a description for the plan's name."""
    yield f"levels {'x'.join(map(str, usual.sizes)) or 1} over new routes", usual

    if (cube := cube_of(topology)) is not None:
        # Shards are smallest at the last level, so that is where a detour costs least.
        address, bits = np.arange(len(cube)), range(len(cube).bit_length() - 1)
        broken = [bit for bit in bits if not topology.joined(cube, cube[address ^ 1 << bit]).all()]
        if broken and (intact := [bit for bit in bits if bit not in broken]):
            places = np.searchsorted(topology.live_ranks, cube)
            yield "damaged dimensions last", cube_layout(places, intact, 1, last=broken)

    for layout in flat_layouts(topology):
        yield f"{len(layout.lanes)} flat rings", layout


def _routed(description: str, layout: Rings, group: Group, context: Context) -> Plan:
    """Return the plan for `layout`, with the ranks reordered if a transfer would have no route."""

    def plan(order: Group) -> Plan:
        repair = planned("hring", layout.pattern, order).remarked(f"repair: {description}")
        return context.fitted(repair, order)

    return around_cuts(plan, group, context.topology)
