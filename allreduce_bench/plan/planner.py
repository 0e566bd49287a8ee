"""Turn a request into a plan, and prove the plan correct where that is required."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, zip_longest
from typing import NamedTuple

import numpy as np

from allreduce_bench.algorithms.shared.context import Situation
from allreduce_bench.collectives import ALLREDUCE, IN_PLACE, OUT_OF_PLACE, Kind
from allreduce_bench.elements import FLOATS, IDEMPOTENT, ITEMSIZE, widens_partial_sums
from allreduce_bench.errors import Unsupported
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.plan import size_classes
from allreduce_bench.plan.lateness import bound_with_lateness
from allreduce_bench.plan.registry import Registry
from allreduce_bench.plan.replanning import (
    MAX_REPLANNED_RANKS,
    WORTHWHILE,
    Basis,
    new_bases,
    seconds_after_arrival,
)
from allreduce_bench.plan.size_classes import SizeClass
from allreduce_bench.plan.tiles import (
    SOCKET_BANDWIDTH,
    SOCKET_COSTS,
    shm_costs,
    socket_tiling,
    tiling,
)
from allreduce_bench.schedule.checker import Demands, ScheduleError, check
from allreduce_bench.schedule.flaws import Flawed, Race
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.replay import TooLarge
from allreduce_bench.schedule.steps import Schedule
from allreduce_bench.schedule.traffic import Traffic, traffic
from allreduce_bench.specs import Spec
from allreduce_bench.topology.graph import Costs, Topology
from allreduce_bench.topology.groups import Groups
from allreduce_bench.transport_names import shares_memory, uses_sockets


@dataclass(frozen=True)
class Traits:
    """Traits are what the planner knows of a backend, such as Gloo or MPI.

    The backend's message costs are used for planning unless the user's topology gives costs.
    """

    name: str
    costs: Costs  # between hosts
    local_costs: Costs  # on one host
    tags: bool  # whether messages have tags; if not, each step's messages start as one batch


@dataclass(frozen=True)
class Target:
    """A target describes the backend, transport, device and hosts that will run a plan.

    `backend` is None if the plan is only simulated or proved.
    """

    backend: Traits | None = None
    transport: str = ""
    device: str = ""
    mode: str = ""
    hosts: tuple[int, ...] = ()  # the host of each node
    oversubscribed: bool = False

    def hosts_of(self, topology: Topology) -> int:
        """Return the number of hosts that hold the topology's live ranks and helpers."""
        nodes = (*topology.live_ranks.tolist(), *topology.helpers)
        return len({self.hosts[node] for node in nodes if node < len(self.hosts)})

    def is_all_shared(self, topology: Topology) -> bool:
        """Return whether every message goes through the shared memory of one host."""
        return shares_memory(self.transport) and self.hosts_of(topology) == 1

    def is_on_sockets(self, topology: Topology) -> bool:
        return uses_sockets(self.transport, self.hosts_of(topology))

    def costed(self, topology: Topology, dtype: str) -> Topology:
        """Return the topology with the backend's costs, unless the user gave other costs."""
        if not self.backend or topology.costs != Costs():
            return topology
        if self.is_on_sockets(topology):
            is_described = not topology.recipe or topology.recipe.text != "full"
            network = topology if is_described else topology.scaled(SOCKET_BANDWIDTH)
            return network.with_costs(SOCKET_COSTS)
        if self.hosts_of(topology) > 1:
            return topology.with_costs(self.backend.costs)
        shares = shares_memory(self.transport)
        return topology.with_costs(shm_costs(dtype) if shares else self.backend.local_costs)


