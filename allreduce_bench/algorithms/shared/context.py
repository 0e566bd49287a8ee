"""Define what an algorithm is given, and how it returns its decision.

An algorithm is `f(group, context, **parameters)` under `@algorithm`. It yields steps, returns a
`Plan` that also names its choices, or raises `Unsupported` with what would fit.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar, overload

import numpy as np

from allreduce_bench.collectives import ALIASES, ALLREDUCE, BARRIER, COLLECTIVES, IN_PLACE, Kind
from allreduce_bench.errors import InputError, Unsupported
from allreduce_bench.model.emulation import FabricCosts
from allreduce_bench.model.simulate import simulate
from allreduce_bench.schedule.halves import DERIVED, Applied, as_collective
from allreduce_bench.schedule.plan import Plan
from allreduce_bench.schedule.steps import Group, Pattern
from allreduce_bench.specs import Attachment, Spec, choose
from allreduce_bench.topology.graph import MAX_RANKS, Costs, Topology

F = TypeVar("F", bound=Callable[..., Any])
MAX_CHUNKS = 4096
MOST_DEFAULT_CHUNKS = 128


def _no_registry(spec: Spec | str) -> Plan:
    raise Unsupported(f"this context cannot plan {spec}; get the plan from a Registry")


@dataclass(frozen=True, kw_only=True)
class Situation:
    """A situation says where a plan will run, such as on which backend and device.

    Each text field holds the value of the results column of the same name, or is empty if unknown.
    """

    backend: str = ""
    transport: str = ""
    device: str = ""
    mode: str = ""
    placement: str = IN_PLACE
    parameters: str = ""
    bytes: int = 0  # of the whole vector, before it is cut in tiles
    hosts: tuple[int, ...] = ()  # of each node


@dataclass(frozen=True)
class Context:
    """A context tells an algorithm about its case: the topology, the element size and more.

    `topology` leaves out dead nodes and links. `itemsize` is the size of an element in bytes.

    `collective` is the collective to plan. A rank in its parameters, such as its root, is given as
    an index among the live ranks.

    `plan(spec)` plans another algorithm for the same case. `candidates` names all that it can
    plan, other than `auto`.
    """

    topology: Topology
    itemsize: int
    plan: Callable[[Spec | str], Plan] = field(default=_no_registry, repr=False)
    candidates: tuple[str, ...] = ()
    case: Situation | None = field(default=None, repr=False)  # for `auto` and `stable`
    collective: Kind = ALLREDUCE
    same_bits: bool = False  # where the user left a choice, all ranks must get the same bits
    # Whether the algorithm lists `collective` in `@algorithm(collectives=…)`. If not, the algorithm
    # plans an allreduce, and `fitted` derives the collective from that plan.
    is_declared: bool = False
    attachment: Attachment | None = None  # the content of the spec's file, if it was read earlier

    def fitted(self, plan: Plan, group: Group) -> Plan:
        """Return the algorithm's `plan` as a plan for the case's collective.

        If the algorithm lists that collective in `@algorithm(collectives=…)`, `plan` already
        computes it. Otherwise `plan` is an allreduce, and the collective is derived from it.
        """
        if self.is_declared:
            return replace(plan, collective=self.collective)
        return as_collective(plan, self.collective, self.topology.live_ranks, group.count)

    def fastest(self, *plans: Plan) -> Plan:
        """Return the plan that the simulator finds fastest among `plans`.

        If the case needs the same bits on all ranks, plans that do not promise this are left out,
        unless none would remain. The last plan is returned if nothing can be simulated. It is also
        returned if `plans` are allreduces from which only a part will be kept, as for a broadcast
        that the algorithm does not plan itself.
        """
        usable = [plan for plan in plans if plan.same_bits or not self.same_bits]
        if not usable or not (self.is_declared or self.collective in (ALLREDUCE, BARRIER)):
            return (usable or plans)[-1]
        return self.fastest_fitted(usable)

    def fastest_fitted(self, plans: Sequence[Plan]) -> Plan:
        """Return the plan that the simulator finds fastest, or the last if none can be simulated.

        The `plans` must already compute the case's collective, as the results of `fitted` do. The
        method `fastest` also accepts allreduces from which that collective is derived later.
        """
        best, least = plans[-1], math.inf
        if len(plans) == 1:
            return best
        for plan in plans:
            with suppress(Unsupported):
                if (seconds := simulate(plan, self.topology, self.itemsize, least)) < least:
                    best, least = plan, seconds
        return best

    @property
    def has_helpers(self) -> bool:
        """Whether the topology has helpers, and processes will be started for them.

        `arb run` starts such processes. A user's program has only ranks.
        """
        hosts = self.case.hosts if self.case else ()
        return bool(self.topology.helpers) and not 0 < len(hosts) <= self.topology.ranks

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of the torus if the live ranks fill one, and otherwise (live ranks,)."""
        topology, live = self.topology, len(self.topology.live_ranks)
        whole = topology.grid and live == topology.ranks > 1
        return tuple(size for size in topology.shape if size > 1) if whole else (live,)

    @property
    def late(self) -> dict[int, float]:
        """The live ranks that start each call after the others, with the seconds of each."""
        live = self.topology.live_ranks
        return {rank: seconds for rank, seconds in self.topology.late if rank in live}

    @property
    def costs(self) -> Costs:
        return self.topology.costs

    @property
    def overhead(self) -> float:
        """The seconds per message (α_r) while all ranks send at once.

        On the emulated fabric this is higher if the ranks must share cores.
        """
        cores = self.costs.cores if isinstance(self.costs, FabricCosts) else math.inf
        return self.costs.overhead * max(1, self.topology.ranks / cores)

    @cached_property
    def bandwidth(self) -> float:
        """The bytes per second between the first and last rank, likely the slowest pair."""
        return self.bandwidth_between(0, self.topology.ranks - 1)

    def bandwidth_between(self, src: int, dst: int) -> float:
        """Return the bytes per second of the slowest link on the route from `src` to `dst`.

        The route is that of the network without dead nodes or links.
        """
        healthy = self.topology.healthy
        hops = healthy.hops(np.array([src]), np.array([dst]))
        return min((float(healthy.bandwidth[link[0] // 2]) for _, link in hops), default=math.inf)

    def size(self, group: Group) -> int:
        """Return the bytes that a member of `group` holds."""
        return group.count * self.itemsize


@overload
def algorithm(function: F) -> F: ...
@overload
def algorithm(
    *, same_bits: bool = ..., collectives: Sequence[str] = ..., without: Sequence[str] = ...
) -> Callable[[F], F]: ...
def algorithm(
    function: Any = None,
    *,
    same_bits: bool = True,
    collectives: Sequence[str] = ("allreduce",),
    without: Sequence[str] = (),
) -> Any:
    """Mark a function as an algorithm. Specs refer to it by the function's name.

    Give `same_bits=False` if its ranks may add in different orders, in any of its plans.

    `collectives` names the collectives that the function can plan, and `context.collective` tells
    the function which is wanted. If the function plans an allreduce, arb also derives a
    reduce-scatter, an all-gather, a broadcast, a reduce and a barrier from it, where that is
    possible. `without` names the collectives that must not be derived.
    """
    if function is None:
        return partial(algorithm, same_bits=same_bits, collectives=collectives, without=without)
    function.collectives, function.without = _names(collectives), _names(without)
    function.is_algorithm, function.same_bits = True, same_bits
    return function


def _names(collectives: Sequence[str]) -> list[str]:
    """Return the usual name of each of `collectives`, which may also be a single name."""
    names = [collectives] if isinstance(collectives, str) else collectives
    return [choose(ALIASES.get(name, name), COLLECTIVES, "collective").name for name in names]


def collectives_of(function: Callable[..., Any]) -> list[str]:
    """Return the names of the collectives that the algorithm `function` offers.

    These are the ones that it lists in `@algorithm`, and those that may be derived from its
    allreduce.
    """
    names = set(getattr(function, "collectives", [ALLREDUCE.name]))
    if ALLREDUCE.name in names:
        names |= set(DERIVED) - set(getattr(function, "without", ()))
    return [name for name in COLLECTIVES if name in names]


def planned(name: str, pattern: Pattern, group: Group, same_bits: bool = True) -> Plan:
    """Return the plan that runs `pattern` on `group`. `name` tells the user the choices made.

    If the pattern was built by `halves()`, the plan also serves for a reduce-scatter and an
    all-gather. Give `same_bits=False` if ranks may add in different orders.
    """
    return Plan(name, (Applied(pattern, group),), same_bits=same_bits)


def within(low: int, high: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """Return a parser, for use in `Annotated`, that refuses numbers outside `low` to `high`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        noun = "whole number" if kind is int else "number"
        raise InputError(f"'{text}' is not a {noun} from {low} to {high}")

    return parse


Count = Annotated[int, within(1, MAX_RANKS)]
Chunks = Annotated[int, within(1, MAX_CHUNKS)]


def best_chunks(fill: float, per_chunk: float, count: int) -> int:
    """Return the number of chunks c that minimises fill/c + c·per_chunk.

    The first term is the time to fill a pipeline, and the second is the cost of its messages. The
    result is at least 1, and otherwise at most `count` and MOST_DEFAULT_CHUNKS.
    """
    best = math.sqrt(fill / per_chunk) if per_chunk else math.inf
    return max(1, round(min(best, count, MOST_DEFAULT_CHUNKS)))
