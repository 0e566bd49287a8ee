"""Let any algorithm plan on a damaged topology, even if it knows nothing of the damage."""

from collections.abc import Callable

import numpy as np

from allreduce_bench.errors import Unsupported
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group
from allreduce_bench.schedule.traffic import traffic
from allreduce_bench.topology.graph import Topology

_RELABELLINGS = 24


def require_connected(topology: Topology) -> None:
    """Raise Unsupported if faults have split the ranks into parts that cannot communicate."""
    if topology.damaged and len(parts := topology.parts()) != 1:
        shown = (
            "{" + ", ".join(map(str, part[:8])) + (", …}" if len(part) > 8 else "}")
            for part in parts[:8]
        )
        raise Unsupported(
            f"the faults split the ranks into {len(parts)} parts, {' and '.join(shown)}; "
            "a collective needs them connected"
        )


def ranks_forward(topology: Topology) -> bool:
    """Return whether messages can be routed round the cut links.

    This is false only on a crossbar with a cut pair of ranks, since that pair has no other route.
    """
    return not (topology.crossbar and topology.dead_links)


def around_cuts(make_plan: Callable[[Group], Plan], group: Group, topology: Topology) -> Plan:
    """Return `make_plan(group)`, with the ranks reordered if a transfer would have no route.

    That happens only on a crossbar with cut pairs. A few seeded random orders are tried, and
    Unsupported is raised if none avoids the cut pairs.
    """
    if ranks_forward(topology):
        return make_plan(group)
    random = np.random.default_rng(0)
    for attempt in range(_RELABELLINGS):
        plan = make_plan(group.reorder(random.permutation(len(group))) if attempt else group)
        try:
            traffic(plan, topology, 1)
        except Unsupported as error:
            refusal = error
        else:
            return plan.remarked("relabelled") if attempt else plan
    raise refusal