@dataclass(frozen=True)
class Request:
    """A request asks for one algorithm's plan for one collective call."""

    spec: Spec
    topology: Topology  # its live ranks take part in the call
    count: int
    dtype: str
    op: str = "sum"
    target: Target = Target()
    audit: bool = False  # prove even a built-in algorithm, to the demands of every backend
    seed: int = 0
    collective: Kind = ALLREDUCE
    in_place: bool = True
    groups: Groups | None = None
    same_bits: bool = False  # all ranks must get the same bits, unless the spec says otherwise
    size_classes: bool = False  # run the plan of the size's class, as the torch backend does
    replans: bool = True  # plan round a slow link or a late rank, where that is faster
    # The collective's parameters, such as its root, as the results column `parameters` has them.
    # `auto:from=` prefers stored rows with the same text.
    parameters: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", self.collective.operator(self.op))
        object.__setattr__(self, "in_place", self.in_place and self.collective.has_in_place)

    @property
    def placement(self) -> str:
        return IN_PLACE if self.in_place else OUT_OF_PLACE

    @property
    def tries_new_plans(self) -> bool:
        """Whether the planner looks for a faster plan, because of a slow link or a late rank."""
        topology = self.topology
        return self.replans and topology.degraded and topology.ranks <= MAX_REPLANNED_RANKS

    @property
    def replanning_note(self) -> str:
        """The row's note if a new plan is wanted but the topology is too large, or else ""."""
        if self.replans and self.topology.degraded and not self.tries_new_plans:
            return (
                f"planning round slow links and late ranks stops at {MAX_REPLANNED_RANKS:,} ranks"
            )
        return ""

    def views(self, topology: Topology | None = None) -> dict[int, Topology]:
        """Map each group's number to the topology restricted to that group's ranks.

        Without `groups`, all ranks form group 0. A group with no live rank is left out.
        """
        topology = topology or self.topology
        every = map(topology.among, self.groups.members) if self.groups else [topology]
        return {n: view for n, view in enumerate(every) if len(view.live_ranks) or not self.groups}

    @property
    def survivors(self) -> int:
        """The number of live ranks in the smallest group."""
        return min((len(view.live_ranks) for view in self.views().values()), default=0)

    @property
    def bound(self) -> float:
        """The lower bound in seconds for the slowest group, if it had the network to itself."""
        kind = self.collective
        return max(
            bound_with_lateness(
                view, kind.on(view), kind.length(self.count, len(view.live_ranks)), self.itemsize
            )
            for view in self.views().values()
        )

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def planned_dtype(self) -> str:
        """The data type in whose elements the plan gives its offsets and lengths."""
        if self.size_classes:
            return size_classes.planned_dtype(self.collective, self.dtype)
        return self.dtype

    def demands(self, plan: Plan) -> Demands:
        """Return what a proof of `plan` must show for this type, operation and backend."""
        rounds = self.dtype in FLOATS and self.op not in IDEMPOTENT
        tags = self.target.backend is None or self.target.backend.tags
        return Demands(
            once=self.op not in IDEMPOTENT,
            one_order=rounds and (self.audit or len(plan.schedules) == 1),  # copies differ anyway
            lanes_apart=tags,  # without tags, lanes advance together
            no_wait_cycle=self.audit or not tags,
            copies_apart=self.audit,
        )


class Part(NamedTuple):
    """A part is a plan for `length` elements, run over `passes` successive tiles of that length."""

    plan: Plan
    length: int
    passes: int = 1
    group: int = 0


@dataclass(frozen=True)
class ClassSlice:
    """This records which size class serves one group's call, and how much of it the call fills.

    The group runs the plan of the class `served`, but only on `block` bytes of each block. A block
    is one rank's share of a reduce-scatter, an all-gather or an all-to-all. In the other
    collectives it is the whole vector.
    """

    group: int
    ranks: int
    block: int
    served: SizeClass


class WrongPlan(ScheduleError):
    """The proof of `plan` failed. `flaw` holds the details, if the checker found any."""

    def __init__(self, error: ScheduleError, plan: Plan) -> None:
        super().__init__(str(error))
        self.plan, self.flaw = plan, error.flaw if isinstance(error, Flawed) else None


