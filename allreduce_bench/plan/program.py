"""Work out which transfers of a plan one node makes.

Algorithms are pure functions, so each node rebuilds the plan by itself from a short description.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from allreduce_bench.algorithms.shared.context import Situation
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.plan.planner import ClassSlice, Part, Planned
from allreduce_bench.plan.registry import Registry
from allreduce_bench.plan.replanning import Basis
from allreduce_bench.schedule.lowering import Piece, own_transfers
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Costs, Link, Topology, TopologyInputs
from allreduce_bench.topology.load import from_recipe


@dataclass(frozen=True)
class Compiled:
    """Compiled holds one node's transfers in a plan."""

    copies: tuple[tuple[Piece, ...], ...]  # for each redundant schedule, one piece per part
    digest: int  # a checksum of all nodes' transfers, so equal on nodes that plan alike


def compile_for(node: int, parts: Sequence[Part]) -> Compiled:
    """Return the transfers of `node` in each schedule of each part."""
    copies, digest = [], 0
    for number, alternative in enumerate(zip(*(part.plan.schedules for part in parts))):
        pieces = []
        for start, (plan, length, passes, _) in zip(alternative, parts):
            table, digest = own_transfers(start(), node, digest)
            pieces.append(Piece(table, length, passes, plan.layout(number), start, plan.helpers))
        copies.append(tuple(pieces))
    return Compiled(tuple(copies), digest)


@dataclass(frozen=True)
class Choice:
    """A choice is a short description of a plan, from which another process can rebuild it.

    Each part is (algorithm, length, passes, group). If `auto` chose the algorithms, `same_bits` is
    set, as it was when `auto` planned them.
    """

    parts: tuple[tuple[Spec, int, int, int], ...]
    collective: Kind = ALLREDUCE
    same_bits: bool = False
    hosts: tuple[int, ...] = ()  # the host of each node; empty if there is only one host
    cuts: tuple[ClassSlice, ...] = ()  # each group's size class, if size classes are in use
    transport: str = ""
    basis: Basis = Basis.NOMINAL

    @staticmethod
    def of(planned: Planned) -> "Choice":
        request = planned.request
        parts = ((part.plan.chosen or request.spec, *part[1:]) for part in planned.parts)
        chosen = any(part.plan.chosen for part in planned.parts)
        hosts = request.target.hosts if len(set(request.target.hosts)) > 1 else ()
        same_bits = request.same_bits or chosen
        transport = request.target.transport
        return Choice(
            tuple(parts),
            request.collective,
            same_bits,
            hosts,
            planned.cuts,
            transport,
            planned.basis,
        )

    def unfold(
        self, registry: Registry, view: Topology, itemsize: int, group: int = 0
    ) -> list[Part]:
        """Rebuild the plans of one group of ranks. `view` is the topology of that group."""
        case = Situation(transport=self.transport, hosts=self.hosts)
        view = Basis(self.basis).of(view)  # a worker receives the basis as plain text
        parts = []
        for spec, length, passes, owner in self.parts:
            if owner == group:
                plan = registry.plan(
                    spec, view, length, itemsize, case, self.collective, self.same_bits
                )
                parts.append(Part(plan, length, passes))
        return parts


@dataclass(frozen=True)
class Network:
    """A network describes a topology briefly: how it was loaded, and how it has changed since."""

    recipe: TopologyInputs
    fastest: float | None  # the bandwidth of the fastest link, if the links were scaled
    costs: Costs
    dead_nodes: frozenset[int]
    dead_links: frozenset[Link]
    slow_rates: tuple[tuple[int, float], ...] = ()  # each slowed link's row, and its bandwidth
    late: tuple[tuple[int, float], ...] = ()

    @staticmethod
    def of(topology: Topology, scaled: bool) -> "Network":
        assert topology.recipe
        fastest = float(topology.nominal.bandwidth.max(initial=0)) if scaled else None
        return Network(
            topology.recipe,
            fastest,
            topology.costs,
            topology.dead_nodes,
            topology.dead_links,
            tuple((row, float(topology.bandwidth[row])) for row in topology.slow_rows),
            topology.late,
        )

    def unfold(self) -> Topology:
        """Rebuild the topology."""
        topology = _loaded(self.recipe).with_costs(self.costs)
        topology = topology.scaled(self.fastest) if self.fastest else topology
        topology = topology.slowed_to(dict(self.slow_rates)).delayed(dict(self.late))
        return topology.without(self.dead_nodes, self.dead_links)


_loaded = functools.lru_cache(maxsize=1)(from_recipe)
