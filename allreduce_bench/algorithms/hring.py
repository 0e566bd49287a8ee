"""Redundant hierarchical rings.

The n address bits of a hypercube are cut into levels of `width` bits. A level is a subcube, whose
links split into Hamiltonian cycles. A lane does a ring reduce-scatter at each level in turn,
keeping only its shard, then all-gathers in reverse. With one lane for each directed cycle and
each rotation of the bits, every link is busy all the time. levels.py builds the lanes.

Source: our reconstruction of Guo, Quan, Hao and Wu, Redundant Hierarchical Ring All-Reduce in
Hypercubes, IEEE Trans. Reliability, 2026. Restrictions: `copies=R` needs levels of 2R bits.
Cost: s = Σ 2(k−1) steps over levels of k ranks. With L lanes that keep n ports busy, it takes
s(α_p + L·α_r) + 2M(p−1)/(p·n·B), which meets the bound when every width is 1 or even.

A broadcast is a scatter and an all-gather along these rings, and a reduce is a reduce-scatter and a
gather. An all-to-all has one phase for each level, in which a rank sends one message to each other
member of its level: Σ (k−1) messages and Σ M(k−1)/k bytes. On a torus or a hypercube, each lane
starts with a different level, so that all links are busy. A sendrecv sends straight to the
receiver, unless a slow or cut link makes other ranks relay.
"""

from contextlib import suppress
from functools import partial
from typing import Annotated

from allreduce_bench.algorithms.shared import forwarding
from allreduce_bench.algorithms.shared.bypass import bypassing, can_bypass
from allreduce_bench.algorithms.shared.context import (
    Context,
    Count,
    algorithm,
    best_chunks,
    planned,
    within,
)
from allreduce_bench.algorithms.shared.direct import DIRECT, direct
from allreduce_bench.algorithms.shared.levels import Rings, disjoint_layouts, factors_of, layouts
from allreduce_bench.algorithms.shared.repair import adapted, is_intact, repaired
from allreduce_bench.algorithms.shared.survivors import around_cuts
from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.halves import Applied
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group

# Width 1 always has the fewest steps, but its rings are mere pairs. Real rings are kept wherever
# the formula says that they cost at most this much more.
RING_ALLOWANCE = 1.1
# An all-to-all's default number of lanes keeps blocks × levels × lanes within this limit.
_MOST_FORWARDED = 1 << 23


@algorithm(collectives=["allreduce", *DIRECT])
def hring(
    group: Group,
    context: Context,
    width: Count | None = None,
    lanes: Count | None = None,
    copies: Annotated[int, within(1, 8)] = 1,
) -> Plan:
    """Redundant hierarchical rings: every link busy, and repair after a fault."""
    if (kind := context.collective).name in DIRECT:
        if copies > 1:
            raise Unsupported(
                f"hring has no redundant copies of the {kind.title}; leave out copies"
            )
        return _blocks_to_receivers(group, context, width, lanes)
    if copies > 1 and (plan := _in_copies(group, context, copies, width, lanes)):
        return plan
    if context.topology.damaged:
        return repaired(group, context, _cheapest(group, context, width, None))
    layout = _cheapest(group, context, width, lanes)
    rings = planned(layout.name(), layout.pattern, group).remarked(layout.remark)
    return rings if width or lanes else adapted(rings, group, context)


def _blocks_to_receivers(
    group: Group, context: Context, width: int | None, lanes: int | None
) -> Plan:
    """Return the plan for an all-to-all or a sendrecv.

    The blocks go straight to their receivers, or level by level, or through other ranks round a
    slow link. Where several of these ways are considered, the simulator chooses. There is a plan
    whenever the live ranks are connected.
    """
    topology, kind = context.topology, context.collective
    straight = planned("hring", direct(kind, topology, relays=True), group)
    plans = [straight.remarked("repair: direct" if topology.damaged else "direct")]
    has_levels = kind.in_blocks and len(group) <= forwarding.MAX_RANKS
    if has_levels and not topology.damaged:
        plans = [_by_levels(group, context, width, lanes)]
    elif has_levels:
        by_levels = partial(_by_levels, context=context, width=width, lanes=None)
        with suppress(Unsupported):
            plans.insert(0, around_cuts(by_levels, group, topology))
    if can_bypass(topology) and not (width or lanes):
        relayed = planned("hring", bypassing(kind, topology, group), group)
        plans.append(relayed.remarked("repair: relays round slow links"))
    return context.fastest_fitted(plans)