@dataclass(frozen=True, eq=False)
class Planned:
    """Planned is the answer to a request: the parts to run, and how well they are proved."""

    request: Request
    parts: tuple[Part, ...]  # group by group
    exact: bool = True  # false if a proof compared random fingerprints, and not exact sums
    unproved: str = ""  # why a proof that was due could not be made
    cuts: tuple[ClassSlice, ...] = ()  # one for each group, if the parts are those of size classes
    basis: Basis = Basis.NOMINAL

    @property
    def replanned(self) -> bool:
        """Whether a slow link or a late rank has led to this plan, in place of the usual one."""
        return self.basis is not Basis.NOMINAL

    @property
    def seconds_after_arrival(self) -> float:
        """The predicted seconds from the last rank's arrival to the end of the plan.

        If the vector is cut into tiles, this covers only the first tile.
        """
        request = self.request
        topology = request.target.costed(request.topology, request.planned_dtype)
        return seconds_after_arrival(self.as_cut.plan, topology, self.itemsize)

    @property
    def itemsize(self) -> int:
        """The bytes of one element of the parts' spans."""
        return ITEMSIZE[self.request.planned_dtype]

    @cached_property
    def as_cut(self) -> "Planned":
        """This answer with the plans of its size classes shortened to the call's true size.

        Shortened plans can be simulated, but not run. Without size classes, this is `self`.
        """
        if not self.cuts:
            return self
        parts = []
        for cut, own in zip(self.cuts, self._by_group):
            blocks = self.request.collective.blocks(cut.ranks)
            tiles = [(part.length // blocks, part.passes) for part in own]
            runs = cut.served.passes_over(cut.block // self.itemsize, tiles)
            for part, (tile, _), own_runs in zip(own, tiles, runs):
                for kept, passes in own_runs:
                    plan = size_classes.cut_plan(part.plan, tile, kept)
                    parts.append(Part(plan, kept * blocks, passes, cut.group))
        return replace(self, parts=tuple(parts), cuts=())

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(part.plan.name for part in self.parts))

    @property
    def _by_group(self) -> list[list[Part]]:
        return [list(parts) for _, parts in groupby(self.parts, lambda part: part.group)]

    @property
    def plan(self) -> Plan:
        """The plan of the first part, with the steps of all groups merged.

        If the vector is cut into tiles, this covers only the first tile.
        """
        first, *others = (same[0].plan for same in self._by_group)

        def together() -> Schedule:
            schedules = (plan.schedules[0]() for plan in (first, *others))
            return (list(chain(*steps)) for steps in zip_longest(*schedules, fillvalue=()))

        return replace(first, schedules=(together,)) if others else first

    @property
    def copies(self) -> int:
        return len(self.plan.schedules)

    @property
    def same_bits(self) -> bool:
        """Whether the plan is sure to give all ranks the same bits for the same result.

        This is always true of a collective without an operator, since nothing is rounded there.
        """
        rounds = self.request.collective.has_operator
        return not rounds or all(part.plan.same_bits for part in self.parts)

    @cached_property
    def traffic(self) -> Traffic:
        """The traffic of all parts and passes. Raises Unsupported if a route is missing."""
        if self.cuts:
            return self.as_cut.traffic
        topology, itemsize = self.request.topology, self.itemsize
        by_group = [
            [(traffic(part.plan, topology, itemsize), part.passes) for part in parts]
            for parts in self._by_group
        ]
        loads = list(chain(*by_group))
        return Traffic(
            max(sum(load.steps * passes for load, passes in own) for own in by_group),
            sum(load.transfers * passes for load, passes in loads),
            max(sum(load.sent_bytes * passes for load, passes in own) for own in by_group),
            sum((load.link_bytes * passes for load, passes in loads), np.int64(0)),  # type: ignore[arg-type]
            frozenset().union(*(load.nodes for load, _ in loads)),
            np.sum([load.received_bytes * passes for load, passes in loads], axis=0),
        )

    @property
    def helpers(self) -> frozenset[int]:
        """The helpers (reducing switches or a host CPU) that send or receive in this plan."""
        helpers = frozenset(self.request.topology.helpers)
        return helpers and helpers & self.traffic.nodes


def make_plan(registry: Registry, request: Request) -> Planned:
    """Plan a request, and prove the plan if it is a plugin's or `request.audit` is set.

    After a slow link or a late rank, the usual plan stays unless the model finds a faster one
    that has as many redundant copies.

    Raises Unsupported if no plan fits, and WrongPlan if the proof fails.
    """
    best = _plan_on(Basis.NOMINAL, registry, request)
    if not request.tries_new_plans:
        return best
    least = best.seconds_after_arrival
    if least == math.inf:  # with no time to compare, no plan is known to be faster
        return best
    for basis in new_bases(request.topology):
        try:
            planned = _plan_on(basis, registry, request)
        except Unsupported:
            continue
        if planned.copies < best.copies:  # a copy on a slow link can still mask a later cut
            continue
        if (seconds := planned.seconds_after_arrival) < WORTHWHILE * least:
            best, least = planned, seconds
    return best


def _plan_on(basis: Basis, registry: Registry, request: Request) -> Planned:
    """Plan and prove a request, with the topology that `basis` shows to the algorithm."""
    views = request.views(basis.of(request.target.costed(request.topology, request.planned_dtype)))
    cuts, parts = [], list[Part]()
    if request.size_classes:
        request = replace(request, same_bits=True)
    for group, view in views.items():
        if request.size_classes:
            cut = _cut_for(request, view, group)
            cuts.append(cut)
            parts += _class_parts(registry, request, view, cut)
        else:
            parts += _parts(registry, request, view, group)
    planned = Planned(request, tuple(parts), basis=basis)
    if request.size_classes:
        require_ranks_alone(planned)
    if request.groups and any(len(part.plan.schedules) > 1 for part in planned.parts):
        raise Unsupported("copies need the whole topology; leave out --groups")
    damaged = request.topology.damaged
    if damaged and not request.audit and (planned.plan.plugin or request.target.backend):
        planned.traffic  # noqa: B018  (a plan that needs what is dead does not fit)
    for plan, length, _, group in planned.parts:
        if plan.plugin or request.audit:
            planned = _proved(planned, plan, views[group], length, request.demands(plan))
    return replace(planned, cuts=tuple(cuts)) if cuts else planned


def require_ranks_alone(planned: Planned) -> None:
    """Raise Unsupported if the plan has redundant copies or needs nodes that are not ranks.

    A user's own program can run neither.
    """
    if any(len(part.plan.schedules) > 1 for part in planned.parts):
        raise Unsupported(f"{planned.name} runs copies side by side; leave out copies=")
    if planned.helpers:
        raise Unsupported(
            f"{planned.name} needs a switch or host node beside the ranks; "
            "choose an algorithm that needs none, such as ring"
        )


def _cut_for(request: Request, view: Topology, group: int) -> ClassSlice:
    """Return the size class and block size of one group's call."""
    kind, target, ranks = request.collective, request.target, len(view.live_ranks) or 1
    count = kind.length(request.count, ranks)
    if not count:
        raise Unsupported("a call with no data has no size class; leave out --size-classes")
    if not kind.is_even:
        raise Unsupported("uneven blocks have no size class; leave out --size-classes")
    block = count // kind.blocks(ranks) * request.itemsize
    is_tiled = target.is_all_shared(view)
    return ClassSlice(group, ranks, block, size_classes.class_of(block, kind, ranks, is_tiled))


def _class_parts(
    registry: Registry, request: Request, view: Topology, cut: ClassSlice
) -> list[Part]:
    """Return the parts of the plan for one size class, as the torch backend would plan them.

    That backend knows neither the timing mode nor whether a call is in place, so both are ignored.
    """
    dtype, target = request.planned_dtype, replace(request.target, mode="")
    count = cut.served.elements(request.collective, cut.ranks, ITEMSIZE[dtype])
    whole = replace(request, count=count, dtype=dtype, target=target, in_place=True)
    parts = list(_parts(registry, whole, view, cut.group))
    for part in parts:
        size_classes.require_shortenable(
            part.plan, part.length // request.collective.blocks(cut.ranks)
        )
    return parts[:1] if cut.served.is_largest else parts


def _parts(registry: Registry, request: Request, view: Topology, group: int) -> Iterator[Part]:
    """Yield one group's parts: one for the whole vector, or one for each length of tile.

    After a rank has died, the survivors divide the vector into equal blocks again, so the vector
    may lose a few elements at its end.
    """
    target, itemsize, kind = request.target, request.itemsize, request.collective
    ranks = len(view.live_ranks) or 1
    count = kind.length(request.count, ranks)
    spans = [(count, 1)]
    if count and target.is_all_shared(view):
        spans = tiling(count, itemsize, target.oversubscribed, kind, ranks)
    elif count and target.is_on_sockets(view) and not isinstance(view.costs, FabricCosts):
        spans = socket_tiling(count, itemsize, kind, ranks)  # the fabric shows a schedule whole
    case = Situation(
        backend=target.backend.name if target.backend else "",
        transport=target.transport,
        device=target.device,
        mode=target.mode,
        placement=request.placement,
        parameters=request.parameters,
        bytes=count * itemsize,
        hosts=target.hosts,
    )
    for length, passes in spans:
        plan = registry.plan(request.spec, view, length, itemsize, case, kind, request.same_bits)
        widens = widens_partial_sums(request.dtype, request.op)
        yield Part(replace(plan, widens=widens), length, passes, group)


def _proved(planned: Planned, plan: Plan, view: Topology, length: int, demands: Demands) -> Planned:
    """Prove one part's plan, and return `planned` with the outcome recorded.

    Raises WrongPlan if the proof fails. Two kinds of plan are only marked as unproved: a plan that
    is too large to prove, and a plan for a real run whose only flaw is a race between its lanes.
    """
    request = planned.request
    try:
        proof = check(plan, view, length, request.seed, demands)
    except TooLarge as limit:
        return replace(planned, unproved=str(limit))
    except ScheduleError as flaw:
        if isinstance(flaw, Race) and request.target.backend:  # real calls may yet come out right
            doubted = replace(planned, unproved=str(flaw))
            return _proved(doubted, plan, view, length, replace(demands, lanes_apart=False))
        raise WrongPlan(flaw, plan) from None
    return replace(planned, exact=planned.exact and proof.exact)