def _by_levels(group: Group, context: Context, width: int | None, lanes: int | None) -> Plan:
    """Return the all-to-all that has one phase for each level or dimension of the topology."""
    topology, ranks = context.topology, len(group)
    is_whole = ranks == topology.ranks
    is_grid = is_whole and topology.grid
    if is_whole and (topology.levels or is_grid) and not (topology.cube and width):
        sizes = [size for size in topology.shape[::-1] if size > 1]
    else:
        sizes = factors_of(ranks, 2 ** (width or 2))
    most = max(1, len(sizes)) if is_grid else 1
    if lanes and lanes > most:
        raise Unsupported(
            f"the all-to-all of hring has no {lanes} lanes on {topology.name}; use 1 to {most}"
        )
    if not lanes:
        on_links = context.size(group) * sum(1 - 1 / size for size in sizes) / context.bandwidth
        on_messages = sum(size - 1 for size in sizes) * context.overhead
        affordable = _MOST_FORWARDED // (ranks**2 * most)
        lanes = best_chunks(on_links, on_messages, min(most, affordable, group.count // ranks))
    routes = [forwarding.by_digits(sizes, first) for first in range(lanes)]
    name = f"hring:width={width},lanes={lanes}" if width else f"hring:lanes={lanes}"
    plan = planned(name, forwarding.forwarded(context.collective, ranks, routes), group)
    return plan.remarked(f"levels {'x'.join(map(str, sizes)) or 1}")


def _cheapest(group: Group, context: Context, width: int | None, lanes: int | None) -> Rings:
    """Return the arrangement of levels and lanes that the cost formula finds fastest.

    The first arrangement, which by default has width 2 and all lanes, is preferred if it takes at
    most RING_ALLOWANCE times as long as the fastest.
    """
    whole = layouts(context.topology.assumed, [width] if width else [2, 1])
    choices = [
        layout.first_lanes(count)
        for layout in whole
        for count in range(len(layout.lanes), 0, -1)
        if lanes in (None, count)
    ]
    if not choices:
        most = max(len(layout.lanes) for layout in whole)
        raise Unsupported(f"hring has no {lanes} lanes on {context.topology.name}; use 1 to {most}")
    costs = [layout.cost(context, context.size(group)) for layout in choices]
    if costs[0] <= min(costs) * RING_ALLOWANCE:
        return choices[0]
    return choices[costs.index(min(costs))]


def _in_copies(
    group: Group, context: Context, copies: int, width: int | None, lanes: int | None
) -> Plan | None:
    """Return a plan that runs the whole collective `copies` times, on separate links.

    After a fault, only the intact copies run. Returns None if no copy is intact.
    """
    if (topology := context.topology).members:
        raise Unsupported("copies need the whole topology; leave out copies= or --groups")
    if topology.slots:
        raise Unsupported(
            "copies share no link only where neighbours by number are linked; leave out copies=, "
            "or use placement=linear"
        )
    each = [
        one.first_lanes(lanes or len(one.lanes))
        for one in disjoint_layouts(topology.healthy, copies, width)
    ]
    name, remarks = each[0].name(copies), [each[0].remark]
    if topology.damaged:
        each = [layout for layout in each if is_intact(layout, topology)]
        remarks.append(f"{len(each)} of {copies} copies intact")
    schedules = tuple(Applied(layout.pattern, group) for layout in each)
    return Plan(name, schedules).remarked(*remarks) if schedules else None
